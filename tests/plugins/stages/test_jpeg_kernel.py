"""The kernel that crops JPEG files gives what their codec gives, and survives any file."""

import ctypes
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import feedline as fl
from feedline.plugins.codecs import libjpeg, picture_reading
from feedline.plugins.codecs.jpeg_headers import FIRST_ALIKE, MAY_BE_TURNED, headers_of
from feedline.plugins.stages.geometry import pictures
from feedline.storage.members import as_members
from tests.support import assert_same, python, seeded
from tests.support.jpegs import KINDS, by_codec, files_of, fuzz, jpeg
from tests.support.mutations import saved
from tests.support.tars import make

pytestmark = pytest.mark.kernels


def without_codec(pipeline, positions):
    pipeline.read(positions)  # The library is tried against the codec once.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(picture_reading.JpegFile, "region", None)
        return pipeline.read(positions)


@pytest.mark.parametrize("kind", KINDS)
@seeded
@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 40), st.booleans(), st.booleans())
def test_it_equals_the_codec(kind, height, width, size, draft, is_cubic):
    file = jpeg(np.random.default_rng([height, width]), height, width, kind)
    options = {"scale": (0.001, 1), "draft": draft}
    options["interpolation"] = "bicubic" if is_cubic else "bilinear"
    cropped = files_of([file], "RGB" if size % 2 else None).apply(
        "random_resized_crop", size=size, **options
    )
    for positions in (np.arange(12), [5]):  # Repeats share their decoding.
        assert_same(without_codec(cropped, positions), by_codec(cropped, positions))


def test_it_serves_shards_tars_folders_and_tables(tmp_path):
    rng = np.random.default_rng(0)
    files = [jpeg(rng, 40 + n, 70 - n, kind) for n, kind in enumerate(KINDS)]
    (tmp_path / "photos" / "a").mkdir(parents=True)
    for number, file in enumerate(files):
        (tmp_path / "photos" / "a" / f"{number:02d}.jpg").write_bytes(file)
    (tmp_path / "photos" / "list.csv").write_text(
        "image,label\n" + "".join(f"a/{n:02d}.jpg,1\n" for n in range(len(files)))
    )
    sources = [
        files_of(files, "RGB").write(tmp_path / "set"),
        fl.open(make(tmp_path / "a.tar", {f"{n}.image.jpeg": f for n, f in enumerate(files)})),
        fl.source("image_folder", path=tmp_path / "photos"),
        fl.source("table", path=tmp_path / "photos" / "list.csv", files={"image": "{image}"}),
    ]
    positions = np.arange(len(files))
    expected = files_of(files, "RGB").map(dict).apply("resize", size=20).read(positions)["image"]
    for source in sources:
        assert_same(without_codec(source.apply("resize", size=20), positions)["image"], expected)


@pytest.mark.parametrize("read", [fl.Pipeline.read, by_codec])
@pytest.mark.parametrize("scans", [1, 2, 5, 9])
def test_a_progressive_file_that_lacks_scans_is_cropped_as_its_whole(scans, read):
    file = jpeg(np.random.default_rng(0), 120, 90, "progressive")
    starts = [match.start() for match in re.finditer(rb"\xff\xda", file)]
    files = files_of([file[: starts[scans]] + b"\xff\xd9"])
    found, expected = (each.apply("random_crop", size=17) for each in (files, files.map(dict)))
    assert_same(read(found, np.arange(20)), expected.read(np.arange(20)))


def test_a_flaw_in_one_repeats_box_leaves_the_other_repeats_as_they_are_alone():
    file = bytearray(jpeg(np.random.default_rng(0), 200, 64, "420"))
    file[-900:-898] = b"\xff\xd3"
    cropped = files_of([bytes(file)]).apply("random_resized_crop", size=8, draft=True)
    alone = [cropped.read([position])["image"][0] for position in range(30)]
    assert_same(cropped.read(np.arange(30))["image"], np.stack(alone))


def test_headers_find_repeats_and_leave_every_possible_turn_to_pillow():
    pytest.importorskip("PIL", "11", "this Pillow cannot write XMP")

    def tagged(orientation, endian="<", xmp=b""):
        (exif := Image.Exif()).endian = endian
        exif.update({0x010F: "a maker"} | ({0x0112: orientation} if orientation else {}))
        return saved(Image.new("RGB", (9, 5)), "JPEG", exif=exif, xmp=xmp)

    files = [tagged(n, endian) for n in (0, 1, 6) for endian in "<>"]
    files += [tagged(0, xmp=b'<a tiff:Orientation="%d"/>' % n) for n in (1, 8)]
    files += [tagged(0, xmp=b"<tiff:Orientation>3</tiff:Orientation>"), files[1], files[0] + b"!"]
    facts = headers_of(as_members(files))
    turned = [picture_reading.jpeg_orientation(f) != picture_reading.AS_STORED for f in files]
    assert facts[:, MAY_BE_TURNED].astype(bool).tolist() == turned
    assert sum(turned) == 4
    assert facts[:, FIRST_ALIKE].tolist() == [*range(9), 1, 10]


@pytest.mark.parametrize("fault", ["hidden", "another version", "another size", "other pixels"])
def test_a_library_that_fails_its_trial_is_not_used(fault, monkeypatch):
    sound = pictures._sound_library(np.uint8)
    spoilt = None if fault == "hidden" else sound.copy()
    if fault == "other pixels":
        spoilt[libjpeg._SKIP] = ctypes.cast(ctypes.CDLL(None).getpid, ctypes.c_void_p).value
    elif spoilt is not None:
        spoilt[libjpeg._VERSION if fault == "another version" else libjpeg._DECODER_BYTES] += 8
    monkeypatch.setattr(libjpeg, "library", lambda version: spoilt)
    assert pictures._sound_library.__wrapped__(np.uint8) is None


@pytest.mark.filterwarnings("ignore")
def test_spoilt_files(monkeypatch):
    monkeypatch.setattr("feedline.core.limits.IMAGE_PIXELS", 2**22)
    assert 20 < fuzz(200, 0) < 180


@pytest.mark.slow
def test_many_spoilt_files_under_a_cap_on_memory_and_time():
    said = python("-m", "tests.support.jpegs", 2000, 1).stdout
    assert int(re.search(r"(\d+) MB more", said)[1]) < 100
