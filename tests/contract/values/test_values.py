"""Values keep their meaning from source to tensor."""

import collections
import dataclasses
import io
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import feedline as fl
from feedline.core.checking import checked_weights
from feedline.core.nested import leaves
from tests.support import assert_same, numbered, whole

Pair = collections.namedtuple("Pair", "left right")


def detections(make):
    def target(count):
        return {"boxes": make((count, 4)), "parts": [make((count,)), Pair(make(()), "name")]}

    return fl.source([{"id": n, "target": target(n % 3)} for n in range(6)])


@pytest.mark.parametrize("make", [np.ones, torch.ones])
@pytest.mark.parametrize("processes", [False, True])
def test_nested_arrays_arrive_as_tensors_on_the_device(make, processes):
    pipeline = detections(make).map(dict).cache()
    with pipeline.loader(6, device="meta", processes=processes, channels_last=True) as loader:
        (batch,) = loader
    for number, target in enumerate(batch["target"]):
        assert target["boxes"].shape == (number % 3, 4)
        assert target["parts"][1].right == "name"
        assert [leaf.is_meta for leaf in leaves(target) if not isinstance(leaf, str)] == [True] * 3


def test_arrays_inside_tuples_are_private():
    held = ("name", np.zeros(2))
    fl.source([{"pair": held}])[0]["pair"][1][:] = 1
    assert not held[1].any()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("code", "bBhHiIlLqQefd")
def test_every_width_and_byte_order_reaches_a_tensor(code, order):
    dtype = np.dtype(code).newbyteorder(order)
    limits = np.finfo(code) if dtype.kind == "f" else np.iinfo(code)
    values = np.array([[limits.min, 1], [limits.max, 2]], code).astype(dtype)

    class Trusted(list):
        returns_copies = True

        def read(self, indices):
            return {"x": values[indices], "nested": [{"x": values[row].copy()} for row in indices]}

    expected = values.astype(f"{dtype.kind}{dtype.itemsize}")
    for source in (fl.source("arrays", data={"x": values}), fl.source(Trusted([0, 1]))):
        (batch,) = source.loader(2)
        assert_same(batch["x"].numpy(), expected)
    assert_same(batch["nested"][1]["x"].numpy(), expected[1])


def test_hashes_beyond_int64_stay_exact():
    hashes = [2**63 + 5, 3, 2**64 - 1, 2**63]
    mapped = numbered(4).map(
        lambda s: {"one": hashes[s["id"]], "all": hashes, "odd": [-1, 2**63 + 1]}
    )
    (batch,) = mapped.loader(4)
    assert_same(batch["one"].numpy(), np.array(hashes, np.uint64))
    assert_same(batch["all"][0].numpy(), np.array(hashes, np.uint64))
    assert batch["odd"][0] == [-1, 2**63 + 1]
    assert fl.source([{"n": [2**60 + 1, 0.5]}])[0]["n"] == [2**60 + 1, 0.5]


def whole_then_fractions():
    return fl.concat([numbered(700, n=np.arange(700)), numbered(700, n=np.ones(700, np.float32))])


MIXED = {
    "concat": whole_then_fractions,
    "source": lambda: fl.source(list(whole_then_fractions())),
    "map": lambda: whole_then_fractions().map(dict),
    "cache": lambda: whole_then_fractions().cache(),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", MIXED)
def test_a_batchs_dtype_follows_its_own_samples_alone(name, workers):
    loader = MIXED[name]().loader(8, workers=workers)
    expected = [torch.int64] * 87 + [torch.float64] + [torch.float32] * 87
    for _ in range(2):
        assert [batch["n"].dtype for batch in loader] == expected


def test_a_function_sees_each_number_as_its_source_gave_it():
    seen = whole_then_fractions().map(lambda sample: {"kind": sample["n"].dtype.name})
    assert seen.read([0, 700])["kind"] == ["int64", "float32"]
    batched = whole_then_fractions().map_batch(lambda batch: {"n": batch["n"] + 1})
    assert_same(batched.read([0, 700])["n"], np.array([1.0, 2.0]))


def test_steps_that_work_alone_never_fail_for_being_read_together():
    parts = [numbered(400, x=np.zeros((400, 2), dtype)) for dtype in (np.uint8, np.float32)]
    dtypes = [batch["x"].dtype for batch in fl.concat(parts).loader(4)]
    assert dtypes == [torch.uint8] * 100 + [torch.float32] * 100


def test_a_tensor_that_numpy_cannot_hold_names_the_remedy():
    with pytest.raises(fl.SampleError, match=r"bfloat16.*\.float\(\)"):
        fl.source([{"x": torch.ones(2, dtype=torch.bfloat16)}])[0]


PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 20), np.uint8)


def from_map():
    return numbered(4).map(lambda sample: {"image": Image.fromarray(PIXELS.transpose(1, 2, 0))})


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resize", {"size": 8}),
        ("center_crop", {"size": 8}),
        ("multiview", {"size": 8}),
        ("normalize", {}),
        ("cast", {"dtype": "float32"}),
        ("pad", {"field": "image", "axis": 1, "length": 20}),
    ],
)
def test_stages_take_pillow_images_from_map(name, arguments):
    arrays = fl.source("arrays", data={"image": np.stack([PIXELS] * 4)})
    assert_same(whole(from_map().apply(name, **arguments)), whole(arrays.apply(name, **arguments)))


