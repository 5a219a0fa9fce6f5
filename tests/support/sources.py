"""Small sources that the tests of several parts read."""

import numpy as np
import pytest

import feedline as fl

NAMES = {"cat": 0, "dog": 1}


def rows(start, stop, **changes):
    ids = np.arange(start, stop)
    image = np.broadcast_to(ids.astype(np.uint8).reshape(-1, 1, 1, 1), (len(ids), 3, 2, 2))
    columns = {"id": ids, "image": image.copy(), "text": [f"row {n}" for n in ids]} | changes
    columns = {name: each for name, each in columns.items() if each is not None}
    return fl.source("arrays", data=columns).with_meta(class_to_idx=NAMES)


dtypes = pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])


def pictures(count=6, shape=(3, 9, 12), dtype="uint8", **others):
    high = 65536 if dtype == "uint16" else 256
    images = np.random.default_rng(0).integers(0, high, (count, *shape)).astype(dtype)
    return fl.source("arrays", data={"image": images, **others}), images
