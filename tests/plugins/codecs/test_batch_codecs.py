"""The built-in batch codecs give what independent readers give, and take their fast paths."""

import gzip
import io
import json

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image, ImageOps

import feedline as fl
from feedline.contract.codec_adapter import Codecs
from feedline.contract.values.pictures import from_pil
from feedline.core import limits
from feedline.core.errors import RowError
from feedline.plugins.codecs import compression, compressors, images, plain
from feedline.testing import check_codec
from tests.support import ROOT, assert_identical, assert_same, contents, python, seeded, whole
from tests.support.mutations import PNG_KINDS, chunk, handmade_png, npy, saved
from tests.support.tars import make

pytestmark = pytest.mark.kernels

RNG = np.random.default_rng(0)


def decode(extension, members):
    return list(Codecs()(extension).decode(members))


def with_pillow(data):
    return from_pil(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.fixture
def only_in_batches(monkeypatch):
    for codec in (
        plain.Npy,
        plain.Text,
        plain.Json,
        images.Png,
        compression.Gzip,
        compression.Zstd,
    ):
        monkeypatch.setattr(codec, "decode", lambda *_: pytest.fail("a member was decoded alone"))


@st.composite
def alike_arrays(draw):
    dtype = draw(st.sampled_from(["?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c16"]))
    axes = draw(st.integers(1, 4))
    shapes = arrays.array_shapes(min_dims=axes, max_dims=axes, min_side=0, max_side=11)
    return draw(st.lists(arrays.arrays(dtype, shapes), min_size=1, max_size=5))


@seeded
@given(alike_arrays(), st.sampled_from(["npy", "npy.gz", "npy.zst"]))
def test_arrays_agree_with_numpy_both_ways(values, extension):
    pack = {"npy": bytes, "npy.gz": gzip.compress, "npy.zst": zstandard.compress}[extension]
    unpack = {"npy": bytes, "npy.gz": gzip.decompress, "npy.zst": zstandard.decompress}[extension]
    assert_same(decode(extension, [pack(npy(value)) for value in values]), values)
    for column in (values, np.stack([values[0]] * 2)):
        assert [unpack(each) for each in Codecs()(extension).encode(column)] == list(
            map(npy, column)
        )


@pytest.mark.parametrize(
    "odd",
    [
        npy(np.arange(6, dtype=">u2").reshape(2, 3)),
        npy(np.asfortranarray(np.arange(6, dtype="u2").reshape(2, 3))),
        npy(np.ones((2, 3), "u2"), version=(2, 0)),
        npy(np.ones((2, 3), "i2")),
        npy(np.ones(3, "u2")),
        npy(np.array([["a"]])),
        npy(np.ones((2, 3), "u2")) + b"more",
    ],
)
def test_an_odd_array_among_usual_ones(odd):
    for members in ([odd, npy(np.ones((1, 2), "u2"))], [npy(np.ones((1, 2), "u2")), odd]):
        assert_same(decode("npy", members), [np.load(io.BytesIO(each)) for each in members])


@seeded
@given(st.lists(st.text(), min_size=1))
def test_text(texts):
    assert decode("txt", [text.encode() for text in [*texts, "a\0b"]])[:-1] == texts
    assert decode("txt", Codecs()("txt").encode(texts)) == texts


documents = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**80), 2**80) | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
)


@pytest.mark.slow
@seeded
@given(st.lists(documents, min_size=1), st.booleans())
def test_json_agrees_with_the_standard_library(values, ascii_only):
    members = [json.dumps(value, ensure_ascii=ascii_only).encode() for value in values]
    assert_identical(decode("json", members), list(map(json.loads, members)))


@pytest.mark.parametrize(
    "odd",
    [b"\xef\xbb\xbf[1]", "[1]".encode("utf-16"), b'"\\ud800"', b"[" * 300 + b"]" * 300, b"1e999"],
)
def test_odd_json(odd):
    assert repr(decode("json", [b"-0", odd, b"-0.0"])) == repr([0, json.loads(odd), -0.0])


