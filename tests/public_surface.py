"""Lists the public names, signatures and flags. Run it to add new ones to pinned/public.json.

Each name has a list of facts that programs may rely on. A fact is never taken back, except one that
begins with "needs", which is never added instead, and a flag's whole list of choices.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import samefeed
from samefeed._bench.api import BenchResult
from samefeed._bench.comparison import Comparison
from samefeed._cli.app import _parser
from samefeed._feed.seeded import Context
from samefeed._sources.file import File
from samefeed._sources.image_folder import ImageFolder
from samefeed._targets.buffer import Buffer
from samefeed.calibration._accuracy import OutputError
from samefeed.calibration._calibrate import Calibration
from samefeed.calibration._speed import Speed

LIST = Path(__file__).parent / "pinned" / "public.json"
# Classes that have no public name, but whose objects users get.
RETURNED = {
    "<a file source>": File,
    "<a dlpack tensor>": Buffer,
    "<a benchmark>": BenchResult,
    "<a calibration>": Calibration,
    "<an output's error>": OutputError,
    "<a calibration's speed>": Speed,
    "<a comparison>": Comparison,
    "<a folder of pictures>": ImageFolder,
    "<a seeded context>": Context,
}
PROTOCOLS = """__call__ __len__ __bool__ __iter__ __next__ __getitem__ __enter__ __exit__ __dlpack__
    __dlpack_device__ __cuda_array_interface__""".split()  # noqa: SIM905


def modules(module=samefeed):
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not found.name.startswith("_"):
            yield from modules(importlib.import_module(f"{module.__name__}.{found.name}"))


def of_function(function, skipped=0):
    facts = []
    for place, each in enumerate(list(inspect.signature(function).parameters.values())[skipped:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            facts.append("*" if each.kind == each.VAR_POSITIONAL else "**")
            continue
        if each.kind != each.KEYWORD_ONLY:
            facts.append(f"{place}: {each.name}")
        required = each.default is each.empty
        facts.append(f"needs {each.name}" if required else f"{each.name}={each.default!r}")
    return facts


def members(label, kind):
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{label}.{field.name}", []
    for name in inspect.get_annotations(kind) if kind in RETURNED.values() else ():
        if not name.startswith("_"):
            yield f"{label}.{name}", []
    for name in dir(kind):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(kind, name)
            if isinstance(member, property):
                yield f"{label}.{name}", ["writable"] if member.fset else []
            elif callable(member):
                yield f"{label}.{name}()", of_function(member, inspect.isfunction(member))


def of_module(module):
    yield module.__name__, []
    for name in module.__all__:
        label, value = f"{module.__name__}.{name}", getattr(module, name)
        home = getattr(value, "__module__", module.__name__)
        if home == "samefeed" != module.__name__:
            yield label, [f"is samefeed.{name}"]
        elif callable(value):
            yield f"{label}()", of_function(value)
            yield from members(label, value) if isinstance(value, type) else ()


def of_command(label, parser):
    needed, positionals = [], 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from of_command(f"{label} {name}", inner)
            continue
        positionals += not action.option_strings
        names = action.option_strings or [f"<argument {positionals}>"]
        needed += [f"needs {names[-1]}"] * action.required
        facts = ["a switch" if action.nargs == 0 else "takes a value"]
        facts += [f"may be {choice}" for choice in action.choices or ()]
        facts += ["may repeat"] * isinstance(action, argparse._AppendAction)
        if action.nargs != 0 and action.default not in (None, [], argparse.SUPPRESS):
            facts.append(f"by default {action.default}")
        yield from ((f"{label} {name}", facts) for name in names)
    yield label, needed


def current():
    found = dict(of_command("$ samefeed", _parser()))
    for module in modules():
        found.update(of_module(module))
    for label, kind in RETURNED.items():
        found.update(members(label, kind))
    return found


def listed():
    return json.loads(LIST.read_text())


def breaks(old, new):
    """What would stop a program that was written against `old`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        before, after = set(old[name]), set(new[name])
        # A flag that has dropped its list of choices takes any value, so also the old ones.
        limited = any(fact.startswith("may be ") for fact in after)
        harmless = "needs " if limited else ("needs ", "may be ")
        found += [
            f"{name} lost {fact!r}" for fact in before - after if not fact.startswith(harmless)
        ]
        if limited and not any(fact.startswith("may be ") for fact in before):
            found.append(f"{name} now takes only some values")
        found += [f"{name} now {fact}" for fact in after - before if fact[:6] == "needs "]
    return sorted(found)


if __name__ == "__main__":
    surface = current()
    if broken := breaks(listed(), surface):
        sys.exit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(surface[name])}" for name in sorted(surface))
    LIST.write_text("{\n" + ",\n".join(lines) + "\n}\n")
