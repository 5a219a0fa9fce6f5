import bz2
import gzip
import json
import lzma
import pickle
import struct
import tarfile
import warnings
import zlib

import fsspec
import numpy as np
import pytest
import webdataset
import zstandard

import feedline as fl
from feedline.contract.values.pictures import PICTURE_MODES
from feedline.core import limits
from feedline.kernels.crc32c import crc32c
from feedline.shards.foreign.indexing import Rules, index_tar
from feedline.shards.format import npy
from feedline.shards.format.sidecar import parse_sidecar
from tests.support import as_released, assert_same, contents, epoch, feedline, whole
from tests.support.tars import counting, make, tar_bytes

pytestmark = pytest.mark.kernels


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        make(tmp_path / f"part-{number:02d}.tar", counting(5 * number, 5 * number + 5))
    return tmp_path


RULES = Rules(PICTURE_MODES)


def test_real_shards_give_what_webdataset_gives(data):
    files = sorted((data / "webdataset").iterdir())
    assert len(files) == 5
    for file in files:
        theirs = list(webdataset.WebDataset(str(file), shardshuffle=False).decode("l8"))
        suffixes = [name for name in theirs[0] if not name.startswith("__")]
        names = [suffix.removesuffix(".gz") for suffix in suffixes]
        assert sorted(fl.open(file)[0]) == sorted(names)
        for ours, sample in zip(fl.open(file, fields=["__key__", *names]), theirs, strict=True):
            assert ours["__key__"] == sample["__key__"]
            for name, suffix in zip(names, suffixes, strict=True):
                assert_same(ours[name][0] if name == "png" else ours[name], sample[suffix])


def test_every_way_to_name_tars_gives_one_set_and_changes_nothing(folder):
    before, tars = contents(folder), sorted(folder.iterdir())
    states = []
    for where in (
        folder,
        folder / "*.tar",
        f"{folder}/part-{{00..02}}.tar",
        tars,
        f"file://{folder}",
    ):
        assert whole(fl.open(where))["x"][:, 0].tolist() == list(range(15))
        states.append(fl.open(where).shuffle().loader(2).state_dict())
    assert contents(folder) == before
    listed = [{"url": tar.name, "nsamples": 5} for tar in tars]
    (folder / "wids.json").write_text(json.dumps({"wids_version": 1, "shardlist": listed}))
    assert states == states[:1] * 5
    assert_same(whole(fl.open(folder / "wids.json")), whole(fl.open(tars)))
    assert sum(epoch(fl.open(folder).balance("cls", size=20), 0, "cls")) == 10
    assert list(fl.open(tars[0], fields="cls")[0]) == ["cls"]
    assert_same(whole(fl.open(folder, fields=["x", "x", "cls"])), whole(fl.open(folder)))


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("zipped", [False, True])
def test_untidy_tars(form, zipped, tmp_path):
    long = "v1.0/" + "dossier-é/" * 12 + "größe"
    members = {
        "./": (tarfile.DIRTYPE, ""),
        "./a.TXT": b"first",
        f"{long}.txt": b"second",
        "dir/._a.txt": b"junk",
        "__MACOSX/a.txt": b"junk",
        "README": b"junk",
        "../up.txt": b"",
        f"{long}.note.json": b"[1]",
        "a.note.txt": b"late",
        "a.pkl": pickle.dumps(5),
    }
    data = tar_bytes(members, form)
    (tmp_path / "a.tar").write_bytes(gzip.compress(data) if zipped else data)
    batch = whole(fl.open(tmp_path, fields=["__key__", "txt", "note", "pkl"]))
    assert batch == {
        "txt": ["first", "second", ""],
        "note": ["late", [1], None],
        "pkl": [pickle.dumps(5), None, None],
        "__key__": ["a", long, "../up"],
    }
    assert fl.open(tmp_path, decode={"pkl": pickle.loads})[0]["pkl"] == 5
    assert [path.name for path in tmp_path.iterdir()] == ["a.tar"]


def test_fields_that_differ_between_shards(tmp_path):
    make(tmp_path / "0.tar", {"a.cls": b"7", "a.m.npy": npy.dumps(np.ones(2)), "a.m.txt": b"m"})
    make(tmp_path / "1.tar", {"a.m.npy": npy.dumps(np.ones(3, "f4")), "a.cls": b"cat"})
    expected = {"cls": ["7", "cat"], "m.npy": [np.ones(2), np.ones(3, "f4")], "m.txt": ["m", None]}
    assert_same(whole(fl.open(tmp_path)), expected)


