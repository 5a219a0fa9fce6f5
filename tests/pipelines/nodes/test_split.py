"""Parts last while the data changes, and relatives are never parted."""

import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import feedline as fl
from feedline.core.relatives import components
from feedline.pipelines.ordering.partition import partition
from tests.support import epoch, numbered, put, seeded, whole, with_noise
from tests.support.editions import MAKERS, Rows, ids_in, picture, records
from tests.support.tars import tar_bytes

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
SHARES = {"train": 0.8, "valid": 0.2}
HALVES = {"train": 0.5, "valid": 0.5}


def members(data, shares=SHARES, field="id", **options):
    return [set(part.column(field).tolist()) for part in data.split(shares, **options).values()]


def written(data, rng, folder):
    return data.write(folder / f"copy {rng.integers(2**62)}", int(rng.integers(9, 99)))


def in_two_sets(data, rng, folder):
    is_first = rng.random(len(data)) < 0.5
    return fl.concat([written(data.subset(each), rng, folder) for each in (~is_first, is_first)])


def in_two_appends(data, rng, folder):
    """A sample's repeats go in together, since an append leaves out what the set holds."""
    _, ids = np.unique(ids_in(data), return_inverse=True)
    is_first, place = (rng.random(len(data)) < 0.5)[ids], folder / f"grown {rng.integers(2**62)}"
    data.subset(is_first).write(place, append=True)
    return data.subset(~is_first).write(place, append=True)


#: What may happen between training and evaluation, without a row being added or removed.
DETOURS = [
    written,
    in_two_sets,
    in_two_appends,
    lambda data, rng, folder: written(data.shuffle(int(rng.integers(99))), rng, folder),
    lambda data, rng, folder: data.map(lambda sample: sample, seed=int(rng.integers(1, 99))),
    lambda data, rng, folder: data.subset(rng.permutation(len(data))),
    lambda data, rng, folder: data.repeat(2),
    lambda data, rng, folder: fl.concat([data, data.with_meta(note="again")]),
]
OTHER_SPELLINGS = [
    SHARES,
    {"test": 0.2, "train": 0.8},
    {"a": 0.1, "zzz": 0.8, "b": 0.1},
    {"fit": 0.8, "dev": 0.15, "eval": 0.05},
]


def trained_on(data, shares=SHARES, ids=ids_in, **options):
    return set(ids(data.split(shares, **options)[max(shares, key=shares.get)]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
@pytest.mark.parametrize("kind", MAKERS)
def test_no_sample_changes_its_part_while_the_rows_are_the_same(kind, seed, tmp_path):
    rng, rows = np.random.default_rng([seed, *kind.encode()]), records(60)
    data = MAKERS[kind](rows, tmp_path / "then")
    has_strata = "label" in data.fields and rng.random() < 0.5
    options = {"seed": [None, 5][rng.integers(2)], "stratify": "label" if has_strata else None}
    expected = trained_on(data, **options)
    assert len(expected) == 48

    for row in [0, *rng.choice(60, 5)]:
        rows[row] = rows[row] | {"value": 14} | ({} if has_strata else {"label": 1})
    data = MAKERS[kind](rows, tmp_path / "elsewhere")
    for detour in rng.permutation(DETOURS)[:4]:
        shares = OTHER_SPELLINGS[rng.integers(len(OTHER_SPELLINGS))]
        data = detour(data, rng, tmp_path)
        assert trained_on(data, shares, **options) == expected


@pytest.mark.parametrize(
    ("name", "then", "now"),
    [("gaussian", {}, {"dtype": "float64", "shape": 3}), ("svrt", {}, {"problem": 2})],
)
def test_nor_does_a_generated_one(name, then, now, tmp_path):
    def with_ids(**arguments):
        ids = fl.source("arrays", data={"id": np.arange(60)})
        return fl.join([fl.source(name, size=60, **arguments), ids])

    rng, expected = np.random.default_rng(0), trained_on(with_ids(**then))
    for detour, shares in zip(DETOURS, itertools.cycle(OTHER_SPELLINGS)):
        assert trained_on(detour(with_ids(**now), rng, tmp_path), shares) == expected


def test_nor_with_the_class_of_a_dataset():
    class Renamed(Rows):
        pass

    rows = records(60)
    assert (
        len({frozenset(trained_on(fl.source(each(rows)))) for each in (Rows, Renamed, list)}) == 1
    )


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("arrays", "list") else pytest.mark.slow)
        for kind in MAKERS
        if kind != "object over a file"
    ],
)
def test_growth_by_a_tenth_moves_few_samples(kind, tmp_path):
    ways = [None] if kind in ("landcover", "word_position") else [None, "label"]
    small = MAKERS[kind](records(10_000), tmp_path)
    before = [trained_on(small, stratify=stratify) for stratify in ways]
    grown = MAKERS[kind](records(11_000), tmp_path)
    for stratify, then in zip(ways, before, strict=True):
        valid = grown.split(SHARES, stratify=stratify)["valid"]
        assert len(valid) == 2_200
        assert len(then & set(ids_in(valid))) < 0.015 * len(valid)


