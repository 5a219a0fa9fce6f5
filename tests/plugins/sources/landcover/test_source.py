import contextlib
import pickle
import shutil

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.control import GroundControlPoint
from rasterio.warp import transform as transform_points

import feedline as fl
from examples import landcover_readers
from feedline.plugins.sources.landcover.scenes import Scene
from feedline.plugins.sources.landcover.tiles import Tile
from tests.support import assert_same, contents, epoch, whole
from tests.support.geodata import ORIGIN, RNG, codes, cut, imagery, landcover, pixels_of, write

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate("abc", -1):
        origin = (ORIGIN[0] + 50 * number, ORIGIN[1])
        write(tmp_path / "tiles" / f"{name}_NAIP.tif", imagery(), origin)
        write(tmp_path / "tiles" / f"{name}_LandCover.tif", codes(), origin)
    return tmp_path / "tiles"


def test_every_geotiff_gives_rasterios_windows(data):
    files = sorted((data / "geotiff").iterdir())
    assert len(files) == 19
    for file in files:
        with rasterio.open(file) as dataset:
            height, width = (min(side * 2 // 3, 300) for side in dataset.shape)
            samples = list(landcover(images=file, patch=(height, width)))
            for sample in samples:
                window = rasterio.windows.Window(sample["col"], sample["row"], width, height)
                assert_same(sample["image"], dataset.read(window=window))
            assert (sample["row"] + height, sample["col"] + width) == dataset.shape


def test_zion_aligns_with_an_independent_warp(data):
    zion = data / "landcover" / "zion"
    source = landcover(images=zion / "landsat8_b2345.tif", masks=zion / "nlcd2011.tif", patch=512)
    (tile,), (sample,) = source.meta["tiles"], source
    rows, columns = np.mgrid[:512, :512].reshape(2, -1) + 0.5
    points = rasterio.Affine(*tile["transform"]) * (columns, rows)
    with rasterio.open(zion / "nlcd2011.tif") as labels:
        xs, ys = ~labels.transform * np.array(transform_points(tile["crs"], labels.crs, *points))
        expected = labels.read(1)[ys.astype(int), xs.astype(int)].reshape(512, 512)
    assert (sample["mask"] != expected).mean() < 1e-4
    assert_same(sample["image"], pixels_of(zion / "landsat8_b2345.tif"))


@pytest.mark.parametrize(
    ("name", "endings"),
    [("chesapeake_tile", ["naip-new", "lc", "nlcd"]), ("naip_1m", ["NAIP", "LandCover", "NLCD"])],
)
def test_real_layouts_are_found_by_name(data, name, endings):
    source = landcover(path=data / "landcover" / name, patch=200)
    names = [tile["name"] for tile in source.meta["tiles"]]
    assert (
        len(source)
        == 4 * len(names)
        == 4 * len(list((data / "landcover" / name).glob(f"*{endings[0]}.tif")))
    )
    for sample in source:
        base = data / "landcover" / name / names[sample["tile"]]
        image, mask, coarse = (cut(pixels_of(f"{base}_{each}.tif"), sample) for each in endings)
        assert_same(
            [sample["image"], sample["mask"], sample["coarse"]], [image, mask[0], coarse[0]]
        )


def test_named_remaps_equal_the_published_tables(data):
    def source(**remaps):
        return whole(landcover(path=data / "landcover" / "chesapeake_tile", **remaps))

    raw, named, tables = source(), source(remap="chesapeake", coarse_remap="nlcd"), data / "tables"
    files = tables / "cheaseapeake_to_hr_labels.txt", str(tables / "nlcd_to_lr_labels.txt")
    assert_same(named, source(remap=files[0], coarse_remap=files[1]))
    assert_same(named["mask"], np.minimum(raw["mask"], 4))
    assert (named["coarse"][raw["coarse"] == 41] == 8).all()
    assert_same(source(remap="nlcd"), raw | {"coarse": named["coarse"]})


def test_sentinel_bands(data):
    files = data / "landcover" / "slovenia"
    image = files / "sentinel2_l1c.tif"
    (sample,) = landcover(images=image, masks=files / "lulc.tif", patch=(101, 100), bands=[3, 2, 1])
    assert_same(sample["image"], pixels_of(image)[[3, 2, 1]])
    assert_same(sample["mask"], pixels_of(files / "lulc.tif")[0])


def test_the_grid_is_flush_and_stride_1_offers_every_offset(folder):
    batch = whole(landcover(path=folder, patch=16, stride=(12, 20)).take(9))
    assert batch["row"].tolist() == [0] * 3 + [12] * 3 + [24] * 3
    assert batch["col"].tolist() == [0, 20, 34] * 3
    every = landcover(path=folder, patch=38, stride=1)
    batch = whole(every.shuffle())
    places = zip(batch["tile"], batch["row"], batch["col"], strict=True)
    assert sorted(places) == list(np.ndindex(3, 3, 13))
    assert every.blocks == [39] * 3
    assert_same(whole(pickle.loads(pickle.dumps(every))), whole(every))


def test_billions_of_offsets_need_no_table(tmp_path):
    for number in range(3):
        path = tmp_path / f"{number}.tif"
        profile = {"dtype": "uint8", "tiled": True, "sparse_ok": True}
        rasterio.open(path, "w", "GTiff", 40_000, 40_000 + number, 1, **profile).close()
    source = landcover(images=tmp_path / "*.tif", masks=sorted(tmp_path.iterdir()), stride=1)
    parts = source.split({"train": 0.67, "valid": 0.33})
    assert sorted(parts["train"].blocks + parts["valid"].blocks) == source.blocks
    assert len(parts["valid"].shuffle()) > 10**9
    for pipeline in (source, parts["valid"], landcover(images=path, masks=path, stride=2)):
        with pytest.raises(fl.UsageError, match="coarser grid of larger patches.*random_crop"):
            pipeline.balance("classes")


def test_split_keeps_tiles_whole_even_after_shards(folder, tmp_path):
    source = landcover(path=folder, patch=10)
    for pipeline in (
        source,
        source.apply("flip"),
        source.balance("classes").write(tmp_path / "set"),
    ):
        parts = pipeline.split({"train": 0.7, "valid": 0.3})
        train, valid = (set(epoch(part, 1, "tile")) for part in parts.values())
        assert (len(train), len(valid), train & valid) == (2, 1, set())
        assert sum(map(len, parts.values())) == 60


@pytest.mark.parametrize("kind", ["nodata", "nan", "mask band"])
@pytest.mark.parametrize("stride", [1, 7, 30])
def test_min_valid(kind, stride, tmp_path):
    image, valid = imagery(4, 40, 300).astype(np.float32) + 1, np.ones((40, 300), bool)
    valid[5:30, 200:280] = valid[35:, :9] = False
    image[3, :, :20] = 0  # One dark band, even the one tagged alpha, is data.
    if kind != "mask band":
        image[slice(None) if kind == "nodata" else 1, ~valid] = 0 if kind == "nodata" else np.nan
    profile = {"nodata": 0} if kind == "nodata" else {"photometric": "RGB", "alpha": "YES"}
    path = write(tmp_path / "a.tif", image, **profile)
    if kind == "mask band":
        with rasterio.open(path, "r+") as dataset:
            dataset.write_mask(valid)
    every = landcover(images=path, patch=20, stride=stride)
    expected = [(s["row"], s["col"]) for s in every if cut(valid, s).mean() >= 0.9]
    kept = landcover(images=path, patch=20, stride=stride, min_valid=0.9)
    assert [(sample["row"], sample["col"]) for sample in kept] == expected
    assert len(kept) == len(expected) < len(every)


def test_an_alpha_band_of_zeros_is_valid(tmp_path):
    image = imagery() * np.uint8([1, 1, 1, 0])[:, None, None]
    path = write(tmp_path / "a.tif", image, photometric="RGB", alpha="YES")
    patches = landcover(images=path, patch=(40, 50), min_valid=1, image_nodata="none")
    assert_same(patches[0]["image"], image)


@pytest.mark.parametrize(
    ("tag", "given", "expected"), [(None, None, 0), (255, None, 255), (255, 9, 9)]
)
def test_uncovered_pixels_are_no_data(tag, given, expected, tmp_path):
    coarse = codes(20, 25)
    image = write(tmp_path / "a.tif", imagery(4, 20, 25))
    labels = write(tmp_path / "b.tif", coarse, origin=(500_010, 4_000_000), pixel=5, nodata=tag)
    mask = landcover(images=image, masks=labels, patch=(20, 25), nodata=given)[0]["mask"]
    assert (mask[:, :10] == expected).all()
    assert_same(mask[:, 10:], np.kron(coarse[:4, :3], np.ones((5, 5), np.uint8)))


@pytest.mark.parametrize("stride", [24, 64, 100])
def test_columns_agree_with_the_samples(data, stride):
    source = landcover_readers.with_labels_withheld(data / "landcover" / "naip_1m", 64)
    files = source.meta["tiles"]
    source = landcover(
        images=data / "landcover" / "naip_1m" / "*_NAIP.tif",
        masks=[
            None if n % 2 else data / "landcover" / "naip_1m" / f"{t['name'][:-5]}_LandCover.tif"
            for n, t in enumerate(files)
        ],
        coarse=data / "landcover" / "naip_1m" / "*_NLCD.tif",
        patch=64,
        stride=stride,
        columns=["classes"],
    )
    batch = whole(source)
    for field, prefix in (("mask", ""), ("coarse", "coarse_")):
        width = int(batch[field].max()) + 1
        counts = np.array([np.bincount(each.ravel(), minlength=width) for each in batch[field]])
        assert_same(source.column(f"{prefix}classes"), counts > 0)
        assert_same(source.column(f"{prefix}shares"), (counts / 64**2).astype(np.float32))
    assert_same(source.column("labelled"), batch["tile"] % 2 == 0)
    assert not batch["mask"][batch["tile"] % 2 == 1].any()
    for name in ("classes", "tile", "row", "col"):
        assert_same(source.column(name), batch[name])
    drawn = whole(source.apply("dihedral").balance("coarse_classes", {82: 1}, size=30))["coarse"]
    assert (drawn == 82).any(axis=(1, 2)).all()
    with pytest.raises(fl.UsageError, match="Did you mean 'classes'"):
        source.balance("clases")


def test_a_tile_is_decoded_once_and_again_when_it_changes(folder, tmp_path, monkeypatch):
    decoded, decode = [], Scene.read
    monkeypatch.setattr(Scene, "read", lambda *a: decoded.append(a[0].grid.path.name) or decode(*a))
    list(landcover(path=folder, patch=8).shuffle().loader(4, workers=3))
    before = landcover(path=folder, patch=(40, 50))
    whole(before)
    assert sorted(decoded) == ["a_NAIP.tif", "b_NAIP.tif", "c_NAIP.tif"]
    copy = landcover(path=shutil.copytree(folder, tmp_path / "copy"), patch=(40, 50))
    assert copy.loader(1).state_dict() == before.loader(1).state_dict()
    write(folder / "b_NAIP.tif", changed := imagery())
    after = landcover(path=folder, patch=(40, 50))
    assert_same(after[1]["image"], changed)
    assert after.loader(1).state_dict() != before.loader(1).state_dict()


def test_the_cache_keeps_to_its_size(tmp_path, cache_dir):
    images = [imagery(1, 256, 256) for _ in range(12)]
    files = [write(tmp_path / f"{number}.tif", each, None) for number, each in enumerate(images)]
    source = landcover(images=files, cache_size=3 * 256**2)
    for index in [*range(12), 0, 5]:
        assert_same(source[index]["image"], images[index])
        assert sum(path.stat().st_size for path in cache_dir.rglob("*.feedline*")) <= 3 * 256**2


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("images/t_{}.tif", "masks/t_{}.tif"),
        ("img{}.tif", "mask{}.tif"),
        ("{}/rgb.tif", "{}/gt.TIFF"),
    ],
)
def test_globs_pair_by_name(image_name, mask_name, tmp_path):
    for number in (1, 2, 10):
        for name in (image_name, mask_name):
            write(tmp_path / name.format(number), np.full((4, 4), number, np.uint8), origin=None)
    globs = {"images": tmp_path / image_name.format("*"), "masks": tmp_path / mask_name.format("*")}
    for gone, left in ((None, 3), (1, 2), (10, 1)):
        if gone:
            (tmp_path / mask_name.format(gone)).unlink()
            with pytest.raises(fl.UsageError, match="has no labels"):
                landcover(**globs, patch=4)
        with pytest.warns(UserWarning, match="Left out") if gone else np.errstate():
            batch = whole(landcover(**globs, patch=4, on_error="skip"))
        assert len(batch["mask"]) == left
        assert_same(batch["mask"], batch["image"][:, 0])