def test_arrays_of_one_size_but_other_dtypes_are_not_confused(tmp_path):
    values = [np.ones(2, "f4"), np.ones(2, "i4"), np.ones((1, 2), "f4")]
    make(tmp_path / "0.tar", {f"{n}.npy": npy.dumps(value) for n, value in enumerate(values)})
    assert_same(whole(fl.open(tmp_path))["npy"], values)


def test_a_published_index_is_used_and_sees_later_damage(folder, monkeypatch):
    assert "3 of 3" in feedline("index", folder).stdout
    monkeypatch.setattr("feedline.shards.foreign.tars.index_tar", None)
    assert len(whole(fl.open(folder))["x"]) == 15
    monkeypatch.setattr("feedline.shards.foreign.tars.index_tar", index_tar)
    make(folder / "part-00.tar", counting(100, 105))
    with pytest.raises(fl.ShardError, match=r"'0' in .*part-00\.tar is damaged.*feedline index"):
        whole(fl.open(folder))
    make(folder / "part-01.tar", counting(0, 1))
    (folder / "part-02.tar").unlink()
    faults = fl.verify(folder)
    assert [f"part-0{number}.tar" in fault for number, fault in enumerate(faults)] == [True] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tar_bytes([("a.txt", b"1"), ("a.TXT", b"2")]), "holds 'a.txt' twice"),
        (tar_bytes({"a.txt": b""}) * 2, "after the end"),
        (tar_bytes({"a" * 5000 + ".txt": b""}), "a name is over"),
        (tar_bytes({"a" * 2**20 + ".txt": b""}), "extended header"),
        (tar_bytes({f"a.{n}.txt": b"" for n in range(300)}), "limit is 256 fields"),
        (tar_bytes({"README": b""}), "no WebDataset samples"),
        (gzip.compress(bytes(2**23)), "only zeros"),
        (b"<html>" * 200, "not a tar"),
    ],
    ids=range(8),
)
def test_refusals_name_the_tar(content, message, tmp_path):
    (tmp_path / "a.tar").write_bytes(content)
    with pytest.raises(fl.ShardError, match=rf"a\.tar.*{message}"):
        fl.open(tmp_path)


def test_bombs_are_refused(tmp_path, monkeypatch):
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 0, 0, 0, 0)
    chunks = (
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in (header, b"IDAT")
    )
    members = {
        "a.png": b"\x89PNG\r\n\x1a\n" + b"".join(chunks),
        "a.a.txt.gz": gzip.compress(bytes(999)),
    }
    make(tmp_path / "a.tar", members | {"a.b.txt.zst": zstandard.compress(bytes(999))})
    monkeypatch.setattr(limits, "DECOMPRESSED_MEMBER_BYTES", 998)
    for field in ("png", "a", "b"):
        with warnings.catch_warnings(action="ignore"), pytest.raises(fl.SampleError, match="limit"):
            fl.open(tmp_path, fields=field)[0]


def test_no_url_runs_a_shell(tmp_path):
    (tmp_path / "index.json").write_text(
        json.dumps({"shardlist": [{"url": f"pipe:touch {tmp_path}/ran"}]})
    )
    for where in (tmp_path, f"pipe:touch {tmp_path}/ran"):
        with pytest.raises(fl.UsageError, match="never"):
            fl.open(where)
    assert not (tmp_path / "ran").exists()


