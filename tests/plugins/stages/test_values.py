import colorsys

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms.v2 import functional as tv

import feedline as fl
from feedline.plugins.stages import colour_kernels
from tests.support import assert_same, epoch, numbered, whole
from tests.support.sources import dtypes, pictures

pytestmark = pytest.mark.kernels


def arrays(**data):
    return fl.source("arrays", data=data)


def jittered(image, brightness, contrast, saturation, hue, top):
    def clip(values):
        return values.clip(0, top) if top else values

    def luma(values):
        return np.tensordot([0.2989, 0.587, 0.114], values[:3], 1) if len(values) > 2 else values[0]

    image = clip(image * brightness)
    image = clip(image * contrast + luma(image).mean() * (1 - contrast))
    if len(image) > 2:
        image[:3] = clip(image[:3] * saturation + luma(image) * (1 - saturation))
        for pixel in image[:3].T:
            h, s, v = colorsys.rgb_to_hsv(*pixel)
            pixel[:] = colorsys.hsv_to_rgb((h + hue) % 1, s, v)
    return image


@dtypes
@pytest.mark.parametrize("bands", [1, 2, 3, 5])
def test_the_jitter_kernel_equals_the_reference(dtype, bands):
    images = pictures(3, (bands, 77), dtype)[1]
    settings = np.float32([[1.3, 0.7, 0.8, 0.2], [0.6, 0.9, 0.3, -0.45], [1, 1, 1, 0]])
    top, out = {"uint8": 255, "uint16": 65535, "float32": 0}[dtype], np.empty_like(images)
    colour_kernels.jitter(images, settings, np.float32(top), out)
    for image, each, result in zip(images, settings.astype(float), out, strict=True):
        np.testing.assert_allclose(result, jittered(image, *each, top), atol=0.55 if top else 1e-3)


def test_the_jitter_kernel_is_within_one_level_of_torchvision():
    images = pictures(1, (3, 8, 9))[1]
    out = np.empty((1, 3, 72), np.uint8)
    settings = np.float32([[1.2, 1.3, 1.4, 0.1]])
    colour_kernels.jitter(images.reshape(out.shape), settings, np.float32(255), out)
    expected = tv.adjust_contrast(tv.adjust_brightness(torch.tensor(images) / 255, 1.2), 1.3)
    expected = tv.adjust_hue(tv.adjust_saturation(expected, 1.4), 0.1) * 255
    np.testing.assert_allclose(out.reshape(images.shape), expected, atol=1)


def test_color_jitter_draws_even_factors_and_leaves_masks_alone():
    source = arrays(image=np.ones((1, 3, 2, 2), np.float32), mask=np.ones((1, 2, 2), np.uint8))
    batch = whole(source.apply("color_jitter", brightness=0.4).repeat(2000))
    assert stats.kstest(batch["image"][:, 0, 0, 0], "uniform", (0.6, 0.8)).pvalue > 1e-3
    assert (batch["mask"] == 1).all()


@dtypes
def test_band_jitter_follows_its_formula(dtype):
    source, (image,) = pictures(1, (4, 7, 9), dtype)
    results = whole(source.apply("band_jitter").repeat(500))["image"]
    mean = image.mean(axis=(1, 2), keepdims=True, dtype=float)
    brightness = results.mean(axis=(2, 3), keepdims=True) / mean
    contrast = results.std(axis=(2, 3), keepdims=True) / image.std(axis=(1, 2), keepdims=True)
    expected = (image - mean) * contrast + mean * brightness
    np.testing.assert_allclose(results, expected, atol=1e-5 * image.max())
    factors = np.hstack([brightness, contrast]).reshape(500, 8)
    assert stats.kstest(factors.ravel(), "uniform", (0.95, 0.1)).pvalue > 1e-3
    assert np.abs(np.corrcoef(factors.T) - np.eye(8)).max() < 0.17


def test_gaussian_noise():
    floats = arrays(image=np.zeros((50, 3, 9, 9), np.float32)).apply("gaussian_noise", std=7)
    assert stats.kstest(whole(floats)["image"].ravel() / 7, "norm").pvalue > 1e-3
    bright = arrays(image=np.full((50, 3, 9, 9), 250, np.uint8)).apply("gaussian_noise", std=7)
    values = whole(bright)["image"]
    assert values.min() > 200
    assert (values == 255).mean() == pytest.approx(stats.norm.sf(4.5 / 7), abs=0.02)


