"""Help where people look: suggestions, reprs and previews."""

import numpy as np
import pytest
from PIL import Image

import feedline as fl
from feedline.core.errors import near_miss
from tests.support import feedline, numbered

NAMES = ["svrt", "table", "label", "random_crop", "random_resized_crop", "flip", "x", "p"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("RandomResizedCrop", "random_resized_crop"),
        ("random-crop", "random_crop"),
        ("randon_corp", "random_crop"),
        ("labels", "label"),
        ("flop", "flip"),
        ("X", "x"),
        ("csv", None),
        ("random_erasing", None),
        ("random_zoom_out", None),
        ("y", None),
        ("fill", None),
    ],
)
def test_only_near_misses_are_suggested(typed, meant):
    assert near_miss(typed, NAMES) == meant


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda _: fl.source("csv"), "Use 'table'"),
        (lambda _: fl.source("WebDataset"), "Use 'shards'"),
        (lambda _: fl.source("image_folder", root="photos"), "Use path="),
        (lambda _: fl.source("gaussian", num_classes=3), "Use classes="),
        (lambda data: data.apply("random_erasing"), "Use 'erase'"),
        (lambda data: data.apply("RandomHorizontalFlip"), "Use 'flip'"),
        (lambda data: data.apply("ToTensor"), "'cast', dtype='float32', scale=1/255"),
        (lambda data: data.apply("shuffle"), r"Call \.shuffle\("),
    ],
)
def test_other_libraries_names_lead_to_ours(mistake, advice):
    with pytest.raises(fl.UsageError, match=advice) as raised:
        mistake(numbered(4))
    assert "Did you mean" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("batched", "Use loader"), ("flip", r"Use apply\('flip'\)"), ("zzz", "attribute 'zzz'$")],
)
def test_a_missing_method_says_what_to_use(name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(numbered(4), name)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda data: data.loader(2, num_workers=2, drop_last=True), "workers=.*tail='drop'"),
        (lambda data: fl.stream(list(data)).loader(2, steps=1, shuffle=True), "Call shuffle"),
        (lambda data: data.apply("resize", 64), "Give the others by name"),
    ],
)
def test_arguments_of_a_dataloader_lead_to_ours(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake(numbered(4))


def test_a_folder_is_not_taken_for_a_misspelled_source(tmp_path):
    with pytest.raises(fl.UsageError, match="That is a folder. Give it as path="):
        fl.source(str(tmp_path))


def test_a_repr_names_the_fields_that_are_delivered():
    data = fl.source("gaussian", size=5).apply("rename", x="features")
    assert repr(data).startswith("<Pipeline of 5 samples (features, label): source(")


def test_a_pipeline_that_fails_still_prints():
    assert repr(numbered(5).map(lambda sample: 1 / 0)).startswith("<Pipeline of 5 samples: source(")


def test_printing_a_remote_source_reads_nothing():
    class Remote:
        feedline_store = fl.BlockStore([10], capacity=100, is_remote=True)
        reads = []

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.reads.append(index)
            return {"x": index}

    data = fl.source(Remote())
    Remote.reads.clear()
    assert (repr(data), Remote.reads) == ("<Pipeline of 3 samples: source('Remote')>", [])


def test_preview_gives_the_sheet_of_the_command(tmp_path):
    feedline("preview", "gaussian", "as_image=true", "-n6", "--bands=2", "-o", tmp_path / "a.png")
    sheet = fl.preview(fl.source("gaussian", as_image=True), 6, bands=[2])
    assert np.array_equal(sheet, Image.open(tmp_path / "a.png"))
    assert sheet._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {"a": 1}}, "pipeline or a stream, not a dict"),
        ({"count": 0}, "count of preview"),
        ({"bands": [0, 1]}, "one number or three"),
        ({"bands": [7]}, "have 3 bands"),
    ],
)
def test_preview_refuses(arguments, message):
    with pytest.raises(fl.UsageError, match=message):
        fl.preview(**{"data": fl.source("gaussian", as_image=True)} | arguments)


def test_a_mask_that_was_not_packed_says_so():
    documents = fl.source("arrays", data={"input_ids": [[1, 2], [3]], "m": [0, 1]})
    with pytest.raises(fl.SampleError, match=r"pack\(\['input_ids', 'm'\], length\)"):
        documents.pack("input_ids", 4).apply("causal_labels", mask="m")[0]


def test_preview_goes_by_what_is_known_of_the_fields():
    def row_of_pictures(data):
        return np.asarray(fl.preview(data, 1))[-170:-35]

    image = np.random.default_rng(0).integers(0, 255, (1, 3, 8, 8), np.uint8)
    mask = np.arange(64).reshape(1, 8, 8) % 3
    usual = fl.source("arrays", data={"mask": mask, "image": image})
    declared = fl.source("arrays", data={"gt": mask, "photo": image})
    for data in (
        usual.apply("rename", image="pixel_values"),
        declared.with_meta(kinds={"gt": "mask"}),
    ):
        assert np.array_equal(row_of_pictures(data), row_of_pictures(usual))
