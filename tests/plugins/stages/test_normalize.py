"""``normalize`` knows what it is given: whose figures, which units, and where no data is."""

import numpy as np
import pytest
import rasterio
from PIL import Image

import feedline as fl
from tests.support import assert_same, put, whole
from tests.support.geodata import landcover, write
from tests.support.servers import web_server

pytestmark = pytest.mark.usefixtures("silent")

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (60, 3, 8, 8), np.uint8)
X = RNG.lognormal(0, 2, (60, 4)).astype(np.float32)
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SHARES = {"valid": 0.3, "train": 0.7}


def data(**columns):
    ids = np.arange(60)
    return fl.source("arrays", data={"id": ids, "label": ids % 5 // 4, "image": PIXELS, **columns})


def figures(pipeline, **arguments):
    return pipeline.apply("normalize", **arguments).meta["normalize"]


def assert_of(found, ids, scale=1):
    pixels = PIXELS[ids].astype(float) * scale
    expected = pixels.mean(axis=(0, 2, 3)), pixels.std(axis=(0, 2, 3))
    np.testing.assert_allclose([found["mean"], found["std"]], expected, rtol=1e-6)


AUGMENTATIONS = [
    lambda part: part,
    lambda part: part.shuffle().apply("random_crop", size=8, padding=4).apply("flip"),
    lambda part: part.balance().apply("color_jitter", brightness=0.5).apply("erase").repeat(2),
    lambda part: part.apply("resize", size=4).cache().apply("mixup", classes=2),
    lambda part: part.take(3).map(lambda sample: {"label": 0}, reads="label", writes="label"),
    lambda part: fl.mix([part.apply("multiview", size=4), part.apply("multiview", size=4)]),
]


@pytest.mark.parametrize("augment", AUGMENTATIONS)
@pytest.mark.parametrize("name", SHARES)
def test_every_part_gets_the_figures_of_training(name, augment):
    parts = data().split(SHARES)
    scaled = augment(parts[name]).apply("cast", dtype="float32", scale=1 / 255)
    assert_of(figures(scaled), parts["train"].column("id"), 1 / 255)


def test_a_random_function_gives_all_parts_the_same_figures():
    def noisy(sample, rng):
        return sample | {"image": sample["image"].ravel()[:16] + rng.normal(0, 9, 16)}

    parts = data().split(SHARES).values()
    first, second = (figures(each.apply("flip").map(noisy)) for each in parts)
    assert first == second


@pytest.mark.parametrize(
    ("shares", "trained"),
    [({"a": 0.2, "b": 0.5, "c": 0.3}, "b"), ({"test": 0.8, "train_few": 0.2}, "train_few")],
)
def test_which_part_is_trained_on(shares, trained):
    parts = data().split(shares)
    for part in parts.values():
        assert_of(figures(part), parts[trained].column("id"))


def test_splits_within_splits_joins_and_folds():
    outer = data().split({"train": 0.6, "rest": 0.4})
    trained = outer["train"].column("id")
    for part in outer["rest"].split({"valid": 0.5, "test": 0.5}).values():
        assert_of(figures(part), trained)
    extra = fl.source("arrays", data={"extra": np.zeros(24)})
    assert_of(figures(fl.join([outer["rest"], extra])), trained)
    folds = data().split(dict.fromkeys("abcd", 0.25))
    for held_out in "ab":
        pool = fl.concat([part for name, part in folds.items() if name != held_out])
        assert_of(figures(pool), pool.column("id"))
        with pytest.raises(fl.UsageError, match="Give its figures"):
            figures(folds[held_out])


def test_a_recipe(tmp_path):
    np.savez(tmp_path / "rows.npz", x=X)
    stages = '[{ name = "split", fractions = { train = 0.8, valid = 0.2 } }, "normalize"]'
    path = put(
        tmp_path / "a.toml", f'source = {{ name = "arrays", path = "rows.npz" }}\nstages = {stages}'
    )
    train, valid = (fl.load(path, part=name) for name in ("train", "valid"))
    assert train.meta == valid.meta
    np.testing.assert_allclose(train.column("x").mean(axis=0), 0, atol=1e-5)


def test_a_remote_part_is_measured_on_a_few_shards(tmp_path, cache_dir):
    data().write(tmp_path / "set", 2)
    with web_server(tmp_path) as server:
        parts = fl.open(f"{server.url}/set").split(SHARES)
        found = [figures(part.shuffle(window=2), max_samples=12) for part in parts.values()]
        assert found[0] == found[1]
        assert len({each for each in server.asked if each.endswith(".tar")}) <= 10


def test_measuring_before_a_split(tmp_path):
    measured = data().apply("normalize")
    for refused in (measured.apply("rename", image="x").map(dict), measured.write(tmp_path)):
        with pytest.raises(fl.UsageError, match="normalize has measured.*Split first"):
            refused.split(SHARES)
    given = data().apply("normalize", **measured.meta["normalize"])
    settled = measured.with_meta(feedline_fields={"image": {"is_measured": None}})
    assert_same(*(whole(each.split(SHARES)["valid"]) for each in (given, settled)))


def test_held_out_data_is_never_measured(tmp_path):
    stored = {name: part.write(tmp_path / name) for name, part in data().split(SHARES).items()}
    for name in ("train", "val"):
        (tmp_path / "photos" / name / "a").mkdir(parents=True)
        Image.new("RGB", (4, 4), 9).save(tmp_path / "photos" / name / "a" / "0.png")
        put(tmp_path / "tables" / f"{name}.csv", "x,y\n1,a\n2,b\n")
    for held_out in (
        stored["valid"].shuffle(),
        stored["valid"].split({"a": 0.5, "b": 0.5})["a"],
        fl.source("image_folder", path=tmp_path / "photos" / "val"),
        fl.source("image_folder", path=tmp_path / "photos", split="valid"),
        fl.source("table", path=tmp_path / "tables" / "val.csv"),
        fl.source("table", path=tmp_path / "tables", split="valid"),
    ):
        with pytest.raises(fl.UsageError, match="statistics must come from the training data"):
            held_out.apply("normalize")
        assert figures(held_out.with_meta(feedline_notes={"held_out": None}))
    assert_of(figures(stored["train"]), stored["train"].column("id"))
    assert_of(figures(fl.concat(stored.values())), np.arange(60))
    assert stored["valid"].split(SHARES)["train"].apply("normalize")


def fractions():
    return data().apply("cast", dtype="float32", scale=1 / 255)


@pytest.mark.parametrize("before", [None, "flip"])
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("source", "wrong", "right"),
    [
        (lambda: data().apply("band_jitter"), IMAGENET, IMAGENET | {"scale": 1 / 255}),
        (fractions, IMAGENET | {"scale": 1 / 255}, IMAGENET),
        (fractions, {"mean": 120, "std": 60}, {"mean": 0.5, "std": 0.25}),
    ],
)
def test_figures_for_another_range(source, wrong, right, on_device, before):
    def batch(arguments):
        moved = source().apply(before) if before else source()
        loader = moved.apply("normalize", **arguments, on_device=on_device).loader(
            4, on_error="skip"
        )
        return next(iter(loader))["image"]

    with pytest.raises(fl.FeedlineError, match="scale"):
        batch(wrong)
    assert 0.5 < batch(right).std() < 2


def test_values_that_only_look_like_another_range():
    black = data(image=np.zeros((60, 3, 8, 8), np.float32))
    assert black.apply("normalize", **IMAGENET, scale=1 / 255)[0]["image"].max() < 0
    dark = data(image=PIXELS // 128 + 1).apply("band_jitter")
    assert dark.apply("normalize", **IMAGENET, scale=1 / 255)[0]["image"].max() < 0
    outlier = fl.source([{"x": np.float32([900, 0.5])}])
    assert outlier.apply("normalize", mean=0.5, std=0.5)[0]["x"][0] == 1799
    assert (
        data().apply("band_jitter").apply("normalize", **IMAGENET, scale=1)[0]["image"].max() > 99
    )


def test_cast_on_the_device_does_not_scale_twice():
    def first(pipeline):
        scaled = pipeline.apply("cast", dtype="float32", scale=1 / 255, on_device=True)
        return next(iter(scaled.loader(2, device="cpu")))["image"]

    with pytest.raises(fl.FeedlineError, match="scaled already"):
        first(fractions())
    np.testing.assert_allclose(first(data(image=PIXELS.astype("f4"))), PIXELS[:2] / 255, rtol=1e-6)


def test_cast_does_not_scale_twice():
    with pytest.raises(fl.UsageError, match="scaled already"):
        fractions().apply("cast", dtype="float16", scale=1 / 255)[0]
    assert fractions().apply("cast", dtype="uint8", scale=255)[0]["image"].max() == PIXELS[0].max()
    jittered = data().apply("band_jitter").apply("cast", dtype="float32", scale=1 / 255)
    assert jittered[0]["image"].max() > 0.5


def test_normalising_twice(tmp_path):
    once = data().apply("normalize")
    for again in (once.apply("flip"), once.write(tmp_path / "set")):
        for arguments in ({}, once.meta["normalize"]):
            with pytest.raises(fl.UsageError, match="normalised already"):
                again.apply("normalize", **arguments)
    # As a set that has only the entry of meta.
    noted = fl.source(list(once)).with_meta(**once.meta)
    with pytest.raises(fl.UsageError, match="normalised already"):
        noted.apply("normalize", **once.meta["normalize"])[0]
    raw = data().apply("cast", dtype="float32").with_meta(**once.meta).write(tmp_path / "raw")
    assert_same(raw.apply("normalize", **raw.meta["normalize"])[0], once[0])
    in_two_steps = data().apply("normalize", mean=0, std=255).apply("normalize", **IMAGENET)
    assert 0.5 < in_two_steps[0]["image"].std() < 2


def test_figures_are_kept_for_each_field(tmp_path):
    both = data(x=X).apply("normalize").apply("normalize", field="x")
    stored = both.write(tmp_path)
    assert_same(whole(data(x=X).apply("normalize", **stored.meta["normalize"])), whole(both))
    assert_of(stored.apply("rename", image="y").fields["y"].figures, np.arange(60))
    with pytest.raises(fl.UsageError, match="each= takes"):
        data().apply("normalize", **both.meta["normalize"], mean=1, std=1)


def test_four_axes():
    volumes = data(image=RNG.normal(5, [[[[1]]], [[[100]]]], (60, 2, 3, 6, 6)))
    with pytest.raises(fl.UsageError, match="axis=0.*axis=-3"):
        volumes.apply("normalize")
    found = volumes.apply("normalize", axis=0).column("image")
    np.testing.assert_allclose(found.std(axis=(0, 2, 3, 4)), 1, atol=1e-4)
    assert len(figures(volumes, per_channel=False)["mean"]) == 1
    assert len(figures(data().apply("multiview", size=6))["mean"]) == 3
    assert volumes.apply("normalize", mean=[1, 2, 3], std=1)[0]["image"].shape == (2, 3, 6, 6)
    with pytest.raises(fl.UsageError, match="which axis"):
        data(image=np.ones((60, 3, 3, 6, 6))).apply("normalize", mean=[1, 2, 3], std=1)[0]


def with_gap(folder, dtype, nodata):
    pixels = RNG.normal(1000, 100, (2, 16, 16)).astype(dtype)
    pixels[:, :, :4], pixels[0, :, 8] = nodata, 0
    return landcover(images=write(folder / "a.tif", pixels, nodata=float(nodata)), patch=16)


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("f4", np.nan), ("f4", np.finfo("f4").min), ("i2", -9999), ("u2", 0)]
)
@pytest.mark.parametrize(
    "stage",
    [None, ("flip", {"p": 0}), ("band_jitter", {}), ("cast", {"dtype": "float32", "scale": 1e-4})],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_no_data_comes_out_as_zero(dtype, nodata, stage, on_device, tmp_path):
    patches = with_gap(tmp_path, dtype, nodata)
    if stage and stage[0] == "band_jitter" and dtype == "i2":
        patches = patches.apply("cast", dtype="float32")
    patches = patches.apply(stage[0], **stage[1]) if stage else patches
    (image,) = next(iter(patches.apply("normalize", on_device=on_device).loader(1)))["image"]
    assert not image[:, :, :4].any()
    assert image[:, :, 4:].all()
    assert 0.5 < image[1, :, 4:].std() < 2


def test_no_data_that_resampling_has_blended_in(tmp_path):
    patches = with_gap(tmp_path, "f4", -9999)
    with pytest.raises(fl.UsageError, match="Put normalize before"):
        patches.apply("resize", size=10).apply("normalize")
    assert np.abs(patches.apply("normalize").apply("resize", size=10)[0]["image"]).max() < 9


def test_nan_stays_in_what_is_no_picture():
    assert np.isnan(
        fl.source([{"x": np.array([np.nan, 1])}]).apply("normalize", mean=1, std=2)[0]["x"][0]
    )


def test_tiles_with_other_offsets(tmp_path):
    paths = []
    for name, stored, offset in (("a", 500, 0.0), ("b", 1500, -0.1), ("c", 1700, -0.1)):
        paths.append(write(tmp_path / f"{name}.tif", np.full((8, 8), stored, np.uint16)))
        with rasterio.open(paths[-1], "r+") as file:
            file.scales, file.offsets = [1e-4], [offset]
    with pytest.raises(fl.UsageError, match="scaled=True"):
        landcover(images=paths, patch=8)
    with pytest.raises(fl.UsageError, match="other offsets"):
        fl.concat([landcover(images=path, patch=8) for path in paths])[0]
    scaled = landcover(images=paths, patch=8, scaled=True).column("image")
    np.testing.assert_allclose(scaled[:, 0, 0, 0], [0.05, 0.05, 0.07], atol=1e-6)
    raw = landcover(images=paths, patch=8, scaled=False)
    assert raw[0]["image"].max() == 500
    assert "scaled" not in repr(raw)
    assert len(landcover(images=paths[1:], patch=8)) == 2


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("stage", ["flip", "dihedral", "resize", "affine"])
def test_one_pass_clears_nan_as_the_separate_stages_do(stage, dtype):
    pixels = np.where(PIXELS < 9, np.nan, PIXELS)[:, 0].repeat(5, axis=1).repeat(5, axis=2)
    arguments = {"resize": {"size": 30}, "affine": {"degrees": 20, "interpolation": "nearest"}}
    source = fl.source("arrays", data={"y": pixels.astype("f4" if stage == "resize" else dtype)})
    moved = source.apply(stage, field="y", **arguments.get(stage, {}))
    expected = (np.nan_to_num(moved.column("y"), nan=100) - 100) / 50
    for each in (moved, moved.map(dict)):
        found = each.apply("normalize", field="y", mean=100, std=50).column("y")
        np.testing.assert_allclose(found, expected, atol=1e-5)
