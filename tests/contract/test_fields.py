"""One record follows a field, whatever it is called and wherever it goes."""

import json
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.plugins import builtin
from tests.stored import pinned
from tests.support import assert_same, geodata, numbered, seeded, whole
from tests.support.tars import make

CLASSES = {"class_to_idx": {"a": 0, "b": 1, "c": 2, "d": 3}}


def patches(folder, seed=0, **arguments):
    rng = np.random.default_rng(seed)
    image, mask = rng.integers(1, 256, (3, 24, 24), "u1"), rng.integers(1, 4, (24, 24), "u1")
    image[:, :5], mask[:3] = 0, 255
    files = {
        "images": geodata.write(folder / f"image{seed}.tif", image, nodata=0),
        "masks": geodata.write(folder / f"mask{seed}.tif", mask, nodata=255),
    }
    names = {1: "a", 2: "b", 3: "c"}
    return geodata.landcover(**files, patch=12, class_names=names, **arguments)


def detections(folder):
    rng = np.random.default_rng(0)
    rows = [
        {
            "image": rng.integers(0, 256, (3, 12, 12), "u1"),
            "weight": rng.random((1, 12, 12), "f4"),
            "keypoints": rng.random((3, 2), "f4") * 11,
            "target": {"boxes": np.float32([[0, 0, 2, 2], [4, 4, 9, 9]]), "ids": np.arange(2)},
        }
        for _ in range(6)
    ]
    kinds = {"keypoints": "keypoints", "target": {"boxes": "boxes", "ids": "per_box"}}
    return fl.source(rows).with_meta(kinds=kinds, keypoint_pairs=[[0, 2]])


def flowers(folder):
    (folder / "rows.csv").write_text("id,kind\n1,a\n2,b\n3,a\n4,a\n")
    return fl.source("table", path=folder / "rows.csv", label="kind")


def text(folder):
    (folder / "text.txt").write_text("a b c d a b\nc a d b a c\n" * 3)
    return fl.source("word_position", path=folder / "text.txt", seq_len=3, across_lines=True)


def tars(folder):
    members = {f"{n}.{e}": b"%d" % (n % 2) for n in range(6) for e in ("label.cls", "txt")}
    return fl.open(make(folder / "a.tar", members)).with_meta(**CLASSES)


SOURCES = {
    "arrays": lambda folder: pinned.table().take(12).with_meta(nodata={"mask": 3}, **CLASSES),
    "gaussian": lambda folder: fl.source("gaussian", size=8, shape=(3, 12, 12), as_image=True),
    "image_folder": pinned.picture_folder,
    "landcover": lambda folder: patches(folder, columns=["shares"]),
    "shards": lambda folder: patches(folder, columns=["shares"]).write(folder / "patches"),
    "svrt": lambda folder: fl.source("svrt", size=4),
    "table": flowers,
    "word_position": text,
    "a list": detections,
    "foreign tars": tars,
}


def stage(name, field="image", **arguments):
    return lambda data, now: data.apply(name, field=now(field), **arguments)


