"""Codecs: their batch methods and arguments, and that none changes a value unasked."""

import io
import json
import pickle
import tarfile
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from torchvision import tv_tensors

import feedline as fl
from tests.support import assert_identical, assert_same, numbered, seeded, whole
from tests.support.plugins import Bytes, Doubles
from tests.support.tars import make

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 16, 24), np.uint8)


def members(folder):
    with tarfile.open(folder / "shard-000000.tar") as tar:
        return {each.name: tar.extractfile(each).read() for each in tar}


def extensions(folder, field):
    return {name.partition(f".{field}.")[2] for name in members(folder) if f".{field}." in name}


def column(values):
    return fl.source([{"v": value} for value in values])


@pytest.mark.parametrize("extension", ["f8", "f8.zst"])
@pytest.mark.parametrize("values", [np.eye(9), [np.arange(n + 0.0) for n in range(9)]])
def test_batch_methods_stand_in_for_single_ones(values, extension, plugin, tmp_path):
    plugin(codecs={"f8": (codec := Doubles())})
    shards = numbered(9, v=values).write(tmp_path, 4, codecs={"v": extension})
    assert set(codec.calls) == {"encode_batch"}
    codec.calls.clear()
    batch = whole(shards)
    assert set(codec.calls) == {"decode_batch"}
    assert len(codec.calls) <= 3
    assert_same(batch["v"], values)
    batch["v"][8][:] = 5  # Not a view of the mapped tar.
    assert_same(whole(shards)["v"], values)


def test_other_tools_tars_get_the_batch_method_too(plugin, tmp_path):
    plugin(codecs={"f8": (codec := Doubles())})
    make(tmp_path / "a.tar", {f"{n}.f8": np.full(2, n, float).tobytes() for n in range(5)})
    assert whole(fl.open(tmp_path))["f8"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert codec.calls == ["decode_batch"]


def test_a_bad_member_is_found_within_a_batch(plugin, tmp_path):
    plugin(codecs={"f8": Doubles})
    make(tmp_path / "a.tar", {"a.f8": bytes(8), "b.f8": bytes(7), "c.f8": bytes(8)})
    with pytest.raises(fl.SampleError, match=r"position 1 \(sample 'b'"):
        whole(fl.open(tmp_path))


@pytest.mark.parametrize(
    ("decode_batch", "message"),
    [(lambda self, members: [], "gave 0 rows"), (lambda self, members: 1 / 0, "one by one")],
)
def test_a_broken_batch_method_is_named(decode_batch, message, plugin, tmp_path):
    plugin(codecs={"f8": type("Broken", (Doubles,), {"decode_batch": decode_batch})})
    shards = column(np.eye(2)).write(tmp_path, codecs={"v": "f8"})
    with pytest.raises(fl.SampleError, match="decode_batch of codec 'f8'") as caught:
        whole(shards)
    assert message in str(caught.value)


def test_jpeg_quality_is_pillows(tmp_path):
    column(PIXELS).write(tmp_path, codecs={"v": "jpg(quality=40)"})
    picture = Image.fromarray(PIXELS[0].transpose(1, 2, 0))
    picture.save(expected := io.BytesIO(), "JPEG", quality=40, subsampling=0)
    assert members(tmp_path)["000000000.v.jpg"] == expected.getvalue()


@pytest.mark.parametrize("spelling", ["png(level={})", "npy.gz(level={})", "npy.zst(level={})"])
def test_compression_levels(spelling, tmp_path):
    noise = np.random.default_rng(0).integers(0, 3, (2, 1, 200, 200), np.uint8).cumsum(3, np.uint8)
    sizes = []
    for level in (1, 9):
        folder = tmp_path / str(level)
        assert_same(
            whole(column(noise).write(folder, codecs={"v": spelling.format(level)}))["v"], noise
        )
        sizes.append(sum(map(len, members(folder).values())))
    assert sizes[1] < sizes[0]


def test_other_arguments_make_another_set(tmp_path):
    for spelling in ("jpg(quality=80)", "jpg( quality = 80 )"):
        column(PIXELS).write(tmp_path, codecs={"v": spelling})
    with pytest.raises(fl.ShardError, match="other data, codecs"):
        column(PIXELS).write(tmp_path, codecs={"v": "jpg(quality=50)"})


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("jpg(qualty=50)", "Did you mean 'quality'"),
        ("jpg(quality=500)", "less than or equal to 100"),
        ("jpg(50)", "with arguments as in"),
        ("jpg(quality=50", "with arguments as in"),
        ("npy(level=3)", "unknown argument 'level' for codec 'npy'"),
        ({"name": "jpg"}, r"'jpg\(quality=90\)'"),
    ],
)
def test_bad_arguments(spelling, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        column(PIXELS).write(tmp_path / "set", codecs={"v": spelling})
    assert not (tmp_path / "set").exists()


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.text(),
    st.binary(),
    st.sampled_from([np.float32(0.1), np.uint8(7), np.datetime64("2020-01-02")]),
    arrays.arrays(
        arrays.integer_dtypes(endianness="=") | arrays.floating_dtypes(endianness="="),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 3), inner, max_size=3)
    ),
    max_leaves=6,
)