@pytest.mark.parametrize("name", ["gaussian", "svrt"])
def test_generated_sets_of_two_sizes_share_samples_only_by_a_seed(name):
    def samples(size, **seed):
        data = fl.source(name, size=size, **seed)
        return {next(iter(sample.values())).tobytes() for sample in data}

    assert not samples(30) & samples(10)
    assert not samples(30) & samples(30, seed=0)
    assert samples(10, seed=0) < samples(30, seed=0)
    assert samples(10) == samples(10, seed=None)


@pytest.mark.kernels
@seeded
@given(st.data())
def test_parts_have_their_shares_of_every_stratum(data):
    size, stratum_count = data.draw(st.integers(4, 300)), data.draw(st.integers(1, 40))
    rng = np.random.default_rng(data.draw(st.integers(0, 999)))
    shares = np.sort(rng.dirichlet([5] * data.draw(st.integers(1, 4))))[::-1]
    ranks, strata = rng.integers(0, 2**64, size, np.uint64), rng.integers(0, stratum_count, size)
    parts = partition(ranks, strata, shares)
    assert set(parts) == set(range(len(shares)))
    if (shares * size >= 1).all():
        assert np.abs(np.bincount(parts).cumsum() - shares.cumsum() * size).max() <= 0.5 + 1e-6
        for own in (strata == each for each in set(strata)):
            assert abs((parts[own] == 0).sum() - shares[0] * own.sum()) < 1
            assert (np.diff(parts[own][np.argsort(ranks[own])]) >= 0).all()


@pytest.mark.kernels
@seeded
@given(st.lists(st.integers(1, 60), min_size=3, max_size=12), st.integers(0, 999))
def test_no_part_is_empty_and_counts_stand_for_samples(sizes, seed):
    ranks = np.random.default_rng(seed).integers(0, 2**64, len(sizes), np.uint64)
    shares = np.array([0.8, 0.1, 0.1])
    parts = partition(ranks, None, shares, np.array(sizes))
    assert set(parts) == {0, 1, 2}
    assert partition(ranks.repeat(sizes), None, shares).tolist() == parts.repeat(sizes).tolist()


@seeded
@given(st.lists(st.tuples(st.integers(0, 19), st.integers(0, 19)), max_size=25))
def test_components_are_those_of_a_plain_search(links):
    groups = [{each} for each in range(20)]
    for one, other in links:
        for each in (joined := groups[one] | groups[other]):
            groups[each] = joined
    left, right = np.array(links, np.int64).reshape(-1, 2).T
    assert components(20, left, right).tolist() == list(map(min, groups))


def test_of_equal_parts_the_training_one_keeps_its_samples():
    expected, _ = members(numbered(40), HALVES)
    assert members(numbered(40), {"test": 0.5, "train": 0.5})[1] == expected
    assert members(numbered(40), {"z": 0.5, "a": 0.5})[0] == expected
    assert members(numbered(40), {"test": 0.2, "train": 0.8}, key="id")[::-1] == members(
        numbered(40), key="id"
    )


def days(count):
    return [fl.source([{"day": day, "sensor": n} for n in range(10)]) for day in range(count)]


def test_unrelated_parts_are_not_tied_row_by_row_and_later_ones_move_little(tmp_path):
    def valid(data):
        return {(int(s["day"]), int(s["sensor"])) for s in data.split(SHARES)["valid"]}

    for day in days(20):
        grown = day.write(tmp_path / "set", append=True)
    expected = valid(fl.concat(days(20)))
    assert len({sensor for _, sensor in expected}) > 7
    assert valid(grown) == expected
    nested = fl.concat([*days(1), fl.concat(days(20)[1:]).write(tmp_path / "rest")])
    assert valid(nested) == expected
    assert len(valid(fl.concat(days(19))) - expected) <= 4


def test_datasets_are_related_if_they_have_the_same_tables():
    class Transformed(Rows):
        def __init__(self, rows, offset, transform):
            self.rows, self.offset, self.transform = rows, offset, transform

    def pair(other_rows):
        parts = [Transformed(records(40), 1, abs), Transformed(other_rows, 2, None)]
        return members(fl.concat(map(fl.source, parts)))

    train, valid = pair(records(40))
    assert not train & valid
    train, valid = pair([row | {"value": -1} for row in records(40)])
    assert train & valid


