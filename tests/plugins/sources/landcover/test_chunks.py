"""Rasters of any size, here or in a store, at a cost that follows what is read."""

import pickle

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from rasterio.windows import Window

import feedline as fl
from feedline.core.errors import RefusedError, UnreachableError
from feedline.plugins.sources.landcover import chunks, grid
from tests.support import assert_same, whole
from tests.support.geodata import codes, cut, imagery, landcover, write, write_mosaic
from tests.support.servers import s3_bucket, web_server

pytestmark = pytest.mark.kernels

TILED = {"tiled": True, "blockxsize": 128, "blockysize": 128, "compress": "deflate"}


@pytest.fixture
def server(tmp_path):
    with web_server(tmp_path) as server:
        yield server


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.feedline*"))


def assert_windows_of(path, samples):
    with rasterio.open(path) as dataset:
        for sample in samples:
            window = Window(sample["col"], sample["row"], *sample["image"].shape[:0:-1])
            assert_same(sample["image"], dataset.read(window=window))


@pytest.mark.slow
@pytest.mark.parametrize("form", [TILED, {"blockysize": 3}, {"blockysize": 700}])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize("cache_size", ["1GB", "3MB"])
def test_patches_across_chunks_are_whole(form, dtype, cache_size, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_LARGE_SIDE", 300)
    monkeypatch.setattr(chunks, "_SMALL_SIDE", 128)
    image, mask = imagery(3, 700, 1100).astype(dtype), codes(700, 1100)
    files = {"images": write(tmp_path / "a.tif", image, **form)}
    files["masks"] = write(tmp_path / "b.tif", mask, **TILED)
    for patch in ((70, 256), (333, 601), (700, 1100), (1, 1)):
        every = landcover(**files, patch=patch, stride=1, cache_size=cache_size)
        for sample in [*every.shuffle().take(min(12, len(every))), every[len(every) - 1]]:
            assert_same([sample["image"], sample["mask"]], [cut(image, sample), cut(mask, sample)])


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_mosaic_costs_what_is_read(is_remote, tmp_path, server, cache_dir):
    mosaic, size = write_mosaic(tmp_path)
    images = f"{server.url}/mosaic.vrt" if is_remote else mosaic
    patches = landcover(images=images, stride=1, cache_size="20MB").shuffle().take(100)
    samples = []
    for sample in patches:
        assert cached_bytes(cache_dir) <= 21e6  # A scan may miss a chunk that is being renamed.
        samples.append(sample)
    assert len(samples) == 100
    assert_windows_of(mosaic, samples)
    assert size > 10**10
    assert (0 < sum(server.sent.values()) < size / 100) == is_remote


@pytest.mark.parametrize("stride", [1, 7, 50])
@pytest.mark.parametrize("block", [None, (45, 64)])
def test_columns_and_choices_do_not_depend_on_panels(stride, block, tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "_PANEL_PIXELS", 32)
    image, mask = imagery(1, 100, 150) | 1, codes(100, 150)
    image[:, 20:70, 60:90], mask[90:, 140:] = 0, 9
    files = {
        "images": write(tmp_path / "a.tif", image, nodata=0),
        "masks": write(tmp_path / "b.tif", mask),
    }
    arguments = files | {"patch": (9, 12), "stride": stride, "block": block}
    every = whole(landcover(**arguments))
    is_kept = (every["image"] > 0).mean(axis=(1, 2, 3)) >= 0.7
    kept = landcover(**arguments, min_valid=0.7)
    assert_same(whole(kept), {name: column[is_kept] for name, column in every.items()})
    counts = np.array([np.bincount(m.ravel(), minlength=10) for m in every["mask"][is_kept]])
    assert_same(kept.column("shares"), (counts / 108).astype(np.float32))


def test_columns_of_labels_that_outgrow_the_cache(tmp_path, cache_dir, monkeypatch):
    # The chunks that several threads have in use may pass the cache's size.
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    cells = codes(20, 20)
    path = write(tmp_path / "a.tif", cells.repeat(256, 0).repeat(256, 1), **TILED)
    source = landcover(images=path, masks=path, cache_size="4MB")
    assert_same(source.column("classes"), np.eye(7, dtype=bool)[cells.ravel()])
    assert cached_bytes(cache_dir / "tiles") <= 4e6


def test_warped_labels_do_not_depend_on_the_cache(data):
    zion = data / "landcover" / "zion"
    files = {"images": zion / "landsat8_b2345.tif", "masks": zion / "nlcd2011.tif", "patch": 100}
    assert_same(whole(landcover(**files, cache_size="1MB")), whole(landcover(**files)))


@pytest.mark.slow
def test_real_files_are_the_same_over_http(data):
    with web_server(data / "geotiff") as server:
        for file in sorted((data / "geotiff").iterdir()):
            here, there = (
                landcover(images=each, patch=2, stride=1).shuffle()
                for each in (file, f"{server.url}/{file.name}")
            )
            assert_same(there.read(range(2)), here.read(range(2)))
            there.loader(1).load_state_dict(here.loader(1).state_dict())
            here.loader(1).load_state_dict(there.loader(1).state_dict())


@pytest.mark.slow
def test_a_bucket_is_searched_by_name_and_by_glob(tmp_path):
    for name in "ab":
        write(tmp_path / "tiles" / f"{name}_NAIP.tif", imagery(), **TILED)
        write(tmp_path / "tiles" / f"{name}_LandCover.tif", codes())
    expected = landcover(path=tmp_path / "tiles", patch=20)
    with s3_bucket() as (url, options, system):
        system.put(str(tmp_path / "tiles"), f"{url}/tiles", recursive=True)
        globs = {"images": f"{url}/tiles/*_NAIP.tif", "masks": f"{url}/tiles/*_LandCover.tif"}
        by_name = landcover(path=f"{url}/tiles", patch=20, storage_options=options)
        assert by_name.meta == expected.meta
        for source in (by_name, landcover(**globs, patch=20, storage_options=options)):
            assert_same(whole(pickle.loads(pickle.dumps(source))), whole(expected))
            assert "dummy-secret" not in repr(source)


def test_side_files_signatures_and_processes(tmp_path, server):
    image = imagery(1, 300, 300) | 16
    image[:, :150] = 9
    write(tmp_path / "my tiles" / "a.tif", image, **TILED)
    band = '<PAMRasterBand band="1"><NoDataValue>9</NoDataValue></PAMRasterBand>'
    (tmp_path / "my tiles" / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    source = landcover(images=f"{server.url}/my tiles/a.tif?sig=secret123", patch=150, min_valid=1)
    assert source.meta["tiles"][0]["name"] == "a"
    (batch,) = source.loader(2, workers=2, processes=True)
    assert_same(batch["image"].numpy(), np.stack([image[:, 150:, :150], image[:, 150:, 150:]]))
    assert all(path.endswith("?sig=secret123") for path in server.asked)
    assert "secret123" not in f"{source!r} {source.meta} {source.names([0])}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tif", "a.vrt"])