@seeded
@given(st.lists(NESTED, min_size=1, max_size=4), st.sampled_from([0, 40]))
def test_any_nested_value_comes_back_identical(tmp_path_factory, values, plain_ones_first):
    targets = [{"in": 1}] * plain_ones_first + [{"in": value} for value in values]
    shards = column(targets).write(tmp_path_factory.mktemp("set"))
    assert_identical(whole(shards)["v"], targets)
    assert_identical(whole(shards.write(tmp_path_factory.mktemp("copy")))["v"], targets)


def test_detection_targets_of_tensors_reach_the_loader_through_shards(tmp_path):
    targets = [{"boxes": torch.ones(n, 4), "masks": [torch.eye(2, dtype=bool)] * n} for n in (2, 0)]
    (batch,) = column(targets).write(tmp_path).loader(2)
    torch.testing.assert_close(batch["v"], targets, rtol=0, atol=0)


def test_a_tree_is_messagepack_around_npy_files(tmp_path):
    column([{"a": (1, PIXELS[0])}]).write(tmp_path)
    marker, one, array = msgpack.unpackb(members(tmp_path)["000000000.v.tree"])["a"]
    assert (marker.code, one, array.code) == (1, 1, 2)
    assert_same(np.load(io.BytesIO(array.data)), PIXELS[0])


@pytest.mark.parametrize(
    "late", [None, "text", b"ends in zeros\0\0", [], ["a"], {"a": 1}, [np.ones(1), np.ones(2)]]
)
@pytest.mark.parametrize("early", [np.ones(2), "word", b"bytes", {"a": None}])
def test_a_value_unlike_the_first_gets_a_codec_of_its_own(early, late, tmp_path):
    values = [early] * 40 + [late]
    assert_identical(list(whole(column(values).write(tmp_path))["v"]), values)


def test_paths_are_stored_as_text(tmp_path):
    assert column([Path("a/b")]).write(tmp_path)[0]["v"] == "a/b"


@pytest.mark.parametrize(
    ("codec", "values"),
    [
        ("json", [{"boxes": np.ones((1, 4))}]),
        ("json", [{1: "a"}]),
        ("json", [{"size": ("a", 2)}]),
        ("json", [np.ones((0, 4))]),
        ("json", [np.ones(2, np.uint8), np.ones(2, np.float32)]),
        ("npy", [b"ends in a zero\0"]),
        ("npy", [["a", 1]]),
        ("png", [PIXELS[0], PIXELS[0, 0]]),
        ("png", [PIXELS[0].astype(np.int16)]),
        ("cls", [True, None]),
        ("txt", [b"bytes"]),
    ],
)
def test_what_a_chosen_codec_would_change_is_refused(codec, values, tmp_path):
    with pytest.raises(fl.FeedlineError, match=f"'v' cannot be stored as {codec}"):
        column(values).write(tmp_path, codecs={"v": codec})


@pytest.mark.parametrize(
    ("codec", "values"),
    [
        ("json", np.float32([[0.1, np.nan]])),
        ("cls", np.array([True, False])),
        ("png", PIXELS[:, 0]),
    ],
)
def test_what_the_schema_restores_is_not_refused(codec, values, tmp_path):
    shards = column(values).write(tmp_path / "set", codecs={"v": codec})
    assert_same(whole(shards)["v"], values)
    assert_same(whole(shards.write(tmp_path / "copy"))["v"], values)


def test_hashes_after_small_numbers(tmp_path):
    hashes = [3] * 40 + [2**63, 2**64 - 1]
    assert_same(column(hashes).write(tmp_path).column("v"), np.array(hashes, np.uint64))


