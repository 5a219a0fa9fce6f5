import numpy as np
import pytest
import rasterio
import torch

import feedline as fl
from feedline.maps import canvas
from tests.support import JOBS, assert_same, contents, python, torchrun, whole
from tests.support.geodata import codes, cut, imagery, landcover, pixels_of, write


@pytest.fixture
def patches(tmp_path):
    files = {"images": write(tmp_path / "a.tif", imagery(2, 600, 700), pixel=10)}
    files["masks"] = write(tmp_path / "b.tif", codes(600, 700), pixel=10)
    return landcover(**files, patch=(100, 300), stride=(70, 90), class_names="chesapeake")


def stitched(patches, path, values, **options):
    with fl.stitch(patches, path, **options) as maps:
        for batch in patches.loader(7, tail="pad"):
            maps.add(batch, values(batch))
    return maps.files


def marked(batch):
    """Different in each patch, and far off in the filler rows."""
    marks = batch["row"] + 2 * batch["col"] + 10**6 * ~batch["__valid__"]
    return batch["image"].float() + marks[:, None, None, None]


@pytest.mark.parametrize("held_bytes", [0, 2**30])
def test_overlaps_are_averaged_on_the_images_grid(patches, held_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(canvas, "_HELD_BYTES", held_bytes)
    sums, counts = np.zeros((2, 600, 700)), np.zeros((600, 700))
    for sample in patches:
        cut(sums, sample)[:] += sample["image"] + sample["row"] + 2.0 * sample["col"]
        cut(counts, sample)[:] += 1
    (file,) = stitched(patches.shuffle(), tmp_path / "out" / "map.tif", marked)
    assert_same(pixels_of(file), (sums / counts).astype(np.float32))
    with rasterio.open(file) as ours, rasterio.open(tmp_path / "a.tif") as theirs:
        assert (ours.crs, ours.transform) == (theirs.crs, theirs.transform)
    assert list(file.parent.iterdir()) == [file]
    (file,) = stitched(patches, file, marked, argmax=True, overwrite=True)
    assert_same(pixels_of(file)[0], sums.argmax(axis=0).astype(np.uint8))
    with rasterio.open(file) as dataset:
        assert (dataset.nodata, dataset.colormap(1)[1]) == (255, (43, 108, 196, 255))


def test_class_numbers_are_not_averaged(patches, tmp_path):
    (file,) = stitched(patches, tmp_path / "labels.tif", lambda batch: batch["mask"])
    assert_same(pixels_of(file), pixels_of(tmp_path / "b.tif"))

    def tops(batch):
        return batch["row"][:, None, None].expand(-1, 100, 300)

    first, second = (
        pixels_of(*stitched(each, tmp_path / f"{n}.tif", tops))
        for n, each in enumerate([patches, patches.shuffle()])
    )
    assert_same(first, second)
    assert first[0, 80:90, 0].tolist() == [0] * 5 + [70] * 5


def test_the_highest_number_is_a_class_or_no_data_as_it_was_said(tmp_path):
    labels = np.where(codes(40, 40) > 2, 255, 1).astype(np.uint8)
    files = {"images": write(tmp_path / "a.tif", imagery(2, 40, 40))}
    files["masks"] = write(tmp_path / "b.tif", labels)
    for name, own, given, hidden in [("found", 0, 0, 0), ("unknown", 255, None, 255)]:
        patches = landcover(**files, patch=20, nodata=own)
        (file,) = stitched(patches, tmp_path / f"{name}.tif", lambda b: b["mask"], nodata=given)
        with rasterio.open(file) as dataset:
            assert_same(dataset.read(masked=True).mask, pixels_of(files["masks"]) == hidden)


def test_several_tiles_fill_a_folder_and_the_rest_is_no_data(tmp_path):
    files = [write(tmp_path / "in" / name, imagery(2)) for name in ("x/a.tif", "y/a.tif", "z.tif")]
    source = landcover(images=files, patch=10).write(tmp_path / "set")
    some = source.where("tile", lambda tile: tile < 2).where("row", lambda row: row < 20)
    with pytest.raises(fl.UsageError, match="3 tiles.*a folder"):
        stitched(some, tmp_path / "map.tif", marked)
    with pytest.raises(fl.UsageError, match="a.tif exists.*overwrite=True"):
        stitched(some, tmp_path / "in", marked)
    maps = stitched(some, tmp_path / "maps", lambda batch: batch["image"].bfloat16())
    assert maps == [tmp_path / "maps" / name for name in ("x/a.tif", "y/a.tif")]
    for ours, theirs in zip(maps, files, strict=False):
        assert_same(pixels_of(ours)[:, :20], pixels_of(theirs)[:, :20].astype(np.float32))
        assert np.isnan(pixels_of(ours)[:, 20:]).all()


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (lambda batch: batch["image"][..., 1:], {}, "7×100×300 or 7×C×100×300"),
        (lambda batch: batch["image"].permute(0, 2, 3, 1), {}, "7×100×300"),
        (lambda batch: batch["image"][:, : 1 + bool(batch["row"][0])] / 2, {}, "2 planes.*after 1"),
        (lambda batch: batch["mask"], {"argmax": True}, "a float score for each class"),
        (lambda batch: batch["mask"], {"nodata": -1}, "uint8, which cannot hold nodata=-1"),
        (lambda batch: (batch["mask"] > 2).byte() * 255, {}, "value 255.*nodata=255"),
        (lambda batch: batch["mask"].long() << 40, {}, "up to 32 bits"),
        (lambda batch: batch.pop("row"), {}, "tile, row and col"),
    ],
)
def test_bad_values_leave_no_map(patches, values, options, message, tmp_path):
    with pytest.raises(fl.UsageError, match=message):
        stitched(patches, tmp_path / "out" / "map.tif", values, **options)
    assert not list((tmp_path / "out").iterdir())


