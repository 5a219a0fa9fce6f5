"""Polygons as labels, the names and colours of classes, and balancing their pixels."""

import json
import pickle
import shutil
import warnings

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image

import feedline as fl
from feedline.plugins.sources.landcover import chunks
from tests.support import as_released, assert_same, feedline, put, whole
from tests.support.geodata import (
    ORIGIN,
    RNG,
    codes,
    imagery,
    landcover,
    over_pixels,
    write,
    write_polygons,
)
from tests.support.servers import web_server

THIRDS = [over_pixels(0, 0, 30, 10), over_pixels(0, 10, 30, 20), over_pixels(0, 20, 30, 50)]


@pytest.fixture
def image(tmp_path):
    return write(tmp_path / "a.tif", imagery())


def mask_of(image, masks, **arguments):
    return landcover(images=image, masks=masks, patch=(40, 50), **arguments)[0]["mask"]


@pytest.mark.parametrize("suffix", ["geojson", "gpkg", "shp"])
@pytest.mark.parametrize("crs", ["EPSG:32617", "EPSG:4326", "EPSG:5070"])
def test_a_pixel_gets_the_last_polygon_around_its_centre(suffix, crs, image, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_BURNT_SIDE", 16)
    rng = np.random.default_rng(1)
    centres = shapely.points(ORIGIN + rng.random((12, 2)) * (50, -40))
    shapes = [each.buffer(9).difference(each.buffer(2)) for each in centres]
    names = rng.choice(["wood", "Étang", "built up"], 12).tolist()
    path = write_polygons(tmp_path / f"b.{suffix}", shapes, {"Cover": names}, crs)
    source = landcover(images=image, masks=path, attribute="cover", patch=(40, 50))
    numbers = {"built up": 1, "wood": 2, "Étang": 3}
    assert source.meta["class_to_idx"] == numbers
    rows, columns = np.mgrid[:40, :50] + 0.5
    expected = np.zeros((40, 50), np.uint8)
    for shape, name in zip(shapes, names, strict=True):
        expected[shapely.contains_xy(shape, ORIGIN[0] + columns, ORIGIN[1] - rows)] = numbers[name]
    assert_same(pickle.loads(pickle.dumps(source))[0]["mask"], expected)


def test_numbers_names_and_single_classes(image, tmp_path):
    columns = {"code": [0, 300, 7], "whole": [1.0, 2.0, 1.0], "kind": ["b", "a ", "b"]}
    path = write_polygons(tmp_path / "b.gpkg", THIRDS, columns)

    def values(**arguments):
        return mask_of(image, path, **arguments)[[0, 0, 0, 39], [0, 10, 20, 0]].tolist()

    assert values(attribute="code", nodata=999) == [0, 300, 7, 999]
    assert values(attribute="code", remap={0: 1, 7: 1, 300: 2}) == [1, 2, 1, 0]
    assert values(attribute="whole") == [1, 2, 1, 0]
    assert values(attribute="kind", nodata=1) == [3, 2, 3, 1]
    assert values(attribute="kind", class_names=["b", "c", "a"], nodata=255) == [0, 2, 0, 255]
    assert values(attribute="kind", class_names={5: ["a", "b"]}) == [5, 5, 5, 0]
    assert values(attribute=False) == [1, 1, 1, 0]
    single = landcover(images=image, masks=path, attribute=False, patch=10)
    assert delivered_shares(single.balance("shares")) == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_folder_of_polygon_files_shares_one_numbering(tmp_path):
    for number, name in enumerate(["wood", "field"]):
        write(tmp_path / "images" / f"t{number}.tif", imagery())
        (tmp_path / "labels").mkdir(exist_ok=True)
        write_polygons(tmp_path / "labels" / f"t{number}.shp", THIRDS[:1], {"kind": [name]})
    with warnings.catch_warnings(action="error", category=UserWarning):
        source = landcover(
            images=tmp_path / "images", masks=tmp_path / "labels", attribute="kind", patch=(40, 50)
        )
    assert whole(source)["mask"][:, 0, 0].tolist() == [2, 1]


def test_layers_zips_and_urls(image, tmp_path):
    (tmp_path / "parts").mkdir()
    path = write_polygons(tmp_path / "parts" / "b.shp", THIRDS, {"code": [1, 2, 3]})
    expected = mask_of(image, path, attribute="code")
    shutil.make_archive(tmp_path / "b", "zip", tmp_path / "parts")
    for layer, values in (("old", [9, 9, 9]), ("new", [1, 2, 3])):
        write_polygons(tmp_path / "b.gpkg", THIRDS, {"code": values}, layer=layer)
    with pytest.raises(fl.UsageError, match="the layers old, new. Choose one with layer="):
        mask_of(image, tmp_path / "b.gpkg", attribute="code")
    with web_server(tmp_path) as server:
        for root in (tmp_path, server.url):
            assert_same(mask_of(image, f"{root}/b.zip", attribute="code"), expected)
            assert_same(mask_of(image, f"{root}/b.gpkg", attribute="code", layer="new"), expected)


def test_corrected_polygons_are_noticed(image, tmp_path):
    def opened(values):
        path = write_polygons(tmp_path / "b.geojson", THIRDS, {"code": values})
        return landcover(images=image, masks=path, attribute="code", patch=(40, 50))

    before = opened([1, 2, 3])
    assert before[0]["mask"][0, 0] == 1
    assert opened([2, 2, 3])[0]["mask"][0, 0] == 2
    with pytest.raises(fl.CheckpointError):
        opened([2, 2, 3]).loader(1).load_state_dict(before.loader(1).state_dict())


def test_features_without_a_class_or_a_shape_are_warned_of(image, tmp_path):
    path = write_polygons(tmp_path / "b.gpkg", [*THIRDS, None], {"kind": ["a", None, " ", "b"]})
    with pytest.warns(UserWarning, match="3 of 4 features.*no shape or no 'kind'"):
        assert mask_of(image, path, attribute="kind")[0, ::10].tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("shapes", "values", "arguments", "message"),
    [
        (THIRDS, [1, 2, 3], {"attribute": None}, "as in attribute='kind'"),
        (THIRDS, [1, 2, 3], {"attribute": "kinds"}, "Did you mean 'kind'"),
        (THIRDS, [0, 1, 2], {}, "is 0, which also marks.*nodata=255"),
        (THIRDS, [0.5, 1, 2], {}, "holds fractions"),
        (THIRDS, ["Water", "water", "wood"], {}, "both 'Water' and 'water'"),
        (THIRDS, ["a", "b", "c"], {"class_names": {1: "a", 2: "b"}}, "unknown class 'c'"),
        (THIRDS, ["a", "b", "c"], {"remap": {1: 1}}, "Number them with class_names="),
        (THIRDS, [1, 2, 9], {"remap": {1: 2, 2: 1, 9: 3}, "class_names": {9: "c"}}, "never gives"),
        ([THIRDS[0].boundary], [1], {}, "cover no area, such as a LineString"),
        ([shapely.box(0, 0, 9, 9)], [1], {}, "does not overlap"),
    ],
)
def test_bad_polygons(shapes, values, arguments, message, image, tmp_path):
    path = write_polygons(tmp_path / "b.gpkg", shapes, {"kind": values})
    with pytest.raises(fl.UsageError, match=message):
        mask_of(image, path, **{"attribute": "kind"} | arguments)


