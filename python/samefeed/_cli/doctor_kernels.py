"""Runs the kernels on a device: compares their bytes with the CPU's, and measures their speed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np

from samefeed._device import Device
from samefeed._dtypes import DTYPES, Array, DType, whole_range
from samefeed._feed import Feed
from samefeed._fields import Field, Integers, Normal, Uniform, Values, kernel_cases
from samefeed._ops import Op
from samefeed._ops.image import Image
from samefeed._ops.pack import Pack
from samefeed._ops.pad import Pad
from samefeed._orders.buckets import Buckets
from samefeed._orders.orders import ORDERS, Weighted
from samefeed._orders.schedule import Mark, Schedule
from samefeed._sources import Arrays, Random, Source, concat, mix, storage_of
from samefeed._sources.columns import upload
from samefeed._sources.ragged import Ragged
from samefeed._sources.random import Overflowing
from samefeed._targets import View, view_of
from samefeed._targets.buffer import device_buffer, device_view
from samefeed._targets.view import array_view

_SEED = 0x9E3779B97F4A7C15
_ROWS = 101
_WIDTH = 37  # odd, so that rows start and end inside the kernels' 16-byte cells
_LONG_WIDTH = 1031  # also odd, and enough for a warp
_FAR_STEP = 2**40 + 1
_PAST_ONE_GRID = 6_000_011  # float32 elements; an H100's grid covers 4.3 million at a time

_MEMSET, _COPY, _GATHER = "cudaMemset", "cudaMemcpy", "gather"
_MAX_BYTES = 1 << 30  # far beyond any cache
_ROW_BYTES = 1024
_ROUNDS, _LAUNCHES = 5, 10
_FILLS = (
    ("float32", Uniform(0, 1)),
    ("float16", Uniform(0, 1)),
    ("int8", Integers(-128, 127)),
    ("float32", Normal(0, 1)),
)


@dataclass(frozen=True)
class KernelCheck:
    name: str
    source: Source
    step: int = 3
    batch_size: int = 7
    order: Any = "sequential"
    dtypes: Mapping[str, str] = field(default_factory=dict)
    ops: Mapping[str, Op] = field(default_factory=dict)
    # The same source in a device's memory, for strides that an upload would not keep.
    resident: Callable[[Device], Source] | None = None

    def batch(self, **where: Any) -> dict[str, Any]:
        options = {"order": self.order, "seed": _SEED, "dtypes": self.dtypes, "ops": self.ops}
        feed = Feed(self.source, self.batch_size, **options, **where)
        return dict(feed[self.step])


def checks() -> Iterator[KernelCheck]:
    for name, dtype in DTYPES.items():
        fields = {
            repr(values): Field((_WIDTH,), name, values) for values in kernel_cases(dtype, _WIDTH)
        }
        # Whole cells take another path than rows that straddle them.
        yield KernelCheck(f"fill {name}", Random(fields), batch_size=64, step=_FAR_STEP)
        yield KernelCheck(f"fill {name}, out of phase", Random(fields))

    drawn = {name: Field((_WIDTH,), name, _wide_values(d)) for name, d in DTYPES.items()}
    copied, converted = _columns((1, 3, 16, _LONG_WIDTH)), _columns((_WIDTH, 64))
    for order in (*ORDERS, Weighted(np.arange(_ROWS) % 7)):
        yield KernelCheck(f"fill, {order}", Random(drawn, _ROWS), order=order)
        yield KernelCheck(f"gather, {order}", copied, order=order)
    long_rows = {name: Field((_LONG_WIDTH,), name, _wide_values(d)) for name, d in DTYPES.items()}
    yield KernelCheck("fill, long shuffled rows", Random(long_rows, _ROWS), order="shuffle")
    for name in DTYPES:
        yield KernelCheck(f"fill to {name}", Overflowing(drawn), dtypes=dict.fromkeys(drawn, name))
        to_name = dict.fromkeys(map(str, storage_of(converted).specs), name)
        yield KernelCheck(f"gather to {name}", converted, order="shuffle", dtypes=to_name)

    joined = concat([copied[::-2], copied[[5, 5, 0, 99]]])
    yield KernelCheck("gather, windows across parts", joined.windows(9, 2), order="shuffle")
    yield KernelCheck("gather, a mix", mix([joined, copied], [3, 1]), step=_FAR_STEP)
    yield from _strided_checks()
    yield from _ragged_checks()
    yield from _image_checks()
    yield KernelCheck("fill, large", Random({"x": Field((_PAST_ONE_GRID,))}), batch_size=1)
    numbered = Arrays({"x": np.arange(_PAST_ONE_GRID, dtype=np.int32)})
    yield KernelCheck("gather, large", numbered, 0, _PAST_ONE_GRID // 4, "shuffle")


def _strided_checks() -> Iterator[KernelCheck]:
    memory = np.random.default_rng(_SEED).integers(256, size=_ROWS * 9 * 12 * 3 * 8, dtype=np.uint8)
    views = {}
    for name in ("uint8", "float16", "float32", "int64"):
        pictures = memory.view(name).reshape(_ROWS, 9, 12, -1)[..., :3]
        # Lines of whole fours take another path than any others.
        views[f"{name}, transposed"] = pictures.transpose(0, 3, 1, 2)
        views[f"{name}, cropped and mirrored"] = pictures[:, 1:, :0:-1]

    def resident(device: Device) -> Source:
        copy = upload(array_view(memory), device)
        tensors = {}
        for name, view in views.items():
            data = copy.pointer + view.ctypes.data - memory.ctypes.data, True
            interface = view.__array_interface__ | {"data": data}
            tensors[name] = SimpleNamespace(owner=copy, __cuda_array_interface__=interface)
        return Arrays(tensors)

    check = partial(KernelCheck, source=Arrays(views), order="shuffle", resident=resident)
    yield check("gather, strided rows")
    for name in ("float32", "float16", "bfloat16"):
        yield check(f"gather, strided rows to {name}", dtypes=dict.fromkeys(views, name))


def _ragged_checks() -> Iterator[KernelCheck]:
    lengths = np.arange(_ROWS) ** 2 % 523  # some rows are empty, and some take several tiles
    values = np.arange(3 * lengths.sum(), dtype=np.int32).reshape(-1, 3)
    source = Arrays({"x": Ragged(values, np.cumsum([0, *lengths])), "n": np.arange(_ROWS)})
    ops = {
        "pad": Pad(-1, multiple=8, mask="mask", lengths="lengths"),
        "pad on the left": Pad(length=_WIDTH, side="left", mask="mask"),
        "pack": Pack("offsets", "positions"),
    }
    for name, op in ops.items():
        yield KernelCheck(name, source, order="shuffle", ops={"x": op})
        converted = {"x": "float32"}
        yield KernelCheck(
            f"{name}, in buckets", source, order=Buckets("x"), dtypes=converted, ops={"x": op}
        )


def _image_checks() -> Iterator[KernelCheck]:
    pixels = np.random.default_rng(_SEED).integers(256, size=(_ROWS, 33, _WIDTH, 4), dtype=np.uint8)
    fields = {f"{n} channels": pixels[..., :n].copy() for n in range(1, 5)}
    fields["uint16"] = pixels.view(np.uint16)
    source = Arrays(fields | {"label": np.arange(_ROWS)})
    augment = partial(Image, crop="random", padding=3, flip=0.5, mean=0.45, std=0.22)
    # A width of whole quads takes another path than any other.
    ops = {"CHW": augment(36), "HWC": augment(36, layout="HWC"), "an odd width": augment()}
    for name, op in ops.items():
        for dtype in ("float32", "float16", "bfloat16"):
            yield KernelCheck(
                f"image, {name}, to {dtype}",
                source,
                order="shuffle",
                dtypes=dict.fromkeys(fields, dtype),
                ops=dict.fromkeys(fields, op),
            )


def wrong_fields(check: KernelCheck, device: Device) -> list[str]:
    """Describes each field whose bytes on the device are not the CPU's."""
    there = replace(check, source=check.resident(device)) if check.resident else check
    expected, made = check.batch(), there.batch(device=device, to="dlpack")
    wrong = []
    for name, array in expected.items():
        differing = np.flatnonzero(_bytes(made[name].numpy()) != _bytes(array))
        if differing.size:
            wrong.append(
                f"{check.name}: field {name!r} differs from the CPU in {differing.size} of "
                f"{array.nbytes} bytes, first at byte {differing[0]}"
            )
    return wrong


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _wide_values(dtype: DType) -> Values:
    return Normal(0.5, 2) if dtype.kind == "f" else Integers(*whole_range(dtype))


