"""An endless table whose rows a Python function works out on the host."""

from collections.abc import Callable, Mapping

import numpy as np

from samefeed import _core
from samefeed._device import CPU, Device
from samefeed._dtypes import STRING, Array
from samefeed._sources.base import Name, Part, Slot, Source, Spec, Work
from samefeed._sources.columns import IN_ORDER, copy_plan, gather_plan
from samefeed._sources.random import Random
from samefeed._sources.subset import Subset
from samefeed._sources.transfer import StagedPart
from samefeed._targets import View, view_of

Compute = Callable[[Array], Mapping[str, Array]]
_ONE_ROW: Slot = (0, 1, 0, 0)


class Computed(Source):
    """`compute` turns a batch's row numbers into its tensors. `others` has the remaining fields."""

    def __init__(self, specs: Mapping[str, Spec], compute: Compute, others: Random) -> None:
        self._specs = dict([*specs.items(), *others._specs.items()])
        self._compute, self._others, self._subset = compute, others, Subset(None)

    def _parts(self, specs: Mapping[Name, Spec], order: _core.Order, device: Device) -> list[Part]:
        random = {name: spec for name, spec in specs.items() if name in self._others._specs}
        computed = {name: spec for name, spec in specs.items() if name not in random}
        strings = {name: spec for name, spec in computed.items() if spec.dtype == STRING}
        numbers = {name: spec for name, spec in computed.items() if name not in strings}
        parts = [
            _ComputedPart(numbers, self._compute, order, device),
            _ComputedStrings(strings, self._compute, order, device),
            *self._others._parts(random, order, device),
        ]
        return [part for part in parts if part.names]

    def _stream_ends(self) -> tuple[int, int]:
        return self._others._stream_ends()


class _ComputedPart(Part):
    """Never read ahead: a background thread would compete with the model that is being timed."""

    def __init__(
        self, specs: Mapping[Name, Spec], compute: Compute, order: _core.Order, device: Device
    ) -> None:
        super().__init__(list(specs), gather_plan([], order, CPU))
        self._specs, self._compute, self._order, self._device = specs, compute, order, device

    def _views(self, slot: Slot) -> dict[Name, View]:
        """Each tensor as one row, so that those with and without a batch axis share a plan."""
        arrays, views = self._compute(self._order.rows(slot)), {}
        for name, spec in self._specs.items():
            view, wanted = view_of(arrays[str(name)], f"field {name!r}"), spec.batch_shape(slot[1])
            if view.shape != wanted:
                raise ValueError(
                    f"field {name!r} has shape {list(view.shape)} at step {slot[2]}, not "
                    f"{list(wanted)}; use last='drop' or last='wrap' to avoid a short batch"
                )
            views[name] = view.as_row()
        return views

    def load(self, slot: Slot) -> Work:
        views = self._views(slot)
        plan = copy_plan(views.values(), IN_ORDER, CPU)
        stored = {name: Spec(view.shape[1:], view.dtype) for name, view in views.items()}
        return StagedPart(Part(self.names, plan), stored, self._specs, self._device).load(_ONE_ROW)

    def write(self, slot: Slot, pointers: list[int]) -> None:
        columns = [(view, self._specs[name].dtype) for name, view in self._views(slot).items()]
        gather_plan(columns, IN_ORDER, CPU).run(_ONE_ROW, pointers, 0)

    def array_maker(self, specs: Mapping[Name, Spec]) -> Callable[[Slot], dict[Name, Array]]:
        return self._make_arrays

    def _make_arrays(self, slot: Slot) -> dict[Name, Array]:
        arrays = {name: spec.empty(slot[1]) for name, spec in self._specs.items()}
        self.write(slot, [array.ctypes.data for array in arrays.values()])
        return arrays


class _ComputedStrings(_ComputedPart):
    """Python objects, which no native plan may copy."""

    def _make_arrays(self, slot: Slot) -> dict[Name, Array]:
        views = self._views(slot)
        return {name: np.array(view.owner, object, order="C") for name, view in views.items()}