def test_mistaken_files(image, tmp_path):
    (path := tmp_path / "b.geojson").write_text(shapely.to_geojson(THIRDS[0]))
    with pytest.raises(fl.UsageError, match="latitudes beyond 90.*real CRS"):
        mask_of(image, path)
    with pytest.raises(fl.UsageError, match="holds polygons, not pixels"):
        landcover(images=path)
    path.write_text(path.read_text()[:40])
    with pytest.raises(fl.UsageError, match="cannot be read as polygons"):
        mask_of(image, path)
    with pytest.raises(fl.UsageError, match="no label file holds any"):
        mask_of(image, write(tmp_path / "b.tif", codes()), attribute="kind")


def delivered_shares(pipeline):
    counts = np.bincount(pipeline.column("mask").ravel())
    return counts / counts.sum()


def test_the_rarest_class_of_real_tiles_gets_a_tenth_of_the_pixels(data):
    patches = landcover(
        path=data / "landcover" / "naip_1m", patch=32, stride=16, remap="chesapeake"
    )
    found, balanced = delivered_shares(patches), patches.balance("shares")
    rarest = np.where(found > 0, found, 1).argmin()
    assert found[rarest] < 0.01
    assert delivered_shares(balanced)[rarest] >= 0.1
    np.testing.assert_allclose(
        delivered_shares(balanced), balanced.meta["expected_shares"], atol=0.01
    )


