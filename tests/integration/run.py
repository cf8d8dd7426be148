"""Tests a samefeed wheel against consumers that each need an environment of their own.

An environment is a folder beside this file, with a requirements.txt and its tests. A requirement
marked `# no-deps` is installed without the packages that it asks for.
"""

import argparse
import subprocess
import sys
import time
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
NO_DEPS = "# no-deps"


def pip(python: Path, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)


def environment(folder: Path) -> Path:
    """Its interpreter. It is made afresh when the requirements or this Python have changed."""
    home = ROOT / "build" / "envs" / folder.name
    python, stamp = home / "bin" / "python", home / "made-from.txt"
    requirements = (folder / "requirements.txt").read_text()
    recipe = f"{sys.version}\n{home}\n{requirements}"
    if python.exists() and stamp.exists() and stamp.read_text() == recipe:
        return python

    venv.create(home, clear=True, symlinks=True, with_pip=True)
    pins = [(line.partition("#")[0].strip(), NO_DEPS in line) for line in requirements.splitlines()]
    # Compiling every module of torch takes longer than the tests that import a few.
    pip(python, "install", "--no-compile", *(pin for pin, alone in pins if pin and not alone))
    if bare := [pin for pin, alone in pins if pin and alone]:
        pip(python, "install", "--no-compile", "--no-deps", *bare)
    stamp.write_text(recipe)  # last, so that an interrupted install is not reused
    return python


def passes(folder: Path, wheel: Path) -> bool:
    try:
        python = environment(folder)
        # Every wheel has the same version until a release, so pip has to be told to replace it.
        pip(python, "install", "--force-reinstall", "--no-deps", wheel)
        # Fails if what samefeed asks for contradicts the pins.
        pip(python, "install", "--constraint", folder / "requirements.txt", wheel)
        # The cut-off keeps out tests/conftest.py, whose packages are not installed here.
        options = ["-q", "-p", "no:cacheprovider", f"--confcutdir={folder}"]
        subprocess.run([python, "-m", "pytest", *options, folder], cwd=ROOT, check=True)
    except subprocess.CalledProcessError:  # the command has said why
        return False
    return True


def main() -> int:
    known = sorted(path.parent.name for path in HERE.glob("*/requirements.txt"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, metavar="WHEEL", help="the samefeed wheel to test")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(known)}")
    args = parser.parse_args()
    if not args.wheel.is_file():
        parser.error(f"there is no wheel at {args.wheel}")
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"there is no environment {unknown[0]!r}; choose from {', '.join(known)}")

    failed = False
    for name in args.names or known:
        print(f"== {name}", flush=True)
        began = time.monotonic()
        passed = passes(HERE / name, args.wheel.resolve())
        outcome = "passed" if passed else "FAILED"
        print(f"== {name} {outcome} in {time.monotonic() - began:.0f} s", flush=True)
        failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
