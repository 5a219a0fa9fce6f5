"""Feed a torchvision detector from COCO annotations, through a source plugin and shards.

python examples/detect_coco.py annotations.json SHARDS
"""

import argparse
import collections
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import feedline as fl


class Coco:
    """The pictures beside an annotation file, with their boxes. Crowds are left out."""

    def __init__(self, path: Path) -> None:
        content = json.loads(path.read_bytes())
        self._folder, self._images = path.parent, content["images"]
        self._objects = collections.defaultdict(list)
        for each in content["annotations"]:
            if not each.get("iscrowd") and min(each["bbox"][2:]) > 0:
                self._objects[each["image_id"]].append(each)
        self.meta = {
            "class_to_idx": {each["name"]: each["id"] for each in content["categories"]},
            "kinds": {"target": {"boxes": "boxes", "labels": "per_box"}},
        }

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        file = self._folder / self._images[index]["file_name"]
        objects = self._objects[self._images[index]["id"]]
        boxes = np.array([each["bbox"] for each in objects], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = np.array([each["category_id"] for each in objects], np.int64)
        # As a file, so that it goes into shards as it is.
        image = fl.Encoded(file.suffix[1:].lower(), file.read_bytes(), "RGB")
        return {"image": image, "target": {"boxes": boxes, "labels": labels}}


class Plugin:
    @fl.hookimpl
    def feedline_sources(self) -> dict[str, Any]:
        return {"coco": Coco}


def main(annotations: Path, shards: Path, steps: int) -> None:
    fl.register(Plugin())
    train = (
        fl.source("coco", path=annotations)
        .write(shards)
        .shuffle()
        .apply("random_resized_crop", size=320, scale=(0.3, 1))
        .apply("flip")
        .apply("trivial_augment")
        .apply("cast", dtype="float32", scale=1 / 255, on_device=True)
    )
    torch.manual_seed(0)
    classes = max(train.meta["class_to_idx"].values()) + 1
    few_proposals = {"rpn_post_nms_top_n_train": 200, "box_batch_size_per_image": 64}
    model = fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=classes, **few_proposals
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for batch in train.loader(2, steps=steps):
        optimizer.zero_grad()
        loss = sum(model(list(batch["image"]), batch["target"]).values())
        loss.backward()
        optimizer.step()
        print(f"{sum(len(each['boxes']) for each in batch['target'])} boxes, loss {loss:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("annotations", type=Path)
    parser.add_argument("shards", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    main(**vars(parser.parse_args()))
