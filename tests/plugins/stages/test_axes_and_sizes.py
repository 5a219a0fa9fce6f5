import io

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.testing import check_stage
from tests.support import assert_same, whole
from tests.support.geodata import landcover, write


def counting(shape, size=60, **more):
    """Each value is its place, and the mask has those of the first channel."""
    image = np.broadcast_to(np.arange(np.prod(shape), dtype="f4").reshape(shape), (size, *shape))
    return fl.source("arrays", data={"image": image, "mask": image[:, 0].astype("i4"), **more})


@pytest.mark.parametrize(("shape", "size"), [((2, 12), (9,)), ((2, 5, 6, 7), (4, 4, 6))])
def test_crops_are_blocks_from_every_offset_with_their_masks(shape, size):
    data = counting(shape, 200)
    full, batch = data[0]["image"], whole(data.apply("random_crop", size=size))
    corners = [np.unravel_index(mask.flat[0], shape[1:]) for mask in batch["mask"]]
    assert len(set(corners)) == np.prod(np.subtract(shape[1:], size) + 1)
    for image, mask, corner in zip(batch["image"], batch["mask"], corners, strict=True):
        assert_same(image, full[:, *map(slice, corner, np.add(corner, size))])
        assert_same(mask, image[0].astype("i4"))
    check_stage("random_crop", data, size=size)


def test_centres_and_padding():
    assert counting((1, 10)).apply("center_crop", size=[4])[0]["mask"].tolist() == [3, 4, 5, 6]
    cube = counting((1, 3, 3, 3)).apply("center_crop", size=(1, 1, 1))[0]
    assert cube["image"].item() == 13
    series = counting((1, 3)).with_meta(nodata={"mask": -1})
    padded = series.apply("random_crop", size=(5,), padding=1, fill=9)[0]
    assert (padded["image"].tolist(), padded["mask"].tolist()) == (
        [[9, 0, 1, 2, 9]],
        [-1, 0, 1, 2, -1],
    )
    mirrored = series.apply("random_crop", size=(5,), padding=1, padding_mode="reflect")[0]
    assert mirrored["mask"].tolist() == [1, 0, 1, 2, 1]


@pytest.mark.parametrize(("shape", "axes"), [((2, 9), (-1,)), ((2, 3, 4, 5), (-3, -2, -1))])
def test_each_axis_is_mirrored_by_itself(shape, axes):
    data = counting(shape)
    full, flipped = data[0]["image"], whole(data.apply("flip", axis=axes))
    ways = {tuple(np.compress(bits, axes)) for bits in np.ndindex(*[2] * len(axes))}
    assert {each.tobytes() for each in flipped["image"]} == {
        np.flip(full, w).tobytes() for w in ways
    }
    assert_same(flipped["mask"], flipped["image"][:, 0].astype("i4"))
    check_stage("flip", data, axis=axes)


def test_series_of_any_lengths_are_cropped_and_nothing_as_long_is_left_behind():
    rows = [{"x": np.arange(n)[None], "y": np.arange(n), "tags": np.ones(9)} for n in (9, 12, 20)]
    with pytest.raises(fl.UsageError, match="leave 'y' behind.*masks='y'"):
        whole(fl.source(rows).apply("random_crop", size=(4,), field="x"))
    batch = whole(fl.source(rows).apply("random_crop", size=(4,), field="x", masks="y"))
    assert_same(batch["x"][:, 0], batch["y"])
    with pytest.raises(fl.UsageError, match="leave 'seg' behind"):
        whole(counting((1, 8, 8, 8), seg=np.ones((60, 8, 8, 8))).apply("flip", axis=-3))


