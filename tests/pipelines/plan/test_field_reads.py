"""A read names its fields, and nothing else is read or decoded."""

import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from tests.support import assert_same, epoch, numbered, seeded, whole, with_noise
from tests.support.tars import make


@pytest.fixture
def counted(plugin, tmp_path):
    """A set whose every field has a codec that counts, and those counts."""
    decodes = collections.Counter()

    def counting(name):
        class Counting:
            def encode(self, value):
                return np.asarray(value, np.uint8).tobytes()

            def decode(self, data):
                decodes[name] += 1
                values = np.frombuffer(data, np.uint8)
                return values.reshape(-1, 4) if len(values) > 1 else values[0]

        return Counting

    names = ("id", "label", "image", "mask")
    plugin(codecs={f"c{name}": counting(name) for name in names})
    ids = np.arange(24, dtype=np.uint8)
    planes = np.arange(24 * 16).reshape(24, 4, 4).astype(np.uint8)
    columns = {"id": ids, "label": ids % 3 // 2, "image": planes, "mask": planes % 2}
    shards = fl.source("arrays", data=columns).write(
        tmp_path / "set", 10, codecs={name: f"c{name}" for name in names}
    )
    decodes.clear()
    return shards, decodes


def relabel(sample):
    return {**sample, "label": 1 - sample["label"]}


def select(pipeline, *fields):
    return pipeline.apply("select", fields=fields)


ONLY_THE_LABEL = {
    "select": lambda p: whole(select(p, "label")),
    "select in a loader": lambda p: list(select(p.shuffle(), "label").loader(5, workers=2)),
    "select twice": lambda p: whole(select(select(p, "image", "label"), "label")),
    "select after rename": lambda p: whole(select(p.apply("rename", image="x", label="y"), "y")),
    "select after mix": lambda p: whole(select(fl.mix([p, p.take(3).repeat(2)]), "label")),
    "select after a stage": lambda p: whole(select(p.apply("one_hot", classes=2), "label")),
    "where": lambda p: whole(select(p.where("label", lambda label: label > 0), "label")),
    "balance": lambda p: p.apply("flip").map(with_noise, writes="noise").balance(),
    "split": lambda p: p.split({"a": 0.5, "b": 0.5}, stratify="label"),
    "balance by a stage's field": lambda p: (
        p.apply("flip").map(relabel, reads="label", writes="label").balance()
    ),
}


@pytest.mark.parametrize("name", ONLY_THE_LABEL)
def test_no_other_field_is_decoded(name, counted):
    shards, decodes = counted
    ONLY_THE_LABEL[name](shards)
    assert decodes.keys() == {"label"}


def test_a_mask_that_is_not_wanted_is_not_decoded_to_be_moved(counted):
    shards, decodes = counted
    whole(select(shards.apply("flip").apply("normalize", mean=1, std=2), "image"))
    assert decodes == {"image": 24}


def test_a_function_gets_every_field_unless_it_says_otherwise(counted):
    shards, _ = counted

    def names(**options):
        stage = shards.map(lambda sample: {"seen": " ".join(sample)}, **options)
        return select(stage, "seen")[0]["seen"]

    assert names() == names(writes="seen") == "id label image mask"
    assert names(reads=["mask", "id"], writes="seen") == "id mask"


def test_other_tools_tars_decode_no_other_field(tmp_path):
    def refuse(data):
        raise AssertionError

    make(tmp_path / "a.tar", {"a.cls": b"1", "a.pkl": b"", "b.cls": b"0", "b.pkl": b""})
    tars = fl.open(tmp_path, decode={"pkl": refuse}).apply("rename", pkl="x", cls="label")
    assert sorted(epoch(select(tars.balance(), "label"), 0, "label")) == [0, 1]


STEPS = {
    "shuffle": lambda p: p.shuffle(),
    "flip": lambda p: p.apply("flip"),
    "crop": lambda p: p.apply("random_crop", size=4, padding=1),
    "resize": lambda p: p.apply("resize", size=4),
    "normalize": lambda p: p.apply("normalize", mean=1, std=2),
    "weights": lambda p: p.apply("weight_map"),
    "swap": lambda p: p.apply("rename", id="label", label="id"),
    "map": lambda p: p.map(lambda s: {**s, "id": s["id"] + s["mask"].sum(dtype=int)}),
    "declared map": lambda p: p.map(relabel, reads="label", writes="label"),
    "redraw": lambda p: p.redraw(lambda sample, rng: rng.random() < 0.7),
    "concat": lambda p: fl.concat([p, p.take(2)]),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    planes = np.random.default_rng(0).integers(0, 9, (12, 4, 4), np.uint8)
    source = numbered(12, image=planes[:, None], mask=planes, text=list("abcdefghijkl"))
    return source.write(
        tmp_path_factory.mktemp("set"), 5, codecs={"image": "png", "mask": "npy.gz"}
    )


@pytest.mark.slow
@seeded
@given(
    st.lists(st.sampled_from(sorted(STEPS)), max_size=5),
    st.lists(st.sampled_from(["id", "label", "image", "mask", "text"]), min_size=1, unique=True),
)
def test_some_fields_are_as_they_are_among_all(stored, tmp_path_factory, steps, fields):
    pipeline = stored
    for step in steps:
        pipeline = STEPS[step](pipeline)
    everything = whole(pipeline)
    expected = {name: everything[name] for name in fields}
    assert_same(whole(select(pipeline, *fields)), expected)
    assert_same({name: pipeline.column(name) for name in fields}, expected)
    assert_same(whole(pipeline.write(tmp_path_factory.mktemp("copy"))), everything)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.apply("flip", field="imgae"), "Did you mean 'image'"),
        (lambda p: p.apply("rename", imgae="x"), "Did you mean 'image'"),
        (lambda p: p.apply("rename", mask="image"), "two fields would be named"),
        (lambda p: select(p, "label", "imgae"), "Did you mean 'image'"),
        (lambda p: p.map(dict, reads="imgae"), "Did you mean 'image'"),
    ],
)
def test_a_mistake_about_a_field_that_is_dropped_is_still_reported(stored, build, message):
    for positions in ([0], [0, 1]):
        with pytest.raises(fl.SampleError, match=message):
            select(build(stored), "label").read(positions)


