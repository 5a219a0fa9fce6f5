"""Built-ins and strangers come through one door."""

import collections
import inspect
import re

import numpy as np
import pytest

import feedline as fl
from feedline.contract.registry import registry
from feedline.contract.traits import CodecTraits, SourceTraits, StageTraits
from feedline.pipelines.plan import tree
from feedline.pipelines.plan.profiling import stage_seconds
from feedline.plugins import builtin
from feedline.plugins.codecs import images
from feedline.plugins.sources import picture_fields
from feedline.plugins.stages.geometry import crop_kernels
from feedline.shards.reading import gather
from feedline.shards.reading.store import ShardStore
from tests.stored import pinned
from tests.support import ROOT, numbered, whole
from tests.support.plugins import claiming


def documented(section):
    """The names in the first column of that section's tables in the plugin guide's two pages."""
    pages = ((ROOT / "docs" / name).read_text() for name in ("plugins.md", "fast-paths.md"))
    text = "".join(page.split(f"\n## {section}\n")[1].split("\n## ")[0] for page in pages)
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"(?:^|, )`(\w+)", cell)}


@pytest.mark.parametrize(
    ("section", "traits"),
    [("Sources", SourceTraits), ("Stages", StageTraits), ("Codecs", CodecTraits)],
)
def test_the_guide_lists_every_trait_and_no_other(section, traits):
    assert traits.members().keys() <= documented(section)
    assert {name for name in documented(section) if "feedline_" in name} <= traits.members().keys()


def proxied(factory, members, special):
    def make(**arguments):
        inner = factory(**arguments)

        def forward(self, name):
            if name not in members:
                raise AttributeError(name)
            return getattr(inner, name)

        methods = {name: staticmethod(getattr(inner, name)) for name in special}
        return type("Proxy", (), {"__getattr__": forward, **methods})()

    make.__signature__ = inspect.signature(factory)
    return make


@pytest.fixture
def as_strangers(plugin):
    """Swaps each built-in for a proxy that forwards only what the guide documents."""
    swapped = []

    def swap():
        def table(hook, members, special=()):
            return {name: proxied(each, members, special) for name, each in hook().items()}

        fl.unregister(builtin)
        proxies = plugin(
            table(builtin.feedline_sources, documented("Sources"), ["__len__"]),
            table(builtin.feedline_stages, documented("Stages"), ["__call__"]),
            table(builtin.feedline_codecs, documented("Codecs"), ["encode", "decode"]),
        )
        swapped.append(proxies)

    yield swap
    for proxies in swapped:
        fl.unregister(proxies)
        registry().add(builtin, "feedline")


@pytest.mark.slow
def test_proxies_give_the_same_values(as_strangers, data, tmp_path):
    def results(root):
        found = {name: pinned.spelled(whole(build())) for name, build in pinned.RESAMPLED.items()}
        for name, build in pinned.PIPELINES.items():
            (root / name).mkdir(parents=True)
            found[name] = pinned.record_pipeline(build(root / name))
        for name, build in pinned.ON_REAL_FILES.items():
            found[name] = pinned.record_pipeline(build(data))
        for name, write in pinned.WRITES.items():
            (folder := root / f"write {name}").mkdir()
            write(folder)
            found[folder.name] = pinned.record_set(folder) | {"index": 0}
        # A state hides the text that was given to a stranger's source.
        for record in found.values():
            if "state" in record:
                record["state"] = record["state"] | {"fingerprint": None}
        return found

    expected = results(tmp_path / "ours")
    as_strangers()
    assert type(numbered(1)._node.adapter.source).__name__ == "Proxy"
    assert results(tmp_path / "theirs") == expected


def paths_taken(data, folder, calls):
    """What each of some jobs calls, and what the engine has planned for it."""
    taken = {}

    def note(job, result=None):
        taken[job] = result, dict(calls)
        calls.clear()

    photos = fl.source("image_folder", path=data / "imagefolder").take(20)
    shards = photos.apply("rename", label="y").write(folder / "photos", 8)
    note("files into shards", (folder / "photos" / "shard-000000.tar").read_bytes())
    note("select and balance", whole(shards.balance("y").apply("select", fields="y"))["y"].tolist())
    note("copy", len(shards.shuffle().write(folder / "copy")))
    note("decoding fused", whole(shards.apply("resize", size=(8, 8)))["image"].tobytes())
    large = numbered(20, image=np.zeros((20, 1024, 1024), np.uint8)).write(folder / "large")
    calls.clear()
    note("slices", len(whole(large.repeat(2).apply("resize", size=(8, 8)))))

    arrays = pinned.table().apply("select", fields=["image", "label"]).write(folder / "arrays", 16)
    fused = arrays.shuffle().apply("random_crop", size=8, padding=1).apply("flip")
    fused = fused.apply("normalize", mean=1, std=2)
    note("one pass", len(whole(fused)))
    taken["merged steps"] = (
        tree.code_of(fused._node).row_wise,
        tree.code_of(fused._node).thread_safe,
    )
    taken["profile"] = [name for name, _ in stage_seconds(fused._node, 2, 0)]
    calls.clear()
    note("look-ahead", len(next(iter(arrays.loader(60, workers=0)))))

    every_offset = fl.source("landcover", path=data / "landcover" / "naip_1m", patch=64, stride=1)
    taken["split"] = type(every_offset.split({"a": 0.5, "b": 0.5})["a"]._node.parent).__name__
    fl.source("svrt", size=2).apply("flip").write(folder / "svrt")
    taken["codec"] = b".npy.gz" in (folder / "svrt" / "shard-000000.tar").read_bytes()
    return taken


