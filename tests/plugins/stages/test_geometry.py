import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from tests.support import assert_same, seeded, whole
from tests.support.sources import dtypes, pictures

pytestmark = pytest.mark.kernels


def coordinates(count, height, width):
    """Each pixel holds its own number from 1, in the image and in the masks."""
    grid = np.broadcast_to(np.arange(1, height * width + 1), (count, height * width))
    grid = grid.reshape(count, height, width)
    data = {"image": grid[:, None].astype(np.float32), "mask": grid, "coarse": grid.astype("u2")}
    return fl.source("arrays", data=data)


def which(result, candidates):
    (match,) = (key for key, each in candidates.items() if np.array_equal(each, result))
    return match


@dtypes
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_random_crop_is_a_slice_of_the_padded_image_at_an_even_offset(dtype, mode):
    source, (image,) = pictures(1, (5, 6, 7), dtype)
    fill = {"constant_values": 9} if mode == "constant" else {}
    padded = np.pad(image, [(0, 0), (1, 1), (3, 3)], mode, **fill)
    slices = {(y, x): padded[:, y : y + 5, x : x + 9] for y in range(4) for x in range(5)}
    cropped = source.apply("random_crop", size=(5, 9), padding=(1, 3), padding_mode=mode, fill=9)
    results = whole(cropped.repeat(1000))["image"]
    counts = Counter(which(result, slices) for result in results)
    assert (results.dtype, len(counts)) == (dtype, 20)
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@dtypes
def test_dihedral_gives_the_eight_symmetries_evenly(dtype):
    source, (image,) = pictures(1, (2, 5, 5), dtype)
    eight = {(k, s): np.rot90(image[..., ::s], k, (1, 2)) for k in range(4) for s in (1, -1)}
    counts = Counter(which(r, eight) for r in whole(source.apply("dihedral").repeat(800))["image"])
    assert len(counts) == 8
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("p", [0, 0.2, 0.5, 1])
def test_flip(p):
    source, (image,) = pictures(1, (1, 3, 70))
    results = whole(source.apply("flip", p=p).repeat(2000))["image"]
    flips = sum(which(result, {0: image, 1: image[..., ::-1]}) for result in results)
    assert stats.binomtest(flips, 2000, p).pvalue > 1e-3


def test_two_flips_in_a_chain_are_independent():
    source, (image,) = pictures(1)
    results = whole(source.apply("flip").apply("flip").repeat(2000))["image"]
    assert np.mean([np.array_equal(r, image) for r in results]) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("size", [4, (5, 9), (9, 12), (6, 7)])
def test_center_crop_and_multiview_equal_torchvisions(size):
    source, images = pictures()
    expected = tv.center_crop(torch.from_numpy(images), size)
    assert_same(whole(source.apply("center_crop", size=size))["image"], expected)
    *corners, centre = tv.five_crop(torch.from_numpy(images), size)
    five = torch.stack([centre, *corners], dim=1)
    assert_same(whole(source.apply("multiview", size=size, mirrors=False))["image"], five)
    ten = whole(source.apply("multiview", size=size))["image"]
    assert_same(ten, torch.cat([five, five.flip(-1)], dim=1))