def pillow_images():
    return numbered(6).map(lambda s: {"v": Image.fromarray(PIXELS[s["id"]].transpose(1, 2, 0))})


@pytest.mark.parametrize("codecs", [{}, {"v": "npy"}])
def test_pillow_images_from_map_reach_tensors(codecs, tmp_path):
    source = pillow_images()
    for pipeline in (source, source.cache(), source.write(tmp_path, codecs=codecs)):
        assert_same(next(iter(pipeline.loader(6)))["v"].numpy(), PIXELS)


def test_a_float_pillow_image_is_stored_exactly(tmp_path):
    floats = numbered(1).map(lambda sample: {"v": Image.fromarray(np.float32([[0.1, 2]]))})
    assert_same(floats.write(tmp_path)[0]["v"], np.float32([[[0.1, 2]]]))


def test_to_pil_is_delivered_as_it_is():
    source = fl.source("arrays", data={"image": PIXELS}).apply("to_pil").apply("rename", image="x")
    stream = fl.stream([{"image": PIXELS[0]}]).apply("to_pil").apply("rename", image="x")
    for loader in (source.loader(2), stream.loader(1, steps=1)):
        assert next(iter(loader))["x"][0].size == (24, 16)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in" / "cat").mkdir(parents=True)
    for number, name in enumerate(["a.jpg", "b.png", "c.bmp"]):
        Image.fromarray(PIXELS[number, 0]).save(tmp_path / "in" / "cat" / name)
    return fl.source("image_folder", path=tmp_path / "in")


@pytest.mark.parametrize("codec", ["npy", "png", "npy.gz", "png(level=1)"])
def test_files_take_the_codec_that_is_asked_for(codec, photos, tmp_path):
    for name, pipeline in {"direct": photos, "copy": photos.write(tmp_path / "files")}.items():
        shards = pipeline.write(tmp_path / name, codecs={"image": codec})
        assert extensions(tmp_path / name, "image") == {codec.partition("(")[0]}
        assert_same(whole(shards), whole(photos))


def test_a_jpeg_file_is_encoded_again_only_with_arguments(photos, tmp_path):
    original = (tmp_path / "in" / "cat" / "a.jpg").read_bytes()
    for spelling, is_kept in (("jpg", True), ("jpg(quality=20)", False)):
        photos.write(tmp_path / spelling, codecs={"image": spelling})
        assert extensions(tmp_path / spelling, "image") == {"jpg"}
        assert (members(tmp_path / spelling)["000000000.image.jpg"] == original) == is_kept


def test_lossy_pixels_are_copied_as_they_are_and_never_lose_more(tmp_path):
    shards = fl.source("arrays", data={"image": PIXELS}).write(
        tmp_path / "a", codecs={"image": "jpg"}
    )
    shards.write(tmp_path / "copy")
    assert members(tmp_path / "copy") == members(tmp_path / "a")
    with pytest.warns(UserWarning, match="stored as npy, since jpg"):
        flipped = shards.apply("flip").write(tmp_path / "flipped")
    assert_same(whole(flipped), whole(shards.apply("flip")))
    both = fl.concat([shards.repeat(6), shards.apply("flip")])
    assert_same(whole(both.write(tmp_path / "both")), whole(both))


def test_a_preferred_codec_outlives_only_stages_that_keep_the_meaning(tmp_path):
    drawings = fl.source("svrt", size=3)
    drawings.apply("flip").apply("random_crop", size=99).write(tmp_path / "moved")
    drawings.apply("gaussian_noise", std=9).write(tmp_path / "noisy")
    assert extensions(tmp_path / "moved", "image") == {"npy.gz"}
    assert extensions(tmp_path / "noisy", "image") == {"npy"}


def test_a_plugins_preferred_codec_is_used_just_where_it_is_exact(plugin, tmp_path):
    class Vectors(list):
        preferred_codecs = {"v": "u1"}

    plugin(codecs={"u1": Bytes})
    values = [np.uint8([1, 2])] * 40 + [np.float32([0.5, 300])]
    shards = fl.source(Vectors({"v": value} for value in values)).write(tmp_path)
    assert extensions(tmp_path, "v") == {"u1", "npy"}
    assert_same(whole(shards)["v"], values)


def test_a_chosen_codec_that_loses_values_without_saying_so_is_refused(plugin, tmp_path, recwarn):
    plugin(codecs={"u1": Bytes, "lossy": type("Lossy", (Bytes,), {"feedline_lossy": True})})
    column([np.float32([0.5])]).write(tmp_path / "declared", codecs={"v": "lossy"})
    assert not recwarn
    with pytest.raises(fl.SampleError, match=r"position 1.*feedline_lossy"):
        column([np.uint8([1]), np.float32([0.5])]).write(tmp_path / "silent", codecs={"v": "u1"})


