import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional

import feedline as fl
from feedline.testing import check_stage
from tests.support import assert_same, whole

pytestmark = pytest.mark.kernels


def pictures(dtype, shape=(3, 19, 37), size=6):
    values = np.random.default_rng(0).integers(0, 256, (size, *shape))
    images = (values / 255 if dtype == "float32" else values).astype(dtype)
    return images, fl.source("arrays", data={"image": images})


def assert_like(found, expected):
    """A tie may be rounded either way."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=1 if found.dtype == np.uint8 else 3e-6)
    assert found.dtype == expected.numpy().dtype
    assert found.dtype != np.uint8 or (found != expected.numpy()).mean() < 1e-3


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(("sigma", "span"), [(0.1, 5), (0.8, 3), (2.0, 23), (1.3, None)])
def test_blur_is_torchvisions(dtype, sigma, span):
    images, data = pictures(dtype)
    expected = functional.gaussian_blur(torch.tensor(images), [span or 9] * 2, [sigma] * 2)
    assert_like(whole(data.apply("blur", sigma=sigma, kernel_size=span))["image"], expected)


def test_sigma_is_drawn_evenly_and_tiny_pictures_keep_their_level():
    dots = np.zeros((400, 1, 15, 15), np.float32)
    dots[..., 7, 7] = 1
    blurred = whole(fl.source("arrays", data={"image": dots}).apply("blur", sigma=(0.8, 1.8)))
    sigmas = np.sqrt(blurred["image"].sum(axis=(1, 2)) @ (np.arange(15) - 7) ** 2)
    np.testing.assert_allclose(np.quantile(sigmas, [0, 0.5, 1]), [0.8, 1.3, 1.8], atol=0.06)
    flat = fl.source("arrays", data={"image": np.full((1, 1, 2), 77, np.uint8)})
    assert flat.apply("blur", sigma=5)[0]["image"].tolist() == [[77, 77]]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_grayscale_and_solarize_are_torchvisions(dtype):
    images, data = pictures(dtype)
    tensor, top = torch.tensor(images), 1 if dtype == "float32" else 255
    assert_like(whole(data.apply("grayscale"))["image"], functional.rgb_to_grayscale(tensor, 3))
    for threshold in (None, top, 0.2 * top):
        expected = functional.solarize(tensor, top / 2 if threshold is None else threshold)
        assert_same(whole(data.apply("solarize", threshold=threshold))["image"], expected.numpy())


@pytest.mark.parametrize("stage", ["blur", "grayscale", "solarize", "color_jitter"])
def test_p_chooses_samples_and_leaves_their_draws(stage):
    images, data = pictures("uint8", (3, 6, 6), 1000)
    given = {"blur": {"sigma": (1, 2)}, "color_jitter": {"hue": 0.5, "brightness": 0.9}}.get(
        stage, {}
    )
    always, some = (whole(data.apply(stage, p=p, **given))["image"] for p in (1, 0.3))
    is_changed = (some != images).any(axis=(1, 2, 3))
    assert is_changed.mean() == pytest.approx(0.3, abs=0.05)
    assert_same(some[is_changed], always[is_changed])
    check_stage(stage, p=0.5, **given)


def test_solarize_refuses_other_units():
    data = pictures("uint8")[1]
    for chain in (
        lambda: data.apply("solarize", threshold=0.5),
        lambda: pictures("float32")[1].apply("solarize", threshold=128),
        lambda: data.apply("cast", dtype="float32").apply("solarize"),
        lambda: data.apply("normalize").apply("solarize"),
    ):
        with pytest.raises(fl.UsageError, match="units|from 0 to"):
            chain()[0]
