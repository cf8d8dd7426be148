"""`sf.bench`, and the run that it shares with the command."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from samefeed._bench.figures import Json
from samefeed._bench.measuring import Bench, ProgressBar, no_progress
from samefeed._bench.options import DEFAULT_STEPS, DEFAULT_WARMUP, Options
from samefeed._bench.plot import check_plot, write_plot
from samefeed._bench.ranks import Failure, Job, Shard
from samefeed._bench.sweep import Sweep, first_failure, measure_points, sweep_report
from samefeed._data_mapping.files import DataPreparation
from samefeed._device import parse_device
from samefeed._errors import warn
from samefeed._feed import Feed
from samefeed._fields import Values
from samefeed._orders.ranks import resolve_shard
from samefeed._pickling import public
from samefeed._text import dims_text, user_path

_Path = str | os.PathLike[str]
_AS_GIVEN = ("provider", "threads", "mode", "generate", "seed", "start", "warmup", "seconds")
_MAPPINGS = ("shapes", "values", "fields", "provider_options", "session_options")
_OF_THE_INPUTS = (
    *("batch_size", "dims", "shapes", "values", "preprocess", "tokenizer"),
    *("data", "fields", "seed", "shard"),
)


class BenchResult:
    """What `bench` measured. docs/benchmarking.md lists the keys of `to_dict()`."""

    def __init__(self, report: Json) -> None:
        self._report = report

    def to_dict(self) -> dict[str, Any]:
        """The object that `samefeed bench --json` prints."""
        return copy.deepcopy(self._report)

    def __repr__(self) -> str:
        lines = [
            f"batch size {point['batch_size']}, "
            + f"{dims_text(point['dims'], point.get('dim_ranges'))}, " * bool(point["dims"])
            + (f"concurrency {point['concurrency']}, " if "concurrency" in point else "")
            + (f"rate {point['rate']['offered']:g}, " if point.get("rate") else "")
            + (
                point.get("error")
                or f"median {point['latency_ms']['p50']:.3g} ms, "
                f"{point['samples_per_second']:,.5g} samples/s"
            )
            for point in self._report.get("points", [self._report])
        ]
        return f"<benchmark in {self._report['mode']} mode: {'; '.join(lines)}>"


@public
def bench(
    model: Any = None,
    feed: Feed | None = None,
    *,
    batch_size: int | Iterable[int] | None = None,
    dims: Mapping[str, int | Iterable[int] | Values] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    values: Mapping[str, Values] | None = None,
    data: _Path | None = None,
    fields: Mapping[str, str | Iterable[str | int]] | None = None,
    preprocess: _Path | None = None,
    tokenizer: _Path | None = None,
    seed: int | None = None,
    shard: tuple[int, int] | None = None,
    start: int = 0,
    warmup: int = DEFAULT_WARMUP,
    steps: int | None = None,
    seconds: float | None = None,
    mode: Literal["latency", "throughput"] = "latency",
    generate: tuple[int, int] | None = None,
    concurrency: int | Iterable[int] | None = None,
    rate: float | Iterable[float] | None = None,
    profile: bool = False,
    cuda_graph: bool = False,
    device: Any = None,
    compare_host: bool = False,
    threads: int | None = None,
    provider: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
    session_options: Mapping[str, Any] | None = None,
    custom_ops: _Path | Iterable[_Path] = (),
    plot: _Path | None = None,
) -> BenchResult:
    """Time a model, with a fresh batch every step. Each flag of `samefeed bench` is a keyword.

        result = sf.bench("model.onnx", batch_size=32, mode="throughput")
        feed = sf.Feed(sf.Random({"x": sf.Field((16,))}), 32, to="torch", structure="x")
        result = sf.bench(torch.nn.Linear(16, 4), feed)
        result.to_dict()["samples_per_second"]

    Args:
        model: An ONNX path, bytes or session, or an `ExportedProgram` or `.pt2` path, whose inputs
            are worked out as by `inspect`. torch may run code from a `.pt2` file, so it must be
            one that you trust. With a feed, also a torch module or any callable. A module gets a
            dict's fields as keywords and a tuple's as arguments, and a callable gets the batch.
            None is a small built-in network.
        feed: The batches, in place of the options from `batch_size` to `shard`. Steps count on
            through its epochs from the first, and it is left as it was.
        batch_size: Samples in a step. Several sizes, here or in `dims`, are swept.
        dims: Sizes of named dimensions. `Integers` or `Choice` draws one each step.
        shapes: Whole shapes of single inputs.
        values: The values of single inputs.
        data: A file or folder of real data, which is fitted to the model.
        fields: The field of `data` that feeds an input, where their names differ; or a table's
            columns to join, as a list, a range "first..last" or a pattern such as "pixel*".
        preprocess: For a folder of pictures, or uint8 NHWC arrays: "imagenet", "unit", "raw", or
            the path of a `preprocessor_config.json`.
        tokenizer: For a .txt file or a column of text: a `tokenizer.json`, or a name on the Hub.
        seed: Of every input; by default 0.
        shard: `(rank, world)`, to run on the batches of that rank.
        start: The number of the first step.
        warmup: Steps to run before timing.
        steps: Steps to time; by default 50.
        seconds: How long to time, in place of `steps`.
        mode: "latency" waits after each step. "throughput" keeps a GPU's queue full.
        generate: `(PROMPT, NEW)`, for an ONNX decoder with a cache. A step is then a prefill of
            `PROMPT` tokens and `NEW` decode steps.
        concurrency: Requests in flight, each in a thread; by default one. Several are swept.
        rate: Requests a second, which arrive at random times. Latency then counts from each one's
            arrival. Several are swept.
        profile: Add each operator's share of the time, from a pass of its own.
        cuda_graph: Capture making the batch and running the model in one CUDA graph.
        device: Where the model runs; by default where the feed or the session is, or the CPU.
        compare_host: Also time the same batches, made on the host and copied.
        threads: ONNX Runtime's or torch's threads within an operator.
        provider: ONNX Runtime's execution provider, such as "tensorrt" or "openvino".
        provider_options: That provider's options.
        session_options: Attributes of `SessionOptions`, and dotted configuration entries.
        custom_ops: Libraries of custom operators for ONNX Runtime.
        plot: A .png, .svg or .pdf file in which to draw latency and throughput.

    Returns:
        A result whose `to_dict()` is what `--json` prints. An output that is not finite, and a
        point of a sweep that fails, are in there and give a warning.

    Raises:
        RuntimeError: The model cannot be loaded, or a step failed. The message then has the step
            and how to replay it, as that of a `KeyboardInterrupt` has.
    """
    options, sweep = read_arguments(dict(locals()))
    reports: list[Json] = []
    failure = run(
        user_path(model) if isinstance(model, str | os.PathLike) else model,
        feed,
        options,
        sweep,
        Job(Shard(*options.shard or ())),
        None if plot is None else user_path(plot),
        lambda report, failure: reports.append(report),
    )
    warn_of(failure)
    return BenchResult(reports[0])


def warn_of(failure: Failure | None) -> None:
    if failure is not None:
        warn(failure.message + f". Replay it with: {failure.replay}" * bool(failure.replay))


def read_arguments(given: Mapping[str, Any]) -> tuple[Options, Sweep]:
    """`given` has every argument of `bench`."""
    if given["steps"] is not None and given["seconds"] is not None:
        raise ValueError("seconds takes the place of steps; give one of them")
    if given["feed"] is not None:
        _check_feed(given["feed"], {name: given[name] for name in _OF_THE_INPUTS})
    data, device, shard, libraries = (given[n] for n in ("data", "device", "shard", "custom_ops"))
    if isinstance(libraries, str | os.PathLike):
        libraries = [libraries]
    preparation = DataPreparation.of(given["preprocess"], given["tokenizer"])
    plain: Json = {name: given[name] for name in _AS_GIVEN}
    plain |= {name: given[name] or {} for name in _MAPPINGS}
    options = Options(
        **plain,
        data=None if data is None else user_path(data),
        preprocess=preparation.preprocess,
        tokenizer=preparation.tokenizer,
        device=device if isinstance(device, str | None) else str(parse_device(device)),
        custom_ops=tuple(map(user_path, libraries)),
        profile=bool(given["profile"]),
        cuda_graph=bool(given["cuda_graph"]),
        compare_host=bool(given["compare_host"]),
        shard=None if shard is None else resolve_shard(shard),
        steps=DEFAULT_STEPS if given["steps"] is None else given["steps"],
    )
    dims = given["dims"] or {}
    return options, Sweep.of(given["batch_size"], dims, given["concurrency"], given["rate"])


def _check_feed(feed: object, inputs: Mapping[str, object]) -> None:
    if not isinstance(feed, Feed):
        raise TypeError(f"feed must be a Feed, not {feed!r:.80}; the other arguments are keywords")
    if not feed:
        raise ValueError("the feed has no batches")
    if given := [name for name, value in inputs.items() if value is not None]:
        raise ValueError(f"the feed decides what the model gets; leave out {given[0]}=")


def run(
    model: Any,
    feed: Feed | None,
    options: Options,
    sweep: Sweep,
    job: Job,
    plot: str | None,
    publish: Callable[[Json, Failure | None], None],
    progress: ProgressBar = no_progress,
) -> Failure | None:
    """Measures, gives the leading rank's `publish` the report and its first failure, and plots.

    A model's path is a string. Whatever ends a sweep early, Ctrl-C included, its finished points
    are published first.
    """
    if plot is not None and job.leads:
        check_plot(plot, sweep, model, options.data or feed)
    measurer = Bench(model, feed, options, job, sweep.size > 1, progress)

    def finish(report: Json) -> Failure | None:
        # torchrun stops every rank as soon as one fails, so only the one that prints may.
        if not job.leads:
            return None
        failure = first_failure(sweep, report, job.shard)
        publish(report, failure)
        drawn = report.get("points", [report | {"error": None}])
        if plot is not None and any(point["error"] is None for point in drawn):
            write_plot(plot, sweep, drawn)
        return failure

    if sweep.size == 1:
        return finish(measurer.measure(next(sweep.points(options))))
    points: list[Json] = []
    try:
        points.extend(measure_points(measurer, sweep, options))
    except BaseException:
        if points:
            finish(sweep_report(measurer, sweep, options, points))
        raise
    errors = {(point["error"], point.get("replay")) for point in points}
    if job.leads and len(errors) == 1 and points[0]["error"] is not None:
        raise ValueError(points[0]["error"])  # It is not about the sizes.
    return finish(sweep_report(measurer, sweep, options, points))