def test_balancing_leaves_no_data_out(tmp_path):
    mask = RNG.choice([1, 2, 9], (20, 20), p=[0.5, 0.1, 0.4]).astype("u1").repeat(6, 0).repeat(6, 1)
    files = {"images": write(tmp_path / "a.tif", imagery(1, 120, 120))}
    files |= {"masks": write(tmp_path / "b.tif", mask, nodata=9), "class_names": {1: "a", 2: "b"}}
    patches = landcover(**files, patch=8, stride=4, columns=["shares"])
    for source in (patches, patches.write(tmp_path / "set")):
        with warnings.catch_warnings(action="error", category=UserWarning):
            balanced = source.balance("shares", {"a": 1, "b": 3}, size=4000)
        shares = delivered_shares(balanced)
        assert shares[2] / shares[1] == pytest.approx(3, rel=0.03)
        assert (balanced.column("mask") != 9).any(axis=(1, 2)).all()
        assert source.balance("shares").meta["expected_shares"][9] == 0
    asked_for = patches.balance("shares", {1: 1, 9: 1}, size=4000)
    assert delivered_shares(asked_for)[9] == pytest.approx(0.5, abs=0.02)


def test_each_field_has_its_own_names(data):
    tile = data / "landcover" / "chesapeake_tile"
    patches = landcover(path=tile, patch=4, remap="chesapeake")
    mask, coarse = (patches.meta["legends"][field]["names"] for field in ("mask", "coarse"))
    assert (mask["0"], mask["4"], coarse["31"]) == ("no data", "barren or impervious", "barren")
    raw = landcover(path=tile, patch=4, class_names="chesapeake", coarse_remap="nlcd")
    for column, value in (("classes", 4), ("coarse_classes", 7)):
        assert raw.balance(column, {"barren": 1}, size=20).column(column)[:, value].all()


@pytest.mark.slow
def test_info_shows_the_pixels_that_are_delivered(data, tmp_path):
    patches = landcover(path=data / "landcover" / "naip_1m", patch=32, remap="chesapeake")
    stored = (
        patches.balance("shares", size=300).apply("random_crop", size=24).write(tmp_path / "set")
    )
    pixels = json.loads(feedline("info", tmp_path / "set", "--json").stdout)["pixels"]
    counts = np.bincount(stored.column("mask").ravel())
    assert {each["value"]: each["count"] for each in pixels} == {v: counts[v] for v in (2, 3, 4)}
    printed = feedline("info", tmp_path / "set").stdout
    assert f"{counts[4] / counts.sum():.1%}" in printed.partition("4 barren or impervious")[2]


@pytest.mark.slow
def test_a_preview_shows_the_chosen_bands_in_the_files_palette(tmp_path):
    image = write(
        tmp_path / "a.tif", np.uint8([10, 20, 30, 200])[:, None, None] * np.ones((8, 8), "u1")
    )
    labels = write(tmp_path / "b.tif", np.full((8, 8), 3, "u1"))
    with rasterio.open(labels, "r+") as dataset:
        dataset.write_colormap(1, {3: (1, 222, 3)})
    arguments = (
        "preview",
        "landcover",
        f"images={image}",
        f"masks={labels}",
        "patch=8",
        "remap={3:1}",
    )
    feedline(*arguments, "--bands", "3,0,1", "-o", tmp_path / "sheet.png")
    colours = {colour for _, colour in Image.open(tmp_path / "sheet.png").getcolors(10**6)}
    assert {(200, 10, 20), (1, 222, 3), (91, 126, 11)} <= colours
    assert "have 4 bands" in feedline(*arguments, "--bands", "4", check=False).stderr


