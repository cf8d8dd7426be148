"""The parts of a report: facts for one JSON object, and tables drawn from that same object."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from rich.table import Table

from samefeed._cli.terminal import show, table
from samefeed._cli.timing import Timings
from samefeed._fitting import Fit
from samefeed._models import Description

Json = dict[str, Any]


def input_facts(description: Description) -> Json:
    """Return what each input gets, and why."""
    return {
        name: {
            "shape": list(description.shape(name)),
            "dtype": field.dtype,
            "values": repr(field.values),
            "reason": description.reasons[name],
        }
        for name, field in description.fields.items()
    }


def data_facts(fit: Fit, path: str, samples_used: int) -> Json:
    """Return `inputs` again, with what was done to each field, and `data`."""
    inputs = input_facts(fit.description)
    for name, fitted in fit.fitted.items():
        inputs[name] |= {"values": None, "field": fitted.field, "reason": fitted.reason}
    repeats = samples_used > fit.samples
    data = {"path": path, "samples": fit.samples, "repeats": repeats, "ignored": fit.ignored}
    return {"inputs": inputs, "data": data}


def figures(ranks: Sequence[Timings], batch_size: int) -> Json:
    """Sum up ranks that began together, and so took as long as the slowest.

    Throughput counts making batches and running the model, and nothing else.
    """
    run_ms = np.concatenate([timings.run for timings in ranks]) * 1e3
    feed_ms = np.concatenate([timings.feed for timings in ranks]) * 1e3
    seconds = max(sum(timings.feed) + sum(timings.run) for timings in ranks)
    return {
        "latency_ms": {
            **{f"p{rank}": float(np.percentile(run_ms, rank)) for rank in (50, 90, 99)},
            "mean": float(run_ms.mean()),
            "min": float(run_ms.min()),
            "max": float(run_ms.max()),
        },
        "feed_ms": float(np.median(feed_ms)),
        "feed_share": float(feed_ms.sum() / (feed_ms.sum() + run_ms.sum())),
        "samples_per_second": batch_size * len(run_ms) / seconds,
    }


def input_table(inputs: Json) -> Table:
    rows = []
    for name, facts in inputs.items():
        values = facts["values"] or f"field {facts['field']!r}"
        rows.append((name, facts["dtype"], shape_text(facts["shape"]), values, facts["reason"]))
    return table(rows, ("Input", "Type", "Shape", "Values", "Why"))


def setup_table(report: Json) -> Table:
    """A sweep has no one batch size, and gives None."""
    ranks, size, threads = report.get("ranks"), report["batch_size"], report.get("threads")
    each = " on each rank" if ranks else ""
    bound = report.get("io_binding", True)
    setup = [
        ("Model", report["model"] or "the built-in network"),
        *(_data_rows(report["data"]) if "data" in report else ()),
        ("Provider", report["provider"] + ("" if ranks else f" on {report['device']}")),
        ("Run with", "" if bound else "session.run, since strings cannot be bound"),
        ("Threads", f"{threads}{each}" if threads else ""),
        ("Batch size", f"{size}{each}" if size is not None else ""),
        ("Ranks", f"{len(ranks)}, each with a row's batch size" if ranks and size is None else ""),
        ("Shard", "/".join(map(str, report.get("shard", ())))),
        ("Dimensions", dims_text(report["dims"])),
        ("Steps", f"{report['steps']} after {report['warmup']} to warm up, seed {report['seed']}"),
    ]
    return table(row for row in setup if row[1])


def show_report(report: Json) -> None:
    ranks = report.get("ranks")
    parts = [setup_table(report), input_table(report["inputs"])]
    if ranks:
        parts += [_rank_table(ranks), table([("Total", "over all ranks"), *_figure_rows(report)])]
    else:
        parts.append(table(_figure_rows(report)))
    if (host := report.get("host")) is not None:
        gain = report["samples_per_second"] / host["samples_per_second"]
        rows = [("From the host", "the same batches, made on the CPU and copied")]
        rows += [*_figure_rows(host), ("Gain", f"{gain:.2f}x the throughput, made on the device")]
        parts.append(table(rows))
    show(*parts)


def _data_rows(data: Json) -> list[tuple[str, str]]:
    again = "; the steps go round them again" if data["repeats"] else ""
    return [
        ("Data", f"{data['path']}, {data['samples']:,} samples{again}"),
        ("Ignored", ", ".join(map(repr, data["ignored"]))),
    ]


def _rank_table(ranks: list[Json]) -> Table:
    rows = [
        (str(run["rank"]), run["machine"], run["device"], *(text for _, text in _figure_rows(run)))
        for run in ranks
    ]
    return table(rows, ("Rank", "Machine", "Device", *(name for name, _ in _figure_rows(ranks[0]))))


def _figure_rows(run: Json) -> list[tuple[str, str]]:
    latency = (f"{rank} {_ms(run['latency_ms'][rank])}" for rank in ("p50", "p90", "p99"))
    return [
        ("Latency", "   ".join(latency)),
        ("Throughput", f"{run['samples_per_second']:,.1f} samples/s"),
        ("Making batches", f"{_ms(run['feed_ms'])} a step, {run['feed_share']:.1%} of the time"),
    ]


def _ms(value: float) -> str:
    return f"{milliseconds(value)} ms"


def milliseconds(value: float) -> str:
    return f"{value:,.{3 if value < 1 else 2}f}"


def dims_text(dims: dict[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in dims.items())


def shape_text(sizes: list[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"
