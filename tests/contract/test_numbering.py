"""Labels name their classes, patches their tiles and masks their objects, after any chain."""

import itertools

import numpy as np
import pytest

import feedline as fl
from tests.support import assert_same, contents, whole
from tests.support.geodata import imagery, landcover, over_pixels, write, write_polygons

pytestmark = pytest.mark.usefixtures("silent")

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox"]
SIDE = 24
KINDS = {"boxes": "boxes", "masks": "mask", "points": "keypoints", "bands": "per_box"}


def painted(rng):
    """Each of up to three squares is alone in its band, and the class map shows the first."""
    image, corners = np.zeros((3, SIDE, SIDE), np.uint8), rng.integers(0, SIDE - 6, (3, 2))
    corners = corners[: rng.integers(4)]
    for band, (x, y) in enumerate(corners):
        image[band, y : y + 6, x : x + 6] = 255
    target = {
        "boxes": np.hstack([corners, corners + 6]).astype(np.float32),
        "masks": image[: len(corners)] // 255,
        "points": (corners + 2.0)[:, None],
        "bands": np.arange(len(corners)),
    }
    return {"image": image, "seg": image[:1] // 85, "target": target}


class Chains:
    """Each sample says in words what its numbers stand for."""

    def __init__(self, seed, folder):
        self.rng, self.folder, self.ids = np.random.default_rng(seed), folder, itertools.count()

    def source(self):
        rng = self.rng
        classes, tiles = (rng.permutation(NAMES)[: rng.integers(1, 5)].tolist() for _ in range(2))
        rows = []
        for _ in range(rng.integers(2, 6)):
            label, tile = int(rng.integers(len(classes))), int(rng.integers(len(tiles)))
            words = {"id": next(self.ids), "class": classes[label], "place": tiles[tile]}
            rows.append(words | {"label": label, "tile": tile, "other": tile} | painted(rng))
        return fl.source(rows).with_meta(
            class_to_idx={name: number for number, name in enumerate(classes)},
            tiles=[{"name": name} for name in tiles],
            lookups={"tile": "tiles", "other": "tiles"},
            kinds={"seg": "mask", "target": KINDS},
            nodata={"seg": 9},
        )

    def chain(self, depth):
        if not depth:
            return self.source()
        steps = ["concat", "mix", "append", "shards", "rename", "join", "move", "map"]
        return getattr(self, self.rng.choice(steps))(depth - 1)

    def parts(self, depth):
        return [self.chain(depth) for _ in range(self.rng.integers(2, 4))]

    def place(self):
        return self.folder / str(next(self.ids))

    def concat(self, depth):
        return fl.concat(self.parts(depth))

    def mix(self, depth):
        return fl.mix(self.parts(depth)).write(self.place())

    def append(self, depth):
        place = self.place()
        return [part.write(place, append=True) for part in self.parts(depth)][-1]

    def shards(self, depth):
        return self.chain(depth).shuffle().write(self.place(), 3)

    def rename(self, depth):
        names = {"label": "y", "tile": "t", "seg": "s", "target": "objects"}
        parts = [part.apply("rename", **names) for part in self.parts(depth)]
        renamed = fl.concat(parts).write(self.place())
        return renamed.apply("rename", **{new: old for old, new in names.items()})

    def join(self, depth):
        """The same labels again, from a source that numbers them in its own way."""
        data, classes = self.chain(depth), self.rng.permutation(NAMES).tolist()
        labels = fl.source("arrays", data={"label": [*map(classes.index, data.column("class"))]})
        labels = labels.with_meta(class_to_idx={name: n for n, name in enumerate(classes)})
        return fl.join([data.apply("select", fields=[*data.fields.keys() - {"label"}]), labels])

    def move(self, depth):
        stages = {"flip": {}, "dihedral": {}, "random_crop": {"size": SIDE, "padding": 8}}
        name = str(self.rng.choice([*stages]))
        return self.chain(depth).apply(name, **stages[name])

    def map(self, depth):
        return self.chain(depth).map(lambda sample: sample)


def assert_objects_in_place(sample):
    image, target = sample["image"] > 0, sample["target"]
    assert sorted(target["bands"]) == np.flatnonzero(image.any(axis=(1, 2))).tolist()
    assert_same(sample["seg"] == 3, image[:1])
    for number, band in enumerate(target["bands"]):
        assert_same(target["masks"][number] != 0, image[band])
        ys, xs = np.nonzero(image[band])
        assert target["boxes"][number].tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        x, y = target["points"][number, 0].astype(int)
        assert len(xs) < 36 or image[band, y, x]


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 60))]
)
def test_every_number_still_names_its_thing(seed, tmp_path):
    data = Chains(seed, tmp_path).chain(3)
    classes, tiles = data.meta["class_to_idx"], data.meta["tiles"]
    assert data.fields["label"].classes == classes
    assert sorted(classes.values()) == list(range(len(classes)))
    for sample in data:
        assert sample["label"] == classes[sample["class"]]
        assert tiles[sample["tile"]] == tiles[sample["other"]] == {"name": sample["place"]}
        assert_objects_in_place(sample)
    assert data.column("label").tolist() == [classes[name] for name in data.column("class")]