def test_a_replaced_remote_file_is_never_served_stale(name, tmp_path, server):
    path = write(tmp_path / "a.tif", before := imagery(1, 600, 600), tiled=True)
    rasterio.shutil.copy(path, tmp_path / "a.vrt", driver="VRT")
    source = landcover(images=f"{server.url}/{name}", patch=50)
    assert_same(source[0]["image"], before[:, :50, :50])
    write(path, after := imagery(1, 600, 600), tiled=True)
    with pytest.raises(fl.ShardError, match="has changed since it was opened"):
        source[len(source) - 1]
    assert_same(landcover(images=f"{server.url}/{name}", patch=600)[0]["image"], after)


@pytest.mark.usefixtures("pauses")
def test_absent_refused_and_unreachable_are_not_damage(tmp_path, server):
    image, url = imagery(1, 600, 600), f"{server.url}/a.tif"
    with pytest.raises(fl.UsageError, match="a.tif does not exist. Check the URL"):
        landcover(images=url)
    write(tmp_path / "a.tif", image, **TILED)
    source = landcover(images=url, patch=50, timeout=6)
    server.fault = lambda name: 403
    with pytest.raises(RefusedError):
        landcover(images=url, on_error="skip")
    server.fault = lambda name: 503
    with pytest.raises(fl.ShardError, match="cannot be reached"):
        list(source.loader(4, on_error="skip"))
    # Doing without a side file could change what no data is.
    server.fault = lambda name: 503 if name.endswith(".aux.xml") else None
    with pytest.raises(UnreachableError, match="aux.xml"):
        landcover(images=url, timeout=6)
    server.fault = lambda name: None if name == "a.tif" else 403
    assert_same(source[0]["image"], image[:, :50, :50])
    assert len(landcover(images=url)) == 9
    server.ranges = False
    with pytest.raises(fl.UsageError, match="sends whole files.*range requests"):
        landcover(images=url)


@pytest.mark.parametrize("kept_bytes", [None, 0, 5000])
def test_a_mosaic_with_a_bad_source_is_an_error(kept_bytes, tmp_path, server):
    mosaic, _ = write_mosaic(tmp_path, 1024, 512)
    content = (source := tmp_path / "tiles" / "0.tif").read_bytes()
    source.unlink()
    if kept_bytes is not None:
        source.write_bytes(content[:kept_bytes])
    for images in (mosaic, f"{server.url}/mosaic.vrt"):
        with pytest.raises(fl.FeedlineError, match="0.tif"):
            landcover(images=images)[0]


def test_gdals_cache_keeps_the_users_size(data):
    with rasterio.Env(GDAL_CACHEMAX=300 * 2**20):
        list(
            landcover(path=data / "landcover" / "naip_1m", patch=64).shuffle().loader(32, workers=2)
        )
        assert rasterio.env.get_gdal_config("GDAL_CACHEMAX") == 300 * 2**20
