"""A small segmentation network, and its training and scoring on any number of ranks."""

import torch
import torch.distributed as dist
from torch import nn

import feedline as fl

NO_DATA = 0


def make_network(bands: int, classes: int) -> nn.Module:
    network = nn.Sequential(nn.Conv2d(bands, 16, 3, padding=1), nn.ReLU())
    for dilation in (2, 4):
        network.extend([nn.Conv2d(16, 16, 3, padding=dilation, dilation=dilation), nn.ReLU()])
    return network.append(nn.Conv2d(16, classes, 1))


def trained(train: fl.Pipeline, classes: int) -> nn.Module:
    torch.manual_seed(0)
    network, loader = make_network(len(train[0]["image"]), classes), train.loader(8, tail="pad")
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(loader))
    for batch in loader:
        optimizer.zero_grad()
        scores = model(batch["image"])
        nn.functional.cross_entropy(scores, batch["mask"].long(), ignore_index=NO_DATA).backward()
        optimizer.step()
        schedule.step()
    return network.requires_grad_(False)


def confusion(network: nn.Module, valid: fl.Pipeline, classes: int) -> torch.Tensor:
    """Labelled pixels by true class and by predicted class, over all ranks."""
    counts = torch.zeros(classes**2, dtype=torch.int64)
    for batch in valid.loader(16):
        pairs = batch["mask"].long() * classes + network(batch["image"]).argmax(1)
        counts += pairs.flatten().bincount(minlength=classes**2)
    dist.all_reduce(counts)
    counts = counts.view(classes, classes)
    counts[NO_DATA] = 0
    return counts
