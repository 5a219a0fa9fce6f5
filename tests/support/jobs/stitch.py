"""Each rank stitches its batches into one map, and then rank 0 makes another by itself."""

import os
import sys
from pathlib import Path

import torch.distributed as dist

import feedline as fl

dist.init_process_group("gloo")
folder = Path(sys.argv[1])
patches = fl.source("landcover", images=folder / "a.tif", patch=200, stride=90)


def stitch(name, loader, **options):
    with fl.stitch(patches, folder / name, **options) as maps:
        for batch in loader:
            maps.add(batch, batch["image"].float() + batch["col"][:, None, None, None])
    assert maps.files[0].exists()


stitch("together.tif", patches.loader(4))
stitch("again.tif", patches.loader(1))
if dist.get_rank() == 0:
    stitch("alone.tif", patches.loader(4, world_size=1), alone=True)
dist.barrier()
dist.destroy_process_group()  # must not hang on the group that stitch keeps
os._exit(0)
