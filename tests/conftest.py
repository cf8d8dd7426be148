"""Options and fixtures for every test."""

import pytest
from hypothesis import HealthCheck, settings

import native.builds

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--standin",
        action="store_true",
        help="use the extension built against the host stand-in for CUDA (tests/native)",
    )
    parser.addoption("--standin-build", default="plain", help="with --standin: a build's path")


def pytest_configure(config):
    if config.getoption("--standin"):
        native.builds.load_standin(config.getoption("--standin-build"))


def pytest_collection_modifyitems(config, items):
    from samefeed import _core

    standin = bool(config.getoption("--standin"))
    needs_gpu = [item for item in items if {"gpu", "real_gpu"} & _marks(item)]
    problem = _core.survey().problem if needs_gpu and not standin else ""
    for item in needs_gpu if problem else ():
        item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {problem}"))
    # The stand-in is not a GPU, and a GPU has no controls to make it fail.
    unfit = "real_gpu" if standin else "standin"
    config.hook.pytest_deselected(items=[item for item in items if unfit in _marks(item)])
    items[:] = [item for item in items if unfit not in _marks(item)]


def _marks(item):
    return {mark.name for mark in item.iter_markers()}


@pytest.fixture
def threads():
    """`set_num_threads`, undone afterwards."""
    import samefeed

    before = samefeed._core.num_threads()
    yield samefeed.set_num_threads
    samefeed.set_num_threads(before)


@pytest.fixture
def each_isa():
    """A function whose iterator switches to each instruction set that this build runs here."""
    from samefeed import _core

    def switch():
        for name in _core.supported_isas():
            _core.use_isa(name)
            yield name

    before = _core.isa()
    yield switch
    _core.use_isa(before)