def labelled(names, labels=None, **columns):
    labels = range(len(names)) if labels is None else labels
    data = fl.source("arrays", data={"label": [*labels], **columns})
    return data.with_meta(class_to_idx={name: number for number, name in enumerate(names)})


def test_lists_of_labels_and_unlabelled_samples():
    both = fl.concat([labelled("ab", [[0], [0, 1]]), labelled("cb", [[0, 1], [-1]])])
    assert [each.tolist() for each in both.column("label")] == [[0], [0, 1], [2, 1], [-1]]


def test_each_of_many_appends_keeps_the_numbers_before_it(tmp_path):
    days = [np.random.default_rng(day).permutation(NAMES)[:2].tolist() for day in range(9)]
    parts = [labelled(names, name=names, day=[n] * len(names)) for n, names in enumerate(days)]
    for part in parts:
        grown = part.write(tmp_path, append=True)
    assert [grown.meta["class_to_idx"][sample["name"]] for sample in grown] == [
        *grown.column("label")
    ]
    before = contents(tmp_path)
    for part in parts:
        part.write(tmp_path, append=True)
    assert contents(tmp_path) == before


def test_classes_that_differ_in_case_or_spaces():
    for other in ("Red fox", "red  fox", "redfox"):
        with pytest.raises(fl.UsageError, match="'red fox' and another.*classes="):
            fl.concat([labelled(["red fox"]), labelled([other])])
    assert fl.concat([labelled("aA"), labelled("A")]).column("label").tolist() == [0, 1, 1]


def test_names_beside_bare_numbers():
    with pytest.raises(fl.UsageError, match="only numbers in another"):
        fl.concat([labelled("ab"), labelled("01")])
    digits = fl.concat([labelled("02"), labelled("012")])
    assert [digits.meta["class_to_idx"][name] for name in "02012"] == [*digits.column("label")]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.map(lambda sample: {"label": 1 - sample["label"]}),
        lambda data: data.apply("one_hot", classes=2),
        lambda data: labelled("ba", [[1, 0], [1, 1]]),
    ],
)
def test_labels_that_are_no_longer_those_numbers(change):
    with pytest.raises(fl.UsageError, match="one numbering.*classes="):
        fl.concat([labelled("ab"), change(labelled("ba"))])
    assert len(fl.concat([change(labelled("ba")), change(labelled("ba"))])) == 4


def test_labels_that_a_stage_leaves_or_that_are_named_anew():
    same = labelled("ba").map(dict).apply("cast", field="label", dtype="int64")
    swapped = labelled("ab").map(lambda sample: {"label": 1 - sample["label"]})
    both = fl.concat([labelled("ab"), same, swapped.with_meta(class_to_idx={"b": 0, "a": 1})])
    assert both.column("label").tolist() == [0, 1, 1, 0, 0, 1]


def test_names_for_a_field_that_is_not_the_label():
    def named(names, **row):
        return fl.source([row]).with_meta(class_to_idx={n: names.index(n) for n in names})

    with pytest.raises(fl.UsageError, match="If 'target' holds those classes"):
        fl.concat([named(names, target={"labels": np.array([1])}) for names in ("ab", "ba")])
    assert len(fl.concat([named(names, x=0.5, text="a") for names in ("ab", "ba")])) == 2


