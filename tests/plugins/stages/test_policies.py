"""RandAugment and TrivialAugment against torchvision's, and erasing with noise."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

import feedline as fl
from feedline.kernels.random import row_keys
from feedline.plugins.stages.policies import RandAugment, TrivialAugment
from feedline.plugins.stages.policy_operations import Operation, moves_pixels
from tests.support import assert_same, whole

pytestmark = pytest.mark.kernels

KEYS = row_keys(1, np.arange(400))


@pytest.fixture(scope="module")
def photo(data):
    pixels = np.asarray(Image.open(data / "coco" / "keypoints" / "000000000785.jpg").reduce(5))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)) // 2 + 40


def their_name(policy, operation):
    return next(
        n
        for n in policy._AUGMENTATION_SPACE
        if n.upper() == Operation(operation).name.replace("_", "")
    )


def their_result(policy, image, operation, strength, interpolation):
    name, tensor = their_name(policy, operation), torch.from_numpy(image)
    strength = strength / 255 if name == "Solarize" else strength
    mode = InterpolationMode(interpolation)
    return policy._apply_image_or_video_transform(
        tensor, name, strength, mode, {"others": None}
    ).numpy()


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("bands", [1, 3])
def test_each_operation_equals_torchvisions(interpolation, bands, photo):
    image, stage = photo[:bands], TrivialAugment(interpolation)
    ours = stage({"image": np.stack([image] * len(KEYS))}, KEYS)["image"]
    (operations,), (strengths,) = stage.draws(KEYS, *image.shape[1:])
    assert set(operations) == set(Operation)
    for result, operation, strength in zip(ours, operations, strengths, strict=True):
        theirs = their_result(v2.TrivialAugmentWide(), image, operation, strength, interpolation)
        differences = np.abs(result.astype(int) - theirs)
        if moves_pixels(operation) and interpolation == "nearest":
            assert (differences > 0).mean() < 0.02, (operation, strength)  # Centres on an edge.
        else:
            assert differences.max() <= 1, (operation, strength)


@pytest.mark.parametrize("magnitude", [0, 9, 15, 30, None])
def test_strengths_are_torchvisions(magnitude):
    is_wide = magnitude is None
    stage = TrivialAugment() if is_wide else RandAugment(magnitude=magnitude)
    policy = v2.TrivialAugmentWide() if is_wide else v2.RandAugment()
    operations, strengths = stage.draws(row_keys(2, np.arange(30_000)), 200, 300)
    np.testing.assert_allclose(np.bincount(operations.ravel()) / operations.size, 1 / 14, rtol=0.1)
    for operation in Operation:
        name = their_name(policy, operation)
        levels, is_signed = policy._AUGMENTATION_SPACE[name]
        theirs = np.zeros(31) if (table := levels(31, 200, 300)) is None else table.double().numpy()
        theirs = theirs if is_wide else theirs[[magnitude]]
        theirs = (
            np.trunc(theirs + 1e-5)
            if "Translate" in name
            else theirs * (255 if name == "Solarize" else 1)
        )
        theirs = np.unique(np.append(theirs, -theirs) if is_signed else theirs)
        np.testing.assert_allclose(np.unique(strengths[operations == operation]), theirs, atol=1e-4)


def test_picks_follow_each_other(photo):
    stage = RandAugment(num_ops=3)
    ours = stage({"image": np.stack([photo] * 60)}, KEYS[:60])["image"]
    operations, strengths = stage.draws(KEYS[:60], *photo.shape[1:])
    errors = []
    for row, result in enumerate(ours):
        theirs = photo
        for pick in zip(operations[:, row], strengths[:, row], strict=True):
            theirs = their_result(v2.RandAugment(), theirs, *pick, "nearest")
        errors.append(np.abs(result.astype(int) - theirs).mean())
    assert max(errors) < 1


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (4, 3, 2), (2, 9, 9)])
def test_tiny_pictures_and_any_number_of_bands(shape):
    source = fl.source("arrays", data={"image": np.full((200, *shape), 7, np.uint8)})
    assert whole(source.apply("trivial_augment"))["image"].shape == (200, *shape)
    with pytest.raises(fl.SampleError, match="before normalize"):
        source.apply("normalize").apply("rand_augment")[0]


@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_erasing_with_noise_fills_the_same_boxes(dtype):
    source = fl.source("arrays", data={"image": np.ones((300, 3, 20, 30), dtype)})
    inside = whole(source.apply("erase"))["image"] == 0
    noisy = whole(source.apply("erase", value="random"))["image"]
    assert_same(noisy[~inside], np.ones((~inside).sum(), dtype))
    expected = (0, 1) if dtype == "f4" else (127.5, 73.9)
    np.testing.assert_allclose([noisy[inside].mean(), noisy[inside].std()], expected, 0.02, 0.02)
    assert abs(np.corrcoef(noisy[:, 0][inside[:, 0]], noisy[:, 1][inside[:, 0]])[0, 1]) < 0.03
