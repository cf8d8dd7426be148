"""What the caller asked of a benchmark: checked, and spelled as a command that replays a step."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

from samefeed._bench.figures import Json
from samefeed._bench.generation import checked_lengths
from samefeed._bench.ranks import Failure, Shard, whose
from samefeed._data_mapping.column_names import spelled_fields
from samefeed._data_mapping.files import DataPreparation
from samefeed._errors import one_of, whole_number
from samefeed._fields import Integers, Values, spell_values
from samefeed._machine import MAX_THREADS
from samefeed._runtimes.ort_session import option_text
from samefeed._text import flag_words, path_word, shell_command

MODES = ("latency", "throughput")
DEFAULT_STEPS, DEFAULT_WARMUP = 50, 5
MAX_CONCURRENCY = 1024


@dataclass(frozen=True)
class Options:
    """`sf.bench` describes each. What a `Sweep` lists is here that of one point."""

    batch_size: int | None = None
    dims: Mapping[str, int | Values] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Mapping[str, Values] = field(default_factory=dict)
    data: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    preprocess: str | None = None
    tokenizer: str | None = None
    device: str | None = None
    provider: str | None = None
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    session_options: Mapping[str, Any] = field(default_factory=dict)
    custom_ops: Sequence[str] = ()
    threads: int | None = None
    mode: str = "latency"
    generate: tuple[int, int] | None = None
    concurrency: int | None = None
    rate: float | None = None
    profile: bool = False
    cuda_graph: bool = False
    compare_host: bool = False
    shard: tuple[int, int] | None = None
    seed: int | None = None
    start: int = 0
    warmup: int = DEFAULT_WARMUP
    steps: int = DEFAULT_STEPS
    seconds: float | None = None  # in place of `steps`

    def __post_init__(self) -> None:
        one_of("mode", self.mode, MODES)
        for name, minimum in {"seed": 0, "start": 0, "warmup": 0, "steps": 1, "threads": 1}.items():
            if (number := getattr(self, name)) is not None or name not in ("seed", "threads"):
                object.__setattr__(self, name, whole_number(name, number, minimum))
        if (self.threads or 0) > MAX_THREADS:
            raise ValueError(f"--threads may be at most {MAX_THREADS}, not {self.threads}")
        if self.seconds is not None:
            positive_number("--seconds", self.seconds)
        if self.generate is not None:
            object.__setattr__(self, "generate", checked_lengths(self.generate))
            if self.cuda_graph:
                raise ValueError("a CUDA graph has fixed shapes, and --generate does not; give one")
        if self.cuda_graph and self.profile:
            raise ValueError("a profiler sees no operators in a CUDA graph; leave one flag out")
        for name in ("shapes", "values", "fields", "provider_options", "session_options"):
            if not isinstance(given := getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a mapping, not {given!r:.80}")
        object.__setattr__(self, "fields", spelled_fields(self.fields))
        if self.fields and self.data is None:
            raise ValueError("--field needs --data: it names a field of that file")
        if self.data is None:
            self.preparation.refuse_without_data()
        if self.cuda_graph and self.data is not None:
            raise ValueError(
                "--cuda-graph cannot replay --data, which is fitted to the model on the host; "
                "leave one out, or give sf.bench a GPU feed of sf.Arrays"
            )
        if self.cuda_graph and self.compare_host:
            raise ValueError(
                "a CUDA graph takes no batches from the host; leave out --compare-host"
            )

    @property
    def preparation(self) -> DataPreparation:
        return DataPreparation.of(self.preprocess, self.tokenizer)

    @property
    def is_under_load(self) -> bool:
        return self.concurrency is not None or self.rate is not None

    @property
    def first_timed(self) -> int:
        return self.start + self.warmup

    def alone(self, start: int, warmup: int, steps: int) -> "Options":
        """For these steps, one at a time."""
        counts: dict[str, Any] = {"start": start, "warmup": warmup, "steps": steps}
        return replace(self, **counts, seconds=None, concurrency=None, rate=None)

    def is_spent(self, timed: int, elapsed: float) -> bool:
        """Whether so many timed steps, which took so many seconds, are enough."""
        return timed >= self.steps if self.seconds is None else elapsed >= self.seconds


def positive_number(what: str, given: Any) -> float:
    if isinstance(given, bool) or not (isinstance(given, Real) and 0 < float(given) < math.inf):
        raise ValueError(f"{what} must be a number above 0, not {given!r:.80}")
    return float(given)


def replay_command(
    model: object, has_feed: bool, options: Options, shard: Shard, step: int, count: int = 1
) -> str:
    """For a shell if it can be spelled there, and else for Python. None is the built-in model."""
    options = replace(options.alone(step, 0, count), compare_host=False, profile=False)
    if count > 1:  # A wait after each of them finds the one that fails.
        options = replace(options, mode="latency")
    if not has_feed:
        options = replace(options, shard=(shard.rank, shard.world) if shard.world > 1 else None)
    values = {name: spell_values(each) for name, each in options.values.items()}
    dims = {name: spell_size(size) for name, size in options.dims.items()}
    if has_feed or None in (*values.values(), *dims.values()) or not isinstance(model, str | None):
        return _python_call(model, has_feed, options)

    def pairs(given: Mapping[str, Any]) -> list[str]:
        return [f"{name}={option_text(value)}" for name, value in given.items()]

    shapes = {name: "x".join(map(str, shape)) for name, shape in options.shapes.items()}
    flags: dict[str, Any] = {
        "--batch-size": options.batch_size,
        "--dim": pairs(dims),
        "--shape": pairs(shapes),
        "--values": pairs(values),
        "--data": options.data,
        "--field": pairs(options.fields),
        "--preprocess": options.preprocess,
        "--tokenizer": options.tokenizer,
        "--device": None if options.device == "cpu" else options.device,
        "--provider": options.provider,
        "--provider-option": pairs(options.provider_options),
        "--session-option": pairs(options.session_options),
        "--custom-ops": list(options.custom_ops),
        "--threads": options.threads,
        "--mode": None if options.mode == "latency" else options.mode,
        "--generate": options.generate and ",".join(map(str, options.generate)),
        "--shard": options.shard and "/".join(map(str, options.shard)),
        "--seed": options.seed or 0,
        **{f"--{name}": getattr(options, name) for name in ("start", "warmup", "steps")},
    }
    words = ["samefeed", "bench", *([] if model is None else [path_word(model)])]
    words += ["--cuda-graph"] * options.cuda_graph
    for flag, given in flags.items():
        if given is not None:
            words += flag_words(flag, given if isinstance(given, list) else [str(given)])
    return shell_command(words)


def spell_size(size: int | Values) -> str | None:
    """As `--dim` takes it."""
    if isinstance(size, Integers):
        return f"{size.low}..{size.high}"
    return spell_values(size) if isinstance(size, Values) else str(size)


def _python_call(model: object, has_feed: bool, options: Options) -> str:
    arguments = [repr(model) if isinstance(model, str | None) else "model", *["feed"] * has_feed]
    defaults = Options()
    for name in (each.name for each in fields(options)):
        given = getattr(options, name)
        if name in ("dims", "values") and given:
            arguments.append(f"{name}={_python_mapping(name, given)}")
        elif name == "start" or given != getattr(defaults, name):
            arguments.append(f"{name}={given!r}")
    return f"sf.bench({', '.join(arguments)})"


def _python_mapping(argument: str, given: Mapping[str, int | Values]) -> str:
    """A large array and NaN have no literal, so the caller's own mapping is named."""
    text = ", ".join(
        f"{name!r}: {'sf.' * isinstance(each, Values)}{each!r}" for name, each in given.items()
    )
    return argument if re.search(r"<array of|\b(inf|nan)\b", text) else f"{{{text}}}"


def not_finite_failure(report: Json, shard: Shard) -> Failure | None:
    if (found := report["not_finite"]) is None:
        return None
    return Failure(
        f"{whose(shard._replace(rank=found.get('rank', shard.rank)))}output {found['output']!r} "
        f"is not finite at step {found['step']} (NaN or infinity in {found['count']} of "
        f"{report['warmup'] + report['steps']} steps)",
        found["replay"],
    )
