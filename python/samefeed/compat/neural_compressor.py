"""Drop-ins for `neural_compressor.tensorflow.utils.data`. They need no TensorFlow.

docs/moving-over.md lists the differences.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from samefeed._errors import one_of, whole_number
from samefeed._extras import is_instance
from samefeed._feed import Feed
from samefeed._fields import Field, Integers
from samefeed._orders.ranks import resolve_shard
from samefeed._pickling import public
from samefeed._sources import Random
from samefeed.compat._dummy_datasets import Dummy, DummyDataset, DummyDatasetV2

__all__ = [
    "BaseDataLoader",
    "BatchSampler",
    "DummyDataset",
    "DummyDatasetV2",
    "IndexFetcher",
    "IterableFetcher",
    "IterableSampler",
    "SequentialSampler",
    "default_collate",
]

Collate = Callable[[Any], Any]
_LAST_BATCH = ("rollover", "discard")


class _InstanceOfOriginal:
    """Makes `isinstance` take a loader for Neural Compressor's own, without importing that.

    `quantize_model` retries at a model's fixed batch size only for its own `BaseDataLoader`.
    """

    # `isinstance` reads this after the real type has failed, by when the original is imported.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        module = sys.modules.get("neural_compressor.tensorflow.utils.data")
        original = getattr(module, "BaseDataLoader", object)
        kind: Any = type(self)
        return type(self) if original in kind.__mro__ else _common_subclass(kind, original)

    def __reduce__(self) -> tuple[Any, ...]:
        """The default refuses an object whose `__class__` is not its type."""
        kind = vars(type(self)).get("_stands_for", type(self))
        return object.__new__, (kind,), getattr(self, "__getstate__", self.__dict__.copy)()


@cache
def _common_subclass(kind: type, original: type) -> type:
    """Of `kind` too, so that `self.__class__` keeps its name and its behaviour."""
    members = {"__module__": kind.__module__, "_stands_for": kind}
    return type(kind.__name__, (kind, original), members)


@public
class BaseDataLoader(_InstanceOfOriginal):
    """Batches of any dataset.

    Args:
        dataset: Anything with `__getitem__` or `__iter__`.
        batch_size: The samples in a batch.
        last_batch: "rollover" keeps a short last batch, and "discard" drops it.
        collate_fn: Makes a batch of a list of samples; `default_collate` by default.
        sampler: The indices to read, one by one.
        batch_sampler: The indices to read, as a list for each batch.
        num_workers: Accepted, with no effect.
        pin_memory: Accepted, with no effect.
        shuffle: Whether each pass has a new order.
        seed: The seed of those orders.
        distributed: Whether this process takes only its share, under Horovod or torchrun.

    Example:
        >>> images, labels = next(iter(sf.BaseDataLoader(sf.DummyDataset((100, 8, 8)), 10)))
    """

    _seed = _shuffles = 0  # here, for subclasses that set the arguments without this __init__

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        last_batch: str = "rollover",
        collate_fn: Collate | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        shuffle: bool = False,
        distributed: bool = False,
        *,
        seed: int = 0,
    ) -> None:
        _check_order(dataset, shuffle, sampler, batch_sampler)
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.last_batch = one_of("last_batch", last_batch, _LAST_BATCH)
        self.collate_fn = default_collate if collate_fn is None else collate_fn
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.num_workers, self.pin_memory = num_workers, pin_memory
        self.shuffle, self.distributed = shuffle, distributed
        self._seed = whole_number("the seed", seed, bits=64)

    @cached_property
    def _read_ahead(self) -> deque[Any]:
        """What `len` had to take from a generator. Stored pickles hold it under this name."""
        return deque()

    @property
    def drop_last(self) -> bool:
        """Whether `last_batch` leaves a short batch out."""
        return _drops(self.last_batch)

    @drop_last.setter
    def drop_last(self, drop: bool) -> None:
        self.last_batch = "discard" if drop else "rollover"

    @property
    def dataloader(self) -> "BaseDataLoader":
        """The loader itself."""
        return self

    def batch(self, batch_size: int, last_batch: str | None = None) -> None:
        """Changes the `batch_size` of later passes, and `last_batch` if it is given."""
        batch_size = whole_number("batch_size", batch_size, 1)
        if last_batch is not None:
            self.last_batch = one_of("last_batch", last_batch, _LAST_BATCH)
        self.batch_size = batch_size

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)  # type: ignore[arg-type]
        if self.sampler is not None:
            return len(BatchSampler(self.sampler, self.batch_size, self.drop_last))
        samples = range(self._count_samples())[_shard_slice(self.distributed)]
        return _batch_count(len(samples), self.batch_size, self.drop_last)

    def _count_samples(self) -> int:
        if (known := _length(self.dataset)) is not None:
            return known
        samples = iter(self.dataset)
        if samples is not iter(self.dataset):
            return sum(1 for _ in samples)
        self._read_ahead.extend(samples)  # they cannot be read twice
        return len(self._read_ahead)

    def __bool__(self) -> bool:
        """True if only reading the data could tell."""
        parts = self.batch_sampler, self.sampler, self.dataset
        counted = next((part for part in parts if part is not None), None)
        return _length(counted) is None or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return self._generate_dataloader(
            self.dataset,
            batch_size=self.batch_size,
            last_batch=self.last_batch,
            collate_fn=self.collate_fn,
            sampler=self.sampler,
            batch_sampler=self.batch_sampler,
            num_workers=self.num_workers,
            pin_memory=self.pin_memory,
            shuffle=self.shuffle,
            distributed=self.distributed,
        )

    def _generate_dataloader(
        self,
        dataset: Any,
        batch_size: int,
        last_batch: str,
        collate_fn: Collate,
        sampler: Iterable[Any] | None,
        batch_sampler: Iterable[Any] | None,
        num_workers: int,
        pin_memory: bool,
        shuffle: bool,
        distributed: bool,
    ) -> Iterator[Any]:
        """One pass. The original tells subclasses to override this, so it keeps its signature."""
        _check_order(dataset, shuffle, sampler, batch_sampler)
        drop_last = _drops(last_batch)
        if batch_sampler is None and sampler is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        key = self._next_shuffle() if shuffle and _has_indices(dataset) else None

        if isinstance(dataset, Dummy) and collate_fn is default_collate:
            # A subclass may have its own idea of an item.
            plain = type(dataset) in (DummyDataset, DummyDatasetV2) and not dataset._hooked
            if plain and batch_sampler is None:
                select = partial(_select, key, _shard_slice(distributed))
                yield from dataset._batches(select, batch_size, drop_last)
                return
            if not dataset._stackable:
                raise ValueError(
                    "a sampler, a filter or a subclass makes samples one by one, and those of "
                    "to='dlpack' or 'ort' cannot be stacked; use another `to`, or a collate_fn"
                )

        if _has_indices(dataset):
            if batch_sampler is None:
                rows = _select(key, _shard_slice(distributed), Random({}, len(dataset)))
                feed = Feed(rows, batch_size, last="drop" if drop_last else "short")
                batch_sampler = (feed.rows(step).tolist() for step in range(len(feed)))
            fetch = IndexFetcher(dataset, collate_fn, drop_last, distributed)
            yield from map(fetch, batch_sampler)
        elif hasattr(dataset, "__iter__"):
            samples = chain(_drained(self._read_ahead), dataset)
            take = IterableFetcher(samples, collate_fn, drop_last, distributed)
            # The fetcher's StopIteration ends the map.
            yield from map(take, BatchSampler(IterableSampler(dataset), batch_size))
        else:
            raise ValueError(
                f"a dataset needs __getitem__ or __iter__; a {type(dataset).__name__} has neither"
            )

    def _next_shuffle(self) -> int:
        """A seed for this pass's order. A sum of seed and pass would collide with other seeds'."""
        seeds = Random({"shuffle": Field((), "uint64", Integers(0, 2**64 - 1))})
        self._shuffles += 1
        return int(Feed(seeds, seed=self._seed)[self._shuffles - 1]["shuffle"][0])


def _select(shuffle_seed: int | None, shard: slice, table: Random) -> Random:
    return (table if shuffle_seed is None else table.split(1, shuffle_seed)[0])[shard]


def _drops(last_batch: str) -> bool:
    return one_of("last_batch", last_batch, _LAST_BATCH) == "discard"


def _has_indices(dataset: Any) -> bool:
    # torch's iterable datasets inherit a __getitem__ that only raises.
    streams = is_instance(dataset, "torch.utils.data", "IterableDataset")
    return hasattr(dataset, "__getitem__") and not streams


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except TypeError:
        return None


def _drained(samples: deque[Any]) -> Iterator[Any]:
    while samples:
        yield samples.popleft()


def _check_order(dataset: Any, shuffle: bool, sampler: Any, batch_sampler: Any) -> None:
    samplers = {"sampler": sampler, "batch_sampler": batch_sampler}
    given = ["shuffle"] * bool(shuffle) + [name for name, s in samplers.items() if s is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each set the order; give only one of them")
    already_random = given == ["shuffle"] and isinstance(dataset, DummyDatasetV2)
    if given and not _has_indices(dataset) and not already_random:
        raise ValueError(
            f"{given[0]} needs a dataset with __getitem__, and a {type(dataset).__name__} is only "
            "iterated; leave it out, or pass list(dataset)"
        )


class IterableSampler:
    """Yields `None` without end, since an iterable `dataset` has no indices.

    Example:
        >>> next(iter(BatchSampler(IterableSampler([]), 2)))
        [None, None]
    """

    def __init__(self, dataset: Any) -> None:
        self.whole_dataset = dataset

    def __iter__(self) -> Iterator[None]:
        return repeat(None)

    def __len__(self) -> int:
        return len(self.whole_dataset)


class SequentialSampler:
    """Yields the indices of `dataset` in order; if `distributed`, only this process's share.

    Example:
        >>> list(SequentialSampler("abc", False))
        [0, 1, 2]
    """

    def __init__(self, dataset: Any, distributed: bool) -> None:
        self.whole_dataset, self.distributed = dataset, distributed

    def _indices(self) -> range:
        return range(len(self.whole_dataset))[_shard_slice(self.distributed)]

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def __len__(self) -> int:
        return len(self._indices())


class BatchSampler:
    """Yields `sampler`'s indices in lists of `batch_size`; a short last one unless `drop_last`.

    Example:
        >>> list(BatchSampler(range(3), 2, drop_last=False))
        [[0, 1], [2]]
    """

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool = True) -> None:
        if not isinstance(drop_last, bool):
            raise ValueError(f"drop_last must be True or False, not {drop_last!r}")
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = whole_number("batch_size", batch_size, 1)

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        while batch := list(islice(indices, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return _batch_count(len(self.sampler), self.batch_size, self.drop_last)


class IndexFetcher:
    """A call gives `collate_fn` the `dataset[i]` of each index.

    `drop_last` and `distributed` are unused.

    Example:
        >>> IndexFetcher([5, 6, 7], tuple, False, False)([2, 0])
        (7, 5)
    """

    def __init__(
        self, dataset: Any, collate_fn: Collate, drop_last: bool, distributed: bool
    ) -> None:
        self.dataset, self.collate_fn, self.drop_last = dataset, collate_fn, drop_last

    def __call__(self, batched_indices: Iterable[Any]) -> Any:
        return self.collate_fn([self.dataset[index] for index in batched_indices])


class IterableFetcher:
    """A call gives `collate_fn` a sample of `dataset` for each index, or raises `StopIteration`.

    `drop_last` drops a short last batch, and `distributed` takes only this process's share.

    Example:
        >>> IterableFetcher([5, 6, 7], tuple, False, False)([None, None])
        (5, 6)
    """

    def __init__(
        self, dataset: Any, collate_fn: Collate, drop_last: bool, distributed: bool
    ) -> None:
        self.dataset, self.collate_fn, self.drop_last = dataset, collate_fn, drop_last
        shard = _shard_slice(distributed)
        self._samples = islice(dataset, shard.start, None, shard.step)

    def __call__(self, batched_indices: Sequence[Any]) -> Any:
        samples = list(islice(self._samples, len(batched_indices)))
        if not samples or (self.drop_last and len(samples) < len(batched_indices)):
            raise StopIteration
        return self.collate_fn(samples)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stacks the samples of `batch`: dicts by key, and tuples and lists by position.

    Scalars, strings, TensorFlow's tensors and ragged arrays come back as they were given.

    Example:
        >>> default_collate([np.ones(3), np.ones(3)]).shape
        (2, 3)
    """
    first = batch[0]
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if isinstance(first, Sequence) and not isinstance(first, str | bytes | bytearray):
        return [default_collate(column) for column in zip(*batch, strict=False)]
    if isinstance(first, np.ndarray):
        try:
            return np.stack(batch)
        except (TypeError, ValueError):
            return batch
    for framework, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if all(is_instance(each, framework, name) and each.shape == first.shape for each in batch):
            return sys.modules[framework].stack(list(batch))
    return batch


def _shard_slice(distributed: bool) -> slice:
    """This process's samples: every `world`-th one from its rank on, with no padding."""
    if not distributed:
        return slice(0, None, 1)
    rank, world = _horovod_shard() or resolve_shard("auto")
    if world < 2:
        raise OSError(
            "distributed=True needs at least two processes, and found one; call hvd.init() under "
            "horovodrun, set RANK and WORLD_SIZE as torchrun does, or pass distributed=False"
        )
    return slice(rank, None, world)


def _horovod_shard() -> tuple[int, int] | None:
    for name in ("horovod.tensorflow", "horovod.torch"):
        if (horovod := sys.modules.get(name)) and horovod.is_initialized():
            return horovod.rank(), horovod.size()
    return None


def _batch_count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)