@pytest.mark.parametrize(
    ("extension", "members"),
    [
        ("json", [b"0", b"[1", b"2],3"]),
        ("txt", [b"a", b"\xc3", b"\xa9"]),
        ("gz", [gzip.compress(b"a"), gzip.compress(b"b" * 99)[:-9], gzip.compress(b"b" * 99)[-9:]]),
        ("npy", [npy([1]), npy([1, 2])[:-8], npy([3])]),
    ],
)
def test_a_member_never_borrows_from_the_next(extension, members):
    with pytest.raises(RowError) as failure:
        decode(extension, members)
    assert failure.value.row == 1


def test_rare_forms_of_compressed_members():
    zipped = [gzip.compress(b"a") * 2, gzip.compress(b"b") + bytes(9), gzip.compress(b"")]
    assert decode("gz", [*zipped, gzip.compress(b"c")]) == [b"aa", b"b", b"", b"c"]
    unsized = zstandard.ZstdCompressor(write_content_size=False).compress(b"a")
    assert decode("zst", [unsized, *map(zstandard.compress, (b"", b"c"))]) == [b"a", b"", b"c"]


@pytest.mark.parametrize(
    ("extension", "pack"), [("gz", gzip.compress), ("zst", zstandard.compress)]
)
def test_the_size_limit_holds_in_batches(extension, pack, monkeypatch):
    monkeypatch.setattr(limits, "DECOMPRESSED_MEMBER_BYTES", 100)
    assert decode(extension, [pack(bytes(100))]) == [bytes(100)]
    for work in (
        lambda: decode(extension, [pack(b"a"), pack(bytes(101))]),
        lambda: Codecs()(extension).encode([b"a", bytes(101)]),
    ):
        with pytest.raises(RowError) as failure:
            work()
        assert (failure.value.row, "the limit" in str(failure.value.__cause__)) == (1, True)