class Table:
    """Fails when it is asked for a column that it lacks, as a database does."""

    def __init__(self):
        self.columns = {"label": np.arange(6) % 2, "image": np.ones((6, 2, 2)), "x": np.ones(6)}
        self.asked = []

    def __len__(self):
        return 6

    def read(self, indices, fields):
        self.asked.append(fields)
        return {name: self.columns[name][indices] for name in fields or self.columns}


def test_a_source_is_told_which_fields_are_wanted():
    source = fl.source(table := Table())
    source.balance(), select(source, "x", "label")[0], source[0]
    assert table.asked == [("label",), ("label", "x"), None]


def test_a_source_may_fail_on_a_field_that_it_lacks():
    pipeline = select(fl.source(table := Table()).apply("weight_map", field="image"), "weight")
    assert_same(pipeline[0], pipeline[1])
    assert table.asked == [("image", "weight"), None, ("image",)]


def test_a_scan_counts_the_bytes_of_fields_that_it_did_not_ask_for():
    lengths = []

    class Heavy(list):
        def read(self, indices):
            lengths.append(len(indices))
            return {"label": indices % 2, "x": np.zeros((len(indices), 2**17), np.uint8)}

    fl.source(Heavy(range(1000))).balance()
    assert max(lengths) <= 64


def test_a_source_may_give_files_which_are_decoded_only_when_needed(tmp_path):
    files = [{"note": fl.Encoded("json", b'{"n":  %d}' % n), "label": n} for n in range(3)]
    broken = fl.source([*files, {"note": fl.Encoded("json", b"{"), "label": 3}])
    assert epoch(select(broken, "label"), 0, "label") == [0, 1, 2, 3]
    for use in (whole, lambda pipeline: pipeline.write(tmp_path / "broken")):
        with pytest.raises(fl.SampleError, match="position 3.*JSONDecodeError"):
            use(broken)
    shards = fl.source(files).map(relabel, writes="label").write(tmp_path / "set")
    assert b'{"n":  2}' in (tmp_path / "set" / "shard-000000.tar").read_bytes()
    assert whole(shards)["note"] == [sample["note"] for sample in fl.stream(files)]


