import re

import numpy as np
import pytest
import rasterio
import torch

import feedline as fl
from tests.support import JOBS, ROOT, feedline, python, torchrun
from tests.support.geodata import landcover, pixels_in, zion_as_delivered

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("silent")]

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _fewer_page_faults(monkeypatch):
    """glibc would give each step's tensors back to the system, for a fifth of a training's time."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**30))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", str(2**30))


def test_photos_to_shards_to_two_ranks_and_a_resume_on_one(data, tmp_path):
    shards, script = tmp_path / "shards", EXAMPLES / "train_ddp.py"
    feedline("write", "image_folder", shards, f"path={data / 'imagefolder'}")
    options = ["--batch-size=12", "--checkpoint", tmp_path / "run.pt"]
    first = torchrun(2, script, shards, "--epochs=2", *options).stdout
    assert re.findall(r"steps by rank (\[.*?\])", first) == ["[6, 6]"] * 2
    for counts in re.findall(r"samples by class \[(.*?)\]", first):
        assert sorted(map(int, counts.split(","))) == [6] * 6 + [7] * 4
    assert "on 16 held-out samples" in first

    second = torchrun(1, script, shards, "--epochs=3", *options).stdout
    assert re.findall(r"Epoch (\d): steps by rank (\[.*?\])", second) == [("2", "[6]")]


def test_the_demo_learns(tmp_path):
    printed = python(EXAMPLES / "demo.py", cwd=tmp_path).stdout
    assert float(re.search(r"Accuracy: ([\d.]+)%", printed)[1]) > 90
    assert (tmp_path / "out" / "demo" / "sheet.png").read_bytes().startswith(b"\x89PNG")


def test_the_svrt_network_learns():
    printed = python(EXAMPLES / "train_svrt.py", "--size=6000").stdout
    assert float(re.search(r"Accuracy: ([\d.]+)%", printed)[1]) > 90


def test_the_classifier_evaluates_exactly_on_any_number_of_ranks(data, tmp_path):
    for number, file in enumerate(sorted((data / "imagefolder").glob("*/*.jpg"))):
        split = (
            "valid" if number % 8 == 0 else "test" if number % 8 == 1 and number > 8 else "train"
        )
        link = tmp_path / "photos" / split / file.parent.name / file.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    command = [EXAMPLES / "classify_folders.py", tmp_path / "photos", tmp_path / "model.pt"]
    trained = torchrun(2, *command, "--epochs=2").stdout.splitlines()
    again = torchrun(1, *command, "--epochs=2").stdout.splitlines()
    assert "of 9 right" in trained[-1]
    assert again == trained[-1:]
    assert torch.load(tmp_path / "model.pt")["class_to_idx"]["hat"] == 1


def test_two_implementations_agree_on_a_replayed_batch():
    assert "agree" in python(EXAMPLES / "compare_models.py").stdout


def test_segmentation_beats_the_majority_class_on_held_out_tiles(data, tmp_path):
    tiles = data / "landcover" / "naip_1m"
    printed = torchrun(2, EXAMPLES / "train_landcover.py", tiles, tmp_path).stdout
    runs = [[*map(float, re.findall(r"\d+\.\d+", line))] for line in printed.splitlines()[1:]]
    (found, _, ours, majority), (balanced, _, _, _) = runs
    assert found < 2 < 10 < balanced
    assert ours > majority + 5


def test_band_files_and_polygons_become_a_map_on_two_ranks(data, tmp_path):
    zion_as_delivered(data, tmp_path)
    files = tmp_path / "scene", tmp_path / "labels.gpkg"
    torchrun(2, EXAMPLES / "map_landcover.py", *files, "cover", tmp_path, "--size=1600")
    scene = {"images": [[files[0]]], "masks": files[1], "attribute": "cover"}
    patches = landcover(**scene, patch=32, stride=16, block=128)
    valid = patches.split({"train": 0.75, "valid": 0.25})["valid"]
    trained_on, held_out = (pixels_in(p, (512, 512)) for p in (fl.open(tmp_path / "shards"), valid))
    assert (held_out.mean(), (trained_on & held_out).any()) == (0.25, False)
    with (
        rasterio.open(tmp_path / "map.tif") as ours,
        rasterio.open(files[0] / "zion_B2.tif") as band,
    ):
        assert (ours.crs, ours.transform, ours.shape) == (band.crs, band.transform, band.shape)
        predicted = ours.read(1)
    assert predicted.max() <= 4
    labels = landcover(**scene, patch=512)[0]["mask"]
    recalls = [(predicted[held_out & (labels == v)] == v).mean() for v in (3, 4)]
    assert min(recalls) > 0.5


def test_the_language_model_gains_from_a_new_table_and_scores_every_token(data):
    texts = [data / "text" / "wikitext-2" / name for name in ("test.txt", "valid.txt")]
    printed = torchrun(2, EXAMPLES / "train_lightrnn.py", *texts, "--epochs=1").stdout
    first, second = map(int, re.findall(r"perplexity (\d+) on 216,346 held-out", printed))
    assert second < first < int(re.search(r"Unigram: (\d+)", printed)[1])


def test_reallocation_finds_a_planted_table_and_never_a_dearer_one(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from word_table import cells_of, reallocated

    torch.manual_seed(0)
    old, planted = ((torch.randperm(49) - 4).clamp(min=-1).view(7, 7) for _ in range(2))
    costs = torch.ones(45, 2, 7).scatter(2, cells_of(planted)[..., None], 0)
    assert reallocated(old, costs).equal(planted)
    costs = torch.rand(45, 2, 7)
    new = reallocated(old, costs)
    assert sorted(new[new >= 0].tolist()) == list(range(45))
    before, after = (costs.gather(2, cells_of(each)[..., None]).sum() for each in (old, new))
    assert after < before


def test_questions_go_through_a_tokenizer_and_shards_to_packed_batches(data, tmp_path):
    table = data / "tabular" / "gsm8k_test.jsonl"
    printed = torchrun(2, EXAMPLES / "train_packed.py", table, tmp_path, "--epochs=1").stdout
    documents = fl.open(tmp_path).column("input_ids")
    assert len(documents) == 1319
    assert f"{sum(map(len, documents)):,} tokens" in printed
    assert float(re.search(r"([\d.]+)% full", printed)[1]) > 97
    assert float(re.search(r"loss (\d+\.\d+)", printed)[1]) < np.log(2000) - 1


def test_the_whole_recipe_survives_a_kill_and_another_number_of_ranks(data, tmp_path):
    fl.source("image_folder", path=data / "imagefolder").write(shards := tmp_path / "shards")
    script, options = EXAMPLES / "train_recipe.py", ["--steps=8", "--side=32"]
    broken, unbroken = tmp_path / "broken.pt", tmp_path / "unbroken.pt"
    torchrun(2, script, shards, unbroken, *options)
    killer = JOBS / "killed.py"
    assert torchrun(2, killer, script, shards, broken, *options, check=False).returncode
    assert torchrun(1, script, shards, broken, *options).stdout.count("Loss") == 5
    ours, theirs = (torch.load(each)["network"] for each in (broken, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


def test_a_detector_learns_from_coco_annotations(data, tmp_path):
    annotations = data / "coco" / "boxes" / "combined_coco.json"
    printed = python(EXAMPLES / "detect_coco.py", annotations, tmp_path, "--steps=8").stdout
    boxes, losses = np.array(re.findall(r"(\d+) boxes, loss ([\d.]+)", printed), float).T
    assert 0 < boxes.sum() < 8 * 12
    assert losses[-3:].mean() < losses[0]


def test_the_gpu_benchmark_runs_anywhere(tmp_path):
    printed = python("-m", "benchmarks", "gpu", "--rounds=1", "--disk", tmp_path, cwd=ROOT).stdout
    assert len(re.findall(r"× \| \d+\.\d% \|", printed)) == 4
