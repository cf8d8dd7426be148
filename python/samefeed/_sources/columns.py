"""Describes arrays of any layout to the native gather."""

from collections.abc import Iterable
from math import prod

from samefeed import _core
from samefeed._device import Device
from samefeed._dtypes import DType
from samefeed._sources.subset import in_order
from samefeed._targets import View

IN_ORDER = in_order()


def gather_plan(
    columns: Iterable[tuple[View, DType]], order: _core.Order, device: Device
) -> _core.Plan:
    """A plan that writes rows of each view in the dtype beside it. The caller keeps the views."""
    plan = device.plan(order)
    for view, dtype in columns:
        codes = (0, 0) if dtype == view.dtype else (view.dtype.number, dtype.number)
        plan.add_column(
            view.pointer,
            view.strides[0],
            prod(view.shape[1:]),
            _inner_axes(view),
            view.dtype.itemsize,
            _swap_unit(view.dtype) if view.swapped else 0,
            *codes,
        )
    return plan


def copy_plan(views: Iterable[View], order: _core.Order, device: Device) -> _core.Plan:
    """`gather_plan`, with each view's own dtype."""
    return gather_plan(((view, view.dtype) for view in views), order, device)


def _inner_axes(view: View) -> list[tuple[int, int]]:
    """A row's sizes and strides, innermost first and merged where possible. None if it is dense."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(view.shape[:0:-1], view.strides[:0:-1], strict=True):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = (axes[-1][0] * size, axes[-1][1])
        elif size != 1:
            axes.append((size, stride))
    dense = len(axes) == 1 and axes[0][1] == view.dtype.itemsize
    return [] if dense or view.size == 0 else axes


def _swap_unit(dtype: DType) -> int:
    return {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
