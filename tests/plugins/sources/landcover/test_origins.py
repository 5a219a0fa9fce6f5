"""No pixel of the ground is in two parts, and a place keeps its part."""

import zipfile

import numpy as np
import pytest
import rasterio
from rasterio.warp import transform

import feedline as fl
from tests.support import put, whole
from tests.support.geodata import CRS, ORIGIN, imagery, landcover, write

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
SHARES = {"train": 0.6, "valid": 0.4}
GROUND = np.arange(300 * 300, dtype="f4").reshape(300, 300)


def tile(folder, name, top, left, height=48, width=48):
    pixels = GROUND[top : top + height, left : left + width]
    return write(folder / f"{name}.tif", pixels, (ORIGIN[0] + left, ORIGIN[1] - top))


def ground_in(patches, **options):
    parts = patches.split(SHARES, **options).values()
    return [set(np.unique(whole(part)["image"]).tolist()) for part in parts]


@pytest.mark.parametrize("options", [{}, {"key": "tile"}])
@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("seed", range(3))
def test_tiles_that_overlap_share_no_pixel(seed, block, options, tmp_path):
    corners = np.random.default_rng(seed).integers(0, 275, (30, 2)).tolist()
    files = [tile(tmp_path, n, *corner, 24, 24) for n, corner in enumerate(corners)]
    patches = landcover(images=files, patch=8, block=block)
    for data in (patches, patches.shuffle().write(tmp_path / "set")):
        train, valid = ground_in(data, **options)
        assert not train & valid


def test_tiles_that_only_touch_are_parted_freely(tmp_path):
    files = [tile(tmp_path, n, n // 5 * 48, n % 5 * 48) for n in range(10)]
    assert [len(each) // 48**2 for each in ground_in(landcover(images=files, patch=8))] == [6, 4]


def test_a_place_keeps_its_part_under_other_names_patches_and_dates(tmp_path):
    corners = [(n // 4 * 64, n % 4 * 64) for n in range(16)]
    first = [tile(tmp_path, f"a{n}", *corner) for n, corner in enumerate(corners)]
    expected = ground_in(landcover(images=first, patch=8))
    later = [tile(tmp_path, f"b{99 - n}", *corner) for n, corner in enumerate(corners)][::-1]
    assert ground_in(landcover(images=later, patch=16, stride=4)) == expected
    assert ground_in(landcover(images=first + later, patch=8)) == expected
    assert (
        ground_in(fl.concat([landcover(images=each, patch=8) for each in (later, first)]))
        == expected
    )


def test_the_same_ground_in_another_crs_or_resolution_is_one_group(tmp_path):
    (x,), (y,) = transform(CRS, "EPSG:32618", [ORIGIN[0]], [ORIGIN[1]])
    first = write(tmp_path / "a.tif", imagery(1))
    for other in (
        write(tmp_path / "b.tif", imagery(1), (x, y), crs="EPSG:32618"),
        write(tmp_path / "c.tif", imagery(1, 20, 25), pixel=2),
    ):
        with pytest.raises(fl.UsageError, match="from 1 groups.*overlap.*block="):
            landcover(images=[first, other], patch=8).split(SHARES)
    far = write(tmp_path / "d.tif", imagery(1), (ORIGIN[0] + 999, ORIGIN[1]), crs="EPSG:32618")
    assert len(landcover(images=[first, far], patch=8).split(SHARES)) == 2


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_tiles_with_no_place_go_by_name_and_their_copies_with_them(tmp_path):
    def files(prefix):
        return [
            write(tmp_path / f"{prefix}{n}.tif", GROUND[n * 8 : n * 8 + 8], None) for n in range(10)
        ]

    expected = ground_in(landcover(images=files(""), patch=8))
    assert ground_in(landcover(images=files("")[::-1], patch=8)) == expected
    train, valid = ground_in(landcover(images=files("") + files("copy"), patch=8))
    assert not train & valid


def mosaic(folder, source):
    band = f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource>"
    text = f"""<VRTDataset rasterXSize="50" rasterYSize="40">
    <GeoTransform>9, 1, 0, 9, 0, -1</GeoTransform>
    <VRTRasterBand dataType="Byte" band="1">{band}</VRTRasterBand></VRTDataset>"""
    path = folder / "mosaic.vrt"
    return landcover(images=path if path.exists() else put(path, text), patch=40)[0]["image"]


def test_a_mosaics_source_that_only_gdal_can_open_is_never_stale(tmp_path):
    for shade in (1, 2):
        file = write(tmp_path / "a.tif", np.full((40, 50), shade, np.uint8))
        with (
            rasterio.MemoryFile(file.read_bytes(), dirname="store", filename="a.tif") as held,
            pytest.warns(fl.FeedlineWarning, match="changes cannot be seen"),
        ):
            assert (mosaic(tmp_path / "far", held.name) == shade).all()


def test_an_archive_is_stamped_for_the_sources_in_it(tmp_path):
    def version(shade):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.write(write(tmp_path / "a.tif", np.full((40, 50), shade, np.uint8)), "a.tif")
        mosaic(tmp_path, f"/vsizip/{tmp_path}/a.zip/a.tif")
        source = landcover(images=tmp_path / "mosaic.vrt", patch=40)._node.adapter.source
        return [*source.feedline_inputs(False)]

    assert version(1) != version(2)
