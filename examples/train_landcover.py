"""Write balanced, augmented land-cover patches to shards, and train a segmentation network on them.

torchrun --nproc-per-node 2 examples/train_landcover.py TILES SHARDS
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import process_group, report
from torch import nn

import feedline as fl

CLASSES = 5


def make_network(bands: int) -> nn.Module:
    network = nn.Sequential(nn.Conv2d(bands, 16, 3, padding=1), nn.ReLU())
    for dilation in (2, 4):
        network.extend([nn.Conv2d(16, 16, 3, padding=dilation, dilation=dilation), nn.ReLU()])
    return network.append(nn.Conv2d(16, CLASSES, 1))


def main(tiles: Path, shards: Path, size: int) -> None:
    patches = fl.source("landcover", path=tiles, patch=64, remap="chesapeake")
    parts = patches.split({"train": 0.7, "valid": 0.3})  # By tile.
    if dist.get_rank() == 0:
        balanced = parts["train"].balance("classes", size=size)
        balanced.apply("random_crop", size=32).apply("dihedral").write(shards, size // 4)
    dist.barrier()
    train = fl.open(shards).shuffle().apply("band_jitter").apply("normalize")
    valid = parts["valid"].apply("normalize", **train.meta["normalize"])

    torch.manual_seed(0)
    network, loader = make_network(len(train[0]["image"])), train.loader(8, tail="pad")
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(loader))
    for batch in loader:
        optimizer.zero_grad()
        scores = model(batch["image"])
        nn.functional.cross_entropy(scores, batch["mask"].long(), ignore_index=0).backward()
        optimizer.step()
        schedule.step()

    confusion = torch.zeros(CLASSES**2, dtype=torch.int64)
    with torch.no_grad():
        for batch in valid.loader(16):
            pairs = batch["mask"] * CLASSES + network(batch["image"]).argmax(1)
            confusion += pairs[batch["__valid__"]].flatten().bincount(minlength=CLASSES**2)
    dist.all_reduce(confusion)
    labelled = confusion.view(CLASSES, CLASSES)[1:]
    right, commonest = labelled.diagonal(1).sum(), labelled.sum(1).max()
    report(
        f"Pixels right on held-out tiles: {right / labelled.sum():.1%}. "
        f"The majority class has {commonest / labelled.sum():.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tiles", type=Path)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--size", type=int, default=4_000, help="patches to write")
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
