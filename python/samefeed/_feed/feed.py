"""`Feed`: a source, an order and a target, joined."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from samefeed._errors import whole_number
from samefeed._extras import require
from samefeed._feed import binding, capture, polygraphy
from samefeed._feed.pipeline import Pipeline
from samefeed._fields import Values
from samefeed._ops import Op
from samefeed._orders.base import Order
from samefeed._orders.callers import starting_iterator
from samefeed._orders.loops import Loops
from samefeed._orders.orders import OrderName
from samefeed._orders.progress import Progress
from samefeed._orders.ranks import resolve_shard
from samefeed._orders.schedule import Last, Schedule
from samefeed._orders.workers import register_as_iterable
from samefeed._pickling import public
from samefeed._sources import Random, Source
from samefeed._targets import make_target

if TYPE_CHECKING:
    from torch.utils.data import IterableDataset

    from samefeed._feed.loader import FeedLoader
    from samefeed._models import ModelLike

    _Dataset = IterableDataset[Any]  # at run time, by `Feed.__class__`
else:
    _Dataset = object

To = Literal["numpy", "torch", "cupy", "jax", "ort", "dlpack"]


class _NoDataset:
    """Accelerate's `skip_first_batches` starts by reading `dataset`."""

    def __get__(self, feed: object, kind: type) -> Any:
        if feed is None:
            return self
        raise AttributeError(
            "a Feed has no 'dataset', since it is not a torch DataLoader; feed.loader() is one"
        )


