"""Pictures mean what they meant, from any source."""

import io
import warnings

import cv2
import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.contract.values.copies import as_array
from tests.support import assert_same, put, whole
from tests.support.geodata import write as write_raster
from tests.support.picture_files import CLASSES, as_stored, palette_mask, photo, saved
from tests.support.tables import table
from tests.support.tars import tar_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Corrupt EXIF")


def in_tar(folder, files, **arguments):
    members = {f"a.{name}": data for name, data in files.items()}
    return fl.open(put(folder / "a.tar", tar_bytes(members)), **arguments)


def in_table(folder, files, **arguments):
    for name, data in files.items():
        put(folder / f"007.{name}", data)
    templates = {name.partition(".")[0]: f"{{id}}.{name}" for name in files}
    return table(put(folder / "a.csv", "id\n007\n"), files=templates, **arguments)


def in_folder(folder, files, **arguments):
    ((name, data),) = files.items()
    return fl.source(
        "image_folder", path=put(folder / "in" / "c" / name, data).parents[1], **arguments
    )


def in_object(folder, files):
    return fl.source([{n.partition(".")[0]: Image.open(io.BytesIO(d)) for n, d in files.items()}])


def from_map(folder, files):
    opened = {n.partition(".")[0]: Image.open(io.BytesIO(data)) for n, data in files.items()}
    return fl.source([{"n": 1}]).map(lambda sample: opened)


def as_encoded(folder, files):
    return fl.source([{n.partition(".")[0]: fl.Encoded("png", d) for n, d in files.items()}])


def assert_gives(source, field, expected, folder):
    for pipeline in (source, source.write(folder / "set")):
        assert_same(as_array(pipeline[0][field]), expected)


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("holder", [in_tar, in_table, in_object, from_map])
def test_a_palette_mask_keeps_its_numbers_and_a_picture_its_colours(holder, form, tmp_path):
    data = palette_mask(form)
    source = holder(tmp_path, {f"image.{form}": data, f"seg_mask.{form}": data})
    assert_gives(source, "seg_mask", CLASSES[None], tmp_path)
    assert_same(fl.open(tmp_path / "set")[0]["image"], as_stored(data))


def test_a_palette_mask_that_a_plugin_leaves_encoded(tmp_path):
    assert_gives(
        as_encoded(tmp_path, {"mask.png": palette_mask()}), "mask", CLASSES[None], tmp_path
    )


@pytest.mark.parametrize("holder", [in_tar, in_table])
def test_a_palette_of_unknown_meaning_is_refused(holder, tmp_path):
    files = {"jpg": photo("JPEG"), "png": palette_mask()}
    with pytest.raises(fl.UsageError, match=r"palette.*masks=\['png'\]"):
        holder(tmp_path, files)[0]
    assert_same(holder(tmp_path, files, masks=[])[0]["png"], as_stored(files["png"]))
    assert_gives(holder(tmp_path, files, masks="png"), "png", CLASSES[None], tmp_path)


def raster(folder, pixels, **profile):
    return write_raster(folder / "raster", pixels, **profile).read_bytes()


DEEP = np.random.default_rng(1).integers(0, 2**16, (13, 12, 16), np.uint16)
DEEP_FILES = {
    "colour.png": (DEEP[:3], lambda _, p: cv2.imencode(".png", p[::-1].transpose(1, 2, 0))[1]),
    "colour.ppm": (DEEP[:3], lambda _, p: cv2.imencode(".ppm", p[::-1].transpose(1, 2, 0))[1]),
    "grey.png": (DEEP[:1], lambda _, p: saved(Image.fromarray(p[0]), "PNG")),
    "colour.tif": (DEEP[:3], lambda folder, p: raster(folder, p, photometric="RGB")),
    "pixels.tif": (DEEP, raster),
    "planes.tif": (DEEP, lambda folder, p: raster(folder, p, interleave="band", compress="lzw")),
    "infrared.tif": (np.uint8(DEEP[:4]), lambda f, p: raster(f, p, photometric="RGB", alpha="no")),
    "signed.tif": (np.int16(DEEP[:1]), raster),
    "band.tif": (DEEP[:1], lambda folder, p: raster(folder, p, interleave="band")),
    "int8.tif": (DEEP[:1].astype(np.int8), raster),
    "profile.png": (
        DEEP[:1],
        lambda _, p: saved(Image.fromarray(p[0]), "PNG", icc_profile=bytes(2**21)),
    ),
    "float.tif": (np.float32(DEEP[:1] / 7), raster),
}