def truncate(path, kept):
    path.write_bytes(path.read_bytes()[:kept])


def garble(path):
    data = bytearray(write(path, imagery(), compress="deflate", blockysize=4).read_bytes())
    data[2000:2400] = bytes(400)
    path.write_bytes(data)


FAULTS = {
    "b_NAIP.tif has no labels": lambda f: (f / "b_LandCover.tif").unlink(),
    "b_LandCover.tif has no image": lambda f: (f / "b_NAIP.tif").unlink(),
    "b_NAIP.tif cannot be read": lambda f: truncate(f / "b_NAIP.tif", 5000),
    "b_LandCover.tif cannot be read": lambda f: truncate(f / "b_LandCover.tif", 0),
    "b_NAIP.tif cannot be read, and": lambda f: garble(f / "b_NAIP.tif"),
    "b_NAIP.tif has 3 bands": lambda f: write(f / "b_NAIP.tif", imagery(3)),
    "b_LandCover.tif has 3 bands": lambda f: write(f / "b_LandCover.tif", imagery(3)),
    "b_LandCover.tif does not overlap": lambda f: write(f / "b_LandCover.tif", codes(), (9, 9)),
    "b_LandCover.tif is .39, 50.*equal shapes": lambda f: write(
        f / "b_LandCover.tif", codes(39), None
    ),
    "b_NAIP.tif is .9, 50., smaller": lambda f: write(f / "b_NAIP.tif", imagery(4, 9)),
    "b_LandCover.tif holds.*lacks: 7": lambda f: write(f / "b_LandCover.tif", codes() + 1),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_tile_is_named_or_left_out(folder, message):
    FAULTS[message](folder)
    with pytest.raises(fl.FeedlineError, match=message):
        whole(landcover(path=folder, patch=10, remap="chesapeake"))
    with pytest.warns(UserWarning, match=f"Left out 1 of 3 tiles: b .*{message}"):
        source = landcover(path=folder, patch=10, remap="chesapeake", on_error="skip")
    assert (source.meta["skipped"], len(whole(source)["image"])) == (["b"], 40)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bands": [4]}, "count from 0 to 3"),
        ({"remap": "chesapeak"}, "Did you mean 'chesapeake'"),
        ({"imagery": "naip-old"}, "no imagery named <base>_naip-old.tif"),
        ({"images": "x.tif"}, "either path=, or images="),
        ({"columns": ["coarse_classes"]}, "unknown column"),
    ],
)
def test_bad_arguments(folder, arguments, message):
    with pytest.raises(fl.UsageError, match=message):
        landcover(path=folder, patch=10, **arguments)


