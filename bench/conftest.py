"""`compare` times samefeed and its peers in turn, in one run, and reports the ratios."""

import statistics
import time

import pytest

_ROUNDS = 15
_ROUND_SECONDS = 0.02  # short calls are repeated to fill this
_rows = []


def _timer(function):
    """Gives a function that returns the seconds of one call."""

    def timed(calls):
        started = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - started) / calls

    timed(2)  # warms caches and pools
    calls = max(1, int(_ROUND_SECONDS / timed(1)))
    return lambda: timed(calls)


@pytest.fixture
def compare(benchmark):
    def run(title, ours, peers, targets=None):
        """`targets` maps a peer's name to the least ratio of its time to ours."""
        timers = {name: _timer(call) for name, call in {"samefeed": ours, **peers}.items()}
        # Taking turns spreads a noisy machine's slow spells over all of them alike.
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS)]
        medians = {name: statistics.median(each[name] for each in rounds) for name in timers}
        benchmark.group = title
        benchmark(ours)

        results = benchmark.extra_info["peers"] = {}
        benchmark.extra_info["seconds"] = medians["samefeed"]
        for name in peers:
            ratio, target = medians[name] / medians["samefeed"], (targets or {}).get(name)
            results[name] = {"seconds": medians[name], "ratio": ratio, "target": target}
            verdict = (
                "" if target is None else f"{'met' if ratio >= target else 'MISSED'} {target}x"
            )
            _rows.append((title, medians["samefeed"], name, medians[name], ratio, verdict))

    return run


def _shown(seconds):
    return f"{seconds * 1e3:8.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:8.2f} us"


def pytest_terminal_summary(terminalreporter):
    if _rows:
        terminalreporter.section("samefeed beside its peers (medians)")
    for title, ours, name, theirs, ratio, verdict in _rows:
        terminalreporter.line(
            f"{title:<48}{_shown(ours)}  {name:<24}{_shown(theirs)} {ratio:8.2f}x  {verdict}"
        )


def pytest_collection_modifyitems(items):
    from samefeed import _core

    needs_gpu = [item for item in items if item.get_closest_marker("real_gpu")]
    if needs_gpu and (problem := _core.survey().problem):
        for item in needs_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {problem}"))


@pytest.fixture
def one_thread():
    import torch

    import samefeed

    before = samefeed.build_info()["threads"], torch.get_num_threads()
    samefeed.set_num_threads(1)
    torch.set_num_threads(1)
    yield
    samefeed.set_num_threads(before[0])
    torch.set_num_threads(before[1])
