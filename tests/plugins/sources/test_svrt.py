import csv

import numpy as np
import pytest
import webdataset
from scipy import ndimage, stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import feedline as fl
from feedline.core.digest import digest
from feedline.plugins.sources.svrt import problems
from tests.support import assert_same, whole
from tests.support.svrt_judges import EIGHT, JUDGES, pieces_of

pytestmark = pytest.mark.kernels

every_problem = pytest.mark.parametrize("problem", range(1, 24))


def svrt(problem, size, **arguments):
    return fl.source("svrt", problem=problem, size=size, **arguments)


@pytest.mark.slow
@every_problem
def test_labels_can_be_judged_from_the_pixels(problem):
    judge, required = JUDGES[problem]
    batch = whole(svrt(problem, 100 if problem == 21 else 200))
    verdicts = np.array([judge(pieces_of(image[0])) for image in batch["image"]])
    assert (verdicts == batch["label"]).mean() >= required
    assert (verdicts == 1 - batch["label"]).mean() < required


def cue_accuracy(ink, labels):
    count, features = ink.sum(axis=(1, 2)), []
    for profile in (ink.sum(axis=1), ink.sum(axis=2)):
        edges = [(profile > 0).argmax(axis=1), (profile > 0)[:, ::-1].argmax(axis=1)]
        features += [*edges, profile @ np.arange(128) / count]
    model = make_pipeline(StandardScaler(), PolynomialFeatures(2), LogisticRegression(max_iter=999))
    return cross_val_score(model, np.stack([count, *features], axis=1), labels, cv=5).mean()


@pytest.mark.slow
@every_problem
def test_statistics_match_the_originals(problem, shared):
    with open(shared / "specs" / "svrt-statistics.csv") as file:
        originals = [row for row in csv.DictReader(file) if int(row["problem"]) == problem]
    batch = whole(svrt(problem, 2000))
    ink, labels = batch["image"][:, 0] == 0, batch["label"]
    assert (ink | (batch["image"][:, 0] == 255)).all()
    assert ink[:, 1:-1, 1:-1].sum() == ink.sum()
    for original in originals:
        own = ink[labels == int(original["label"])]
        assert own.sum() / len(own) == pytest.approx(float(original["ink_mean"]), rel=0.05)
        counts = {ndimage.label(picture, EIGHT)[1] for picture in own}
        assert counts == {float(original["ink_components_8_mean"])}
    assert cue_accuracy(ink, labels) <= float(originals[0]["simple_cue_accuracy"]) + 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("problem", "share"), [(8, 0.17), (23, 0.28)])
def test_the_rarer_kind_of_label_0(problem, share):
    images = whole(svrt(problem, 1200).where("label", lambda label: label == 0))["image"]
    inside = [pieces[0].inside(pieces[-1]) for pieces in map(pieces_of, images[:, 0])]
    assert np.mean(inside) == pytest.approx(share, abs=0.05)


def test_labels_are_fair_and_known_without_drawing(monkeypatch):
    source = svrt("all", 230_000)
    assert_same(source.column("label")[:500], source.read(np.arange(500))["label"])
    monkeypatch.setattr("feedline.plugins.sources.svrt.source._programs", None)
    chosen = source.where("problem", lambda problem: problem == 7).balance()
    assert len(chosen) == 10_000
    assert stats.binomtest(int(source.column("label").sum()), 230_000).pvalue > 1e-3


def test_a_sample_depends_on_seed_problem_and_turn_alone():
    mixed = svrt([3, 20], 10**12, seed=0).read([7, 0, 7])
    assert mixed["problem"].tolist() == [20, 3, 20]
    assert_same(mixed["image"][2], svrt(20, 4, seed=0)[3]["image"])
    assert not np.array_equal(mixed["image"][2], svrt(20, 4, seed=1)[3]["image"])


def test_known_pictures_never_change():
    assert digest(whole(svrt("all", 230, seed=0))["image"]) == "8a28d271319c1401"


def test_families():
    same_different = svrt("same-different", 1).meta["problems"]
    assert same_different == [1, 5, 7, 15, 16, 19, 20, 21, 22]
    assert sorted(same_different + svrt("spatial", 1).meta["problems"]) == list(range(1, 24))


@pytest.mark.parametrize("problem", [0, 24, [1, 99], [], "same"])
def test_an_unknown_problem_gives_the_range(problem):
    with pytest.raises(fl.UsageError, match="from 1 to 23"):
        svrt(problem, 1)


def test_an_impossible_rule_is_an_error_not_a_hang(monkeypatch):
    def large_inside_tiny(s, label):
        s.place(s.outline(problems.LARGE), inside=s.place(s.outline(problems.TINY)))

    monkeypatch.setitem(problems.PROBLEMS, 24, problems.Problem("spatial", large_inside_tiny, 0))
    with pytest.raises(fl.SampleError, match="no layout meets the rule of problem 24"):
        svrt(24, 1)[0]


@pytest.mark.slow
def test_a_cached_vignette_takes_at_most_257_bytes():
    source = svrt("all", 4600)
    cached = source.cache(budget=257 * 4600)
    assert_same(whole(cached), whole(source))


def test_shards_are_small_and_stock_webdataset_decodes_them(tmp_path):
    source = svrt("all", 460)
    assert_same(whole(source.write(tmp_path)), whole(source))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) / 460 < 3300
    stored = webdataset.WebDataset(str(tmp_path / "shard-000000.tar"), shardshuffle=False).decode()
    assert_same(np.stack([sample["image.npy.gz"] for sample in stored]), whole(source)["image"])
