"""A feed as the rest of the package sees it: a schedule, a batcher, and the state of its loops."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, repeat, tee
from typing import Any
from weakref import WeakSet

from samefeed._device import CPU, Device
from samefeed._dtypes import STRING, means_string, resolve
from samefeed._errors import byte_count, unknown_name, whole_number
from samefeed._feed.batcher import Batch, Batcher
from samefeed._feed.seeded import Context, Seeded
from samefeed._feed.structure import finisher, names_in
from samefeed._machine import host_memory
from samefeed._ops import Op, with_ops
from samefeed._orders.loops import Loops
from samefeed._orders.ranks import WHOLE, process_group_shard
from samefeed._orders.schedule import Schedule, new_slot
from samefeed._sources import Name, Slot, Spec, storage_of
from samefeed._sources.reader import Specs
from samefeed._sources.storage import Storage
from samefeed._targets import Target


class Pipeline:
    """The arguments are `Feed`'s."""

    make: Callable[[Slot], Any]  # the finished batch, with no call between if nothing finishes it
    model_path: str | None = None  # of `for_model`, so that an export spares the model's files
    hand_over: Callable[[Iterator[Any]], Iterator[Any]] | None = None  # set by Polygraphy

    def __init__(
        self,
        schedule: Schedule,
        loops: Loops,
        make_target: Callable[[], Target],
        copy: bool,
        ops: Mapping[Any, Op] | None,
        dtypes: Mapping[Any, Any],
        transform: Callable[[Any], Any] | None,
        structure: Any,
    ) -> None:
        self.source, self.loops, self.progress = schedule.source, loops, loops.progress
        self.loaders: WeakSet[Any] = WeakSet()
        self.storage = with_ops(storage_of(self.source), ops, schedule.max_rows)
        self.ops = dict(ops or {})
        self.all_specs = _converted_specs(self.storage, dtypes)  # also those that are left out
        self.copy, self.transform = copy, transform
        self.structure = self.storage.structure if structure is None else structure
        self.specs = _named_specs(self.all_specs, self.structure)
        self.target = make_target()
        self.device = self.target.device
        # No batch need come near the shapes that the longest of some ragged rows would give.
        sure = {name: spec for name, spec in self.specs.items() if not (spec.varying and ops)}
        _check_memory(sure, schedule.max_rows, self.device)
        stored = storage_of(self.source).specs
        schedule.warn_if_thrashing([name for name in self.specs if name in stored])
        self._seeded = transform if isinstance(transform, Seeded) else None
        self._finish = finisher(self.structure, None if self._seeded else transform)
        self._use(schedule)

    def _use(self, schedule: Schedule) -> None:
        self.batcher = Batcher(self.storage, self.specs, schedule.native, self.target, self.copy)
        self.schedule, self._even_steps = schedule, schedule.even_steps(schedule.start_of(0))
        self._step_limit = 2**64 if schedule.length is None else schedule.length
        self.make = self._finished(self.batcher.make)
        self.make_into = self._finished(self.batcher.make_into)
        self.note_shard()

    def note_shard(self) -> None:
        self._seeks_ranks = self.loops.shard == "auto" and self.schedule.shard == WHOLE

    def find_ranks(self) -> None:
        """Lightning and others start their processes after the feed is built."""
        if self._seeks_ranks and (shard := process_group_shard() or WHOLE) != WHOLE:
            self._use(self.schedule.on_shard(shard))
            self.progress.reschedule(self.schedule)

    def on_shard(self, shard: tuple[int, int]) -> "Pipeline":
        """A twin that makes another rank's batches. It is not for loops."""
        twin = copy.copy(self)
        twin._use(self.schedule.on_shard(shard))
        return twin

    @property
    def length(self) -> int | None:
        """The steps in an epoch; None if it never ends."""
        self.find_ranks()
        return self.schedule.length

    def slot(self, step: int, epoch: int = 0) -> Slot:
        if self._seeks_ranks:
            self.find_ranks()
        schedule = self.schedule
        if epoch == 0 and type(step) is int and 0 <= step < self._even_steps:
            first = step * schedule.advance + schedule.offset  # a call would add a tenth
            return new_slot((first, schedule.batch_size, step, 0, None))
        if type(step) is not int or not 0 <= step < self._step_limit:
            step = self._checked(step)
        return schedule.slot(schedule.start_of(whole_number("the epoch", epoch, bits=63)), step)

    def _checked(self, step: int) -> int:
        step, length = whole_number("the step", step, None), self.schedule.length
        if length is None:
            if step < 0:
                raise IndexError(f"step {step} counts from the end, which this feed does not have")
            return step
        if not -length <= step < length:
            raise IndexError(f"step {step} is outside this feed's {length} steps")
        return step % length

    def _finished(self, make: Callable[..., Batch]) -> Callable[..., Any]:
        """It holds no pipeline, which as part of a cycle would keep its memory after the feed."""
        finish, seeded, schedule = self._finish, self._seeded, self.schedule
        arranged = make if finish is None else lambda slot, *out: finish(make(slot, *out))
        if seeded is None:
            return arranged
        return lambda slot, *out: seeded(arranged(slot, *out), Context(schedule, slot))

    def make_all(self, slots: Iterable[Slot]) -> Iterator[Any]:
        if self._seeded is not None:
            slots, again = tee(slots)
        batches = self.batcher.make_all(slots)
        if self._finish is not None:
            batches = map(self._finish, batches)
        if self._seeded is not None:
            batches = map(self._seeded, batches, map(Context, repeat(self.schedule), again))
        return batches if self.hand_over is None else self.hand_over(batches)

    def options(self) -> dict[str, Any]:
        """`Feed`'s arguments, without `stream`, whose handle means nothing in another process."""
        self.find_ranks()
        schedule, stored = self.schedule, self.storage.specs
        specs = self.all_specs.items()
        return {
            "batch_size": schedule.batch_size,
            "order": schedule.order_option,
            "last": schedule.last,
            "seed": schedule.seed,
            "steps": schedule.steps,
            "shard": schedule.shard,
            "device": str(self.device),
            "to": self.target.name,
            "copy": self.copy,
            "ops": self.ops,
            "dtypes": {n: spec.dtype.name for n, spec in specs if spec.dtype != stored[n].dtype},
            "transform": self.transform,
            "structure": self.structure,
            "split_workers": self.loops.split_workers,
        }