#: Each takes a pipeline, and a function that gives the present name of a field.
STEPS = {
    "padded crop": stage("random_crop", size=6, padding=4),
    "flip": stage("flip"),
    "resize": stage("resize", size=(8, 8)),
    "affine": stage("affine", degrees=45),
    "rand_augment": stage("rand_augment"),
    "erase": stage("erase"),
    "normalize": stage("normalize"),
    "weight_map": stage("weight_map", "mask"),
    "pad": stage("pad", "input1", length=5, side="left", attention_mask=False),
    "causal_labels": stage("causal_labels", "input1"),
    "mixup": lambda data, now: data.apply("mixup", field=now("image"), label=now("label")),
    "balance": lambda data, now: data.balance(now("label"), {"a": 1, "b": 3}),
    "balance by shares": lambda data, now: data.balance(now("shares"), {"a": 1, "c": 2}),
    "shuffle": lambda data, now: data.shuffle(),
    "split": lambda data, now: data.split({"a": 0.5, "b": 0.5}, group=False)["a"],
    "concat": lambda data, now: fl.concat([data, data]),
    "mix": lambda data, now: fl.mix([data, data]),
    "join": lambda data, now: fl.join([data, fl.source([{"more": 0}] * len(data))]),
    "select": lambda data, now: data.apply("select", fields=list(data.fields)[:-1]),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return {name: build(tmp_path_factory.mktemp("source")) for name, build in SOURCES.items()}


def test_every_source_is_tried():
    assert builtin.feedline_sources().keys() <= SOURCES.keys()


def outcome(data, renames):
    """Its samples and records by the names before renaming, and how many warnings reading gave."""
    back = {new: old for old, new in renames.items()}
    with warnings.catch_warnings(record=True, action="always") as caught:
        samples = {back.get(name, name): column for name, column in whole(data).items()}
    records = {
        back.get(name, name): (each.dtype, each.shape, each.kind, each.nodata, each.classes)
        for name, each in data.fields.items()
    }
    return samples, records, len(caught)


def assert_alike(plain, renamed, renames):
    (ours, *our_facts), (theirs, *their_facts) = outcome(plain, {}), outcome(renamed, renames)
    assert_same(ours, theirs)
    assert our_facts == their_facts


def attempt(step, data, now):
    try:
        whole(data := step(data, now))
    except fl.FeedlineError:
        return None
    return data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("source", SOURCES)
@settings(seeded, max_examples=12)
@given(draws=st.data())
def test_a_rename_changes_nothing_but_the_name(source, sources, draws):
    plain = sources[source]
    # Stages write the weight, and read the length, under those very names.
    names = [name for name in plain.fields if name != "weight" or source == "a list"]
    chosen = draws.draw(st.just(names) | st.lists(st.sampled_from(names), min_size=1, unique=True))
    renames = {name: f"f{number}" for number, name in enumerate(chosen)}
    renamed = plain.apply("rename", fields=renames)

    def now(field):
        return renames.get(field, field)

    # What a pipeline refuses, the renamed one must refuse too. The chain goes on without it.
    for name in draws.draw(st.permutations(list(STEPS)))[:7]:
        ours = attempt(STEPS[name], plain, str)
        theirs = attempt(STEPS[name], renamed, now)
        assert (ours is None) == (theirs is None), name
        if ours is not None:
            plain, renamed = ours, theirs
            renames |= {
                f"{old}_length": f"{new}_length" for old, new in renames.items() if name == "pad"
            }
    assert_alike(plain, renamed, renames)

    with tempfile.TemporaryDirectory() as folder:
        plain, renamed = (each.write(Path(folder, n)) for each, n in ((plain, "a"), (renamed, "b")))
        assert_alike(plain, renamed, renames)
        # Sets of other bytes have other keys, so this draws nothing.
        ours = attempt(stage("flip", p=1), plain, str)
        theirs = attempt(stage("flip", p=1), renamed, now)
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_alike(ours, theirs, renames)


def padding_of(data, mask, **arguments):
    return data.apply("random_crop", size=16, padding=2, **arguments)[0][mask][0, 0]


ROUTES = {
    "as it is": lambda data, folder: data,
    "shards": lambda data, folder: data.write(folder / "set"),
    "append": lambda data, folder: (
        data.write(folder / "set") and data.take(2).write(folder / "set", append=True)
    ),
    "concat": lambda data, folder: fl.concat([data, data]),
    "mix": lambda data, folder: fl.mix([data, data]),
    "join": lambda data, folder: fl.join([numbered(len(data)), data]),
    "select": lambda data, folder: data.apply("select", fields=["pixels", "labels"]),
    "cache": lambda data, folder: data.cache(),
}


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
@pytest.mark.parametrize("route", ROUTES)
def test_a_renamed_mask_keeps_its_facts(route, tmp_path):
    source = patches(tmp_path)
    data = ROUTES[route](source.apply("rename", mask="labels", image="pixels"), tmp_path)
    labels, pixels = data.fields["labels"], data.fields["pixels"]
    assert (labels.nodata, labels.classes, pixels.nodata) == (255, {"a": 1, "b": 2, "c": 3}, (0,))
    assert data.meta["nodata"] == {"labels": 255}
    assert data.meta["image_nodata"] == [0]
    assert padding_of(data, "labels", field="pixels") == 255
    assert padding_of(data, "labels", field="pixels", masks="labels") == 255
    values = whole(data)["pixels"].transpose(1, 0, 2, 3).reshape(3, -1)
    mean = data.apply("normalize", field="pixels").meta["normalize"]["mean"]
    np.testing.assert_allclose(mean, values[:, values.any(axis=0)].mean(axis=1))


def test_a_stream_has_records_too():
    stream = fl.stream([{"label": 1}]).with_meta(**CLASSES).apply("rename", label="y")
    assert stream.fields["y"].classes == CLASSES["class_to_idx"]
    assert stream.meta == CLASSES


def test_fields_that_swap_names_swap_records():
    data = numbered(2, mask=np.zeros((2, 4, 4)), coarse=np.zeros((2, 4, 4)))
    swapped = data.with_meta(nodata={"mask": 7}).apply("rename", mask="coarse", coarse="mask")
    assert (swapped.fields["coarse"].nodata, swapped.fields["mask"].nodata) == (7, None)


def masks(**meta):
    rows = [{"image": np.zeros((3, 12, 12), "u1"), "mask": np.ones((12, 12), "u1")}] * 2
    return fl.source(rows).with_meta(**meta)


def remade(sample):
    return {"image": sample["image"], "mask": sample["old"]}


REPLACEMENTS = {
    "select and join": lambda data: fl.join(
        [data.apply("select", fields="image"), masks().apply("select", fields="mask")]
    ),
    "rename and join": lambda data: fl.join(
        [data.apply("rename", mask="old"), masks().apply("select", fields="mask")]
    ),
    "rename and map": lambda data: data.apply("rename", mask="old").map(remade),
    "select and rename": lambda data: (
        data.map(lambda sample: {**sample, "new": sample["mask"]})
        .apply("select", fields=["image", "new"])
        .apply("rename", new="mask")
    ),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_mask_that_replaces_another_has_its_value_for_no_data(how, tmp_path):
    data = REPLACEMENTS[how](masks(nodata={"mask": 255}))
    assert padding_of(data, "mask") == padding_of(data.write(tmp_path), "mask") == 255


def test_but_not_its_classes_if_it_has_a_meaning_of_its_own():
    legends = {"mask": {"names": {"1": "water"}}}
    data = masks(nodata={"mask": 255, "coarse": 9}, legends=legends)
    data = data.map(lambda sample: {"coarse": sample["mask"]}).apply("select", fields="coarse")
    record = data.apply("rename", coarse="mask").fields["mask"]
    assert (record.nodata, record.classes) == (9, None)


def test_nor_what_a_renamed_field_has_left_if_it_only_takes_the_name():
    data = masks(nodata={"mask": 255}).apply("rename", mask="old").apply("rename", image="mask")
    assert (data.fields["mask"].nodata, data.meta) == (None, {"nodata": {"old": 255}})


@pytest.mark.filterwarnings("error")
def test_classes_that_are_given_for_a_new_label_leave_the_old_ones_alone(tmp_path):
    data = numbered(9).with_meta(**CLASSES).apply("rename", label="species")
    data = data.map(lambda sample: {**sample, "label": 0}).with_meta(class_to_idx={"any": 0})
    for each in (data, data.write(tmp_path)):
        assert each.fields["label"].classes == each.meta["class_to_idx"] == {"any": 0}
        assert each.fields["species"].classes == CLASSES["class_to_idx"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [3, np.ones(5)])
def test_what_is_no_picture_stays_still_once_it_is_renamed(value):
    data = fl.source([{"image": np.eye(2), "coarse": value}]).apply("rename", coarse="label")
    assert_same(data.apply("flip", p=1)[0]["label"], value)


@pytest.mark.parametrize("combine", [fl.concat, fl.mix])
def test_a_further_part_revives_nothing_that_was_disputed(combine):
    first, second = (masks(nodata={"mask": n}, unit=n) for n in (1, 2))
    nested = combine([combine([first, second]), first])
    assert (nested.fields["mask"].nodata, nested.meta) == (None, {})
    with pytest.raises(fl.UsageError, match="disagree on the nodata of field 'mask'"):
        nested[0]
    settled = combine([first, second]).with_meta(**first.meta)
    assert combine([settled, first]).meta == first.meta


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"mask": "image"}, "must be {field: {fact: value}}"),
        ({"mask": {"nodata": 7}}, "unknown fact 'nodata'.*label_nodata"),
        ({"mask": {"label_nodata": "7"}}, "label_nodata of field 'mask'"),
        ({"mask": {"role": "maks"}}, "Did you mean 'mask'"),
    ],
)
def test_facts_by_field_are_checked(facts, message):
    with pytest.raises(fl.UsageError, match=message):
        masks(feedline_fields=facts)
    with pytest.raises(fl.UsageError, match=message):
        fl.source(type("Rows", (list,), {"meta": {"feedline_fields": facts}})([{"x": 1}]))


