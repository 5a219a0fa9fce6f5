"""Two published land-cover readers, each as a short pipeline.

    python examples/landcover_readers.py TILES nlcd_mu.txt nlcd_sigma.txt

TILES holds ``<base>_NAIP.tif``, ``<base>_LandCover.tif`` and ``<base>_NLCD.tif``.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import feedline as fl

WATER, IMPERVIOUS = 1, 4
#: By NLCD index. Open water counts four times; no data, ice and the Alaskan classes not at all.
NLCD_WEIGHTS = dict.fromkeys([*range(3, 11), 12, 13, *range(17, 21)], 1) | {1: 4}


def interesting(sample: dict[str, Any], rng: np.random.Generator) -> bool:
    return np.isin(sample["mask"], (WATER, IMPERVIOUS)).mean() > 0.003 or rng.random() < 0.5


def interesting_patches(folder: Path, patch: int = 256) -> fl.Pipeline:
    """Azure's pixel-level land classification: random crops, half of the dull ones drawn again."""
    return (
        fl.source("landcover", path=folder, patch=patch, stride=1, remap="chesapeake")
        .shuffle()
        .redraw(interesting, thread_safe=True)
        .apply("cast", dtype="float32", scale=1 / 256)
        .apply("one_hot", field="mask", classes=5, axis=0)
    )


def label_super_resolution(
    patches: fl.Pipeline, means: Path, deviations: Path, size: int = 32_000
) -> fl.Pipeline:
    """Draws balanced by NLCD class, a tenth of them from patches with fine labels."""
    pools = [patches.where("labelled", lambda has: has), patches.where("labelled", np.logical_not)]
    # A class that either pool lacks would skew both the class shares and the tenth.
    in_both = np.logical_and(*(pool.column("coarse_classes").any(axis=0) for pool in pools))
    weights = {index: weight for index, weight in NLCD_WEIGHTS.items() if in_both[index]}
    return (
        fl.mix([pool.balance("coarse_classes", weights) for pool in pools], [0.1, 0.9], size)
        .apply("cast", dtype="float32", scale=1 / 255)
        .apply("band_jitter")
        .apply("weight_map")
        .apply("one_hot", field="mask", classes=5, axis=0)
        .apply("one_hot", field="coarse", classes=22, axis=0)
        .apply("label_intervals", means=means, deviations=deviations, tune=True)
        .apply("select", fields=["image", "mask", "weight", "coarse", "centres", "radii"])
    )


def with_labels_withheld(folder: Path, patch: int) -> fl.Pipeline:
    """Real data has few finely labelled tiles; here two in three lose theirs."""
    images, masks = sorted(folder.glob("*_NAIP.tif")), sorted(folder.glob("*_LandCover.tif"))
    return fl.source(
        "landcover",
        images=images,
        masks=[None if number % 3 else mask for number, mask in enumerate(masks)],
        coarse=folder / "*_NLCD.tif",
        patch=patch,
        remap="chesapeake",
        coarse_remap="nlcd",
    )


def main(tiles: Path, means: Path, deviations: Path) -> None:
    patches = with_labels_withheld(tiles, patch=240)
    readers = interesting_patches(tiles, 128), label_super_resolution(patches, means, deviations)
    for reader, batch_size in zip(readers, (10, 20), strict=True):
        batch = next(iter(reader.loader(batch_size)))
        print({name: tuple(column.shape) for name, column in batch.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("tiles", "means", "deviations"):
        parser.add_argument(name, type=Path)
    main(**vars(parser.parse_args()))