def test_the_interesting_patch_reader(data):
    tiles = data / "landcover" / "naip_1m"
    every = landcover(path=tiles, patch=32, stride=1, remap="chesapeake")
    share = (every.column("shares")[:, [1, 4]].sum(axis=1) > 0.003).mean()
    batch = whole(landcover_readers.interesting_patches(tiles, 32).take(3000))
    assert (batch["image"].shape[1:], batch["mask"].shape[1:]) == ((4, 32, 32), (5, 32, 32))
    assert (batch["mask"].sum(axis=1) == 1).all()
    found = (batch["mask"][:, [1, 4]].sum(axis=1).mean(axis=(1, 2)) > 0.003).mean()
    assert found == pytest.approx(share / (share + (1 - share) / 2), abs=0.025)
    first = every[int((batch["tile"][0] * 225 + batch["row"][0]) * 225 + batch["col"][0])]
    assert_same(batch["image"][0], (first["image"] / 256).astype(np.float32))


def test_the_label_super_resolution_reader(data, capsys):
    tiles = data / "landcover" / "naip_1m"
    tables = data / "tables" / "nlcd_mu.txt", data / "tables" / "nlcd_sigma.txt"
    patches = landcover_readers.with_labels_withheld(tiles, 32)
    batch = whole(landcover_readers.label_super_resolution(patches, *tables, size=640))
    shapes = [(4, 32, 32), (5, 32, 32), (1, 32, 32), (22, 32, 32), (22, 5), (22, 5)]
    assert [(c.shape[1:], c.dtype) for c in batch.values()] == [(s, "float32") for s in shapes]
    assert batch["weight"].any(axis=(1, 2, 3)).sum() == 64
    assert_same(batch["weight"][:, 0], 1 - batch["mask"][:, 0])
    holding = batch["coarse"].any(axis=(2, 3)).sum(axis=0)
    assert holding[3] >= 640 // 8 > 640 * patches.column("coarse_classes")[:, 4].mean()
    centres, radii = batch["centres"][0], batch["radii"][0]
    assert (centres.min(), radii.min(), centres[[0, -1]].any()) == (0, np.float32(1e-4), False)
    np.testing.assert_allclose(centres[1:-1].sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_allclose(centres[4], np.array([0, 0, 0.31, 0.34, 0.6]) / 1.25, rtol=1e-6)
    landcover_readers.main(tiles, *tables)
    assert "'coarse': (20, 22, 240, 240)" in capsys.readouterr().out


def test_weight_map_edges():
    source = fl.source("arrays", data={"mask": np.array([[[1, 1, 1], [0, 2, 1], [1, 1, 1]]])})
    weight = source.apply("weight_map", edge=1, edge_weight=0.5)[0]["weight"]
    assert weight.tolist() == [[[0.5, 0.5, 0.5], [0, 1, 0.5], [0.5, 0.5, 0.5]]]


def test_no_data_never_becomes_a_class_by_default(tmp_path):
    image, mask = write(tmp_path / "a.tif", imagery()), write(tmp_path / "b.tif", codes(), nodata=6)
    arguments = {"images": image, "masks": mask, "patch": 9, "remap": {n + 1: n for n in range(5)}}
    with pytest.raises(fl.UsageError, match="marks no data as 6.*nodata="):
        landcover(**arguments)
    assert whole(landcover(**arguments, nodata=255))["mask"].max() == 255


def test_a_misnamed_mask_is_not_passed_over(folder):
    (folder / "b_LandCover.tif").rename(folder / "b2_LandCover.tif")
    with pytest.raises(fl.UsageError, match="b2_LandCover.tif matches no image"):
        landcover(images=folder / "*_NAIP.tif", masks=folder / "*_LandCover.tif", patch=9)


def test_every_grid_over_equal_tiles_splits_them_alike(data):
    sources = (
        landcover(path=data / "landcover" / "naip_1m", patch=n, stride=n - 9) for n in (50, 90, 200)
    )
    parts = {frozenset(each.split({"a": 0.7, "b": 0.3})["b"].column("tile")) for each in sources}
    assert len(parts) == 1


def test_a_weight_map_moves_with_its_mask_and_a_plain_weight_stays():
    mask = RNG.integers(0, 2, (20, 4, 4))
    source = fl.source("arrays", data={"image": mask[:, None], "mask": mask, "weight": np.ones(20)})
    assert_same(whole(source.apply("flip"))["weight"], np.ones(20))
    batch = whole(source.apply("weight_map").apply("dihedral"))
    assert (batch["weight"][:, 0] == batch["mask"]).all()


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("f4", -9999), ("i2", -9999), ("f4", np.finfo("f4").min), ("u2", 0)]
)
@pytest.mark.parametrize("is_declared", [True, False])
def test_normalize_and_min_valid_leave_no_data_out(dtype, nodata, is_declared, tmp_path):
    pixels = RNG.normal(1000, 100, (2, 32, 32)).astype(dtype)
    pixels[:, :16], pixels[0, 20] = nodata, 0
    path = write(tmp_path / "a.tif", pixels, nodata=float(nodata) if is_declared else None)
    given = {"images": path, "patch": 16} | ({} if is_declared else {"image_nodata": float(nodata)})
    is_blind = not is_declared and dtype != "f4"
    refusal = pytest.raises(fl.UsageError, match="image_nodata=")
    with refusal if is_blind else contextlib.nullcontext():
        assert len(landcover(images=path, patch=16, min_valid=0.5)) == (2 if is_declared else 4)
    assert len(landcover(**given, min_valid=0.5)) == 2
    found = landcover(**given).write(tmp_path / "set").apply("normalize").meta["normalize"]
    valid = pixels[:, 16:].reshape(2, -1).astype(float)
    np.testing.assert_allclose([found["mean"], found["std"]], [valid.mean(1), valid.std(1)])