def test_the_pixel_limit_holds_in_batches(monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_PIXELS", 30)
    with pytest.raises(RowError) as failure:
        decode("png", [handmade_png(RNG, 6, width, 8, 0) for width in (5, 6)])
    assert (failure.value.row, "over the limit" in str(failure.value.__cause__)) == (1, True)


@pytest.mark.parametrize("kind", PNG_KINDS)
def test_png_agrees_with_pillow(kind, only_in_batches):
    notes = chunk(b"tEXt", b"Software\0x") + chunk(b"gAMA", bytes(4))
    sizes = [(1, 1), (7, 13), (40, 33), (5, 1)]
    files = [handmade_png(RNG, *size, *kind, notes, pieces=3) for size in sizes]
    assert_same(decode("png", files), list(map(with_pillow, files)))


def test_rare_pngs_are_left_to_pillow():
    picture, exif = Image.fromarray(RNG.integers(0, 256, (4, 6, 3), np.uint8)), Image.Exif()
    exif[0x0112] = 6
    xmp = b'XML:com.adobe.xmp\0\0\0\0\0<x tiff:Orientation="6"/>'
    files = [
        saved(picture),
        saved(picture, exif=exif),
        handmade_png(RNG, 4, 6, 8, 2, chunk(b"iTXt", xmp)),
        saved(picture.convert("P"), transparency=0),
        saved(picture, save_all=True, append_images=[picture.rotate(180)]),
        handmade_png(RNG, 4, 6, 16, 0),
        saved(picture, "BMP"),
    ]
    assert_same(decode("png", files), list(map(with_pillow, files)))


@seeded
@given(st.sampled_from([(1, "u1"), (2, "u1"), (3, "u1"), (4, "u1"), (1, "u2")]), st.data())
def test_pillow_reads_the_pngs_that_we_write(kind, data):
    shapes = st.tuples(st.just(kind[0]), st.integers(1, 12), st.integers(1, 12))
    pictures = data.draw(st.lists(arrays.arrays(kind[1], shapes), min_size=1, max_size=4))
    files = Codecs()(f"png(level={data.draw(st.integers(0, 9))})").encode(pictures)
    assert_same(list(map(with_pillow, files)), pictures)
    for file in files:
        Image.open(io.BytesIO(file)).verify()


@pytest.mark.parametrize("level", [-7, 3, 19])
def test_zstandard_keeps_its_bytes(level):
    values = [b"", bytes(300_000), RNG.integers(0, 4, 700_000, np.uint8).tobytes(), b"abc" * 9]
    found = Codecs()(f"zst(level={level})").encode(values)
    assert list(map(bytes, found)) == [zstandard.compress(value, level) for value in values]


def samples():
    image = RNG.integers(0, 256, (3, 5, 4), np.uint8)
    return [
        {"a": np.arange(n % 5), "b": image + n, "c": image[0] + n, "d": image[:, : 1 + n % 3]}
        | {"e": f"één {n}", "f": {"n": n}, "g": b"\0" * (n + 1)}
        for n in range(12)
    ]


CODECS = {"a": "npy.zst", "b": "npy.gz", "c": "png", "d": "png", "g": "bin.gz"}


def test_own_sets_take_the_fast_paths(tmp_path, request):
    source = fl.source(samples())
    shards = source.write(tmp_path, 5, codecs=CODECS)
    request.getfixturevalue("only_in_batches")
    assert_same(whole(shards), whole(source))


def test_foreign_tars_take_the_fast_paths(tmp_path, only_in_batches):
    rows, members = samples(), {}
    for n, row in enumerate(rows):
        members[f"{n}.a.npy"] = npy(row["a"])
        members[f"{n}.b.npy.gz"] = gzip.compress(npy(row["b"]))
        members[f"{n}.d.png"] = saved(Image.fromarray(row["d"].transpose(1, 2, 0)))
        members[f"{n}.e.txt"], members[f"{n}.f.json"] = row["e"].encode(), b'{"n": %d}' % n
    expected = whole(fl.source(rows).apply("select", fields=list("abdef")))
    assert_same(whole(fl.open(make(tmp_path / "a.tar", members))), expected)


def test_builds_that_hide_their_c_functions_give_the_same(tmp_path, monkeypatch):
    source = fl.source(samples())
    source.write(tmp_path / "fast", 5, codecs=CODECS)
    monkeypatch.setattr(compressors, "library_in", lambda *names: None)
    assert_same(whole(source.write(tmp_path / "slow", 5, codecs=CODECS)), whole(source))
    assert contents(tmp_path / "slow") == contents(tmp_path / "fast")


def test_workers_that_share_a_shard_write_the_same_bytes(tmp_path):
    source = fl.source("svrt", problem="all", size=700)
    for workers in (0, 3):
        source.write(tmp_path / str(workers), workers=workers)
    assert contents(tmp_path / "0") == contents(tmp_path / "3")


@pytest.mark.parametrize(("name", "field"), [("npy", "a"), ("png", "d"), ("gz", "g"), ("zst", "g")])
def test_the_kit_passes_them(name, field):
    check_codec(name, [sample[field] for sample in samples()])


@pytest.mark.parametrize(("sizes", "starts"), [([5], None), ([-1], None), ([1], [4]), ([1], [-1])])
def test_members_and_rows_must_lie_within_their_memory(sizes, starts):
    with pytest.raises(fl.UsageError, match="lie within"):
        fl.Members(np.zeros(4, np.uint8), sizes, starts)
    with pytest.raises(fl.UsageError, match="do not fit"):
        fl.Ragged(np.zeros(4), [sizes], starts)


@pytest.mark.slow
def test_fuzzing_under_a_cap_on_memory_and_time():
    decoded = json.loads(python("-m", "tests.support.mutations", 1200, cwd=ROOT).stdout)
    assert all(0 < count < 1200 for count in decoded.values()), decoded