def photos(folder, names):
    for name, number in names.items():
        put(folder / name, picture({"id": number, "value": 0}))
    return fl.source("image_folder", path=folder, names=True)


@pytest.mark.parametrize("options", [{}, {"stratify": "label"}, {"key": "file"}, {"group": "file"}])
def test_copies_of_a_file_stay_together(options, tmp_path):
    originals = {f"{'ab'[n % 2]}/{n}.bmp": n for n in range(40)}
    copies = {f"{'ab'[n % 3 % 2]}/{n} (1).bmp": n for n in range(0, 40, 2)}
    one = photos(tmp_path / "one", originals | copies)
    two = fl.concat([photos(tmp_path / "a", originals), photos(tmp_path / "b", copies)])
    for data in (one, two, one.write(tmp_path / "set")):
        train, valid = (set(ids_in(part)) for part in data.split(HALVES, **options).values())
        assert not train & valid
        assert len(train | valid) == 40
    assert len(fl.join([one, one.map(lambda s: {"n": 1}).write(tmp_path / "more")])) == 60
    train, valid = (set(ids_in(part)) for part in one.split(HALVES, group=False).values())
    assert train & valid


def test_under_a_key_an_original_stays_and_its_copy_follows(tmp_path):
    before = photos(tmp_path / "photos", {f"a/{n}.bmp": n for n in range(40)})
    expected = trained_on(before, key="file")
    after = photos(tmp_path / "photos", {f"a/{n} (1).bmp": n for n in range(40)})
    for data in (after, after.write(tmp_path / "set")):
        assert trained_on(data, key="file") == expected


def test_files_that_differ_only_outside_their_middle_are_no_copies(tmp_path):
    for number in range(10):
        put(tmp_path / f"{number}.bin", bytes([number]) + bytes(20_000))
    table = put(tmp_path / "rows.csv", "\n".join(["id", *map(str, range(10))]))
    parts = fl.source("table", path=table, files={"data": "{id}.bin"}).split(HALVES)
    assert list(map(len, parts.values())) == [5, 5]


def test_rows_go_with_their_file_in_any_order_and_folder(tmp_path):
    folder = photos(tmp_path / "photos", {f"a/{n}.bmp": n for n in range(30)})
    shutil.copytree(tmp_path / "photos" / "a", tmp_path / "moved" / "a")
    lines = [f"a/{n % 30}" for n in np.random.default_rng(0).permutation(60)]
    table = put(tmp_path / "rows.csv", "\n".join(["name", *lines]))
    for template in ("photos/{name}.bmp", "moved/{name}.bmp"):
        data = fl.source("table", path=table, files={"image": template})
        assert trained_on(data) == trained_on(folder)


def test_copies_in_other_tools_tars_stay_together(tmp_path):
    for part in range(2):
        files = {f"{part}-{n}.bmp": picture({"id": n, "value": 0}) for n in range(20)}
        put(tmp_path / f"{part}.tar", tar_bytes(files.items()))
    data = fl.open(tmp_path).apply("rename", bmp="image")
    train, valid = (set(ids_in(part)) for part in data.split(HALVES).values())
    assert (len(train), len(valid), train & valid) == (10, 10, set())