@pytest.mark.parametrize(
    ("stage", "arguments", "message"),
    [
        ("flip", {"axis": 0}, "from the end"),
        ("flip", {"axis": -5}, "without 5 axes"),
        ("random_crop", {"size": (9, 2, 2)}, "9×2×2 is larger"),
        ("random_crop", {"size": (2,), "padding": (1, 1)}, "each of 1 axes"),
        ("random_crop", {"size": 2, "padding": (1,)}, "above and below"),
        ("center_crop", {"size": "mask"}, r"\(height, width\)"),
    ],
)
def test_bad_arguments(stage, arguments, message):
    with pytest.raises(fl.FeedlineError, match=message):
        counting((1, 4, 4, 4)).apply(stage, **arguments)[0]


def photos():
    rng, samples = np.random.default_rng(0), []
    for number in range(12):
        pixels = rng.integers(0, 256, (40 + number, 50, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        sample = {"image": fl.Encoded("jpg", file.getvalue()), "mask": pixels[..., 0] // 64}
        size = np.array([(16, 32), (32, 16), (24, 24)][number % 3])
        samples.append(sample | {"boxes": np.array([[5.0, 5, 45, 38]]), "size": size})
    return fl.source(samples).with_meta(kinds={"boxes": "boxes"})


@pytest.mark.parametrize("stage", ["resize", "center_crop", "random_crop", "random_resized_crop"])
def test_a_size_from_a_field_gives_what_that_size_would(stage):
    data = photos()
    for number, found in enumerate(data.apply(stage, size="size").apply("flip")):
        height, width = data[number]["size"].tolist()
        ratio = {"ratio": (3 / 4 * width / height, 4 / 3 * (width / height))}
        given = data.apply(stage, size=(height, width), **ratio if "resized" in stage else {})
        assert_same(found, given.apply("flip")[number])
    check_stage(stage, data, size="size")


def test_upside_down_moves_boxes_and_crops_of_files_alike():
    data = photos().apply("center_crop", size=(40, 50))
    for plain, flipped in zip(data, data.apply("flip", axis=-2, p=1), strict=True):
        assert_same(flipped["image"], plain["image"][:, ::-1])
        assert_same(flipped["mask"], plain["mask"][::-1])
        assert_same(flipped["boxes"][:, [1, 3]], 40 - plain["boxes"][:, [3, 1]])
    small = photos().apply("resize", size=9)
    assert_same(
        small.apply("flip", axis=(-1, -2), p=1)[0]["image"], small[0]["image"][:, ::-1, ::-1]
    )


@pytest.mark.parametrize("shape", [(3, 20, 20), (20, 20)])
@pytest.mark.parametrize("name", ["boxes", "keypoints"])
@pytest.mark.parametrize(
    ("stage", "given"), [("flip", {"axis": -1}), ("center_crop", {"size": (9,)})]
)
def test_one_axis_of_a_picture_leaves_no_coordinates_behind(shape, name, stage, given):
    places = np.float32([[1, 2, 5, 6]]).reshape(-1, 4 if name == "boxes" else 2)
    data = fl.source([{"image": np.zeros(shape, "u1"), name: places}] * 4)
    with pytest.raises(fl.UsageError, match=f"leave '{name}' behind"):
        data.apply(stage, **given)[0]
    assert_same(data.with_meta(kinds={name: "fixed"}).apply(stage, **given)[0][name], places)


def test_patches_that_one_axis_has_moved_are_not_stitched(tmp_path):
    patches = landcover(images=write(tmp_path / "a.tif", np.ones((8, 8), "u1")), patch=4)
    with pytest.raises(fl.UsageError, match="has flipped"):
        fl.stitch(patches.apply("flip", axis=-1, p=1), tmp_path / "map.tif").__enter__()


def test_a_mirrored_series_is_no_picture_whose_gaps_are_cleared():
    series = fl.source([{"x": np.float32([[np.nan, 1, 3]])}]).apply("flip", p=1, field="x", axis=-1)
    scaled = series.apply("normalize", field="x", mean=1, std=2)
    np.testing.assert_equal(scaled[0]["x"], [[1, 0, np.nan]])
