"""A classifier over train, valid and test folders, with exact evaluation on any number of ranks.

    torchrun --nproc-per-node 2 examples/classify_folders.py photos model.pt

``photos`` holds ``train/<class>/``, ``valid/<class>/`` and ``test/<class>/``. The checkpoint keeps
``class_to_idx``, without which a model's outputs have no names.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import process_group, report
from torch import nn
from train_ddp import make_network

import feedline as fl

SIDE = 64
COLOURS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "scale": 1 / 255}


def evaluate(network: nn.Module, photos: fl.Pipeline) -> str:
    """Ten views of each photo."""
    views = photos.apply("resize", size=SIDE + 8).apply("multiview", size=SIDE)
    totals = torch.zeros(2, dtype=torch.int64)
    with torch.no_grad():
        for batch in views.apply("normalize", **COLOURS).loader(4):
            guesses = fl.average_views(network.eval(), batch["image"]).argmax(1)
            right = guesses == batch["label"]
            totals += torch.tensor([int(right.sum()), len(right)])
    dist.all_reduce(totals)
    return f"{totals[0]} of {totals[1]} right"


def main(folder: Path, checkpoint: Path, epochs: int) -> None:
    train, valid, test = (
        fl.source("image_folder", path=folder, split=split) for split in ("train", "valid", "test")
    )
    class_to_idx = train.meta["class_to_idx"]
    augmented = (
        train.balance()
        .apply("random_resized_crop", size=SIDE, scale=(0.5, 1))
        .apply("color_jitter", brightness=0.2, contrast=0.2)
        .apply("flip")
        .apply("normalize", **COLOURS)
    )
    loader = augmented.loader(16, tail="pad", on_error="skip", channels_last=True)
    torch.manual_seed(0)
    network = make_network(augmented[0]["image"], len(class_to_idx))
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    parts = {"network": network, "optimizer": optimizer, "data": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        if saved["class_to_idx"] != class_to_idx:
            raise SystemExit(f"{checkpoint} was trained on other classes than those in {folder}")
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    model = nn.parallel.DistributedDataParallel(network)
    for epoch in range(loader.epoch, epochs):
        network.train()
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
        for buffer in network.buffers():
            dist.broadcast(buffer, 0)
        report(f"Epoch {epoch}: validation {evaluate(network, valid)}.")
        if dist.get_rank() == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "class_to_idx": class_to_idx}, checkpoint)
    report(f"Test: {evaluate(network, test)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