def test_a_no_data_value_that_the_image_cannot_hold(folder):
    with pytest.raises(fl.UsageError, match="uint8, which cannot hold image_nodata=-9999"):
        landcover(path=folder, patch=10, image_nodata=-9999)


def test_the_cache_and_states_follow_every_file_that_is_read(tmp_path):
    image, labels = write(tmp_path / "a.tif", imagery()), write(tmp_path / "b.tif", codes())
    rasterio.shutil.copy(labels, tmp_path / "b.vrt", driver="VRT")

    def opened():
        settings = {"patch": (40, 50), "min_valid": 0.5, "image_nodata": "none"}
        return landcover(images=image, masks=tmp_path / "b.vrt", **settings)

    assert_same(opened()[0]["mask"], pixels_of(labels)[0])
    state = opened().loader(1).state_dict()
    write(labels, corrected := codes())
    assert_same(opened()[0]["mask"], corrected)
    with pytest.raises(fl.CheckpointError, match="other data"):
        opened().loader(1).load_state_dict(state)
    write(image, np.full((1, 40, 50), 9, np.uint8))
    assert len(opened()) == 1
    band = '<PAMRasterBand band="1"><NoDataValue>9</NoDataValue></PAMRasterBand>'
    (tmp_path / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    with pytest.raises(fl.UsageError, match="no patch has"):
        opened()


@pytest.mark.parametrize("pixel", [1, 2])
def test_a_label_files_mask_band_is_no_data(pixel, tmp_path):
    labels = write(tmp_path / "b.tif", np.full((40 // pixel, 50 // pixel), 3, "u1"), pixel=pixel)
    with rasterio.open(labels, "r+") as dataset:
        dataset.write_mask(np.indices(dataset.shape)[0] * pixel >= 10)
    source = landcover(
        images=write(tmp_path / "a.tif", imagery()), masks=labels, patch=40, nodata=9
    )
    assert source[0]["mask"][:, 0].tolist() == [9] * 10 + [3] * 30


def test_control_points_are_not_taken_for_a_grid(tmp_path):
    points = [GroundControlPoint(r, c, 500_050 - c, 4e6 - r) for r in (0, 40) for c in (0, 50)]
    image = write(tmp_path / "a.tif", imagery(), None, gcps=points, crs="EPSG:32617")
    with pytest.raises(fl.UsageError, match="placed by control points.*gdalwarp"):
        landcover(images=image, masks=write(tmp_path / "b.tif", codes()), patch=9)
    drawn_on_it = write(tmp_path / "c.tif", mask := codes(), None)
    assert_same(landcover(images=image, masks=drawn_on_it, patch=(40, 50))[0]["mask"], mask)


def test_combined_sources_keep_each_patchs_place(folder, tmp_path):
    pixels = {file.stem: pixels_of(file) for file in folder.glob("*_NAIP.tif")}
    first, second, third = (
        landcover(images=[folder / f"{name}_NAIP.tif" for name in names], patch=20)
        for names in ("ab", "cb", "c")
    )
    nested = fl.concat([fl.concat([first, second]), third.write(tmp_path / "set")])
    for both in (nested, fl.mix([first.shuffle(), second]).write(tmp_path / "mixed")):
        names = [tile["name"] for tile in both.meta["tiles"]]
        assert names == ["a_NAIP", "b_NAIP", "c_NAIP"]
        for sample, tile in zip(both, both.column("tile"), strict=True):
            assert sample["tile"] == tile
            assert_same(sample["image"], cut(pixels[names[tile]], sample))


def test_a_remap_shows_in_the_origin(folder, tmp_path):
    source = landcover(path=folder, patch=10, remap="chesapeake").shuffle()
    source.write(tmp_path / "set")
    assert "[remap='chesapeake']" in repr(source)
    assert "[remap='chesapeake']" in (tmp_path / "set" / "index.json").read_text()
    assert "[remap={1: 0, 2: 1}]" in repr(landcover(path=folder, patch=10, remap={2: 1, 1: 0}))


def test_a_set_that_was_written_without_evidence_of_further_files_is_kept(tmp_path, monkeypatch):
    rasterio.shutil.copy(write(tmp_path / "a.tif", imagery()), tmp_path / "a.vrt", driver="VRT")
    arguments, folder = {"images": tmp_path / "a.vrt", "patch": 20}, tmp_path / "set"
    with monkeypatch.context() as as_released:
        as_released.setattr(Tile, "others_content", "")
        as_released.setattr("feedline.shards.writing.set_writer.__version__", "0.1.0")
        as_released.setattr(
            "feedline.pipelines.writing.samples._origin_columns",
            lambda kinship, batch, positions: {"__origin__": positions.astype("u8")},
        )
        expected = whole(landcover(**arguments).write(folder, 2))
    before = contents(folder)
    assert_same(whole(pickle.loads(pickle.dumps(landcover(**arguments)))), expected)
    assert_same(whole(landcover(**arguments).write(folder, 2)), expected)
    assert contents(folder) == before