@pytest.mark.parametrize("name", DEEP_FILES)
@pytest.mark.parametrize("holder", [in_tar, in_table, in_folder])
def test_depth_and_bands_are_kept(holder, name, tmp_path, caplog):
    pixels, encode = DEEP_FILES[name]
    files = {f"image.{name.partition('.')[2]}": bytes(encode(tmp_path, pixels))}
    if holder is in_folder:
        with pytest.raises(fl.UsageError, match="as_rgb=False"):
            in_folder(tmp_path, files)[0]
        assert in_folder(tmp_path, files, as_rgb=True)[0]["image"].shape == (3, 12, 16)
    source = holder(tmp_path, files, **({"as_rgb": False} if holder is in_folder else {}))
    assert_gives(source, "image", pixels, tmp_path)
    assert not [each for each in caplog.records if each.levelname == "ERROR"]


def test_a_picture_that_is_drawn_in_alpha_is_refused(tmp_path):
    glyph = Image.fromarray(np.stack([CLASSES * 0, CLASSES], axis=-1))
    with pytest.raises(fl.UsageError, match="2 bands.*as_rgb=False"):
        in_folder(tmp_path, {"a.png": saved(glyph, "PNG")})[0]


@pytest.mark.parametrize("suffix", ["avif", "jfif", "jp2", "qoi", "tga", "tiff", "webp"])
@pytest.mark.parametrize("holder", [in_tar, in_table, in_folder])
def test_the_formats_that_pillow_reads(holder, suffix, tmp_path):
    if Image.registered_extensions().get(f".{suffix}") not in Image.SAVE:
        pytest.skip(f"this Pillow cannot write {suffix}")
    data = photo(Image.registered_extensions()[f".{suffix}"])
    assert_gives(holder(tmp_path, {f"image.{suffix}": data}), "image", as_stored(data), tmp_path)


@pytest.mark.parametrize("exif", [b"not a tiff header", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0"])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_bad_exif_costs_no_picture(form, exif, tmp_path):
    source = in_folder(tmp_path, {f"a.{form}": photo(form, exif=b"Exif\0\0" + exif)})
    assert_gives(source, "image", as_stored(photo(form)), tmp_path)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("holder", [in_tar, in_table, in_folder])
def test_turning_by_exif_can_be_switched_off(holder, form, tmp_path):
    files, plain = {f"image.{form}": photo(form, orientation=6)}, as_stored(photo(form))
    assert_gives(holder(tmp_path, files), "image", np.rot90(plain, -1, (1, 2)), tmp_path)
    unturned = holder(tmp_path, files, exif=False)
    with pytest.raises(fl.ShardError, match="different shard set"):
        unturned.write(tmp_path / "set")
    assert_gives(unturned, "image", plain, tmp_path / "unturned")
    assert_same(unturned.apply("center_crop", size=(2, 16))[0]["image"], plain[:, 5:7])


@pytest.mark.parametrize("holder", [in_tar, in_table])
def test_exif_that_parts_a_picture_from_its_mask_is_refused(holder, tmp_path):
    files = {"image.jpg": photo("JPEG", orientation=3), "mask.png": palette_mask()}
    with pytest.raises(fl.UsageError, match="EXIF tag turns.*'image'.*'mask'.*exif=False"):
        holder(tmp_path, files)[0]
    with warnings.catch_warnings(action="error"):
        holder(tmp_path, files, exif=False)[0]
        holder(tmp_path, files, exif=True)[0]
        both = holder(tmp_path, files | {"mask.png": palette_mask(orientation=3)})
        assert_same(both[0]["mask"], CLASSES[None, ::-1, ::-1])


def test_files_that_rows_name(tmp_path):
    names = ["007", "1.10", "caf\u00e9"]
    for number, name in enumerate(["007", "1.10", "cafe\u0301"]):
        put(tmp_path / "train" / f"{name}.jpg", photo("JPEG", number, "L" if number else "RGB"))
        put(tmp_path / "train" / f"{name}.txt", f"note {number}")
    path = put(tmp_path / "a.csv", "\n".join(["id", *names]))
    source = table(path, files={"image": "train/{id}.jpg", "note": "train/{id}.txt"})
    images = np.array([as_stored(photo("JPEG", n, "L" if n else "RGB")) for n in range(3)])
    expected = {"image": images, "note": ["note 0", "note 1", "note 2"], "id": names}
    assert_same(whole(source), expected)
    assert_same(whole(source.write(tmp_path / "set")), expected)
    assert photo("JPEG") in (tmp_path / "set" / "shard-000000.tar").read_bytes()
    with pytest.raises(fl.UsageError, match="'007', which the format '03d'"):
        table(path, files={"image": "train/{id:03d}.jpg"})

    put(tmp_path / "train" / "1.10.jpg", b"junk")
    with pytest.raises(fl.SampleError, match=r"row 2 of .*train/1\.10\.jpg.*not a picture"):
        whole(source)
    (tmp_path / "train" / "1.10.jpg").unlink()
    with pytest.raises(
        fl.SampleError, match=r"row 2 of .*a\.csv.*column 'id'.*1\.10\.jpg.*missing"
    ):
        whole(source)
    assert source.column("id") == names
    with pytest.raises(fl.UsageError, match=r"row 1 of .*column 'id'.*missing"):
        table(path, files={"image": "{id}.jpg"})