def test_what_would_misplace_or_miss_patches_is_said(patches, tmp_path):
    with pytest.raises(fl.UsageError, match="may have moved their pixels"):
        stitched(patches.map(lambda sample, rng: sample), tmp_path / "mapped.tif", marked)
    for moved in (patches.apply("flip"), patches.take(2).apply("flip").write(tmp_path / "set")):
        with pytest.raises(fl.UsageError, match="no longer lie where"):
            stitched(moved, tmp_path / "flipped.tif", marked)
    with (
        pytest.raises(fl.UsageError, match="only 3 of 54.*partial=True"),
        fl.stitch(patches, tmp_path / "m.tif") as maps,
    ):
        maps.add(patches.read(range(3)), torch.zeros(3, 100, 300))
    assert not (tmp_path / "m.tif").exists()
    with fl.stitch(patches, tmp_path / "m.tif", partial=True) as maps:
        maps.add(patches.read(range(3)), torch.zeros(3, 100, 300))
    with pytest.raises(fl.UsageError, match="after the end of the with block"):
        maps.add(patches.read(range(3)), torch.zeros(3, 100, 300))
    with (
        pytest.raises(fl.UsageError, match="nothing was added"),
        fl.stitch(patches, tmp_path / "n.tif"),
    ):
        pass
    with pytest.raises(fl.UsageError, match="land-cover patches"):
        stitched(fl.source("gaussian"), tmp_path / "o.tif", marked)


@pytest.mark.slow
def test_three_ranks_make_the_map_of_one(tmp_path):
    write(tmp_path / "a.tif", imagery(2, 500, 560))
    torchrun(3, JOBS / "stitch.py", tmp_path)
    for name in ["together.tif", "again.tif"]:
        assert_same(pixels_of(tmp_path / name), pixels_of(tmp_path / "alone.tif"))


ON_A_FULL_DISK = """
import resource, signal, sys, numpy as np, feedline as fl

patches = fl.source("landcover", images="scene.tif", patch=100)
batch = patches.read(np.arange(len(patches)))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
for room in map(int, sys.argv[1:]):
    try:
        with fl.stitch(patches, "map.tif", overwrite=True) as maps:
            maps.add(batch, batch["image"] // 2)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    except fl.FeedlineError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_full_disk_is_an_error_and_leaves_the_earlier_map(tmp_path):
    patches = landcover(images=write(tmp_path / "scene.tif", imagery(1, 300, 300)), patch=100)
    with fl.stitch(patches, tmp_path / "map.tif") as maps:
        maps.add(whole(patches), whole(patches)["image"] // 2)
    before = contents(tmp_path)
    rooms = np.linspace(0, len(before["map.tif"]) - 1, 9).astype(int)
    said = python("-c", ON_A_FULL_DISK, *rooms, cwd=tmp_path).stdout
    assert said.count("as it does on a full disk") == len(rooms)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("processes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_batches_that_another_pipeline_has_moved(patches, processes, tmp_path, silent):
    flipped = patches.apply("flip", p=1).apply("normalize")
    with fl.stitch(patches.apply("band_jitter"), tmp_path / "map.tif") as maps:
        loader = flipped.loader(9, processes=processes, workers=1)
        for batch in (flipped.read([0]), dict(next(iter(loader)))):
            with pytest.raises(fl.UsageError, match="flipped.*'image' in this batch"):
                maps.add(batch, batch["image"])
        loader.set_epoch(0)
        for batch in loader:
            places = {name: batch[name] for name in ("tile", "row", "col")}
            maps.add(places, batch["mask"].flip(-1))
    assert_same(pixels_of(tmp_path / "map.tif"), pixels_of(tmp_path / "b.tif"))


def test_a_patch_counts_once_however_often_it_comes(patches, tmp_path):
    two, values = patches.take(2), np.ones((2, 100, 300))
    with pytest.raises(fl.UsageError, match="only 1 of 2"), fl.stitch(two, tmp_path / "a") as maps:
        maps.add(two.read([0, 0]), values)
    with fl.stitch(fl.concat([two, two]), tmp_path / "b") as maps:
        maps.add(two.read([0, 1]), values)
    assert (pixels_of(*maps.files)[0, :100, :390] == 1).all()
