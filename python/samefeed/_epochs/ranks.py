"""Which of several processes this one is: a rank of a job, or a worker of a torch DataLoader."""

import os
import sys
from typing import Any

from samefeed._errors import whole_number


def resolve_shard(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard == "auto":
        shard = _found_shard()
    if isinstance(shard, str) or not hasattr(shard, "__len__") or len(shard) != 2:
        raise ValueError(f"shard must be (rank, world), 'auto' or None, not {shard!r}")
    rank, world = whole_number("the rank", shard[0]), whole_number("the world size", shard[1], 1)
    if rank >= world:
        raise ValueError(f"rank {rank} is outside a world of {world}; ranks are 0 to {world - 1}")
    return rank, world


def _found_shard() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, world = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if rank is None and world in (None, "1"):
        return 0, 1
    if not (rank and world and rank.isdecimal() and world.isdecimal()):
        raise ValueError(
            f"shard='auto' found RANK={rank!r} and WORLD_SIZE={world!r}; set both to numbers, or "
            "pass shard=(rank, world)"
        )
    return int(rank), int(world)


def register_as_iterable(kind: type) -> None:
    """Makes a torch DataLoader iterate over `kind`, which follows epochs, and not index it."""
    if dataset := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        dataset.register(kind)


def loader_worker() -> tuple[int, int] | None:
    """In a DataLoader's worker: its number, and how many share the iteration."""
    data = sys.modules.get("torch.utils.data")
    if data and (info := data.get_worker_info()) and isinstance(info.dataset, data.IterableDataset):
        return info.id, info.num_workers
    return None