def test_facts_may_be_given_ahead_of_their_field():
    data = fl.source([{"cls": 1, "seg": np.zeros((2, 2))}]).with_meta(nodata={"mask": 7}, **CLASSES)
    fields = data.apply("rename", cls="label", seg="mask").fields
    assert (fields["mask"].nodata, fields["label"].classes) == (7, CLASSES["class_to_idx"])


def test_meta_goes_on_speaking_of_a_renamed_label(tmp_path):
    data = numbered(9).with_meta(class_to_idx={"x": 0}).apply("rename", label="y")
    assert data.with_meta(**CLASSES).fields["y"].classes == CLASSES["class_to_idx"]
    data.write(tmp_path)
    index = json.loads((tmp_path / "index.json").read_text())
    index["feedline"]["meta"] |= CLASSES
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert fl.open(tmp_path).fields["y"].classes == CLASSES["class_to_idx"]
    assert fl.open(tmp_path).meta == CLASSES


def test_two_fields_keep_classes_of_their_own_through_shards(tmp_path):
    old = numbered(9).with_meta(class_to_idx={"x": 0, "y": 1}).apply("rename", label="old")
    new = numbered(9).apply("select", fields="label").with_meta(**CLASSES)
    for data in (joined := fl.join([old, new]), joined.write(tmp_path)):
        assert data.fields["old"].classes == {"x": 0, "y": 1}
        assert data.fields["label"].classes == data.meta["class_to_idx"] == CLASSES["class_to_idx"]