def test_erase_fills_one_box_in_every_band():
    source = arrays(image=np.ones((1, 2, 40, 50), np.uint16)).apply("erase", p=0.3, value=9)
    erased = whole(source.repeat(1500))["image"] == 9
    assert (erased[:, 0] == erased[:, 1]).all()
    erased = erased[erased.any(axis=(1, 2, 3)), 0]
    assert stats.binomtest(len(erased), 1500, 0.3).pvalue > 1e-3
    areas = erased.sum(axis=(1, 2))
    assert (areas == erased.any(axis=1).sum(axis=1) * erased.any(axis=2).sum(axis=1)).all()
    np.testing.assert_allclose(
        np.quantile(areas / 2000, [0, 0.5, 1]), [0.02, 0.175, 0.33], atol=0.02
    )


def test_normalize_is_within_rounding_of_torchvision():
    source, images = pictures()
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    result = whole(source.apply("normalize", mean=mean, std=std, scale=1 / 255))["image"]
    assert result.dtype == np.float32
    np.testing.assert_allclose(
        result, tv.normalize(torch.tensor(images) / 255, mean, std), atol=1e-6
    )
    with pytest.raises(fl.SampleError, match="scale=1/255"):
        whole(source.apply("normalize", mean=mean, std=std))


@pytest.mark.parametrize(
    ("shape", "arguments", "axes"),
    [
        ((3, 4, 5), {}, (0, 2, 3)),
        ((3, 4, 5), {"per_channel": False}, None),
        ((2, 3, 4, 5), {"axis": -3}, (0, 1, 3, 4)),
        ((2, 3, 4, 5), {"axis": 0}, (0, 2, 3, 4)),
        ((4, 5), {}, None),
        ((4, 5), {"axis": 1}, (0, 1)),
        ((6,), {}, 0),
        ((), {}, None),
    ],
)
def test_computed_statistics(shape, arguments, axes):
    x = np.random.default_rng(0).normal(
        1e9, np.arange(1, 301).reshape(-1, *[1] * len(shape)), (300, *shape)
    )
    x[5] = np.nan
    found = arrays(x=x).apply("normalize", **arguments).meta["normalize"]
    np.testing.assert_allclose(found["mean"], np.ravel(np.nanmean(x, axes)), rtol=1e-14)
    np.testing.assert_allclose(found["std"], np.ravel(np.nanstd(x, axes)), rtol=1e-8)


def test_validation_data_takes_the_training_statistics(tmp_path):
    train, valid = pictures(40)[0], pictures(3)[0]
    stored = train.apply("normalize").write(tmp_path)
    np.testing.assert_allclose(whole(stored)["image"].std(axis=(0, 2, 3)), 1, rtol=1e-5)
    result = whole(valid.apply("normalize", **stored.meta["normalize"]))["image"]
    assert_same(result, whole(stored)["image"][:3])


def test_statistics_come_from_a_capped_fair_sample():
    reads = []
    ordered = numbered(100_000).map(lambda s: reads.append(1) or {"x": float(s["id"])})
    found = ordered.apply("normalize", max_samples=2000).meta["normalize"]
    assert len(reads) == 2000
    assert found["mean"] == pytest.approx([50_000], rel=0.04)
    assert ordered.apply("normalize", max_samples=2000).meta["normalize"] == found


def test_ragged_and_constant_channels():
    images = [np.stack([np.full((n, n), n), np.full((n, n), 5)]) for n in (1, 2)]
    found = arrays(image=images).apply("normalize").meta["normalize"]
    assert (found["mean"], found["std"]) == ([1.8, 5], pytest.approx([0.4, 1]))


def test_cast():
    source = arrays(image=np.array([[0.4, 1.6, 255.2]]))
    assert_same(source.apply("cast", dtype=torch.uint8)[0]["image"], np.uint8([0, 2, 255]))
    assert_same(source.apply("cast", dtype="f2", scale=10)[0]["image"], np.float16([4, 16, 2552]))


