"""The command that runs one step of a benchmark again, and the messages that carry it."""

from __future__ import annotations

import argparse

from samefeed._cli.data_flags import data_words
from samefeed._cli.input_flags import input_words
from samefeed._cli.ranks import Failure, Shard, whose
from samefeed._cli.report import Json
from samefeed._cli.terminal import complain, path_word, shell_command
from samefeed._cli.timing import StepError


def replay_command(args: argparse.Namespace, step: int, shard: Shard) -> str:
    """Return the command that runs one step alone, on the same bytes."""
    words = ["samefeed", "bench"]
    if args.model is not None:
        words.append(path_word(args.model))
    words += input_words(args) + data_words(args)
    if args.device != "cpu":
        words += ["--device", args.device]
    if args.provider is not None:
        words += ["--provider", args.provider]
    if args.threads is not None:
        words += ["--threads", str(args.threads)]
    if shard.world > 1:
        words += ["--shard", f"{shard.rank}/{shard.world}"]
    words += ["--seed", str(args.seed), "--start", str(step), "--warmup", "0", "--steps", "1"]
    return shell_command(words)


def failed_step(args: argparse.Namespace, error: StepError, shard: Shard) -> Failure:
    return Failure(f"{whose(shard)}{error}", replay_command(args, error.step, shard))


def not_finite_failure(report: Json, shard: Shard) -> Failure | None:
    if (found := report["not_finite"]) is None:
        return None
    return Failure(
        f"{whose(shard._replace(rank=found.get('rank', shard.rank)))}output {found['output']!r} "
        f"is not finite at step {found['step']} (NaN or infinity in {found['count']} of "
        f"{report['warmup'] + report['steps']} steps)",
        found["replay"],
    )


def complain_of(failure: Failure, where: str = "") -> None:
    hint = f"Replay it with: {failure.replay}" if failure.replay else ""
    complain("error", where + failure.message, hint)
