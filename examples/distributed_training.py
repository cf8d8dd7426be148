"""DistributedDataParallel training that resumes mid-epoch, on any number of ranks.

    torchrun --nproc-per-node 2 examples/distributed_training.py --checkpoint run.pt

Stop it at any moment and run it again. With one rank and `--batch-size 64` it takes the same rows
at each step as with two ranks and 32. It also runs under plain `python`.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import samefeed as sf

ROWS, FEATURES = 20_000, 16


def dataset() -> sf.Arrays:
    """A noisy regression problem, the same on every rank."""
    x = torch.empty(ROWS, FEATURES)
    noise = torch.empty(ROWS, 1)
    sf.fill(x, sf.Normal(0.0, 1.0), name="x")
    sf.fill(noise, sf.Normal(0.0, 0.1), name="noise")
    return sf.Arrays((x, x.mean(1, keepdim=True).mul(4).sin() + noise))


def save(state: dict[str, object], path: Path) -> None:
    """A kill in the middle leaves the previous checkpoint whole."""
    unfinished = path.with_name(f"{path.name}.unfinished")
    torch.save(state, unfinished)
    unfinished.replace(path)


def train(args: argparse.Namespace, device: torch.device) -> None:
    # Equal batches on all ranks make the mean of their gradients that of the joined batch.
    feed = sf.Feed(
        dataset(),
        args.batch_size,
        order="shuffle",
        last="drop",
        shard="auto",
        device=device,
        to="torch",
    )
    torch.manual_seed(0)
    layers = torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)
    leads = not dist.is_initialized() or dist.get_rank() == 0

    step = 0
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "feed": feed}
    if args.checkpoint and args.checkpoint.exists():
        state = torch.load(args.checkpoint, map_location=device)
        step = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
        if leads:
            print(f"resumed after step {step}, in epoch {feed.epoch}", flush=True)

    forward = DistributedDataParallel(model) if dist.is_initialized() else model
    while feed.epoch < args.epochs:
        for x, y in feed:
            loss = (forward(x) - y).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            # The feed's state is the same on every rank, so one saves for all.
            if leads and (step % args.every == 0 or feed.epoch == args.epochs):
                if args.checkpoint:
                    state = {name: part.state_dict() for name, part in parts.items()}
                    save({"step": step, **state}, args.checkpoint)
                print(f"step {step}: loss {loss.item():.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch-size", type=int, default=32, help="rows a step, on each rank")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--checkpoint", type=Path, help="the file to resume from and save to")
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()

    torch.set_num_threads(1)  # as torchrun does; more only slow a model this small
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    train(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