def _columns(widths: tuple[int, ...]) -> Arrays:
    """Arbitrary bits in every dtype, so NaNs, infinities and denormals are among them."""
    random, columns = np.random.default_rng(_SEED), {}
    for name, dtype in DTYPES.items():
        for width in widths:
            limit = 2 if dtype.kind == "b" else 256
            bits = random.integers(limit, size=(_ROWS, width * dtype.itemsize), dtype=np.uint8)
            columns[f"{name}[{width}]"] = bits.view(dtype.numpy)
    return Arrays(columns)


def bandwidth(device: Device) -> dict[str, float]:
    """Gigabytes written a second, in the best of a few rounds."""
    gpu = device.gpu
    rows = max(min(_MAX_BYTES, gpu.free_memory() // 4) // _ROW_BYTES, 1)
    out = device_view((rows, _ROW_BYTES), DTYPES["uint8"], device)
    rates = {}
    for name, launch in launchers(out).items():
        launch()  # the first one loads the kernel
        seconds = []
        for _ in range(_ROUNDS):
            gpu.wait(gpu.stream)
            began = perf_counter()
            for _ in range(_LAUNCHES):
                launch()
            gpu.wait(gpu.stream)
            seconds.append(perf_counter() - began)
        rates[name] = _LAUNCHES * out.nbytes / min(seconds) / 1e9
    return rates


def limit_of(name: str) -> str:
    """The baseline to compare a rate with. A gather reads as much as it writes, as a copy does."""
    return _COPY if name.startswith((_GATHER, _COPY)) else _MEMSET


def launchers(out: View) -> dict[str, Callable[[], None]]:
    """Calls that each queue one write of all of `out`, which is rows of bytes, and nothing else."""
    gpu, row_bytes = out.device.gpu, out.shape[1]
    found = {_MEMSET: lambda: gpu.zero(out.pointer, out.nbytes, gpu.stream)}
    for dtype, values in _FILLS:
        source = Random({"x": Field((row_bytes // DTYPES[dtype].itemsize,), dtype, values)})
        found[f"fill {dtype} {values}"] = _launcher(source, "sequential", out)
    rows = device_buffer(out.shape, DTYPES["uint8"], out.device)
    table = view_of(rows, "the table")
    _launcher(Random({"x": Field((row_bytes,), "uint8", Integers(0, 255))}), "sequential", table)()
    found[_COPY] = lambda: gpu.queue_copy(out.pointer, table.pointer, out.nbytes, gpu.stream)
    found[f"{_GATHER} {row_bytes}-byte rows"] = _launcher(Arrays({"x": rows}), "shuffle", out)
    return found


def _launcher(source: Source, order: str, out: View) -> Callable[[], None]:
    # Not through a feed, which would wait on both sides of each write into a bare buffer.
    storage, schedule = storage_of(source), Schedule(source, out.shape[0], order)
    reader = storage.reader(storage.specs, schedule.native, out.device)
    slot = schedule.slot(Mark(0), 0)
    return partial(reader.read, slot, {"x": out.pointer}, out.device.gpu.stream)