def with_gap(folder, dtype, gap, tag, **arguments):
    """A patch of the class 0, two of the class 1, and one without labels."""
    classes = np.ones((16, 16), dtype)
    classes[:8, :8], classes[8:, 8:] = 0, gap
    files = {"images": write(folder / "a.tif", imagery(1, 16, 16))}
    return landcover(
        **files, masks=write(folder / "b.tif", classes, nodata=tag), patch=8, **arguments
    )


@pytest.mark.parametrize("by", ["shares", "classes"])
@pytest.mark.parametrize(
    ("dtype", "gap", "nodata"),
    [("f4", np.nan, -1), ("f4", np.finfo("f4").min, -1), ("i2", -1, -1), ("i2", -9999, -9999),
     ("u1", 255, 255), ("u2", 65535, 65535)],
)  # fmt: skip
def test_no_data_is_not_a_class(dtype, gap, nodata, by, tmp_path, silent):
    patches = with_gap(tmp_path, dtype, gap, float(gap), columns=[by])
    assert patches.column("mask")[:, 0, 0].tolist() == [0, 1, 1, nodata]
    assert patches.column("labelled").tolist() == [True, True, True, False]
    for each in (patches, patches.write(tmp_path / "set")):
        drawn = each.balance(by, size=40).column("mask")[:, 0, 0]
        assert sorted(drawn.tolist()) == [0] * 20 + [1] * 20


def test_gaps_that_no_file_declares(tmp_path, silent):
    with pytest.raises(fl.UsageError, match="has the class 0.*nodata=255"):
        with_gap(tmp_path, "f4", np.nan, None)[0]
    assert with_gap(tmp_path, "f4", np.nan, None, nodata=255)[3]["mask"].min() == 255
    assert with_gap(tmp_path, "f4", 2, None)[0]["mask"].max() == 0


def test_balancing_draws_every_labelled_patch_of_real_tiles(data, silent):
    shares = landcover(path=data / "landcover" / "naip_1m", patch=32).column("shares")
    patches = fl.source("arrays", data={"shares": shares, "id": np.arange(704)}).balance("shares")
    counts = np.bincount(patches.read(range(100 * 704))["id"], minlength=704)
    assert counts.min() > 0
    assert np.sort(counts)[:100].mean() > 4


COLOURS = np.uint8([[0, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 255]])


