"""The result of a benchmark: one JSON object, and tables drawn from that same object."""

from __future__ import annotations

from typing import Any

import numpy as np

from samefeed._cli.terminal import show, table
from samefeed._cli.timing import Timings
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


def figures(timings: Timings, batch_size: int) -> Json:
    """Sum up a run. Throughput counts making batches and running the model, and nothing else."""
    run_ms = np.array(timings.run) * 1e3
    seconds = sum(timings.feed) + sum(timings.run)
    return {
        "latency_ms": {
            **{f"p{rank}": float(np.percentile(run_ms, rank)) for rank in (50, 90, 99)},
            "mean": float(run_ms.mean()),
            "min": float(run_ms.min()),
            "max": float(run_ms.max()),
        },
        "feed_ms": float(np.median(timings.feed)) * 1e3,
        "feed_share": sum(timings.feed) / seconds,
        "samples_per_second": batch_size * len(timings.run) / seconds,
    }


def show_report(report: Json) -> None:
    inputs = [
        (name, facts["dtype"], _shape(facts["shape"]), facts["values"], facts["reason"])
        for name, facts in report["inputs"].items()
    ]
    setup = [
        ("Model", report["model"] or "the built-in network"),
        ("Provider", f"{report['provider']} on {report['device']}"),
        ("Batch size", str(report["batch_size"])),
        ("Dimensions", ", ".join(f"{name}={size}" for name, size in report["dims"].items())),
        ("Steps", f"{report['steps']} after {report['warmup']} to warm up, seed {report['seed']}"),
    ]
    parts = [
        table(row for row in setup if row[1]),
        table(inputs, ("Input", "Type", "Shape", "Values", "Why")),
        table(_figure_rows(report)),
    ]
    if (host := report.get("host")) is not None:
        gain = report["samples_per_second"] / host["samples_per_second"]
        rows = [("From the host", "the same batches, made on the CPU and copied")]
        rows += [*_figure_rows(host), ("Gain", f"{gain:.2f}x the throughput, made on the device")]
        parts.append(table(rows))
    show(*parts)


def _figure_rows(run: Json) -> list[tuple[str, str]]:
    latency = (f"{rank} {_ms(run['latency_ms'][rank])}" for rank in ("p50", "p90", "p99"))
    return [
        ("Latency", "   ".join(latency)),
        ("Throughput", f"{run['samples_per_second']:,.1f} samples/s"),
        ("Making batches", f"{_ms(run['feed_ms'])} a step, {run['feed_share']:.1%} of the time"),
    ]


def _ms(value: float) -> str:
    return f"{value:,.{3 if value < 1 else 2}f} ms"


def _shape(sizes: list[int]) -> str:
    return "x".join(map(str, sizes)) or "scalar"