def test_parts_keep_what_they_do_not_dispute():
    first, second = ({"mask": 1, "coarse": 2}, {"mask": 1, "coarse": 3, "weight": 4})
    parts = [numbered(2).with_meta(nodata=each) for each in (first, second)]
    assert fl.concat(parts).meta == {"nodata": {"mask": 1, "weight": 4}}


def test_no_data_may_be_nan(tmp_path):
    data = numbered(2).with_meta(nodata={"id": np.nan}).apply("rename", id="depth")
    assert np.isnan(fl.concat([data, data.write(tmp_path)]).fields["depth"].nodata)


def test_a_renamed_look_up_is_renumbered(tmp_path):
    parts = [patches(tmp_path, seed).apply("rename", tile="scene") for seed in (0, 1)]
    both = fl.concat(parts)
    assert both.meta["lookups"] == {"scene": "tiles"}
    names = [both.meta["tiles"][scene] for scene in both.column("scene")]
    assert names == [part.meta["tiles"][0] for part in parts for _ in range(4)]


OWN_ENTRIES = {
    "patch": 16,
    "tiles": ["a", "b"],
    "classes": ["cat", "dog"],
    "class_names": {"0": "cat"},
    "nodata": -1,
    "legends": "none",
    "lookups": None,
    "kinds": ["wild"],
}


def test_a_users_own_entries_are_left_alone(tmp_path):
    data = pinned.table().with_meta(**OWN_ENTRIES).apply("flip").apply("rename", mask="m")
    assert fl.concat([data, data]).write(tmp_path).meta == OWN_ENTRIES


def test_moved_patches_are_known_by_their_record_through_shards(tmp_path):
    flipped = patches(tmp_path).apply("flip", p=1)
    assert flipped.meta == patches(tmp_path).meta
    for data in (flipped, flipped.apply("rename", image="x").write(tmp_path / "set")):
        with pytest.raises(fl.UsageError, match="flipped"), fl.stitch(data, tmp_path / "a.tif"):
            pass


def test_changing_a_record_changes_no_pipeline(tmp_path):
    data = detections(tmp_path).with_meta(**CLASSES).map(lambda sample: {**sample, "label": 0})
    before = data.meta
    data.fields["target"].kind.clear()
    data.fields["label"].classes.clear()
    assert data.meta == before
    assert len({*data.fields.values(), *data.fields.values()}) == len(data.fields)


def test_a_meta_that_is_no_json_fails_only_those_who_need_it(tmp_path):
    rows = type("Rows", (list,), {"meta": {"when": object()}})([{"image": np.eye(2)}])
    data = fl.source(rows).apply("flip", p=1)
    assert data[0]["image"].tolist() == [[0, 1], [1, 0]]
    for use in (lambda: data.meta, lambda: data.write(tmp_path)):
        with pytest.raises(fl.PluginError, match="meta of source 'Rows' must be JSON"):
            use()
    assert not list(tmp_path.iterdir())
