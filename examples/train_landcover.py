"""Train a segmentation network from shards of land-cover patches, with and without balancing.

torchrun --nproc-per-node 2 examples/train_landcover.py TILES SHARDS
"""

import argparse
from pathlib import Path

import numpy as np
import torch.distributed as dist
from ranks import process_group, report
from segmenting import confusion, trained

import feedline as fl

CLASSES = 5


def main(tiles: Path, shards: Path, size: int) -> None:
    patches = fl.source("landcover", path=tiles, patch=32, stride=16, remap="chesapeake")
    parts = patches.split({"train": 0.7, "valid": 0.3})  # By tile.
    shares = parts["train"].column("shares").mean(axis=0)
    rarest = 1 + int(np.where(shares > 0, shares, np.inf)[1:].argmin())
    report(f"The rarest class is {patches.meta['legends']['mask']['names'][str(rarest)]}.")
    drawn = {
        "as found": parts["train"].sample(np.ones(len(parts["train"])), size=size),
        "balanced": parts["train"].balance("shares", size=size, max_repeats=50),
    }
    for name, draws in drawn.items():
        if dist.get_rank() == 0:
            draws.apply("dihedral").write(shards / name, size // 4)
        dist.barrier()
        stored = fl.open(shards / name)
        train = stored.shuffle().apply("band_jitter").apply("normalize")
        valid = parts["valid"].apply("normalize", **train.meta["normalize"])
        counts = confusion(trained(train, CLASSES), valid, CLASSES)
        both = counts[rarest, rarest]
        either = counts[rarest].sum() + counts[:, rarest].sum() - both
        report(
            f"{name.capitalize()}: it has {(stored.column('mask') == rarest).mean():.1%} of the "
            f"training pixels, and an IoU of {both / either:.3f} on held-out tiles. Pixels right: "
            f"{counts.trace() / counts.sum():.1%}, where the majority class has "
            f"{counts.sum(1).max() / counts.sum():.1%}."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tiles", type=Path)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--size", type=int, default=4_000, help="patches to write")
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
