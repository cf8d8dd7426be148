"""`OrtDataLoader`, a drop-in for the class of that name in `onnxcustom.training.data_loader`."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from samefeed import _core
from samefeed._device import CPU, parse_device
from samefeed._dtypes import Array, native_order
from samefeed._errors import one_of, whole_number
from samefeed._extras import is_instance, require
from samefeed._feed import Feed, pipeline_of
from samefeed._pickling import portable, public
from samefeed._sources import Arrays, storage_of
from samefeed._sources.arrays import as_array
from samefeed._sources.columns import upload
from samefeed._targets import view_of
from samefeed._targets.buffer import Buffer, device_view
from samefeed._targets.ort import C_MODULE, OrtTarget

__all__ = ["OrtDataLoader"]

# A binding holds bare addresses, so the memory behind each of its inputs is kept here.
_BOUND_MEMORY: WeakKeyDictionary[Any, dict[str, object]] = WeakKeyDictionary()


@public
class OrtDataLoader:
    """Windows of consecutive rows, for training with ONNX Runtime.

    docs/moving-over.md lists the differences from onnxcustom.

    Args:
        X: The features.
        y: The labels, one row for each of `X`.
        sample_weight: A weight for each row, if any.
        batch_size: The rows in a window.
        device: "cpu", "cuda", "cuda:N" or an `OrtDevice`.
        random_iter: Whether pass `e` takes the windows of epoch `e` of `order="windows"`.
        seed: The seed of those windows.
        last: Without `random_iter`: "overlap" moves the last window back to be full, or "short".

    Example:
        >>> loader = sf.OrtDataLoader(np.ones((100, 3)), np.ones(100), batch_size=20)
        >>> features, labels = next(loader.iter_numpy())
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        batch_size: int = 20,
        device: Any = "cpu",
        random_iter: bool = True,
        *,
        seed: int = 0,
        last: str = "overlap",
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, None)
        self.random_iter = random_iter
        self._seed = whole_number("the seed", seed, bits=64)
        self._last = one_of("last=", last, ("overlap", "short"))
        if last == "short" and random_iter:
            raise ValueError("last='short' needs random_iter=False; random windows are all full")

        arrays = _named_arrays(X, y, sample_weight)
        self._source, self._arrays = Arrays(arrays), tuple(arrays.values())
        self._rows = len(self._source)
        self._check = storage_of(self._source).check or bool
        if isinstance(device, str):
            device = re.sub(r"^gpu(?=$|:\d+$)", "cuda", device)
        self._place = parse_device(device)
        self._place.check()
        target = OrtTarget(self._place)
        self._residents = [_Resident(name, array, target) for name, array in arrays.items()]
        if not is_instance(device, C_MODULE, "OrtDevice"):
            made = require("onnxruntime").OrtDevice.make(self._place.kind, self._place.index)
            device = made._get_c_device()
        self._device = device

        self._orders: dict[int, _core.Order] = {}  # by batch size, which callers may assign
        self._passes = self._step = 0  # random passes begun, and windows drawn in the latest

    @property
    def device(self) -> Any:
        """A C `OrtDevice`."""
        return self._device

    @property
    def data_np(self) -> tuple[Array, ...]:
        """Features, labels and any weights."""
        return self._arrays

    @property
    def data_ort(self) -> tuple[Any, ...]:
        """`data_np` on the device, as C `OrtValue`s."""
        return tuple(resident.whole for resident in self._residents)

    @property
    def desc(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and dtype of each array in `data_np`."""
        return [(array.shape, array.dtype) for array in self._arrays]

    @property
    def X_np(self) -> Array:
        """The features, as a NumPy array."""
        return self._arrays[0]

    @property
    def y_np(self) -> Array:
        """The labels, as a NumPy array."""
        return self._arrays[1]

    @property
    def w_np(self) -> Array | None:
        """The weights, as a NumPy array, or None."""
        return self._arrays[2] if len(self._arrays) > 2 else None

    @property
    def X_ort(self) -> Any:
        """The features on the device, as a C `OrtValue`."""
        return self._residents[0].whole

    @property
    def y_ort(self) -> Any:
        """The labels on the device, as a C `OrtValue`."""
        return self._residents[1].whole

    @property
    def w_ort(self) -> Any:
        """The weights on the device, as a C `OrtValue`, or None."""
        return self._residents[2].whole if len(self._residents) > 2 else None

    def __len__(self) -> int:
        """The number of rows, not of batches."""
        return self._rows

    def _next_iter(self, previous: int) -> int:
        """The first row of the window after the one at `previous`; -1 begins a pass."""
        size = self.batch_size
        if not 0 < size < self._rows:
            return 0
        if self.random_iter:
            return self._draw(size, previous == -1)
        if previous == -1:
            return 0
        first = previous + size
        return first if first + size <= self._rows or self._last == "short" else self._rows - size

    def _draw(self, size: int, begins_pass: bool) -> int:
        if size not in self._orders:
            feed = Feed(self._source, size, order="windows", seed=self._seed)
            self._orders[size] = pipeline_of(feed).schedule.native
        if begins_pass or not self._passes:
            self._passes, self._step = self._passes + 1, 0
        first = self._orders[size].consecutive_from((0, size, self._step, self._passes - 1))
        assert first is not None
        self._step += 1
        return first

    def _windows(self) -> Iterator[tuple[int, int]]:
        """The first row and the row count of each batch of one pass."""
        size, total, first = self.batch_size, self._rows, -1
        if not 0 < size < total:
            self._check()
            yield 0, total
            return
        for _ in range(0, total, size):
            self._check()
            first = self._next_iter(first)
            if not 0 <= first < total:  # it becomes an address
                raise IndexError(f"_next_iter gave row {first}, outside the {total} rows")
            yield first, (size if first + size <= total else total - first)

    def iter_numpy(self) -> Iterator[tuple[Array, ...]]:
        """One pass, as tuples of views."""
        if self._place != CPU:
            raise RuntimeError(
                f"iter_numpy needs device='cpu', not {self._device_name()!r}; use iter_ortvalue or "
                "iter_bind"
            )
        x, y, weights = self.X_np, self.y_np, self.w_np
        for first, rows in self._windows():
            window = slice(first, first + rows)
            batch = x[window], y[window]
            yield batch if weights is None else (*batch, weights[window])

    def iter_ortvalue(self) -> Iterator[tuple[Any, ...]]:
        """One pass, as tuples of C `OrtValue`s, each valid for as long as it is held."""
        x, y, *weights = (resident.values() for resident in self._residents)
        for first, rows in self._windows():
            batch = x(first, rows), y(first, rows)
            yield (*batch, weights[0](first, rows)) if weights else batch

    def iter_bind(self, bind: Any, names: Sequence[str]) -> Iterator[int]:
        """One pass that binds each batch and yields its row count.

        `names` are the inputs for features, labels, any weights, and the learning rate, which is
        left for the caller to bind.
        """
        if len(names) not in (3, 4):
            raise NotImplementedError(
                "names must be (features, labels, learning rate) or (features, labels, weights, "
                f"learning rate), not {names!r}"
            )
        if len(names) == len(self._residents):
            raise ValueError(
                f"this loader has weights, so it needs four names, not {names!r}: features, "
                "labels, weights and learning rate"
            )
        if is_instance(bind, "onnxruntime", "IOBinding"):
            bind = bind._iobinding
        bind_input, device, kept = bind.bind_input, self._device, _BOUND_MEMORY.setdefault(bind, {})
        inputs = [
            (name, resident.locate, resident.dtype, resident.row_shape)
            for name, resident in zip(names, self._residents, strict=False)
        ]
        for first, rows in self._windows():
            for name, locate, dtype, row_shape in inputs:
                owner, pointer = locate(first, rows)
                bind_input(name, device, dtype, (rows, *row_shape), pointer)
                kept[name] = owner
            yield rows

    def _device_name(self) -> str:
        return str(self._place).removesuffix(":0")

    def __repr__(self) -> str:
        options = f"batch_size={self.batch_size!r}, device={self._device_name()!r}"
        return f"{type(self).__name__}(..., ..., {options})"

    def __getstate__(self) -> dict[str, Any]:
        shared = ("X_np", "y_np", "w_np", "desc", "batch_size", "random_iter")
        self._check()
        return {
            **{name: portable(getattr(self, name)) for name in shared},
            "device": self._device_name(),
            "seed": self._seed,
            "last": self._last,
            "position": (self._passes, self._step),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also takes onnxcustom's state, which ends at `device`."""
        options = {k: v for k, v in state.items() if k in ("batch_size", "device", "seed", "last")}
        arrays = state["X_np"], state["y_np"], state["w_np"]
        OrtDataLoader.__init__(self, *arrays, random_iter=False, **options)
        self.random_iter = state["random_iter"]
        self._passes, self._step = state.get("position", (0, 0))


def _named_arrays(features: Any, labels: Any, weights: Any) -> dict[str, Array]:
    arrays = {"X": _dense("X", features), "y": _dense("y", labels)}
    if arrays["y"].ndim == 1:
        arrays["y"] = arrays["y"].reshape(-1, 1)
    if weights is not None:
        weights = _dense("sample_weight", weights)
        if weights.shape[:1] != (weights.size,):
            raise ValueError(
                f"sample_weight must have one number for each row, not shape {weights.shape}"
            )
        arrays["sample_weight"] = weights.reshape(-1)
    return arrays


def _dense(name: str, given: Any) -> Array:
    """As ONNX Runtime reads memory. Copied only if it is not so already."""
    if given is None:
        raise TypeError(f"{name} must be an array, not None")
    array = np.asarray(as_array(name, given))
    return np.require(array, native_order(array.dtype), ["C_CONTIGUOUS", "ALIGNED"])


class _Resident:
    """An array where ONNX Runtime reads it. Each C `OrtValue` of its rows keeps them alive."""

    def __init__(self, name: str, array: Array, target: OrtTarget) -> None:
        view, self._on_host = view_of(array, name), target.device == CPU
        if not target.supports(view.dtype):
            raise TypeError(
                f"{name} is {array.dtype}, which this ONNX Runtime cannot take; convert it to a "
                "numeric dtype with astype()"
            )
        self._view, self._target = view if self._on_host else upload(view, target.device), target
        self.dtype, self.row_shape = view.dtype.numpy, view.shape[1:]
        self._row_bytes = view.row_bytes
        self.whole = self._value(0, view.shape[0])

    def locate(self, first: int, rows: int) -> tuple[object, int]:
        """What keeps these rows alive, and their address."""
        view = self._view
        pointer = view.pointer + first * self._row_bytes
        if self._on_host or pointer % self._target.view_alignment == 0:
            return view.owner, pointer
        aligned = device_view((rows, *self.row_shape), view.dtype, view.device)
        view.device.gpu.copy(aligned.pointer, pointer, aligned.nbytes)
        return aligned.owner, aligned.pointer

    def values(self) -> Callable[[int, int], Any]:
        """The function from a first row and a row count to a C value."""
        # NumPy's own capsules cost a quarter of ours, but it exports only plain, writable numbers.
        plain = self.dtype.kind in "iuf" and self.dtype.isbuiltin == 1
        if not (self._on_host and self._view.writable and plain):
            return self._value
        array: Any = self._view.owner
        take_over = type(self.whole).from_dlpack
        return lambda first, rows: take_over(array[first : first + rows].__dlpack__())

    def _value(self, first: int, rows: int) -> Any:
        owner, pointer = self.locate(first, rows)
        shape, view = (rows, *self.row_shape), self._view
        return self._target.c_value(Buffer(owner, pointer, shape, view.dtype, view.device))