def triangle_matrix(length, out_length):
    scale = length / out_length
    gaps = (np.arange(length) + 0.5) - (np.arange(out_length)[:, None] + 0.5) * scale
    weights = np.maximum(1 - np.abs(gaps) / max(scale, 1), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def resized(image, height, width):
    return (
        triangle_matrix(image.shape[-2], height) @ image @ triangle_matrix(image.shape[-1], width).T
    )


@dtypes
@pytest.mark.parametrize("size", [(1, 1), (7, 11), (40, 50), (70, 33), (90, 120)])
def test_resize_equals_the_reference(dtype, size):
    source, images = pictures(2, (5, 40, 50), dtype)
    result = whole(source.apply("resize", size=size))["image"]
    assert result.dtype == dtype
    tolerance = {"uint8": 0.501, "uint16": 0.53, "float32": 1e-3}[dtype]
    np.testing.assert_allclose(result, resized(images, *size), atol=tolerance)


@pytest.mark.parametrize("size", [16, 61, (13, 77)])
def test_resize_is_within_one_level_of_torchvision(size):
    masks = np.random.default_rng(1).integers(0, 9, (6, 40, 50))
    source, images = pictures(shape=(3, 40, 50), mask=masks)
    result = whole(source.apply("resize", size=size))
    expected = tv.resize(torch.from_numpy(images), size, antialias=True)
    np.testing.assert_allclose(result["image"].astype(int), expected, atol=1)
    nearest = tv.resize(torch.from_numpy(masks), size, v2.InterpolationMode.NEAREST_EXACT)
    assert (result["mask"] == nearest.numpy()).mean() > 0.97  # Its floats break ties otherwise.


def test_random_resized_crop_draws_boxes_as_torchvision_does():
    source = coordinates(1, 30, 40)
    batch = whole(source.apply("random_resized_crop", size=40).repeat(1500))
    (top, bottom), (left, right) = np.divmod(batch["mask"][:, [0, -1], [0, -1]].T - 1, 40)
    ours = np.stack([top, left, bottom - top + 1, right - left + 1], axis=1)
    torch.manual_seed(0)
    draw = v2.RandomResizedCrop.get_params
    theirs = np.array([draw(torch.empty(30, 40), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    assert all(stats.ks_2samp(a, b).pvalue > 1e-3 for a, b in zip(ours.T, theirs.T, strict=True))
    for image, (y, x, high, wide) in zip(batch["image"][:20], ours, strict=False):
        box = source[0]["image"][:, y : y + high, x : x + wide]
        np.testing.assert_allclose(image, resized(box, 40, 40), rtol=1e-5)


MOVES = [
    ("random_crop", {"size": 8, "padding": 3}),
    ("random_crop", {"size": 8, "padding": 2, "padding_mode": "reflect"}),
    ("random_crop", {"size": 8}),
    ("center_crop", {"size": 8}),
    ("flip", {}),
    ("dihedral", {}),
]


@seeded
@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=4), st.booleans())
def test_one_pass_equals_the_separate_stages_and_masks_follow(moves, normalised):
    fused = apart = coordinates(12, 11, 11)
    last = [("normalize", {"mean": 3.3, "std": 1.7})] if normalised else []
    for name, arguments in moves + last:
        fused = fused.apply(name, **arguments)
        apart = apart.apply(name, **arguments).map_batch(lambda batch: batch)
    batch = whole(fused)
    assert_same(batch, whole(apart))
    assert_same(batch, fused.read(np.arange(12)))
    numbers = np.rint(batch["image"] * 1.7 + 3.3) if normalised else batch["image"]
    assert (numbers[:, 0] == batch["mask"]).all()
    assert (batch["coarse"] == batch["mask"]).all()


def test_the_common_chain_is_one_pass(monkeypatch):
    from feedline.plugins.stages.geometry import crop_kernels

    passes, move = [], crop_kernels.move
    monkeypatch.setattr(crop_kernels, "move", lambda *a: passes.append(1) or move(*a))
    monkeypatch.setattr(crop_kernels, "scale", None)
    chain = pictures()[0].apply("random_crop", size=8, padding=4).apply("flip")
    whole(chain.apply("normalize", mean=[120, 110, 100], std=60))
    assert passes == [1]


def test_masks_by_name_and_their_own_fill():
    source = coordinates(30, 4, 4).apply("rename", coarse="depth")
    batch = whole(source.apply("random_crop", size=4, padding=2, masks=["depth"], mask_fill=255))
    assert_same(batch["mask"] == 255, batch["image"][:, 0] == 0)
    assert (batch["depth"] == np.where(batch["image"][:, 0], batch["image"][:, 0], 255)).all()


RANDOM = [
    *[(name, arguments) for name, arguments in MOVES if name != "center_crop"],
    ("random_resized_crop", {"size": 8}),
    ("color_jitter", {"brightness": 0.4, "hue": 0.1}),
    ("band_jitter", {}),
    ("gaussian_noise", {"std": 5}),
    ("erase", {}),
]


@pytest.mark.parametrize(("name", "arguments"), RANDOM)
def test_random_stages_follow_the_position_alone(name, arguments):
    images = [pictures(1, (3, side, side))[1][0] for side in [12] * 20 + [14] * 20]
    pipeline = fl.source("arrays", data={"image": images}).apply(name, **arguments)
    ragged = list(whole(pipeline)["image"])
    assert_same(ragged, [pipeline[index]["image"] for index in range(40)])
    assert_same(ragged[:20], list(pipeline.read(np.arange(20))["image"]))
    epochs = [pipeline.read(np.arange(20) + 40 * number)["image"] for number in range(3)]
    assert not any(np.array_equal(a, b) for a, b in itertools.combinations(epochs, 2))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("random_crop", {"size": 10}, "10×10 is larger than its image of 9×12. Lower size"),
        ("center_crop", {"size": 13}, "larger than its image"),
        ("multiview", {"size": 13}, "larger than its image"),
        ("dihedral", {}, "needs a square, not 9×12. Crop first"),
        ("flip", {"field": "imgae"}, "Did you mean 'image'"),
        ("flip", {"masks": "segmentation"}, "unknown field 'segmentation'"),
        ("flip", {"masks": "small"}, "cannot move together"),
        ("flip", {"field": "text"}, "arrays of numbers, not str"),
        ("flip", {"field": "label"}, "must hold pictures"),
        ("resize", {"size": 4, "field": "small"}, "is int64.*apply.'cast'"),
        ("random_crop", {"size": 4, "padding": 1, "fill": -1}, "cannot hold the fill -1"),
    ],
)
def test_errors_name_the_stage_and_the_remedy(name, arguments, message):
    others = {"small": np.zeros((6, 2, 2), int), "text": ["a"] * 6, "label": np.arange(6)}
    chain = pictures(**others)[0].apply(name, **arguments).apply("flip")
    with pytest.raises(fl.SampleError, match=f"stage '{name}' failed at position 0.*{message}"):
        whole(chain.apply("normalize", mean=1, std=2))


