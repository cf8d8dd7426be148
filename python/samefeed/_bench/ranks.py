"""The processes that run a command together: those that torchrun started, or this one alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeVar

from samefeed._extras import require

_T = TypeVar("_T")


class Shard(NamedTuple):
    rank: int = 0
    world: int = 1


class Failure(NamedTuple):
    """Why a rank could not go on."""

    message: str
    replay: str | None = None


class PeerError(Exception):
    """Another rank shared a failure where this one shared its next result."""


@dataclass(frozen=True)
class Job:
    shard: Shard
    local_rank: int = 0  # among the ranks on this machine
    distributed: ModuleType | None = None  # torch.distributed, under torchrun
    local_ranks: int = 1

    @property
    def launched(self) -> bool:
        """Whether torchrun started it."""
        return self.distributed is not None

    @property
    def leads(self) -> bool:
        """Whether this process speaks for all."""
        return self.shard.rank == 0 or not self.launched

    def wait(self) -> None:
        """Return once every rank has called it."""
        self.gather(None)

    def gather(self, mine: _T) -> list[_T]:
        """Return every rank's value, in rank order, or raise the first `Failure` among them."""
        values = self._exchange(mine)
        for value in values:
            if isinstance(value, Failure):
                raise PeerError(value)
        return values

    def fail(self, mine: Failure) -> Failure:
        """Stop the others at their next `wait` or `gather`, and return the first rank's failure."""
        return next(value for value in self._exchange(mine) if isinstance(value, Failure))

    def _exchange(self, mine: _T) -> list[_T]:
        values = [mine]
        if self.distributed is not None:
            values *= self.shard.world
            self.distributed.all_gather_object(values, mine)
        return values


def whose(shard: Shard) -> str:
    """What starts a message about one rank."""
    return f"rank {shard.rank}: " if shard.world > 1 else ""


def under_torchrun() -> bool:
    # RANK alone is not enough: schedulers set it for shells in which no peer would ever answer.
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextlib.contextmanager
def joined_job(shard: Shard | None) -> Iterator[Job]:
    """Meet the other ranks under torchrun. Elsewhere the job is this process, on `shard`."""
    if not under_torchrun():
        yield Job(shard or Shard())
        return
    if shard is not None:
        raise ValueError("torchrun gives each rank its shard; leave out --shard, or run it alone")
    distributed = require("torch.distributed")
    output = os.dup(1)
    try:
        os.dup2(2, 1)  # The Gloo of torch 2.10 prints a greeting, which would spoil --json.
        distributed.init_process_group("gloo")  # It carries only results, so no GPU is involved.
    finally:
        os.dup2(output, 1)
        os.close(output)
    try:
        shard = Shard(distributed.get_rank(), distributed.get_world_size())
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        yield Job(shard, int(os.environ["LOCAL_RANK"]), distributed, local_ranks)
    finally:
        distributed.destroy_process_group()