def test_a_tar_cut_anywhere_is_seen():
    data = tar_bytes(counting(0, 3))
    end = -(-len(data.rstrip(b"\0")) // 512) * 512 + 1024
    for size in {*range(0, end, 512), *range(1, end, 37), end - 1}:
        with pytest.raises(fl.ShardError, match="a.tar is damaged"):
            index_tar(np.frombuffer(data[:size], np.uint8), "a.tar", "", RULES)


def mutated_tar(rng, data):
    """Bytes of headers are changed, and their checksums mended so that parsing goes on."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        block = 512 * rng.integers(len(data) // 512)
        at = block + rng.choice([rng.integers(512), rng.integers(124, 136), 156, rng.integers(30)])
        data[at] = rng.choice([rng.integers(256), *b"\0\x80\xff079xLg./"])
        if data[block + 257 : block + 262] == b"ustar":
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
    return np.frombuffer(bytes(data), np.uint8)


def fuzz(rounds, seed=0):
    rng, parsed = np.random.default_rng(seed), 0
    members = counting(0, 2) | {"ü" * 60 + ".txt": b"x"}
    tars = [tar_bytes(members, form) for form in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]
    sound = index_tar(np.frombuffer(tars[0], np.uint8), "", "", RULES).to_bytes()
    for number in range(rounds):
        sidecar = bytearray(sound)
        for at in rng.integers(12, len(sidecar), 2):
            sidecar[at] = rng.choice([rng.integers(256), *b'09-"[,'])
        sidecar[8:12] = crc32c(bytes(sidecar[12:])).to_bytes(4, "little")
        tar = mutated_tar(rng, tars[number % 2])
        for parse, arguments in (
            (index_tar, (tar, "", "", RULES)),
            (parse_sidecar, [np.frombuffer(sidecar, "u1")]),
        ):
            refusal = fl.ShardError if parse is index_tar else ValueError
            try:
                found = parse(*arguments)
            except refusal:
                continue
            parsed += 1
            assert (
                found.members["block"].astype(int) * 512 + found.members["size"] <= found.tar_size
            ).all()
    return parsed


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_tars_and_sidecars_are_refused_or_stay_in_bounds():
    assert 500 < fuzz(2000) < 3500


def test_cbor_members(tmp_path):
    make(tmp_path / "a.tar", {"a.cbor": b"\xa1\x61n\x82\x01\x02"})
    assert fl.open(tmp_path)[0]["cbor"] == {"n": [1, 2]}


def test_links_are_followed_within_the_tar(tmp_path):
    members = {
        "d/a.txt": b"first",
        "d/b.txt": (tarfile.LNKTYPE, "d/a.txt"),
        "d/c.txt": (tarfile.SYMTYPE, "b.txt"),
        "d/d.txt": b"last",
    }
    shards = fl.open(make(tmp_path / "a.tar", members))
    assert whole(shards)["txt"] == ["first", "first", "first", "last"]
    assert whole(shards.write(tmp_path / "set"))["txt"] == whole(shards)["txt"]
    assert whole(as_released(shards, "4abc4dd"))["txt"] == ["first", "last"]
    (tmp_path / "outside.txt").write_text("private")
    with pytest.raises(fl.ShardError, match=r"link 'e\.txt'.*no file within it"):
        fl.open(make(tmp_path / "b.tar", members | {"e.txt": (tarfile.SYMTYPE, "outside.txt")}))


@pytest.mark.parametrize(
    ("ending", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)]
)
def test_remote_tars_of_every_compression(ending, module, tmp_path):
    url = f"memory://{tmp_path.name}/x.tar.{ending}"
    fsspec.filesystem("memory").pipe(url, module.compress(tar_bytes(counting(0, 5))))
    assert whole(fl.open(url))["x"][:, 0].tolist() == list(range(5))


def test_a_leading_dot_is_dropped_from_a_ustar_prefix_too(tmp_path):
    key = "d" * 90 + "/001"
    members = {f"./{key}.cls": b"1", f"./{key}.json": b"2"}  # Only the second needs a prefix.
    tar = make(tmp_path / "a.tar", members, form=tarfile.USTAR_FORMAT)
    found = fl.open(tar, fields=["__key__", "cls", "json"])
    assert list(found) == [{"__key__": key, "cls": 1, "json": 2}]


def test_a_wids_index_may_list_as_many_shards_as_the_limit(folder, monkeypatch):
    listed = [{"url": tar.name, "nsamples": 5} for tar in sorted(folder.iterdir())]
    (folder / "wids.json").write_text(json.dumps({"wids_version": 1, "shardlist": listed}))
    monkeypatch.setattr(limits, "SHARDS", 3)
    assert len(fl.open(folder / "wids.json")) == 15
    monkeypatch.setattr(limits, "SHARDS", 2)
    with pytest.raises(fl.ShardError, match="between 1 and 2 shards"):
        fl.open(folder / "wids.json")