def test_a_missing_codec_names_its_field_and_plugin_and_each_remedy_works(plugin, tmp_path):
    registered = plugin(codecs={"u1": Bytes})
    numbered(2, blob=np.ones((2, 3), np.uint8)).write(tmp_path, codecs={"blob": "u1"})
    fl.unregister(registered)
    with pytest.raises(
        fl.SampleError, match=r"field 'blob' needs the codec 'u1'.*conftest.*Plugin"
    ):
        fl.open(tmp_path)[0]
    assert list(fl.open(tmp_path, fields="id")[0]) == ["id"]
    assert list(fl.open(tmp_path).apply("select", fields="id")[0]) == ["id"]
    assert fl.open(tmp_path, decode={"u1": bytes})[0]["blob"] == b"\1\1\1"


def test_decode_is_never_ignored(tmp_path):
    make(tmp_path / "a.tar", {"a.cls": b"7", "a.json": b"[1]", "a.png": b"\x89PNG\r\n\x1a\n"})
    tars = fl.open(tmp_path / "a.tar", decode={"cls": bytes.decode, ".PNG": len})
    for pipeline in (tars, tars.write(tmp_path / "copy")):
        assert pipeline[0] == {"cls": "7", "json": [1], "png": 8}
        assert pipeline.column("cls") == ["7"]
    with pytest.raises(fl.UsageError, match="unknown extension 'jsno'.*Did you mean 'json'"):
        fl.open(tmp_path / "a.tar", decode={"jsno": json.loads})
    with pytest.warns(UserWarning, match="no use for pkl"):
        fl.open(tmp_path / "a.tar", decode={"png": len, "pkl": len})


def test_a_value_that_was_refused_is_refused_again_when_the_write_is_continued(tmp_path):
    late_tuple = column([{"size": [1, 2]}] * 40 + [{"size": (1, 2)}])
    for _ in range(2):
        with pytest.raises(fl.SampleError, match="position 40.*which tree would not"):
            late_tuple.write(tmp_path, 20, codecs={"v": "json"}, workers=0)


def test_json_takes_ragged_lists_of_numbers(tmp_path):
    boxes = [[[1.0, 2.0, 3.0, 4.0]] * (n % 3) for n in range(5)]
    assert whole(column(boxes).write(tmp_path, codecs={"v": "json"}))["v"] == boxes


def test_objects_that_cannot_be_compared_are_stored_by_a_chosen_codec(tmp_path, plugin, recwarn):
    class Pickles:
        encode, decode = staticmethod(pickle.dumps), staticmethod(pickle.loads)

    plugin(codecs={"pkl": Pickles})
    shards = column([SimpleNamespace(boxes=np.ones(4))]).write(tmp_path, codecs={"v": "pkl"})
    assert_same(shards[0]["v"].boxes, np.ones(4))
    assert not recwarn


def test_torchvisions_kinds_come_back_from_shards(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(8, 9))
    target = {"boxes": boxes, "mask": tv_tensors.Mask(PIXELS[0]), "crowd": torch.tensor(True)}
    back = column([target]).write(tmp_path)[0]["v"]
    for name, value in target.items():
        assert (type(back[name]), vars(back[name])) == (type(value), vars(value))
        assert_same(back[name], value)


def test_a_kind_that_this_torchvision_lacks_asks_for_a_newer_one(tmp_path, monkeypatch):
    shards = column([{"mask": tv_tensors.Mask(PIXELS[0])}]).write(tmp_path)
    monkeypatch.delattr(tv_tensors, "Mask")
    with pytest.raises(fl.SampleError, match="make its Mask.*Upgrade torchvision") as caught:
        shards[0]
    assert "damaged" not in str(caught.value)


def test_an_argument_encodes_files_anew_even_if_it_is_the_default(tmp_path):
    rough = column(PIXELS).write(tmp_path / "rough", codecs={"v": "jpg(quality=20)"})
    for folder, spelling in [("kept", "jpg"), ("anew", "jpg(quality=95)")]:
        rough.write(tmp_path / folder, codecs={"v": spelling})
    assert members(tmp_path / "kept") == members(tmp_path / "rough") != members(tmp_path / "anew")
