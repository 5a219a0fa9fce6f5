"""Splits that last, columns that are added, and tracing a step to its samples."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from tests.support import assert_same, epoch, numbered, ranks, whole, with_noise

FRACTIONS = {"train": 0.8, "valid": 0.2}


def table(**columns):
    return fl.source("arrays", data=columns)


def valid_ids(data, key="id", **options):
    return set(epoch(data.split(FRACTIONS, key=key, **options)["valid"]))


def test_a_keyed_part_outlasts_rows_columns_order_and_shards(tmp_path):
    valid = valid_ids(numbered(2000))
    assert len(valid) == pytest.approx(400, abs=50)
    assert {index for index in valid_ids(numbered(2200)) if index < 2000} == valid
    assert valid_ids(table(id=np.arange(2000, dtype=np.uint16)[::-1], x=np.zeros(2000))) == valid
    augmented = numbered(2000).map(with_noise, seed=3)
    assert valid_ids(augmented) == valid_ids(augmented.shuffle().write(tmp_path)) == valid
    assert valid_ids(numbered(2000), seed=1) != valid


def test_an_id_is_the_same_however_a_file_gave_it():
    ids = np.arange(200)
    names = [f"é{index}" for index in ids]
    data = numbered(200, text=[*map(str, ids)], real=ids / 1, name=names)
    assert valid_ids(data) == valid_ids(data, "text") == valid_ids(data, "real")
    decomposed = numbered(200, name=[unicodedata.normalize("NFD", each) for each in names])
    assert valid_ids(data, "name") == valid_ids(decomposed, "name")


def test_samples_with_one_key_stay_together():
    parts = numbered(300, site=np.arange(300) % 30).split(FRACTIONS, key="site")
    assert not set(epoch(parts["train"], 0, "site")) & set(epoch(parts["valid"], 0, "site"))
    assert sorted(epoch(parts["train"]) + epoch(parts["valid"])) == list(range(300))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": ["id"]}, "group must be the name of a field"),
        ({"group": np.arange(10)}, "group must be the name of a field"),
        ({"group": len}, "group must be the name of a field"),
        ({"stratify": ["label"]}, "stratify must be the name of a field"),
        ({"key": ["id"]}, "key must be the name of a field"),
        ({"key": "id", "stratify": "label"}, "neither stratify= nor group="),
        ({"key": "id", "fractions": {"a": 8, "b": 2}}, "cannot meet counts"),
        ({"key": "same"}, "none of the 1 values of field 'same' falls in the part"),
        ({"key": "none"}, "an id must be a number or text, not None"),
    ],
)
def test_bad_splits(options, message):
    with pytest.raises(fl.UsageError, match=message):
        numbered(10, same=[1] * 10, none=[None] * 10).split(**{"fractions": FRACTIONS} | options)


def test_a_join_by_key_equals_a_merge():
    order = np.random.default_rng(0).permutation(50)
    extra = table(id=[*map(str, order)], twice=order * 2.0)
    joined = fl.join([numbered(50).repeat(2), extra], on="id")
    assert_same(whole(joined), whole(numbered(50, twice=np.arange(50) * 2.0).repeat(2)))
    assert_same(joined.column("twice"), np.arange(100) % 50 * 2.0)


def test_a_joined_column_moves_no_split_order_or_state():
    data = numbered(50).map(with_noise)
    joined = fl.join([data, table(x=np.arange(50))])
    before, after = (each.split(FRACTIONS)["train"].shuffle() for each in (data, joined))
    assert epoch(after, 1, "noise") == epoch(before, 1, "noise")
    assert epoch(after, 1, "x") == epoch(before, 1)
    after.loader(4).load_state_dict(before.loader(4).state_dict())
    other = fl.join([data, table(x=np.zeros(50))]).split(FRACTIONS)["train"].shuffle()
    with pytest.raises(fl.CheckpointError, match="other data"):
        other.loader(4).load_state_dict(after.loader(4).state_dict())


def test_a_part_is_read_only_for_its_own_fields():
    calls = []
    counted = numbered(20).map(lambda sample: calls.append(1) or sample, writes="id")
    joined = fl.join([counted, table(x=np.arange(20) % 2)])
    calls.clear()
    assert sum(epoch(joined.balance("x").apply("select", fields="x"), 0, "x")) == 10
    assert not calls


def test_new_labels_bring_their_own_class_names():
    old = numbered(4).with_meta(class_to_idx={"a": 0, "b": 1}, origin="here")
    new = table(label=[0, 0, 1, 2]).with_meta(class_to_idx={"x": 0, "y": 1, "z": 2})
    assert fl.join([old.apply("select", fields="id"), new]).meta == old.meta | new.meta


def test_new_labels_do_not_renumber_classes_unseen():
    old = table(id=[0, 1]).with_meta(class_to_idx={"a": 0, "b": 1, "c": 2})
    numbers = table(label=[2, 0]).with_meta(class_to_idx={"0": 0, "1": 1, "2": 2})
    assert fl.join([old, numbers]).meta == old.meta
    joined = fl.join([old, table(label=[1, 0]).with_meta(class_to_idx={"a": 0, "c": 1})])
    assert (joined.column("label").tolist(), joined.meta) == ([2, 0], old.meta)
    anew = fl.join([old, table(label=[1, 0]).with_meta(class_to_idx={"x": 0, "y": 1})])
    assert (anew.column("label").tolist(), anew.fields["label"].classes) == (
        [1, 0],
        {"x": 0, "y": 1},
    )


def test_a_part_that_was_written_in_another_order_is_refused(tmp_path):
    data = numbered(30).write(tmp_path / "set")
    made = data.map(lambda sample: {"x": sample["id"]})
    assert epoch(fl.join([data, made.write(tmp_path / "plain")]), 0, "x") == list(range(30))
    with pytest.raises(fl.UsageError, match="in another order"):
        fl.join([data, made.shuffle().write(tmp_path / "shuffled")])


@pytest.mark.parametrize(
    ("other", "on", "message"),
    [
        (lambda: table(x=[1, 2]), None, "part 0 has 3 samples and part 1 has 2"),
        (lambda: table(label=[1, 2, 3]), None, "found label in two parts. If that holds ids"),
        (lambda: table(id=[0, 1, 2], label=[1, 2, 3]), "id", "found label in two parts"),
        (lambda: table(id=[0, 1], x=[1, 2]), "id", "in part 0 that part 1 lacks, such as '2'"),
        (lambda: table(id=[0, 1, 2, 3]), "id", "in part 1 that part 0 lacks, such as '3'"),
        (lambda: table(id=[0, 1, 2, 2]), "id", "id '2' in several rows of part 1"),
        (lambda: table(x=[1, 2, 3]), "id", "on='id' in every part, and part 1 has an unknown"),
        (lambda: table(x=[1, 2, 3]).shuffle(), None, r"follows shuffle\(\)"),
        (lambda: table(x=[1, 2, 3]), ["id"], "on must be the name of a field"),
    ],
)
def test_parts_that_do_not_line_up(other, on, message):
    with pytest.raises(fl.UsageError, match=message):
        fl.join([numbered(3), other()], on=on)


def test_the_new_steps_in_a_recipe(tmp_path):
    numbered(40).write(tmp_path / "set")
    table(id=np.arange(40)[::-1], w=np.arange(40.0)).write(tmp_path / "more")
    (tmp_path / "a.toml").write_text("""
        source = { name = "join", on = "id", parts = [
            { source = { name = "shards", path = "set", version = 1 } },
            { source = { name = "shards", path = "more" } },
        ] }
        stages = [
            { name = "split", fractions = { a = 0.5, b = 0.5 }, key = "id", part = "a" },
            { name = "subset", indices = [3, 1, 2] },
            { name = "balance", by = ["label", "id"], max_repeats = 2 },
            { name = "repeat_each", k = 2 },
        ]""")
    (tmp_path / "b.toml").write_text("""
        stages = [{ name = "take", n = 9 }]
        [source]
        name = "mix"
        weights = { 0 = [1, 0], 4 = [0, 1] }
        [[source.parts]]
        source = { name = "shards", path = "more" }
        stages = [{ name = "sample", weights = "w" }]
        [[source.parts]]
        source = { name = "shards", path = "more" }""")
    data, more = fl.open(tmp_path / "set"), fl.open(tmp_path / "more")
    part = fl.join([data, more], "id").split({"a": 0.5, "b": 0.5}, key="id")["a"].subset([3, 1, 2])
    expected = part.balance(["label", "id"], max_repeats=2).repeat_each(2)
    assert_same(whole(fl.load(tmp_path / "a.toml")), whole(expected))
    assert (
        epoch(fl.load(tmp_path / "b.toml"))
        == epoch(fl.mix([more.sample("w"), more], {0: [1, 0], 4: [0, 1]}))[:9]
    )


@pytest.mark.parametrize("options", [{}, {"tail": "pad"}, {"tail": "drop"}, {"steps": 3}])
def test_positions_at_are_those_of_each_batch_also_after_a_resume(options):
    data = numbered(37).map(with_noise).shuffle()
    first = data.loader(7, **options)
    next(iter(first))
    for loader in ranks(data, 3, 4, **options):
        for begun in (0, 1):
            for number in range(2):
                for step, batch in enumerate(loader, begun if number == 0 else 0):
                    positions = loader.positions_at(step, number)
                    assert data.read(positions)["noise"].tolist() == batch["noise"].tolist()
            loader.load_state_dict(first.state_dict())
        with pytest.raises(fl.UsageError, match="before the state that was loaded"):
            loader.positions_at(0)
        with pytest.raises(fl.UsageError, match="and not 9"):
            loader.positions_at(9, 1)
    again = data.loader(7, **options)
    again.load_state_dict(first.state_dict())
    assert again.positions_at(0).tolist() == list(range(7))


def test_names_follow_every_route():
    kept = numbered(30).shuffle().redraw(lambda sample: sample["id"] % 4 == 0)
    data = fl.mix([kept, numbered(30).sample("id")]).repeat_each(2)
    positions = np.arange(100, 200)
    assert data.names(positions) == [f"sample {i} of arrays" for i in data.read(positions)["id"]]
    assert data.names([]) == []


def test_names_give_files_also_from_shards(tmp_path):
    (tmp_path / "photos" / "cat").mkdir(parents=True)
    for number in range(5):
        Image.new("RGB", (2, 2), (number, 0, 0)).save(tmp_path / "photos" / "cat" / f"{number}.png")
    folder = fl.source("image_folder", path=tmp_path / "photos", names=True)
    folder.shuffle().write(tmp_path / "set", 2)
    for data in (folder.shuffle(), fl.open(tmp_path / "set", fields="image").shuffle()):
        images = data.read(range(10))["image"]
        for name, image in zip(data.names(range(10)), images, strict=True):
            assert f"cat/{image[0, 0, 0]}.png" in name
