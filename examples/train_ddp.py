"""Train a small classifier from a shard set, class-balanced, on any number of ranks.

    feedline write image_folder shards path=photos
    torchrun --nproc-per-node 2 examples/train_ddp.py shards --checkpoint run.pt

The set needs a ``label`` and either an ``image`` or an ``x``. Stop the job and start it again,
on more ranks or fewer: it goes on from the last checkpoint with the very next samples.
"""

import argparse
import itertools
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from ranks import process_group, report
from torch import nn

import feedline as fl

SIDE = 64


def make_network(example: np.ndarray, classes: int) -> nn.Module:
    if example.ndim != 3:
        layers = nn.Linear(example.size, 64), nn.ReLU(), nn.Linear(64, classes)
        return nn.Sequential(nn.Flatten(), *layers)
    network, widths = nn.Sequential(), [len(example), 8, 16, 32, 32]
    for before, after in itertools.pairwise(widths):
        network.extend([nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()])
    return network.extend([nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)])


def accuracy(network: nn.Module, loader: fl.Loader, field: str) -> tuple[float, int]:
    """Over all ranks. Filler rows are masked, so each sample counts once."""
    totals = torch.zeros(2, dtype=torch.int64)
    with torch.no_grad():
        for batch in loader:
            right = network(batch[field]).argmax(1) == batch["label"]
            totals += torch.stack([right[batch["__valid__"]].sum(), batch["__valid__"].sum()])
    dist.all_reduce(totals)
    return float(totals[0] / totals[1]), int(totals[1])


def save(path: Path, parts: dict[str, Any]) -> None:
    # By rename, so that a kill cannot leave half a checkpoint.
    torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.part")
    os.replace(f"{path}.part", path)


def main(options: argparse.Namespace) -> None:
    data = fl.open(options.shards)
    field = "image" if "image" in data[0] else "x"
    if field == "image" and max(data[0]["image"].shape) > 2 * SIDE:
        data = data.apply("resize", size=(SIDE, SIDE))
    parts = data.split({"train": 0.8, "valid": 0.2}, stratify="label")
    train = parts["train"].apply("normalize")
    valid = parts["valid"].apply("normalize", **train.meta["normalize"])
    per_rank = options.batch_size // dist.get_world_size()
    loader = train.balance("label", seed=1).loader(per_rank, tail="pad")

    classes = int(data.column("label").max()) + 1
    torch.manual_seed(0)
    network = make_network(data[0][field], classes)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    saved = {"network": network, "optimizer": optimizer, "data": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint).items():
            saved[name].load_state_dict(state)
        report(f"Resuming in epoch {loader.epoch}.")
    model = nn.parallel.DistributedDataParallel(network)

    for epoch in range(loader.epoch, options.epochs):
        began, steps = time.perf_counter(), torch.zeros(dist.get_world_size(), dtype=torch.int64)
        seen = torch.zeros(classes, dtype=torch.int64)
        network.train()
        for step, batch in enumerate(loader, 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch[field]), batch["label"]).backward()
            optimizer.step()
            steps[dist.get_rank()] = step
            seen += batch["label"][batch["__valid__"]].bincount(minlength=classes)
            if options.checkpoint and dist.get_rank() == 0 and step % options.save_every == 0:
                save(options.checkpoint, saved)
        if options.checkpoint and dist.get_rank() == 0:
            save(options.checkpoint, saved)
        dist.all_reduce(steps)
        dist.all_reduce(seen)
        rate = int(seen.sum()) / (time.perf_counter() - began)
        report(
            f"Epoch {epoch}: steps by rank {steps.tolist()}, samples by class {seen.tolist()}, "
            f"{rate:,.0f} samples a second."
        )

    # Each rank has its own running statistics; evaluate one model, not several.
    for buffer in network.buffers():
        dist.broadcast(buffer, 0)
    share, count = accuracy(network.eval(), valid.loader(per_rank), field)
    report(f"Accuracy: {share:.1%} on {count:,} held-out samples.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shards", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    arguments = parser.parse_args()
    with process_group():
        main(arguments)
