"""Train a small CNN on one SVRT problem, drawing every picture as it is needed.

python examples/train_svrt.py --problem 2
"""

import argparse

import torch
from train_ddp import make_network

import feedline as fl


def main(problem: int, size: int) -> None:
    train = (
        fl.source("svrt", problem=problem, size=size, seed=0).apply("dihedral").apply("normalize")
    )
    valid = fl.source("svrt", problem=problem, size=2_000, seed=1)
    valid = valid.apply("normalize", **train.meta["normalize"])

    torch.manual_seed(0)
    network, loader = make_network(train[0]["image"], classes=2), train.loader(32)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(loader))
    for batch in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(batch["image"]), batch["label"]).backward()
        optimizer.step()
        schedule.step()

    network.eval()
    with torch.no_grad():
        right = sum(
            int((network(b["image"]).argmax(1) == b["label"]).sum()) for b in valid.loader(100)
        )
    print(
        f"Accuracy: {right / len(valid):.1%} on {len(valid):,} new pictures of problem {problem}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--problem", type=int, default=2)
    parser.add_argument("--size", type=int, default=30_000, help="pictures to train on")
    main(**vars(parser.parse_args()))
