"""Train with a whole ImageNet recipe. Kill the job and start it again, on any number of ranks.

    feedline write image_folder shards path=photos
    torchrun --nproc-per-node 2 examples/train_recipe.py shards run.pt

It ends with the weights of an unbroken run, since even the mixing follows from positions alone.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import process_group, report
from torch import nn
from train_ddp import save

import feedline as fl

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "scale": 1 / 255}


def recipe(photos: fl.Pipeline, side: int) -> fl.Pipeline:
    return (
        photos.shuffle()
        .repeat_each(3)
        .apply("random_resized_crop", size=side, interpolation="bicubic")
        .apply("flip")
        .apply("rand_augment")
        .apply("normalize", **IMAGENET)
        .apply("erase", p=0.25, value="random")
        .apply("mixup", alpha=0.8, cutmix=1, smoothing=0.1)
    )


def make_network(classes: int) -> nn.Module:
    """Without batch norm, whose statistics would follow each rank's batch."""
    network = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GroupNorm(4, 16), nn.GELU())
    network.extend([nn.Conv2d(16, 32, 3, 2), nn.GroupNorm(4, 32), nn.GELU()])
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)])


def main(shards: str, checkpoint: Path, steps: int, batch_size: int, side: int) -> None:
    train = recipe(fl.open(shards), side)
    loader = train.loader(batch_size // dist.get_world_size(), steps=steps)
    torch.manual_seed(0)
    # Ranks add their gradients up in another order than one does. In float64 that hardly shows.
    network = make_network(len(train.meta["class_to_idx"])).double()
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    saved = {"network": network, "optimizer": optimizer, "data": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            saved[name].load_state_dict(state)
    model = nn.parallel.DistributedDataParallel(network)
    for batch in loader if loader.epoch == 0 else ():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch["image"].double()), batch["label"].double())
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            save(checkpoint, saved)
        report(f"Loss on rank 0: {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shards")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks")
    parser.add_argument("--side", type=int, default=64, help="of the crops")
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