def scans(count=4_000):
    return numbered(count, patient=np.arange(count) // 4, year=np.arange(count) % 4)


@pytest.mark.parametrize("second", [{}, {"key": "patient"}, {"key": "id"}, {"stratify": "label"}])
@pytest.mark.parametrize("first", ["group", "key"])
def test_a_second_split_keeps_the_groups_and_is_independent(first, second, tmp_path):
    rest = scans().split(HALVES, **{first: "patient"})["train"]
    train, valid = members(rest, HALVES, "patient", **second)
    assert not train & valid
    assert abs(len(train) / len(train | valid) - 0.5) < 0.06
    stored = rest.shuffle().write(tmp_path, 300)
    assert members(stored, HALVES, "patient", **second) == [train, valid]


def test_a_field_that_cuts_across_all_groups_has_its_way():
    rest = scans(400).split(SHARES, group="patient")["train"]
    train, valid = members(rest, HALVES, "year", group="year")
    assert (len(train), len(valid)) == (2, 2)


@pytest.mark.parametrize("how", ["key", "group"])
@pytest.mark.parametrize("listed", ["lookup", "classes"])
def test_a_place_in_a_list_stands_for_what_it_names(listed, how):
    def names_trained_on(names):
        data = fl.source("arrays", data={"label": np.arange(len(names))})
        if listed == "lookup":
            data = data.with_meta(sites=[{"name": n} for n in names], lookups={"label": "sites"})
        else:
            data = data.with_meta(class_to_idx={name: n for n, name in enumerate(names)})
        return {names[n] for n in members(data, HALVES, "label", **{how: "label"})[0]}

    names = [f"site {number}" for number in range(30)]
    assert names_trained_on(names) == names_trained_on(names[::-1])


@pytest.mark.parametrize("options", [{}, {"key": "id"}, {"contiguous": True}])
@pytest.mark.parametrize("mixing", ["mixup", "pack"])
def test_stored_rows_that_mix_samples_are_refused(mixing, options, tmp_path):
    data = numbered(32, image=np.zeros((32, 1, 2, 2), "f4"), tokens=np.ones((32, 3), "i4"))
    mixed = data.apply("mixup", classes=3) if mixing == "mixup" else data.pack("tokens", 4)
    stored = mixed.write(tmp_path / "set")
    for each in (stored, stored.shuffle().write(tmp_path / "copy"), fl.concat([stored, stored])):
        with pytest.raises(fl.UsageError, match="mix several samples.*group=False"):
            each.split(SHARES, **options)
    assert sum(map(len, stored.split(SHARES, group=False).values())) == len(stored)


@pytest.mark.kernels
@seeded
@given(st.integers(12, 200), st.integers(0, 3), st.permutations([0.7, 0.25, 0.05]))
def test_contiguous_parts_are_runs_in_the_order_given(size, gap, shares):
    data = fl.concat([numbered(size)]).map(with_noise)
    parts = data.split(dict(zip("cab", shares, strict=True)), contiguous=True, gap=gap)
    runs = [epoch(part, 2) for part in parts.values()]
    assert list(parts) == ["c", "a", "b"]
    assert (runs[0][0], runs[-1][-1]) == (0, size - 1)
    assert [later[0] - run[-1] - 1 for run, later in itertools.pairwise(runs)] == [gap, gap]
    for run, share, part in zip(runs, shares, parts.values(), strict=True):
        assert run == list(range(run[0], run[-1] + 1))
        assert sum(part.blocks) == len(part)
        assert abs(len(run) - share * (size - 2 * gap)) <= 2
        assert epoch(part, 1, "noise") == epoch(data, 1, "noise")[run[0] : run[-1] + 1]


def test_contiguous_parts_need_no_table_and_work_in_a_recipe(tmp_path):
    parts = fl.source("gaussian", size=10**12).split(SHARES, contiguous=True)
    assert list(map(len, parts.values())) == [8 * 10**11, 2 * 10**11]
    stage = '{ name = "split", fractions = { b = 5, a = 3 }, contiguous = true, gap = 2 }'
    recipe = f'source = {{ name = "gaussian", size = 10 }}\nstages = [{stage}]'
    later = fl.load(put(tmp_path / "recipe.toml", recipe), part="a")
    assert (whole(later)["x"] == whole(fl.source("gaussian", size=10))["x"][7:]).all()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (numbered(9), {"gap": 1}, "Add contiguous=True"),
        (numbered(9), {"contiguous": True, "gap": -1}, "gap"),
        (numbered(9), {"contiguous": True, "gap": 8}, "Lower gap"),
        (numbered(9), {"contiguous": True, "seed": 1}, "takes no seed"),
        (numbered(9), {"contiguous": True, "stratify": "label"}, "takes no seed"),
        (numbered(9), {"contiguous": "yes"}, "True or False"),
        (numbered(9).repeat(2), {"contiguous": True}, "copies.*group=False"),
    ],
)
def test_contiguous_parts_that_cannot_be_meant(data, options, message):
    with pytest.raises(fl.UsageError, match=message):
        data.split(SHARES, **options)


def test_tracks_takes_only_parts_whose_samples_continue(tmp_path):
    data = numbered(200, document=np.arange(200) // 20, tokens=np.ones((200, 3), "i4"))
    for name, part in data.split({"train": 0.97, "valid": 0.03}).items():
        for each in (part, part.map(with_noise), part.write(tmp_path / name)):
            with pytest.raises(fl.UsageError, match="do not continue.*contiguous=True"):
                each.tracks(2)
    with pytest.raises(fl.UsageError, match="shards in a random order"):
        data.shuffle().write(tmp_path / "shuffled").tracks(2)
    in_order = data.split(SHARES, contiguous=True)["valid"]
    assert epoch(in_order.write(tmp_path / "runs").tracks(2))[:4] == [160, 180, 161, 181]
    assert len(data.split(SHARES, group="document")["valid"].tracks(2)) == 40
    packed = data.split(SHARES)["valid"].pack("tokens", 6, whole=False)
    assert len(packed.tracks(2)) == len(packed.write(tmp_path / "packed").tracks(2)) == 20