@public
class Feed(_Dataset):
    """Batches of a source's rows, each a pure function of the seed, the epoch and the step.

    A `for` loop runs one epoch, and `feed.batch(step, epoch)` makes any batch directly. Give a
    training framework `feed.loader()`. A batch is the caller's: no later call changes it. A feed
    pickles, with its position and its resolved shard.

        source = sf.Arrays({"x": np.zeros((1000, 8), "float32"), "y": np.arange(1000)})
        feed = sf.Feed(source, 64, order="shuffle", structure=("x", "y"))
        for epoch in range(3):
            for x, y in feed:  # a new order each epoch
                assert len(x) == len(y) <= 64

    Args:
        source: The rows: `Random(fields)`, `Arrays(arrays)`, `open(path)`, or made of those.
        batch_size: Rows in a batch, on each rank.
        order: "sequential"; "shuffle"; "windows", for consecutive rows from random starts;
            "blocks" or `Blocks(rows, span)`, a shuffle that suits data on disk; "chunks", in
            which each rank also decodes only its share of a file; `Weighted(weights)`; or
            `Buckets(field)`, for batches of like length.
        last: What becomes of rows that do not fill a batch: "short" gives a smaller one, "drop"
            leaves them out, and "wrap" fills it from the start of the epoch.
        seed: Determines random values and the order.
        steps: Caps an epoch. An endless source has no epochs, and no `len`, without it; with it,
            each epoch goes on where the last ended.
        shard: This process's `(rank, world)`, or "auto" to take them from torch.distributed or
            from RANK and WORLD_SIZE. With None the feed has every row, and its loader is "auto".
        device: "cpu", "cuda", "cuda:1" or a framework's device. It never falls back to the CPU.
        to: Whose tensors a batch is made of: "numpy", "torch", "cupy", "jax", "ort" (ONNX
            Runtime's `OrtValue`) or "dlpack".
        copy: False allows a batch of consecutive rows to be a view of the source. Otherwise
            changing a batch never changes the source.
        ops: `{name: op}`, applied as rows are copied into the batch: `Image`, or `Pad` or `Pack`
            for a `Ragged`.
        dtypes: `{name: dtype}`, converted as the batch is made, by the rules in docs/stream.md.
            Stored data is not checked: what the dtype cannot hold wraps, saturates or becomes
            infinite, silently. A `Random` field whose range does not fit (for `Normal`, one `std`
            each way) is refused.
        transform: Called on each batch, last. Wrap a random one in `seeded`.
        structure: Field names in nested tuples, lists and dicts, such as `("x", "y")`. Fields
            that it leaves out are not made. By default a batch is arranged as the source is.
        stream: The CUDA stream to work on: a handle, a torch or CuPy stream, or an object with
            `__cuda_stream__`. A pickle leaves it out.
        split_workers: Whether the workers of a torch DataLoader divide the steps among them. With
            None they do, except inside a transform, and a feed that was built in a worker warns.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int = 1,
        *,
        order: OrderName | Order = "sequential",
        last: Last = "short",
        seed: int = 0,
        steps: int | None = None,
        shard: tuple[int, int] | Literal["auto"] | None = None,
        device: Any = "cpu",
        to: To = "numpy",
        copy: bool = True,
        ops: Mapping[Any, Op] | None = None,
        dtypes: Mapping[Any, Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        structure: Any = None,
        stream: Any = None,
        split_workers: bool | None = None,
    ) -> None:
        if not isinstance(source, Source):
            raise TypeError(
                f"source must be Random(fields), Arrays or open(), not a {type(source).__name__}; "
                "use sf.Arrays((x, y)) for arrays or tensors, and sf.open(path) for a file"
            )
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a batch, not {transform!r:.80}")
        schedule = Schedule(source, batch_size, order, last, seed, steps, resolve_shard(shard))
        loops = Loops(Progress(schedule), split_workers, shard)
        target = partial(make_target, to, device, stream)
        self._pipeline = Pipeline(
            schedule, loops, target, bool(copy), ops, dtypes or {}, transform, structure
        )

    @classmethod
    def for_model(
        cls,
        model: "ModelLike",
        batch_size: int = 1,
        *,
        dims: Mapping[str, int | Values] | None = None,
        values: Mapping[str, Values] | None = None,
        shapes: Mapping[str, Any] | None = None,
        **feed_options: Any,
    ) -> "Feed":
        """Random inputs that a model accepts. A sequence is a list of tensors.

            feed = sf.Feed.for_model("bert.onnx", 8, dims={"sequence_length": 128})

        Args:
            model: An ONNX model (a path, bytes, a `ModelProto` or a session), or a torch
                `ExportedProgram` or the path of a .pt2 file, which must be one that you trust.
            batch_size: The size of the model's batch dimension.
            dims: Sizes of named dimensions.
            values: The values of single inputs, in place of those worked out.
            shapes: Whole shapes of single inputs, batch axis included.
            feed_options: Any of `Feed`'s, such as `device` and `seed`.
        """
        from samefeed._inputs.sequences import as_inputs
        from samefeed._models import describe
        from samefeed._text import user_path

        found = describe(model, batch_size, dims, values, shapes)
        if found.sequences and feed_options.get("structure") is None:
            feed_options["structure"] = as_inputs(found.fields, found.sequences)
        feed = cls(Random(found.fields), found.batch_size, **feed_options)
        if isinstance(model, str | os.PathLike):
            feed._pipeline.model_path = os.path.abspath(user_path(model))
        return feed

    @property
    def source(self) -> Source:
        """The source that the feed was built on."""
        return self._pipeline.source

    @property
    def batch_size(self) -> int:
        """The rows in a full batch, on each rank."""
        return self._pipeline.schedule.batch_size

    @property
    def shard(self) -> tuple[int, int]:
        """This feed's `(rank, world)`, with "auto" resolved; `(0, 1)` if it has every row."""
        self._pipeline.find_ranks()
        return self._pipeline.schedule.shard

    @property
    def epoch(self) -> int:
        """The epoch that the next loop runs."""
        return self._pipeline.progress.start.epoch

    def set_epoch(self, epoch: int) -> None:
        """Jumps to that epoch, in the feed and in its loaders. Epochs advance without it.

            feed = sf.Feed(sf.Arrays(np.arange(1000)), 64, order="shuffle")
            feed.set_epoch(3)

        Args:
            epoch: The one that the next loop runs, counting from 0.
        """
        self._pipeline.find_ranks()
        self._pipeline.loops.set_epoch(epoch)
        for dataset in self._pipeline.loaders:
            dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far loops have come, for a checkpoint.

            feed = sf.Feed(sf.Arrays(np.arange(1000)), 64, order="shuffle")
            for batch in feed:
                state = feed.state_dict()

        Returns:
            Plain JSON, which `load_state_dict` takes.
        """
        return self._pipeline.loops.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes: loops start at that state, until its epoch ends. So does a loader's next pass.

            feed = sf.Feed(sf.Arrays(np.arange(1000)), 64, order="shuffle")
            next(iter(feed))
            resumed = sf.Feed(feed.source, 64, order="shuffle")
            resumed.load_state_dict(feed.state_dict())

        Args:
            state: From `state_dict()` of a feed with the same seed, order and rows.
        """
        self._pipeline.find_ranks()
        self._pipeline.loops.load(state)
        for dataset in self._pipeline.loaders if "worker" not in state else ():
            dataset.passes.load(state)

    def loader(self, num_workers: int = 0, **options: Any) -> "FeedLoader":
        """A `torch.utils.data.DataLoader` of this feed's batches, for a training framework.

        Each pass is a new epoch, unless `set_epoch` says which. It takes its shard when it runs,
        as "auto" if the feed has none. Its `state_dict()` counts the batches that the loop has
        received, however far workers have read ahead. NumPy arrays come out as tensors. It also has
        `load_state_dict`, `set_epoch` and `epoch`; see docs/frameworks.md.

            feed = sf.Feed(sf.Arrays(np.arange(1000)), 64, order="shuffle")
            loader = feed.loader(num_workers=2)
            for batch in loader:
                state = loader.state_dict()

        Args:
            num_workers: Processes that make batches, which helps with a slow `transform`. A feed
                on a GPU takes none.
            options: Others of a DataLoader, such as `pin_memory` and `persistent_workers`, but
                none that batches or orders the rows. `collate_fn` is called on each batch.
        """
        require("torch")
        from samefeed._feed.loader import make_loader

        return make_loader(self, num_workers, options)

    def batch(self, step: int, epoch: int = 0, out: Mapping[Any, Any] | None = None) -> Any:
        """The batch of any step, whatever loops have done. Safe from any thread.

            feed = sf.Feed(sf.Random({"x": sf.Field((4,))}), 8)
            feed.batch(1_000_000, out={"x": np.empty((8, 4), "float32")})

        Args:
            step: Within the epoch. A negative one counts from its end.
            epoch: Counts from 0. `feed[step]` is a batch of epoch 0.
            out: Tensors to fill in place, by field name. All are checked before any is written.
                Other fields get new ones.
        """
        pipeline = self._pipeline
        slot = pipeline.slot(step, epoch)
        return pipeline.make(slot) if out is None else pipeline.make_into(slot, out)

    def __getitem__(self, step: int) -> Any:
        pipeline = self._pipeline
        slot = pipeline.slot(step)  # first, since it may find the other ranks
        return pipeline.make(slot)

    def rows(self, step: int, epoch: int = 0) -> NDArray[np.integer[Any]]:
        """That batch's row numbers, in the whole source from which any subset was taken.

            feed = sf.Feed(sf.Arrays(np.arange(1000)), 64, order="shuffle")
            assert (feed.rows(5) == feed[5]).all()

        Args:
            step: Within the epoch. A negative one counts from its end.
            epoch: Counts from 0.
        """
        slot = self._pipeline.slot(step, epoch)
        return self._pipeline.schedule.row_numbers(slot)

    def __len__(self) -> int:
        if (length := self._pipeline.length) is None:
            raise TypeError("an endless feed has no length; give it `steps`")
        return length

    def __bool__(self) -> bool:
        return self._pipeline.length != 0

    def __iter__(self) -> Iterator[Any]:
        self._pipeline.find_ranks()
        return self._pipeline.loops.run(self._pipeline.make_all)

    def bind(self, session: Any, start: int = 0) -> Iterator[Any]:
        """Loops like `for`, but yields an `IOBinding` that is ready for `run_with_iobinding`.

        Only the session's inputs are made, and outputs stay on the feed's device. The host does not
        wait for a batch that is made on the session's `user_compute_stream`.

            session = onnxruntime.InferenceSession("model.onnx")
            for binding in sf.Feed.for_model(session, 8, steps=10, to="ort").bind(session):
                session.run_with_iobinding(binding)

        Args:
            session: An ONNX Runtime session on the feed's device.
            start: How many of the loop's first steps to skip.
        """
        pipeline = self._pipeline
        pipeline.find_ranks()
        return pipeline.loops.run(binding.binder(session, pipeline), whole_number("start", start))

    def capture(self, out: Mapping[Any, Any], *, stream: Any = None) -> None:
        """Records a fill of `out` into the CUDA graph that is being captured.

        The first replay gives the batch that a loop would start with, and each later one the next,
        across epochs.

            feed = sf.Feed(sf.Random({"x": sf.Field((4,))}), 8, device="cuda", to="torch")
            inputs, graph = feed[0], torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                feed.capture(inputs)
            graph.replay()

        Args:
            out: A tensor on the feed's GPU for every field, by name.
            stream: The stream being captured. By default it is the feed's own, or the current one
                of torch or CuPy if `out` holds their tensors.
        """
        self._pipeline.find_ranks()
        capture.record(self._pipeline, out, stream)

    def _note_workers(self) -> None:
        if (iterator := starting_iterator()) is not None:
            self._pipeline.find_ranks()
            self._pipeline.loops.note_workers(iterator)

    def __getstate__(self) -> dict[str, Any]:
        self._note_workers()  # which get a pickle, if they are spawned
        return {
            "source": self._pipeline.source,
            "options": self._pipeline.options(),
            "progress": self._pipeline.progress.stored(),
            "loops": self._pipeline.loops.stored(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Feed.__init__(self, state["source"], **state["options"])
        self._pipeline.progress.restore(*state["progress"])
        self._pipeline.loops.restore(state.get("loops", {}))
        self._pipeline.note_shard()

    def __repr__(self) -> str:
        options = self._pipeline.options() | {"epoch": self.epoch}
        keys = "batch_size", "order", "seed", "shard", "epoch", "device", "to"
        listed = ", ".join(f"{key}={options[key]!r}" for key in keys)
        return f"Feed({self.source!r}, {listed})"

    if not TYPE_CHECKING:
        dataset = _NoDataset()
        input_metadata = polygraphy.Adoption()

    # isinstance reads this. A torch DataLoader asks whether the feed is an IterableDataset when it
    # is built and at each pass, and Keras whether it is one of its own. At that moment the
    # framework is sure to be imported, and samefeed never imports one unasked.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        register_as_iterable(Feed)
        self._note_workers()
        if "keras" not in sys.modules:
            return type(self)
        from samefeed._feed import keras

        return keras.class_of(self)
