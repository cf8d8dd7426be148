"""Talks to jobs.cpp."""

import ctypes
import struct
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from math import prod
from typing import NamedTuple

import numpy as np

from reference.conversions import convert
from reference.distributions import Choice, Columns, Constant, Integers, Prefix, Zipf
from reference.philox import Stream, field_id
from samefeed._dtypes import DTYPES
from samefeed._ops.ragged_reader import RaggedPart
from samefeed._orders.orders import ORDERS, Weighted
from samefeed._sources.reader import Spec
from samefeed._sources.subset import Stage
from support.stream_cases import NAME, SEED

STREAM = Stream(SEED, field_id(NAME))


class Stopped(Exception):
    """The program failed, or a sanitizer reported something. The text is its standard error."""


class Order(NamedTuple):
    seed: int = 0
    rows: int = 0
    window: int = 0
    blocks: tuple = (0, 0)
    kind: str = "sequential"
    stages: tuple = (Stage(),)

    def arguments(self):
        kind, stages = (
            (ORDERS.get(self.kind) or Weighted)._kind,
            [n for stage in self.stages for n in stage],
        )
        return (self.seed, self.rows, self.window, *self.blocks, kind, len(self.stages), *stages)


def _encoded(argument):
    if isinstance(argument, float):
        return struct.pack("<d", argument)
    if isinstance(argument, int):
        return struct.pack("<Q", argument % 2**64)
    data = argument.encode() if isinstance(argument, str) else argument
    return _encoded(len(data)) + data


def _recipe(case):
    values = case.reference
    name = type(values).__name__.lower()
    if isinstance(values, Columns):
        name, types = f"{values.kind.__name__.lower()}_columns", "ww"
        pairs = zip(values.firsts, values.seconds, strict=True)
        pairs = [(a, b - a) if values.kind is Integers else (float(a), float(b)) for a, b in pairs]
        arguments = [b"".join(map(_encoded, each)) for each in zip(*pairs, strict=True)]
    elif isinstance(values, Choice):
        weights = np.array(values.weights or [1] * len(values.values), np.float64)
        types, arguments = "aw", [convert(values.array, case.dtype).tobytes(), weights.tobytes()]
    elif isinstance(values, Zipf):
        types, arguments = "iif", [values.low, values.high - values.low, float(values.exponent)]
    elif isinstance(values, Constant):
        types, arguments = "a", [case.expected(0, prod(case.row_shape)).tobytes()]
    elif isinstance(values, Integers):
        types, arguments = "ii", [int(values.low), int(values.high) - int(values.low)]
    elif isinstance(values, Prefix):
        types, arguments = "iii", map(int, vars(values).values())
    else:
        types, arguments = "f" * len(vars(values)), map(float, vars(values).values())
    return (name, DTYPES[case.dtype].number, types, *arguments)