def test_with_meta_may_rename_classes_but_not_renumber_them():
    with pytest.raises(fl.UsageError, match="'b' is 0.*still have 1"):
        labelled("ab").with_meta(class_to_idx={"b": 0, "a": 1})
    tags = fl.source([{"tag": 0}]).with_meta(class_names={"tag": ["a", "b"]})
    with pytest.raises(fl.UsageError, match="in field 'tag'"):
        tags.with_meta(class_names={"tag": ["b", "a"]})
    assert labelled("ab").with_meta(class_to_idx={"ant": 0, "b": 1, "c": 2})[1]["label"] == 1


def masked(nodata):
    columns = {"image": np.ones((2, 1, 4, 4), "uint8"), "mask": np.ones((2, 4, 4), "uint8")}
    return fl.source("arrays", data=columns).with_meta(nodata={"mask": nodata})


@pytest.mark.parametrize(
    "use",
    [
        lambda data, folder: data[0],
        lambda data, folder: list(data),
        lambda data, folder: data.loader(2),
        lambda data, folder: data.dataset(),
        lambda data, folder: data.write(folder),
        lambda data, folder: data.apply("random_crop", size=4, padding=1),
    ],
)
def test_two_values_for_no_data_are_refused_until_settled_or_dropped(use, tmp_path):
    both = fl.mix([fl.concat([masked(0), masked(255)]).map(dict), masked(0)])
    with pytest.raises(fl.UsageError, match=r"with_meta\(nodata=\{'mask'"):
        use(both, tmp_path / "refused")
    use(both.with_meta(nodata={"mask": 255}), tmp_path / "settled")
    use(both.apply("select", fields="image"), tmp_path / "dropped")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda: masked(0), lambda: masked(255)),
        (lambda: masked(0).apply("normalize"), lambda: masked(0).apply("normalize", mean=3, std=2)),
        (
            lambda: masked(0).with_meta(kinds={"mask": "mask"}),
            lambda: masked(0).with_meta(kinds={"mask": "fixed"}),
        ),
    ],
)
def test_an_append_that_means_something_else_is_refused(first, second, tmp_path):
    first().write(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(fl.ShardError, match="disagree on the (nodata|figures|kinds)"):
        second().write(tmp_path, append=True)
    assert contents(tmp_path) == before


def test_a_later_append_revives_nothing(tmp_path):
    def day(number, unit):
        return fl.source([{"x": number}]).with_meta(unit=unit).write(tmp_path, append=True)

    day(0, "m")
    with pytest.warns(fl.FeedlineWarning, match="other unit"):
        day(1, "ft")
    assert day(2, "m").meta == {}


@pytest.fixture
def regions(tmp_path):
    def region(name, covers):
        shapes = [over_pixels(0, 10 * n, 30, 10 * n + 10) for n in range(len(covers))]
        labels = write_polygons(tmp_path / f"{name}.gpkg", shapes, {"cover": covers})
        image = write(tmp_path / f"{name}.tif", imagery())
        return landcover(
            images=image, masks=labels, attribute="cover", patch=10, columns=["shares"]
        )

    return region("north", ["forest", "water"]), region("south", ["water", "crops", "sand"])


def in_words(data):
    names = {number: name for name, number in data.fields["mask"].classes.items()}
    return [names.get(value) for value in whole(data)["mask"].ravel().tolist()]


def test_masks_and_their_columns_are_renumbered_by_name(regions, tmp_path):
    north, south = regions
    both = fl.concat(regions)
    grown = [each.write(tmp_path / "set", append=True) for each in regions][-1]
    assert in_words(both) == in_words(grown) == in_words(north) + in_words(south)
    assert both.meta["class_to_idx"] == grown.meta["class_to_idx"] == both.fields["mask"].classes
    for sample, shares in zip(both, both.column("shares"), strict=True):
        assert np.allclose(np.bincount(sample["mask"].ravel(), minlength=len(shares)) / 100, shares)
    for data in (both, grown):
        drawn = np.bincount(data.balance("shares", size=400).column("mask").ravel())
        np.testing.assert_allclose(drawn / drawn.sum(), [0, 0.25, 0.25, 0.25, 0.25], atol=0.01)
