"""From one scene's band files and labelled polygons to a land-cover map.

torchrun --nproc-per-node 2 examples/map_landcover.py 'scene/*.tif' labels.gpkg class OUT
"""

import argparse
from pathlib import Path

import torch.distributed as dist
from ranks import process_group, report
from segmenting import confusion, trained

import feedline as fl


def main(bands: str, polygons: Path, attribute: str, out: Path, size: int) -> None:
    scene = {"images": [[bands]], "masks": polygons, "attribute": attribute}
    patches = fl.source("landcover", **scene, patch=32, stride=16, block=128)
    parts = patches.split({"train": 0.75, "valid": 0.25})  # By squares, so no pixel is in both.
    if dist.get_rank() == 0:
        balanced = parts["train"].balance("shares", size=size)
        balanced.apply("dihedral").write(out / "shards", size // 4)
    dist.barrier()
    train = fl.open(out / "shards").shuffle().apply("normalize")
    statistics, classes = train.meta["normalize"], patches.column("shares").shape[1]
    network = trained(train, classes)
    counts = confusion(network, parts["valid"].apply("normalize", **statistics), classes)
    report(
        f"Pixels right in held-out squares: {counts.trace() / counts.sum():.1%}. "
        f"The majority class has {counts.sum(1).max() / counts.sum():.1%}."
    )

    # Without block=, patches also overlap across the edges of the squares.
    everywhere = fl.source("landcover", **scene, patch=64, stride=32).apply(
        "normalize", **statistics
    )
    with fl.stitch(everywhere, out / "map.tif", argmax=True, overwrite=True) as maps:
        for batch in everywhere.loader(16):
            maps.add(batch, network(batch["image"]).softmax(1))
    report(f"Wrote {maps.files[0]}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bands", help="a folder or glob of the scene's files")
    parser.add_argument("polygons", type=Path)
    parser.add_argument("attribute", help="the one that holds each polygon's class")
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=4_000, help="patches to write")
    arguments = vars(parser.parse_args())
    with process_group():
        main(**arguments)