def _column(view, to, lead):
    """Only the bytes from the view's first to its last are sent."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    before, size = -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + view.itemsize
    memory = ctypes.string_at(view.ctypes.data - before, size)
    axes = list(zip(view.shape[:0:-1], view.strides[:0:-1], strict=True))
    axes = [] if view[:1].flags.c_contiguous else axes
    return (
        *(lead, memory, before, view.strides[0], prod(view.shape[1:]), view.itemsize),
        0 if view.dtype.isnative else view.itemsize,
        *(DTYPES[view.dtype.name].number, DTYPES[to].number),
        *(len(axes), *(n for axis in axes for n in axis)),
    )


class Runner:
    def __init__(self, process):
        self._process = process

    def send(self, *job):
        self._process.stdin.write(b"".join(map(_encoded, job)))

    def ask(self, *job):
        self.send(*job)
        self._process.stdin.flush()
        return self._answer()

    def _answer(self):
        def read(size):
            if len(data := self._process.stdout.read(size)) < size:
                raise BrokenPipeError
            return data

        return read(int.from_bytes(read(8), "little"))

    def _run(self, slot, lead, dtypes):
        outputs = [self.ask("run", *slot, lead), *(self._answer() for _ in dtypes[1:])]
        return [np.frombuffer(*pair) for pair in zip(outputs, dtypes, strict=True)]

    def each_isa(self):
        for isa in self.ask("isas").decode().split():
            self.send("isa", isa)
            yield isa

    def fill(self, case, first, count, *, stream=STREAM, lead=0, to=None):
        """Elements of a stream, written `lead` bytes into a cache line."""
        return self.fill_rows(case, 1, Order(stream.seed), (first, count, 0, 0), stream, lead, to)

    def fill_rows(
        self, case, row_elements, order, slot, stream=STREAM, lead=0, to=None, batched=True
    ):
        to = to or case.dtype
        self.send("plan", *order.arguments())
        self.send("fill", *_recipe(case), row_elements, int(batched), stream.id, DTYPES[to].number)
        return self._run(slot, lead, [to])[0]

    def gather(self, columns, order, slot, lead=0):
        """Flat rows of each (array, dtype). The arrays begin `lead` bytes into a line too."""
        self.send("plan", *order.arguments())
        for view, to in columns:
            self.send("column", *_column(view, to, lead), 0)
        return self._run(slot, lead, [to for _, to in columns])

    def gather_composite(self, array, starts, nodes, fanout, order, slot):
        """The leaves lie in `array`, from `starts`. A node is as in _sources/row_map.py."""
        self.send("plan", *order.arguments())
        self.send("map", fanout, len(nodes), *(each for node in nodes for each in node))
        segments = (n for start in starts for n in (start * array.strides[0], array.strides[0]))
        self.send("column", *_column(array, "int64", 0), len(starts), *segments)
        return self._run(slot, 0, ["int64"])[0]

    def ragged(self, values, offsets, form, to, order, slot, lead=0):
        """One flat output, whose `Form` is as in _ops/ragged_reader.py."""
        is_values = form.part == RaggedPart.VALUES
        items = (prod(values.shape[1:]), values.dtype.name) if is_values else (1, "int64")
        padding = np.array(form.value if is_values else 0, to).tobytes()
        self.send("plan", *order.arguments())
        found = self.ask(
            *("ragged", *slot, lead, values.tobytes()),
            *(items[0], DTYPES[items[1]].number, DTYPES[to].number),
            *(int(form.part), int(form.layout), int.from_bytes(padding, "little")),
            *(len(values), offsets.tobytes(), form.length, form.multiple),
        )
        return np.frombuffer(found, to)

    def image(self, stored, op, to, order, slot, lead=0):
        """Flat, from dense pictures."""
        dtype = DTYPES[stored.dtype.name]
        *form, scale, constants = op._recipe(Spec(stored.shape[1:], dtype))
        self.send("plan", *order.arguments())
        found = self.ask(
            *("image", *slot, lead, stored.tobytes(), *stored.strides, *stored.shape[1:3]),
            *(*form, scale, dtype.number, DTYPES[to].number),
            *(len(constants), *(number for pair in constants for number in pair)),
        )
        return np.frombuffer(found, DTYPES[to].numpy)

    def all_finite(self, values, dtype, lead=0):
        return bool(self.ask("finite", lead, values.tobytes(), dtype.number))

    def rows(self, order, slot, weights=None, indices=None):
        self.send("plan", *order.arguments())
        if weights is not None:
            self.send("weights", weights.tobytes(), indices.tobytes())
        return np.frombuffer(self.ask("rows", *slot), np.int64)


@contextmanager
def started(command):
    """A `Runner`. Raises `Stopped` unless the program ends well and in silence."""
    pipe, broken = subprocess.PIPE, False
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors)
        try:
            yield Runner(process)
        except BrokenPipeError:
            broken = True
        except BaseException:
            process.kill()
            raise
        finally:
            with suppress(BrokenPipeError):
                process.stdin.close()
            process.stdout.close()
            process.wait()
        errors.seek(0)
        if (report := errors.read()) or process.returncode or broken:
            raise Stopped(f"exit status {process.returncode}\n{report}")
