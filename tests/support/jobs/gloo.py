"""Run under torchrun by test_distributed. Rank 0 prints one line of JSON."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import feedline as fl


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def summed(loader):
    """With a collective in each step, which hangs if ranks disagree on the steps."""
    total = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        ids = batch["id"][batch["__valid__"]]
        dist.all_reduce(step := torch.stack([(ids**3).sum(), torch.tensor(len(ids))]))
        total += step
    return total.tolist()


def evenness(folder):
    early = fl.open(folder).shuffle().loader(8)
    for name in ("RANK", "WORLD_SIZE"):
        os.environ[f"WAS_{name}"] = os.environ.pop(name)
    dist.init_process_group(
        "gloo", rank=int(os.environ["WAS_RANK"]), world_size=int(os.environ["WAS_WORLD_SIZE"])
    )
    shards, rank = fl.open(folder), dist.get_rank()
    report = {"early": summed(early), "three": summed(shards.take(3).loader(2)), "metrics": []}
    for size in (1, 2, 3):
        group = dist.new_group(list(range(size)))
        total = torch.zeros((), dtype=torch.int64)
        for batch in shards.shuffle().loader(7, group=group) if rank < size else ():
            dist.all_reduce(step := (batch["id"][batch["__valid__"]] ** 3).sum(), group=group)
            total += step
        report["metrics"].append(int(total))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    report["mesh"] = gathered(next(iter(shards.loader(2, group=mesh["data"])))["id"].tolist())
    return report


def training(folder, kill_at):
    dist.init_process_group("gloo")
    size, folder = dist.get_world_size(), Path(folder)
    data = fl.source(
        "gaussian", size=120, shape=4, kind="separable", class_weights=[3, 1]
    ).balance()
    data = data.apply("gaussian_noise", std=1, field="x").map_batch(
        lambda batch, keys: {**batch, "key": keys % 10**9}
    )
    loader = data.loader(12 // size)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    parts = {"model": model.module, "data": loader}
    if folder.exists():
        dcp.load(parts, checkpoint_id=folder)
    seen = []
    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"]).backward()
            optimizer.step()
            seen.append(np.array(gathered(batch["key"].tolist())).T.ravel().tolist())
            if len(seen) == int(kill_at) - 2:
                dcp.save(parts, checkpoint_id=folder)
            if len(seen) == int(kill_at):
                os.kill(os.getpid(), signal.SIGKILL)
    return {"seen": seen, "weights": model.module.weight.tolist()}


if __name__ == "__main__":
    result = {"evenness": evenness, "training": training}[sys.argv[1]](*sys.argv[2:])
    if dist.get_rank() == 0:
        print(json.dumps(result), flush=True)
    dist.barrier()
    os._exit(0)
