"""`compare` times samefeed and its peers in turn, in one run, and reports the ratios."""

import os
from contextlib import suppress
from dataclasses import asdict

import pytest

import samefeed
from figures import Figure, median_seconds
from samefeed import _core

_figures = []


@pytest.fixture
def record(benchmark):
    """Keeps a `Figure` for the summary and for the JSON file that report.py reads."""

    def keep(figure):
        benchmark.group = benchmark.group or figure.title
        benchmark.extra_info.setdefault("figures", []).append(asdict(figure))
        benchmark.extra_info.setdefault("summary", []).append((*figure.cells(), figure.verdicts()))
        _figures.append(figure)

    return keep


@pytest.fixture
def compare(benchmark, record):
    def run(title, ours, peers, targets=None):
        medians = median_seconds({"samefeed": ours, **peers})
        record(Figure(title, medians.pop("samefeed"), medians, targets or {}))
        benchmark(ours)

    return run


def pytest_terminal_summary(terminalreporter):
    if _figures:
        terminalreporter.section("samefeed beside its peers (medians)")
    for figure in _figures:
        (title, ours, ratios), verdicts = figure.cells(), figure.verdicts()
        terminalreporter.line(f"{title}: {ours}\n    {ratios}" + f"  [{verdicts}]" * bool(verdicts))


def pytest_collection_modifyitems(items):
    needs_gpu = [item for item in items if item.get_closest_marker("real_gpu")]
    if needs_gpu and (problem := _core.survey().problem):
        for item in needs_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {problem}"))


@pytest.fixture(params=_core.supported_isas()[1:] or ["scalar"])
def isa(request):
    """Each vector instruction set of this CPU."""
    before = _core.isa()
    _core.use_isa(request.param)
    yield request.param
    _core.use_isa(before)


@pytest.fixture
def on_threads():
    """Wraps a call so that samefeed makes it on that many threads."""

    def wrap(threads, call):
        def run():
            _core.set_num_threads(threads)
            call()

        return run

    before = _core.num_threads()
    yield wrap
    samefeed.set_num_threads(before)


def _confine(cores):
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


@pytest.fixture
def one_thread():
    """JAX has no setting for it, so the whole process is also kept on one core."""
    import torch

    ours, torchs, cores = _core.num_threads(), torch.get_num_threads(), os.sched_getaffinity(0)
    samefeed.set_num_threads(1)
    torch.set_num_threads(1)
    _confine({max(cores)})
    yield
    _confine(cores)
    samefeed.set_num_threads(ours)
    torch.set_num_threads(torchs)
