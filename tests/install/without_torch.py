"""A pytest plugin for environments with no torch: a test that turns out to need it is skipped."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ImportError as error:
        if "torch" not in (error.name, getattr(error.__cause__, "name", None)):
            raise
    pytest.skip("needs torch; `make test` runs it")
