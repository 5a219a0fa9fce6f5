"""What holds for the whole process is afterwards as the user had it."""

import io
import os
import warnings

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageFile

import feedline as fl
from feedline.core.errors import ignoring_warnings
from feedline.plugins.codecs.picture_reading import decode_image
from tests.support import assert_same
from tests.support.geodata import imagery, landcover, write


def settings():
    pillow = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    gdal_cache = rasterio.env.get_gdal_config("GDAL_CACHEMAX")
    return list(warnings.filters), dict(os.environ), np.geterr(), pillow, gdal_cache


@pytest.mark.filterwarnings("error")
def test_decoding_a_picture_by_gdal():
    pixels = np.arange(5 * 6 * 7, dtype=np.uint16).reshape(5, 6, 7)
    with (
        pytest.warns(rasterio.errors.NotGeoreferencedWarning),
        rasterio.open(file := io.BytesIO(), "w", "GTiff", 7, 6, 5, dtype="uint16") as raster,
    ):
        raster.write(pixels)
    before = settings()
    assert_same(decode_image(file.getvalue()), pixels)
    assert settings() == before


def test_stitching_within_the_users_own_gdal_environment(tmp_path):
    patches = landcover(images=write(tmp_path / "a.tif", imagery()), patch=20)
    batches = list(patches.loader(4, tail="pad"))
    with rasterio.Env():
        before = settings()
        with fl.stitch(patches, tmp_path / "map.tif") as maps:
            for batch in batches:
                maps.add(batch, batch["image"].float())
        assert settings() == before


def test_warnings_that_threads_ignore_at_overlapping_times():
    before = list(warnings.filters)
    first, second = ignoring_warnings(Warning), ignoring_warnings(UserWarning)
    first.__enter__(), second.__enter__()
    warnings.simplefilter("error", BytesWarning)
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert warnings.filters == [("error", None, BytesWarning, None, 0), *before]