def test_proxies_take_the_same_fast_paths(as_strangers, data, tmp_path, monkeypatch):
    calls = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.update([name]) or original(*a))

    for owner, name in [
        (crop_kernels, "move"),
        (crop_kernels, "scale"),
        (gather, "locate_and_gather"),
        (images, "decode_image"),
        (picture_fields, "decode_image"),
        (ShardStore, "missing"),
    ]:
        count(owner, name)
    monkeypatch.setattr("feedline.shards.writing.planning._CHUNK_SECONDS", 1000)
    monkeypatch.setattr("feedline.pipelines.plan.reading.default_threads", lambda: 0)
    ours = paths_taken(data, tmp_path / "ours", calls)
    calls.clear()
    as_strangers()
    assert paths_taken(data, tmp_path / "theirs", calls) == ours
    assert "decode_image" not in ours["select and balance"][1] | ours["copy"][1]
    assert "decode_image" not in ours["decoding fused"][1]
    assert (ours["one pass"][1]["move"], "scale" in ours["one pass"][1]) == (1, False)
    assert ours["slices"][1]["locate_and_gather"] > 3
    assert ours["look-ahead"][1]["missing"] == 1
    assert (ours["merged steps"], ours["split"], ours["codec"]) == ((True, True), "Runs", True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stage_gets_one_batch_at_a_time_unless_it_says_otherwise(plugin, workers):
    def rows_seen(**traits):
        seen = set()
        stage = claiming(lambda batch, keys: seen.add(len(keys)) or batch, **traits)
        registered = plugin(stages={"look": lambda: stage})
        list(numbered(4000).apply("look").loader(4, workers=workers))
        fl.unregister(registered)
        return seen

    assert rows_seen(thread_safe=True) == {4}
    assert max(rows_seen(thread_safe=True, feedline_row_wise=True)) > 4


def bump_label(values):
    values["label"] += 1
    return values


def bump_inside(values):
    np.asarray(values["x"])[...] += 1
    return values


def bump_nested(values):
    targets = values["target"]
    (targets[0] if isinstance(targets, list) else targets)["boxes"] += 1
    return values


@pytest.mark.parametrize("method", ["map", "map_batch"])
@pytest.mark.parametrize("edit", [bump_label, bump_inside, bump_nested])
def test_an_edit_in_place_does_not_escape_the_check_of_writes(edit, method):
    source = numbered(4, x=np.ones((4, 2)), target=[{"boxes": np.ones(2)}] * 4)
    for data in (source, fl.stream(list(source))):
        with pytest.raises(fl.SampleError, match="changed the field '(label|x|target)'"):
            list(getattr(data, method)(edit, writes="id"))


def test_a_stage_that_needs_more_than_it_declares(plugin):
    stage = claiming(lambda batch, keys: {"x": batch["label"]}, feedline_reads="id", writes="x")
    plugin(stages={"sly": lambda: stage})
    with pytest.raises(fl.SampleError, match=r"reads only \[id\].*KeyError: 'label'"):
        whole(numbered(2).apply("sly"))


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"feedline_rowwise": True}, "Did you mean 'feedline_row_wise'"),
        ({"feedline_pure": "yes"}, "feedline_pure of stage 'odd' must be True or False"),
        ({"feedline_reads": 3}, "a name, or a list of names"),
    ],
)
def test_a_mistaken_trait_is_refused(plugin, traits, message):
    plugin(stages={"odd": lambda: claiming(lambda batch, keys: batch, **traits)})
    with pytest.raises(fl.PluginError, match=message):
        numbered(2).apply("odd")


def test_a_datasets_own_attributes_are_not_traits():
    class Own(list):
        origins = store = folders = columns = leaves_encoded = size_remedy = "of its own"

    assert SourceTraits.of(Own(), "Own") == SourceTraits()


def test_a_strangers_store_is_told_what_is_coming_and_its_origins_hold_in_a_split():
    fetched = []

    class Store(fl.BlockStore):
        def missing(self, blocks, all_fit):
            fetched.extend(blocks)
            return []

        def fetch(self, block, stopping):
            raise AssertionError

    class Scenes(list):
        blocks = [10] * 4
        feedline_store = Store([100] * 4, capacity=10_000)

        def feedline_origins(self, indices):
            return indices // 10

    source = fl.source(Scenes({"id": number} for number in range(40)))
    next(iter(source.loader(5)))
    assert fetched[:4] == [0, 1, 2, 3]
    assert len({sample["id"] // 10 for sample in source.split({"a": 0.5, "b": 0.5})["a"]}) == 2


@pytest.mark.parametrize("change", ["".join, dict.fromkeys])
def test_a_list_that_becomes_text_or_a_dict_is_an_undeclared_write(change):
    data = fl.source([{"x": 0, "letters": ["a", "b"]}])
    with pytest.raises(fl.FeedlineError, match="letters"):
        data.map(lambda sample: {**sample, "letters": change(sample["letters"])}, writes="x")[0]