def test_the_next_function_still_gets_the_pillow_image():
    assert from_map().map(lambda sample: {"width": sample["image"].width})[0]["width"] == 20


@pytest.mark.parametrize("gains", [[0.5, 2], [None, 2], ["none", 2]])
def test_a_number_acts_alike_whatever_is_beside_it(gains):
    def scale(sample):
        return {"x": int((np.full(1, 200, np.uint8) * (sample["gain"] == 2 and sample["gain"]))[0])}

    scaled = fl.source([{"gain": gain} for gain in gains]).map(scale)
    assert scaled[1]["x"] == scaled.read([0, 1])["x"][1] == 400


class Tokens(list):
    def __init__(self, words, language):
        super().__init__(words)
        self.language = language


def test_containers_and_arrays_of_users_own_kinds_stay_what_they_are():
    masked = np.ma.masked_array([1.0, 9.0], [False, True])
    lock = threading.Lock()
    sample = {"tokens": Tokens("ab", "en"), "in": {"masked": masked}, "held": ("lock", lock)}
    (batch,) = fl.source([sample]).map(dict).loader(1)
    assert batch["tokens"][0].language == "en"
    assert batch["in"][0]["masked"].sum() == 1
    assert batch["held"][0][1] is lock


def test_pillow_images_that_were_asked_for_survive_later_functions():
    pictures = fl.source([{"image": PIXELS}]).apply("to_pil")
    (batch,) = pictures.map(lambda s: {"image": s["image"].rotate(180)}).loader(1)
    assert_same(np.asarray(batch["image"][0]), PIXELS.transpose(1, 2, 0)[::-1, ::-1])


@pytest.mark.parametrize("in_source", [False, True])
@pytest.mark.parametrize("value", [1, np.ones(2)])
def test_a_stop_iteration_is_the_failure_of_its_row(in_source, value):
    def make(number):
        return {"id": next(n for n in (0, 1, 3) if n == number), "x": value}

    class Rows:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return make(index)

    data = fl.source(Rows()) if in_source else numbered(4).map(lambda s: make(s["id"]))
    with pytest.raises(fl.SampleError, match="position 2.*StopIteration"):
        data.read(range(4))


def test_a_mask_is_never_dropped():
    masked = np.ma.masked_array([1, -9999], [False, True])
    for data in (
        numbered(2).map(lambda s: {"x": masked}),
        numbered(2).map(lambda s: {"x": masked[s["id"]]}),
        numbered(2).map_batch(lambda b: {"x": masked}),
    ):
        with pytest.raises(fl.SampleError, match=r"\.filled\(value\)"):
            data.read([0, 1])
    assert fl.source([{"x": np.ma.masked_array([1, 2], False)}])[0]["x"].tolist() == [1, 2]


def test_records_are_copied_from_their_array():
    held = np.zeros(1, [("a", "i4")])

    def fill(sample):
        held["a"] = sample["id"]
        return {"record": held[0], "pair": ("name", held[0])}

    batch = numbered(3).map(fill).read(range(3))
    assert [each["a"] for each in batch["record"]] == [0, 1, 2]
    assert [each["a"] for _, each in batch["pair"]] == [0, 1, 2]


class Note:
    def __init__(self):
        self.values = np.arange(2)


@dataclasses.dataclass
class ComparedNote:
    values: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(2))


@pytest.mark.parametrize("value", [np.datetime64("NaT", "s"), {"a": Note()}, [ComparedNote()]])
def test_passing_on_what_is_unequal_to_its_copy_is_no_write(value):
    data = fl.source([{"x": 1, "other": value}] * 2)
    assert data.map(lambda s: s | {"x": 2}, writes="x").read([0, 1])["x"].tolist() == [2, 2]


def test_a_column_with_nat_is_no_write():
    data = numbered(2, time=np.array(["NaT", "2020-01-01"], "M8[s]"))
    assert data.map(lambda s: s | {"id": 7}, writes="id").read([0, 1])["id"].tolist() == [7, 7]


def test_replacing_a_nested_object_is_a_write():
    (other := Note()).values += 1
    data = fl.source([{"x": 1, "other": {"a": Note()}}])
    with pytest.raises(fl.SampleError, match="changed the field 'other'"):
        data.map(lambda s: s | {"other": {"a": other}}, writes="x")[0]


def test_a_picture_without_channels_becomes_rgb():
    np.save(file := io.BytesIO(), grey := np.arange(20, dtype=np.uint8).reshape(4, 5))
    assert_same(fl.Encoded("npy", file.getvalue(), "RGB").decode(), np.stack([grey] * 3))


def test_ragged_takes_lists():
    rows = fl.Ragged([1, 2, 3], [[1], [2]])
    assert [row.tolist() for row in rows[[1, 0]]] == [[2, 3], [1]]
    with pytest.raises(fl.UsageError, match="a flat array of numbers"):
        fl.Ragged([[1], [2, 3]], [[1], [2]])


@pytest.mark.parametrize("weights", ["91", {9, 1}])
def test_weights_have_an_order(weights):
    with pytest.raises(fl.UsageError, match="a list of numbers, in order"):
        checked_weights(weights, "weights")