@pytest.mark.parametrize("shape", [(), (3,), (4, 5)])
@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("axis", [0, -1])
def test_one_hot(shape, classes, axis):
    values = np.random.default_rng(0).choice([0, 1, 2, 255], (20, *shape)).astype(np.uint8)
    hot = arrays(v=values).apply("one_hot", classes=classes, field="v", axis=axis, ignore=[1, 255])
    table = np.eye(256, classes, dtype=np.float32)
    table[1] = 0
    assert_same(whole(hot)["v"], np.moveaxis(table[values], -1, 1 if axis == 0 else -1))


def test_select_and_rename_need_no_scan_and_keep_files(data, tmp_path):
    photos = fl.source("image_folder", path=data / "imagefolder")
    renamed = photos.apply("rename", image="label", label="y").apply(
        "select", fields=["label", "y"]
    )
    assert_same(renamed.column("y"), photos.column("label"))
    renamed.take(2).write(tmp_path)
    assert b"000000001.label.jpg" in (tmp_path / "shard-000000.tar").read_bytes()
    assert list(photos.apply("select", fields="label")[0]) == ["label"]


def test_pad():
    source = arrays(words=[[1], [], [2, 3, 4]])
    longest = whole(source.apply("pad", field="words", value=-1))
    assert_same(longest["words"], np.array([[1, -1, -1], [-1, -1, -1], [2, 3, 4]]))
    cut = whole(source.apply("pad", field="words", length=2, truncate=True))
    assert (cut["words"].tolist(), cut["words_length"].tolist()) == (
        [[1, 0], [0, 0], [2, 3]],
        [1, 0, 2],
    )
    loader = source.repeat(50).apply("pad", field="words").loader(1)
    assert [batch["words"].shape[1] for batch in loader] == [1, 0, 3] * 50


@pytest.mark.parametrize(
    "filled",
    [
        lambda data, fill: data.apply("pad", field="x", length=3, value=fill),
        lambda data, fill: data.pack("x", 3, pad=fill),
    ],
)
def test_a_fill_is_rounded_but_never_to_infinity(filled):
    data = arrays(x=[np.ones(2, np.float16)] * 2)
    for fill in (0.1, -6e4, -np.inf, np.nan):
        assert_same(filled(data, fill)[0]["x"], np.array([1, 1, fill], np.float16))
    with pytest.raises(fl.FeedlineError, match=r"float16, which cannot hold the fill -1e\+09"):
        filled(data, -1e9)[0]


def test_to_pil():
    source, images = pictures()
    assert_same(np.asarray(source.apply("to_pil")[2]["image"]), images[2].transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("normalize", {"mean": [1, 2], "std": 1}, "have 2 values.*3 channels"),
        ("normalize", {"mean": 1}, "both mean= and std="),
        ("normalize", {"mean": 1, "std": 0}, "std above 0"),
        ("normalize", {"field": "imag"}, "Did you mean 'image'"),
        ("cast", {"dtype": "int8"}, "do not fit int8"),
        ("cast", {"dtype": "float16", "scale": 1000}, "do not fit float16"),
        ("cast", {"dtype": "bfloat16"}, "must name a NumPy number"),
        ("one_hot", {"classes": 3}, "holds 3, which is outside 0 to 2"),
        ("one_hot", {"classes": 3, "field": "ragged"}, "not integers"),
        ("pad", {"field": "ragged"}, "differ along other axes"),
        ("pad", {"field": "image", "length": 2}, "truncate=True"),
        ("rename", {"label": "image"}, "two fields would be named 'image'"),
        ("select", {"fields": ["lable"]}, "Did you mean 'label'"),
        ("to_pil", {"field": "ragged"}, "Pillow cannot hold"),
        ("color_jitter", {}, "would change nothing"),
        ("gaussian_noise", {"std": 0.1}, "rounded away"),
    ],
)
def test_errors(name, arguments, message):
    source = pictures(label=np.arange(6), ragged=[np.zeros((n, n)) for n in range(1, 7)])[0]
    with pytest.raises(fl.FeedlineError, match=message) as caught:
        epoch(source.apply(name, **arguments))
    assert name in str(caught.value) or "dtype" in arguments
