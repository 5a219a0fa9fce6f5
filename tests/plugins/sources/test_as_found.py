"""Folders and tars as people find them."""

import bz2
import gzip
import io
import json
import lzma
import warnings

import numpy as np
import pytest
import zstandard

import feedline as fl
from tests.support import STORED, assert_same, epoch, feedline, put, whole
from tests.support.geodata import imagery
from tests.support.geodata import write as write_raster
from tests.support.picture_files import as_stored, photo
from tests.support.tars import counting, tar_bytes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COMPOSED, DECOMPOSED = "caf\u00e9", "cafe\u0301"
PICTURE = b"P6 1 1 255 abc"


def folder_of(root, *names):
    for name in names:
        put(root / name, PICTURE)
    return root


@pytest.mark.parametrize("unlabelled", ["val/images/0.ppm", "test/all/0.ppm", "test/0.ppm"])
def test_an_unlabelled_split_shifts_no_class(unlabelled, tmp_path):
    folder_of(tmp_path, "train/n1/images/0.ppm", "train/n2/images/0.ppm", unlabelled)
    assert epoch(fl.source("image_folder", path=tmp_path, split="train"), 0, "label") == [0, 1]
    split = "valid" if "val" in unlabelled else "test"
    warning = pytest.warns(UserWarning, match="labels are -1")
    with warning if split == "valid" else warnings.catch_warnings(action="error"):
        source = fl.source("image_folder", path=tmp_path, split=split, names=True)
    assert (source[0]["label"], source[0]["file"]) == (-1, unlabelled)


def test_names_that_differ_in_unicode_form_are_one(tmp_path):
    folder_of(tmp_path, f"train/{COMPOSED}/0.ppm", "train/tea/0.ppm", f"val/{DECOMPOSED}/0.ppm")
    valid = fl.source("image_folder", path=tmp_path, split="valid")
    assert (valid[0]["label"], valid.meta["class_to_idx"]) == (0, {COMPOSED: 0, "tea": 1})
    assert len(valid.balance(weights={DECOMPOSED: 1})) == 1
    tar = put(tmp_path / "a.tar", tar_bytes({f"{COMPOSED}.txt": b"x", f"{DECOMPOSED}.cls": b"1"}))
    assert list(fl.open(tar)) == [{"txt": "x", "cls": 1}]


def test_names_change_no_order(tmp_path):
    folder_of(tmp_path, *(f"c{number}/deep/{number}.ppm" for number in range(9)))
    plain, named = (fl.source("image_folder", path=tmp_path, names=n).shuffle() for n in (0, 1))
    assert named.column("file") == [f"c{n}/deep/{n}.ppm" for n in plain.column("label")]


def test_stray_files_are_passed_over_and_other_files_are_counted(tmp_path):
    strays = ["c/x/.DS_Store", "c/x/@eaDir/0.ppm", "c/.ipynb_checkpoints/0.ppm", "c/x/Thumbs.db"]
    folder_of(tmp_path / "in", "c/0.ppm", "c/__MACOSX/1.ppm", *strays)
    assert len(fl.source("image_folder", path=tmp_path / "in")) == 1
    members = dict.fromkeys([".cache/c/0.ppm", "c/__MACOSX/1.ppm", *strays], PICTURE)
    assert len(fl.open(put(tmp_path / "a.tar", tar_bytes(members)))) == 1

    folder_of(tmp_path / "in", "c/1.heic", "loose.ppm")
    folder_of(tmp_path / "in", "README.md", "c/LICENSE")
    with pytest.raises(fl.UsageError, match=r"c/1\.heic.*ignore="):
        fl.source("image_folder", path=tmp_path / "in")
    with pytest.warns(UserWarning, match=r"1 file is left out.*: loose\.ppm$"):
        fl.source("image_folder", path=tmp_path / "in", ignore=[".heic"])
    assert (
        len(
            fl.open(
                put(
                    tmp_path / "b.tar", tar_bytes({"README": b"!", "c/LICENSE.txt": b"!"} | members)
                )
            )
        )
        == 1
    )
    with pytest.warns(UserWarning, match="1 file is left out.*extension: c/photo$"):
        fl.open(put(tmp_path / "c.tar", tar_bytes(members | {"c/photo": b""})))


def test_globs_pass_over_neighbours(tmp_path):
    put(tmp_path / "tars" / "0.tar", tar_bytes(counting(0, 3)))
    put(tmp_path / "tars" / "@eaDir" / "0.tar", b"junk")
    put(tmp_path / "tars" / "0.parquet", b"PAR1"), put(tmp_path / "tars" / "0_stats.json", "{}")
    put(tmp_path / "tars" / "labels.parquet", b"PAR1"), put(tmp_path / "tars" / "a.json", "{}")
    for place in ("tars", "tars/*", "tars/**"):
        with pytest.warns(UserWarning, match="2 files are left out"):
            assert len(fl.open(f"{tmp_path}/{place}")) == 3
    write_raster(tmp_path / "tiles" / "a.tif", imagery(1, 16, 16))
    put(tmp_path / "tiles" / "a.tif.aux.xml", "<PAMDataset/>")
    assert len(fl.source("landcover", images=f"{tmp_path}/tiles/*", patch=16)) == 1