def test_a_batch_that_is_streamed_past_the_caches_equals_its_rows():
    chain = pictures(400, (3, 32, 32))[0].apply("random_crop", size=32, padding=4).apply("dihedral")
    chain = chain.apply("normalize", mean=100, std=7)
    assert_same(whole(chain)["image"], np.stack([sample["image"] for sample in chain]))


@pytest.mark.parametrize("stage", ["flip", "dihedral", "erase", "normalize"])
def test_channels_last_is_refused(stage):
    source = fl.source("arrays", data={"image": np.zeros((2, 32, 32, 3), np.uint8)})
    with pytest.raises(fl.FeedlineError, match="looks like H×W×C"):
        source.apply(stage)[0]


def test_one_mean_suits_any_layout():
    source = fl.source("arrays", data={"image": np.full((2, 32, 32, 3), 5, np.uint8)})
    assert (source.apply("normalize", mean=1, std=2)[0]["image"] == 2).all()


def test_a_label_for_each_pixel_is_not_left_behind():
    source = coordinates(3, 4, 4).apply("select", fields=["image", "mask"])
    renamed = source.apply("rename", mask="label")
    assert_same(renamed.apply("flip", p=1)[0]["label"], source[0]["mask"][:, ::-1])
    source = fl.source(list(renamed))  # Nothing says now that it is a mask.
    with pytest.raises(fl.UsageError, match="kinds={'label': 'mask'}"):
        source.apply("flip")[0]
    flipped = source.apply("flip", p=1, masks=["label"])
    assert_same(flipped[0]["label"], source[0]["label"][:, ::-1])


def test_stages_take_no_data_from_meta():
    class Tiles(list):
        meta = {"nodata": {"mask": 255}}

    tiles = Tiles([{"image": np.ones((1, 2, 2), np.uint8), "mask": np.zeros((2, 2), np.uint8)}])
    padded = fl.source(tiles).apply("random_crop", size=4, padding=1).apply("weight_map")[0]
    assert_same(padded["mask"], np.pad(tiles[0]["mask"], 1, constant_values=255))
    assert_same(padded["weight"], padded["image"].astype(np.float32))
    recoded = fl.source(tiles).apply("cast", field="mask", dtype="int8")
    assert not recoded.apply("random_crop", size=4, padding=1)[0]["mask"].any()