def test_files_are_decoded_in_columns_and_named_as_users_name_them():
    def notes(*texts):
        return fl.source("arrays", data={"n": [fl.Encoded(".JSON", text) for text in texts]})

    assert_same(notes(b"1", b"2").column("n"), np.array([1, 2]))
    assert notes(b"1", b"2").loader(1).state_dict() != notes(b"1", b"3").loader(1).state_dict()
    assert fl.Encoded("JPEG", b"").extension == "jpg"
    with pytest.raises(fl.UsageError, match="cannot be decoded: JSONDecodeError"):
        fl.Encoded("json", b"{").decode()


def test_a_function_is_given_what_it_writes_even_if_that_is_dropped():
    def add(sample):
        return {"a": sample["a"] + 1, "b": sample["b"] + sample["a"]}

    added = numbered(2, a=np.arange(2), b=np.ones(2, int)).map(add, reads="id", writes=["a", "b"])
    assert_same(whole(select(added, "b")), {"b": np.array([1, 2])})


def test_a_stage_may_take_over_from_the_decoder(counted, plugin):
    class FirstByte:
        writes = feedline_reads = feedline_takes_encoded = ("image",)

        def __call__(self, batch, keys):
            firsts = [v.data[0] if isinstance(v, fl.Encoded) else v.flat[0] for v in batch["image"]]
            return {"image": np.array(firsts, np.uint8)}

    plugin(stages={"first": FirstByte})
    shards, decodes = counted
    taken = whole(shards.shuffle().apply("first"))
    assert "image" not in decodes
    assert_same(taken, whole(shards.cache().shuffle().apply("first")))


def tiles(data, **arguments):
    return fl.source("landcover", path=data / "landcover" / "naip_1m", patch=256, **arguments)


def merge_classes(sample):
    return {**sample, "mask": np.minimum(sample["mask"], 2)}


def other_mask(pipeline):
    return pipeline.map(lambda s: {"other": np.minimum(s.pop("mask"), 2), **s})


@pytest.mark.slow
@pytest.mark.parametrize("columns", [[], ["classes"]])
@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.map(merge_classes),
        lambda p: p.map(merge_classes, writes="mask").cache().shuffle(),
        lambda p: fl.concat([p, p]).map(merge_classes),
        lambda p: other_mask(p).apply("rename", other="mask"),
        lambda p: other_mask(p).map(lambda s: {**s, "mask": s["other"]}),
        lambda p: p.apply("rename", mask="y").apply("cast", field="y", dtype="uint8", scale=2),
    ],
)
def test_a_derived_column_does_not_outlive_its_field(data, change, columns):
    changed = change(tiles(data, columns=columns))
    for use in (lambda: changed.balance("classes"), lambda: changed.column("shares")):
        with pytest.raises(fl.UsageError, match="describes '(mask|y)' as its source gives it"):
            use()
    assert len(changed.balance("coarse_classes")) == len(changed)


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.map(with_noise),
        lambda p: p.map(lambda s: {**s, "mask": s["mask"].T}),
        lambda p: p.apply("dihedral").apply("cast", field="mask", dtype="int64"),
        lambda p: p.apply("center_crop", size=16),
    ],
)
def test_a_derived_column_outlives_what_leaves_it_true(data, change):
    source = tiles(data)
    assert_same(change(source).column("classes"), source.column("classes"))


def test_the_remedy_for_a_stale_column_works(data):
    def merged(sample):
        sample = {**sample, "mask": (sample["mask"] == 6).view(np.uint8)}
        return {**sample, "classes": np.isin(np.arange(3), sample["mask"])}

    drawn = whole(tiles(data).map(merged).balance("classes", {1: 1}, size=5))
    assert (drawn["mask"] == 1).any(axis=(1, 2)).all()


def test_a_derived_column_is_still_watched_in_shards(data, tmp_path):
    source = tiles(data, columns=["classes"]).take(6)
    with pytest.raises(fl.UsageError, match="'classes' cannot be stored: the column"):
        source.map(merge_classes).write(tmp_path / "stale")
    shards = source.write(tmp_path / "set").write(tmp_path / "copy")
    assert_same(shards.apply("flip").column("classes"), source.column("classes"))
    with pytest.raises(fl.UsageError, match="describes 'mask' as its source gives it"):
        shards.map(merge_classes).balance("classes")