@pytest.mark.parametrize("pixel", [1, 2])
@pytest.mark.parametrize(
    "remap",
    [
        {f"#{bytes(colour).hex()}": n for n, colour in enumerate(COLOURS)},
        {tuple(colour): n for n, colour in enumerate(COLOURS.tolist())},
        "name,r,g,b,value\n"
        + "".join(f"c{n},{r},{g},{b},{n}\n" for n, (r, g, b) in enumerate(COLOURS)),
        "id;red;green;blue\n"
        + "".join(f"{n};{r};{g};{b}\n" for n, (r, g, b) in enumerate(COLOURS)),
    ],
)
def test_labels_that_are_colours(remap, pixel, image, tmp_path):
    classes = codes(40 // pixel, 50 // pixel) % 4
    path = write(tmp_path / "b.tif", COLOURS[classes].transpose(2, 0, 1), pixel=pixel)
    remap = put(tmp_path / "legend.csv", remap) if isinstance(remap, str) else remap
    assert_same(mask_of(image, path, remap=remap), classes.repeat(pixel, 0).repeat(pixel, 1))
    with pytest.raises(fl.UsageError, match=r"3 bands.*remap="):
        mask_of(image, path)
    with pytest.raises(fl.FeedlineError, match=r"lacks.*#0000ff"):
        mask_of(image, path, remap={"#000000": 0, "#00ff00": 1})


def test_heights_are_targets(image, tmp_path):
    heights = RNG.random((40, 50), np.float32) * 30
    heights[:3] = np.nan
    path = write(tmp_path / "b.tif", heights, nodata=np.nan)
    source = landcover(images=image, masks=path, patch=(40, 50))
    expected = np.nan_to_num(heights, nan=source.meta["nodata"]["mask"])
    assert_same(source[0]["mask"], expected)
    assert_same(source.write(tmp_path / "set")[0]["mask"], expected)
    assert "class_to_idx" not in source.meta


def test_a_legend_whose_names_are_blank(image, tmp_path):
    path = write(tmp_path / "b.tif", classes := codes())
    legend = put(
        tmp_path / "a.csv", "code,name,new\n" + "".join(f"{n},,{n // 2}\n" for n in range(7))
    )
    assert_same(mask_of(image, path, remap=legend), classes // 2)
    with pytest.raises(fl.UsageError, match=r"line 2.*cell that is missing"):
        mask_of(image, path, remap=put(legend, "code,name,new\n,none,0\n1,water,1\n"))


def test_a_tile_whose_polygon_file_is_empty(tmp_path):
    for number in range(2):
        write(tmp_path / f"tile{number}.tif", imagery())
    write_polygons(tmp_path / "tile0.geojson", THIRDS[:1], {"kind": ["house"]})
    put(tmp_path / "tile1.geojson", '{"type": "FeatureCollection", "features": []}')
    files = {"images": tmp_path / "*.tif", "masks": tmp_path / "*.geojson"}
    patches = landcover(**files, attribute="kind", patch=(40, 50))
    assert [(each["mask"] == 1).sum() for each in patches] == [300, 0]


def test_band_files_come_in_the_order_of_their_numbers(tmp_path):
    names = ["B2", "B8", "B8A", "B9", "B10"]
    for place, name in enumerate(names):
        write(tmp_path / f"scene_{name}.tif", np.full((8, 8), place, np.uint8))
    source = landcover(images=[[tmp_path / "scene_*.tif"]], patch=8)
    assert source[0]["image"][:, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert as_released(source, "4abc4dd")[0]["image"][:, 0, 0].tolist() == [4, 0, 1, 2, 3]


def test_no_data_of_one_file_does_not_erase_a_class_of_another(image, tmp_path):
    def second(top, **arguments):
        pixels = np.ones((40, 50), np.uint8)
        masks = [write(tmp_path / "m.tif", pixels, nodata=0)]
        pixels[0, :2] = top, 255
        masks.append(write(tmp_path / f"m{top}.tif", pixels, nodata=255))
        source = landcover(images=[image, other], masks=masks, patch=(40, 50), **arguments)
        return source[1]["mask"][0, :3].tolist()

    other = write(tmp_path / "b.tif", imagery())
    assert second(2) == [2, 0, 1]
    assert second(0, nodata=-1) == [0, -1, 1]
    assert second(0, nodata=0) == second(0, remap={0: 0, 1: 1, 255: 0}) == [0, 0, 1]
    with pytest.raises(fl.FeedlineError, match="another label file marks no data"):
        second(0)


def test_a_float_that_no_class_can_be_is_refused(image, tmp_path):
    pixels = np.ones((40, 50), np.float32)
    pixels[0] = -3.4e38
    with pytest.raises(fl.FeedlineError, match=r"-3\.4e\+38, which is too large"):
        mask_of(image, write(tmp_path / "b.tif", pixels))


def test_arguments_that_would_do_nothing_are_refused(image, tmp_path):
    path = write(tmp_path / "b.tif", codes())
    with pytest.raises(fl.UsageError, match="remap= is for the fine labels"):
        mask_of(image, None, coarse=path, remap={1: 2})
    with pytest.raises(fl.UsageError, match="coarse_remap= is for the coarse labels"):
        mask_of(image, path, coarse_remap={1: 2})
    with pytest.raises(fl.UsageError, match="imagery= picks among"):
        mask_of(image, path, imagery="naip-old")