def in_frames(data):
    skipped = b"P*M\x18\2\0\0\0ab"
    sizeless = zstandard.ZstdCompressor(write_content_size=False).compress(data[5:])
    return skipped + zstandard.compress(data[:5]) + sizeless + skipped


def in_streams(compress):
    return lambda data: compress(data[:5]) + compress(data[5:])


COMPRESSORS = {
    "gz": in_streams(gzip.compress),
    "bz2": in_streams(bz2.compress),
    "xz": in_streams(lzma.compress),
    "zst": in_frames,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_tars(suffix, tmp_path):
    plain = put(tmp_path / "0.tar", tar_bytes(counting(0, 3)))
    packed = put(tmp_path / f"1.tar.{suffix}", COMPRESSORS[suffix](plain.read_bytes()))
    assert_same(whole(fl.open(tmp_path)), whole(fl.open(f"{plain}::{plain}")))
    for damaged in (packed.read_bytes()[:-20], packed.read_bytes()[:-20] + bytes(20)):
        with pytest.raises(fl.ShardError, match="is damaged"):
            fl.open(put(packed, damaged))


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_members_in_any_layout_of_their_format(suffix, tmp_path):
    np.save(array := io.BytesIO(), np.arange(99))
    member = COMPRESSORS[suffix](array.getvalue())
    tar = put(tmp_path / "a.tar", tar_bytes({f"a.npy.{suffix}": member}))
    assert_same(fl.open(tar)[0]["npy"], np.arange(99))
    with pytest.raises(fl.SampleError, match="cut short"):
        fl.open(put(tar, tar_bytes({f"a.npy.{suffix}": member[:-12]})))[0]


def test_mixed_extensions_become_one_field(tmp_path):
    files = {"a.jpg": photo("JPEG"), "b.jpeg": photo("JPEG", 1), "c.png": photo("PNG")}
    labels = {"a.cls": b"4", "b.id": b"5", "c.cls": b"6"}
    shards = fl.open(put(tmp_path / "a.tar", tar_bytes(files | labels)), masks=[])
    merged = shards.apply("rename", jpg="image", jpeg="image", png="image", cls="label", id="label")
    expected = {"image": np.array([*map(as_stored, files.values())]), "label": np.array([4, 5, 6])}
    assert_same(whole(merged), expected)
    assert_same(whole(merged.write(tmp_path / "set")), expected)
    assert_same(merged.column("label"), expected["label"])
    assert_same(whole(merged.apply("center_crop", size=(12, 16))), expected)
    with pytest.raises(fl.FeedlineError, match="two fields would be named 'x'"):
        shards.apply("rename", jpg="x", cls="x")[0]


@pytest.mark.parametrize(
    "names",
    [
        [f"{kind}.{number}.txt" for kind in ("cat", "dog") for number in range(20)],
        [f"img{number}_jpg.rf.{'abcdef'[number]}.txt" for number in range(6)],
    ],
)
def test_dotted_names_are_refused_unless_they_are_fields(names, tmp_path):
    with pytest.raises(fl.UsageError, match=r"first dot.*fields="):
        fl.open(put(tmp_path / "a.tar", tar_bytes(dict.fromkeys(names, b"x"))))
    assert fl.open(tmp_path / "a.tar", fields="__key__")[0]["__key__"] == names[0].split(".")[0]


def test_numbered_views_of_each_sample_are_no_fault(tmp_path):
    names = [f"{key}.{view}.txt" for key in range(9) for view in range(4)]
    assert len(fl.open(put(tmp_path / "a.tar", tar_bytes(dict.fromkeys(names, b"x"))))) == 9


def test_a_tar_without_its_end_marker_opens_on_request(tmp_path):
    content = tar_bytes({f"{number}.txt": b"x" for number in range(5)}).rstrip(b"\0")
    tar = put(tmp_path / "a.tar", content + bytes(511))
    assert len(fl.open(tar, unclosed=True)) == 5
    with pytest.raises(fl.ShardError, match="no end marker.*unclosed=True"):
        fl.open(tar)
    feedline("index", tar, "--unclosed")
    assert len(fl.open(tar)) == 5
    with pytest.raises(fl.ShardError, match="cut short"):
        fl.open(put(tmp_path / "b.tar", content[:-1]), unclosed=True)


def mended_sources(root):
    names = [f"train/n{number % 3}/{number}.ppm" for number in range(9)]
    folder_of(root / "pictures", *names, "val/images/0.ppm")
    members = {f"{number}.cls": b"%d" % number for number in range(9)}
    tar = put(root / "a.tar", tar_bytes(members | {"x/.ipynb_checkpoints/0.cls": b"99"}))
    return {
        "folder": fl.source("image_folder", path=root / "pictures", split="train"),
        "tar": fl.open(tar).apply("rename", cls="label"),
    }


@pytest.mark.parametrize("name", ["folder", "tar"])
def test_a_state_of_a_source_that_has_been_mended_resumes(name, tmp_path):
    saved = json.loads((STORED / "mended-sources.json").read_text())[name]
    loader = mended_sources(tmp_path)[name].shuffle().loader(2)
    with pytest.warns(UserWarning, match="earlier release"):
        loader.load_state_dict(saved["state"])
    assert [batch["label"].tolist() for batch in loader] == saved["rest"]