def pipeline_of(feed: Any) -> Pipeline:
    """Of a feed, or of its loader."""
    pipeline: Pipeline = feed.dataset.pipeline if is_loader(feed) else feed._pipeline
    return pipeline


def is_loader(value: object) -> bool:
    """Whether it came from `feed.loader()`. Imports no torch."""
    loader = getattr(sys.modules.get("samefeed._feed.loader"), "FeedLoader", ())
    return issubclass(type(value), loader)


def first_batches(feed: Any) -> Iterator[Any]:
    """Two batches of a feed or its loader, for a framework to look at. They count for nothing."""
    pipeline = pipeline_of(feed)
    schedule = pipeline.schedule
    batches = map(pipeline.make, islice(schedule.slots(schedule.start_of(0), 0, 1), 2))
    return map(feed.collate_fn, batches) if is_loader(feed) else batches


def _converted_specs(storage: Storage, dtypes: Mapping[Any, Any]) -> dict[Name, Spec]:
    if not isinstance(dtypes, Mapping):
        raise TypeError(f"dtypes must map field names to dtypes, not be {dtypes!r:.80}")
    specs, converted = storage.specs, dict(storage.specs)
    for name, dtype in dtypes.items():
        if name not in specs:
            raise unknown_name("field", name, specs)
        if specs[name].dtype == STRING or means_string(dtype):
            raise TypeError(
                f"field {name!r} is {specs[name].dtype.name}, and dtypes= converts neither to nor "
                "from strings; use transform="
            )
        if specs[name].dtype.code is None:
            raise TypeError(f"field {name!r} is {specs[name].dtype.name}, which is only copied")
        converted[name] = replace(specs[name], dtype=resolve(dtype))
        storage.check_conversion(name, converted[name].dtype)
    return converted


def _named_specs(specs: Specs, structure: Any) -> Specs:
    if structure is None:
        return specs
    names = dict.fromkeys(names_in(structure))
    if unknown := [name for name in names if name not in specs]:
        raise unknown_name("field", unknown[0], specs)
    if specs and not names:
        raise ValueError(f"structure={structure!r} names no field")
    return {name: spec for name, spec in specs.items() if name in names}


def _check_memory(specs: Specs, rows: int, device: Device) -> None:
    for place in {device, CPU}:
        sizes = {
            name: spec.batch_bytes(rows)
            for name, spec in specs.items()
            if place == (CPU if spec.host else device)
        }
        memory = host_memory() if place == CPU else place.gpu.total_memory
        if sum(sizes.values()) > memory:
            name = max(sizes, key=sizes.__getitem__)
            raise MemoryError(
                f"a batch needs {byte_count(sum(sizes.values()))}, but {place} has "
                f"{byte_count(memory)} of memory; the largest field is {name!r}, of shape "
                f"{specs[name].batch_shape(rows)}. Use a smaller batch size or shape"
            )
