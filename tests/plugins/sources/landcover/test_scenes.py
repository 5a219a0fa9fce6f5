"""Scenes of several files, squares that splits keep whole, and regions of interest."""

import numpy as np
import pytest
import rasterio
from rasterio.warp import Resampling, calculate_default_transform, reproject

import feedline as fl
from tests.support import assert_same, whole
from tests.support.geodata import (
    CRS,
    codes,
    cut,
    imagery,
    landcover,
    over_pixels,
    pixels_in,
    write,
    write_polygons,
)

pytestmark = pytest.mark.kernels


def enlarged(pixels, times):
    return pixels.repeat(times, -2).repeat(times, -1)


def test_files_are_stacked_on_the_finest_grid(tmp_path):
    parts = {60: imagery(1, 2, 3), 10: imagery(2, 12, 18).astype("u2") * 9, 20: imagery(4, 6, 9)}
    parts[20][3] = 0
    tags = {20: {"photometric": "RGB", "alpha": "YES"}}
    files = [
        write(tmp_path / f"T33_B{n}.tif", p, pixel=n, **tags.get(n, {})) for n, p in parts.items()
    ]
    expected = np.concatenate([enlarged(pixels, size // 10) for size, pixels in parts.items()])
    source = landcover(images=[files], patch=5, stride=3)
    (tile,) = source.meta["tiles"]
    assert (tile["name"], tile["shape"], tile["transform"][0]) == ("T33", [12, 18], 10)
    for sample in source:
        assert_same(sample["image"], cut(expected, sample))
    chosen = landcover(images=[files], patch=(12, 18), bands=[4, 0, 2, 4])
    assert_same(chosen[0]["image"], expected[[4, 0, 2, 4]])


def test_scenes_pair_with_their_labels_by_name(tmp_path):
    for number in (1, 2):
        origin, value = (100 * number, 100), np.full((8, 8), number, "u1")
        write(tmp_path / "labels" / f"site{number}.tif", value, origin)
        for band in "ab":
            write(tmp_path / f"site{number}" / f"{band}.tif", value, origin)
    scenes = [[tmp_path / "site2"], [tmp_path / "site1" / "*.tif"]]
    source = landcover(images=scenes, masks=tmp_path / "labels", patch=8)
    assert [tile["name"] for tile in source.meta["tiles"]] == ["site2", "site1"]
    assert_same(whole(source)["image"], whole(source)["mask"][:, None].repeat(2, 1))


def test_a_date_in_another_crs_equals_an_exact_warp(tmp_path):
    first = write(tmp_path / "a.tif", imagery(1, 60, 60), pixel=10)
    with rasterio.open(first) as grid:
        place, _, _ = calculate_default_transform(CRS, "EPSG:4326", 20, 20, *grid.bounds)
        date = imagery(1, 15, 30) | 1
        second = write(tmp_path / "b.tif", date, crs="EPSG:4326", transform=place, nodata=0)
        expected = np.zeros((1, 60, 60), "u1")
        onto = {"dst_transform": grid.transform, "dst_crs": CRS, "resampling": Resampling.nearest}
        reproject(date, expected, place, src_crs="EPSG:4326", tolerance=0, **onto)
    (sample,) = landcover(images=[[second, first]], patch=60)
    assert 0 < (expected == 0).mean() < 0.5
    assert (sample["image"][:1] != expected).mean() < 0.01


def test_a_file_that_covers_part_of_a_scene(tmp_path):
    files = write(tmp_path / "a.tif", imagery(1) | 1), write(tmp_path / "b.tif", imagery(1, 20) | 1)
    with pytest.raises(fl.UsageError, match="b.tif covers only a part of.*image_nodata="):
        landcover(images=[files], patch=10)
    source = landcover(images=[files], patch=(40, 50), image_nodata=0)
    assert source[0]["image"][1].all(axis=1).tolist() == [True] * 20 + [False] * 20
    kept = landcover(images=[files], patch=10, image_nodata=0, min_valid=1)
    assert set(kept.column("row")) == {0, 10}
    far = write(tmp_path / "c.tif", imagery(1), (9, 9))
    with pytest.raises(fl.UsageError, match="c.tif does not overlap"):
        landcover(images=[[files[0], far]], patch=10)


def test_scale_and_offset(tmp_path):
    stored = imagery(2).astype("u2") * 40 + 1
    stored[:, :20] = 0
    path = write(tmp_path / "a.tif", stored, nodata=0)
    with pytest.raises(fl.UsageError, match="declares no scale or offset"):
        landcover(images=path, patch=10, scaled=True)
    with rasterio.open(path, "r+") as dataset:
        dataset.scales, dataset.offsets = (1e-4, 2), (-0.1, 7)
    expected = np.stack([stored[0] * 1e-4 - 0.1, stored[1] * 2.0 + 7]).astype("f4")
    source = landcover(images=path, patch=(40, 50), scaled=True)
    assert_same(source[0]["image"], expected)
    assert_same(landcover(images=path, patch=(40, 50))[0]["image"], stored)
    mean = source.apply("normalize").meta["normalize"]["mean"]
    np.testing.assert_allclose(mean, expected[:, 20:].mean(axis=(1, 2)), rtol=1e-5)
    assert len(landcover(images=path, patch=10, scaled=True, min_valid=1)) == 10


@pytest.mark.parametrize("shape", [(128, 160), (135, 171), (150, 190)])
def test_a_split_by_squares_shares_no_pixel_and_loses_none(shape, tmp_path):
    image = imagery(1, *shape)
    source = landcover(images=write(tmp_path / "a.tif", image), patch=16, stride=5, block=32)
    for sample in source:
        assert_same(sample["image"], cut(image, sample))
    assert len(source.blocks) == np.prod((np.array(shape) - 16) // 32 + 1)
    for pipeline in (
        source,
        source.shuffle().write(tmp_path / "set"),
        source.where("row", lambda r: r >= 0),
    ):
        parts = pipeline.split({"train": 0.7, "valid": 0.3})
        train, valid = (pixels_in(part, shape) for part in parts.values())
        assert (train != valid).all()
        assert 0.2 < valid.mean() < 0.4


def test_grids_of_one_scene_split_its_squares_alike(tmp_path):
    path = write(tmp_path / "a.tif", imagery(1, 128, 128))
    sources = (landcover(images=path, patch=n, stride=n // 2, block=32) for n in (8, 16))
    first, second = (pixels_in(s.split({"a": 0.75, "b": 0.25})["b"], (128, 128)) for s in sources)
    assert_same(first, second)
    with pytest.raises(fl.UsageError, match="no room for a patch"):
        landcover(images=path, patch=64, block=32)


@pytest.mark.parametrize("stride", [1, 7])
def test_a_region_keeps_the_patches_inside(stride, tmp_path):
    files = {
        "images": write(tmp_path / "a.tif", imagery()),
        "masks": write(tmp_path / "b.tif", codes()),
    }
    every = landcover(**files, patch=8, stride=stride)
    left, right, hole = (
        over_pixels(3, 5, 30, 20),
        over_pixels(10, 20, 40, 50),
        over_pixels(25, 30, 27, 32),
    )
    outline = write_polygons(tmp_path / "roi.geojson", [left, right - hole], crs="EPSG:4326")
    for roi, area in ((left.bounds, left), (outline, left | (right - hole))):
        corners = zip(every.column("row"), every.column("col"), strict=True)
        inside = np.flatnonzero([area.covers(over_pixels(r, c, r + 8, c + 8)) for r, c in corners])
        kept = landcover(**files, patch=8, stride=stride, roi=roi)
        assert_same(whole(kept), every.read(inside))
        assert_same(kept.column("shares"), every.column("shares")[inside])


@pytest.mark.parametrize(
    ("roi", "message"),
    [
        ((-81, 36, -80, 37), r"does not overlap.*bounds \(500000.0, 3999960.0"),
        ((2, 2, 1, 3), "left, bottom, right, top"),
        (over_pixels(0, 0, 5, 50).bounds, "no patch lies wholly inside"),
        ("absent.gpkg", "there is no file at absent.gpkg"),
    ],
)
def test_bad_regions(roi, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        landcover(images=write(tmp_path / "a.tif", imagery()), patch=8, roi=roi)


def test_a_recipe_names_scenes_and_polygons_beside_itself(tmp_path):
    files = [write(tmp_path / name, imagery(1)) for name in ("b1.tif", "b2.tif")]
    roi = write_polygons(tmp_path / "roi.gpkg", [over_pixels(0, 0, 20, 50)], {"kind": ["field"]})
    (tmp_path / "r.toml").write_text(
        '[source]\nname = "landcover"\nimages = [["b1.tif", "b2.tif"]]\npatch = 10\n'
        'masks = "roi.gpkg"\nattribute = "kind"\nroi = "roi.gpkg"\nclass_names = {3 = "field"}'
    )
    given = {"masks": roi, "attribute": "kind", "roi": roi, "class_names": {3: "field"}}
    assert_same(
        whole(fl.load(tmp_path / "r.toml")), whole(landcover(images=[files], patch=10, **given))
    )


def test_normalize_leaves_out_each_files_own_gaps(tmp_path):
    first, second, clouds = imagery(1).astype("u2") + 1, imagery(2).astype("u2") + 1, imagery(1) % 2
    first[:, :10] = second[:, 30:] = second[0, 5] = 0
    files = [write(tmp_path / f"{n}.tif", p, nodata=0) for n, p in enumerate([first, second])]
    scene = landcover(images=[[*files, write(tmp_path / "clouds.tif", clouds)]], patch=10)
    expected = [first[0, 10:].mean(), *second[:, :30].mean(axis=(1, 2)), clouds.mean()]
    np.testing.assert_allclose(scene.apply("normalize").meta["normalize"]["mean"], expected)


def test_dates_on_one_grid_share_their_squares(tmp_path):
    files = [write(tmp_path / f"{n}.tif", imagery(2, 128, 128)) for n in range(2)]
    apart = [landcover(images=each, patch=16, block=32) for each in files]
    for dates in (landcover(images=files, patch=16, block=32), fl.concat(apart)):
        train, valid = dates.split({"train": 0.75, "valid": 0.25}).values()
        assert (pixels_in(train, (128, 128)) != pixels_in(valid, (128, 128))).all()
    with pytest.raises(fl.UsageError, match="give its source block="):
        landcover(images=files[0], patch=16).split({"train": 0.75, "valid": 0.25})


def test_a_file_without_a_scale_among_scaled_ones_is_warned_of(tmp_path):
    files = [write(tmp_path / f"{name}.tif", imagery(1)) for name in "ab"]
    with rasterio.open(files[0], "r+") as dataset:
        dataset.scales = (0.5,)
    with pytest.warns(UserWarning, match="leaves the values of .*b.tif as they are stored"):
        landcover(images=[files], patch=10, scaled=True)
