"""Says what this Python lacks to build samefeed. Any Python can run it."""

import os
import sys
import sysconfig


def problem():
    if sys.version_info < (3, 10):  # noqa: UP036
        found = sys.executable + " is " + sys.version.split()[0]
        return "Python 3.10 or later, but " + found + ": set PYTHON to a newer one"
    try:
        import ensurepip  # noqa: F401
        import venv  # noqa: F401
    except ImportError:
        return "Python's venv and ensurepip modules: install python3-venv"
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        return "Python's C headers: install python3-dev or python3-devel"
    return None


if __name__ == "__main__":
    if problem():
        sys.exit("samefeed needs " + problem())
    if sys.version_info >= (3, 15):  # no error, since the wheels will come
        print(
            "samefeed supports Python up to 3.14: if pip finds no onnxruntime, set PYTHON to that"
        )
