"""Transforms and datasets that draw from global generators keep the promise too."""

import functools
import operator
import random
import threading

import albumentations
import numpy as np
import pytest
import scipy.stats
import torch
from torchvision.transforms import v2

import feedline as fl
from tests.support import assert_same, epoch, numbered, whole
from tests.support.sources import pictures

pytestmark = pytest.mark.filterwarnings("error::feedline.FeedlineWarning")


def draws():
    return [random.random(), np.random.random(), torch.rand((), dtype=torch.float64).item()]


class Noisy(torch.utils.data.Dataset):
    threads = set()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        return {"x": draws(), "label": index % 3 // 2}


def mapped():
    return numbered(12).map(lambda sample: {"x": draws()})


@pytest.mark.parametrize("build", [mapped, lambda: fl.source(Noisy())])
def test_draws_follow_the_position_and_the_callers_own_are_undisturbed(build):
    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draws()
    seed()
    pipeline = build()
    both = pipeline.read(np.arange(24))["x"]
    assert draws() == expected
    assert len(np.unique(both)) == both.size
    assert_same(pipeline.read([23, 4])["x"], both[[23, 4]])
    with pipeline.loader(5, workers=2, processes=True) as loader:
        assert_same(torch.cat([batch["x"] for batch in loader]), both[:12])


def test_a_dataset_never_runs_on_a_thread():
    with pytest.warns(UserWarning, match="processes=True"):
        list(fl.source(Noisy()).loader(2, workers=2))
    assert Noisy.threads == {threading.main_thread()}


def test_a_dataset_can_be_balanced_reseeded_or_left_alone():
    balanced = fl.source(Noisy()).balance(size=40)
    assert sum(epoch(balanced, 0, "label")) == 20
    assert len(np.unique(whole(balanced)["x"])) == 120
    assert fl.source(Noisy(), seed=1)[0]["x"][0] != fl.source(Noisy())[0]["x"][0]
    unseeded = fl.source(Noisy(), seed_globals=False)
    assert unseeded[0]["x"][0] != unseeded[0]["x"][0]
    assert len(fl.source(torch.utils.data.TensorDataset(torch.eye(3)), fields="x").cache()) == 3


def with_torchvision():
    transform = v2.Compose([v2.RandomResizedCrop(8), v2.RandAugment(), v2.ToImage()])
    source = pictures()[0].apply("to_pil")
    return source.map(lambda s: {"image": transform(s["image"])})


def with_albumentations():
    transform = albumentations.Compose(
        [albumentations.RandomCrop(4, 4), albumentations.GaussNoise()]
    )
    source = pictures()[0]
    return source.map(lambda s: transform(image=s["image"].transpose(1, 2, 0)))


@pytest.mark.parametrize("build", [with_torchvision, with_albumentations])
def test_real_transform_libraries(build):
    first = build().read(np.arange(12))["image"]
    assert_same(build().read(np.arange(12)[::-1])["image"], first[::-1])
    assert not np.array_equal(first[:6], first[6:])


def test_unseeded_workers_never_share_draws():
    with fl.source(Noisy(), seed_globals=False).loader(2, workers=2, processes=True) as loader:
        assert len(torch.cat([batch["x"] for batch in loader]).unique()) == 36


def test_workers_never_share_the_draws_of_albumentations():
    noise = albumentations.Compose([albumentations.GaussNoise(p=1)])
    grey = np.full((8, 8, 3), 128, np.uint8)
    with numbered(16).map(lambda s: noise(image=grey)).loader(1, workers=2, processes=True) as each:
        assert len({batch["image"].numpy().tobytes() for batch in each}) == 16


def test_saying_that_it_draws_changes_no_sample():
    def rarely(sample):
        return {"x": draws() if sample["id"] == 9 else [random.random(), 0.0, 0.0]}

    assert_same(whole(numbered(12).map(rarely)), whole(numbered(12).map(rarely, seed_globals=True)))


def test_a_function_that_works_in_place_is_tried_again_on_fresh_input():
    def shift(sample):
        sample["x"] += 1
        return sample | {"noise": random.random()}

    rows = [{"x": np.zeros(2)}] * 4
    assert_same(whole(fl.source(rows).map(shift))["x"], np.ones((4, 2)))
    (batch,) = fl.stream(lambda: iter(rows)).map(shift).loader(4, steps=1)
    assert_same(batch["x"], np.ones((4, 2)))


def test_a_normal_number_that_numpy_held_back_is_a_draw_too():
    pipeline = numbered(4).map(lambda sample: {"x": np.random.normal()})
    np.random.seed(0)
    expected = np.random.normal(size=2)[1]
    np.random.seed(0)
    np.random.normal()
    assert pipeline[0] == pipeline[0] != {"x": expected}
    assert np.random.normal() == expected


def test_a_draw_inside_a_library_is_found_before_threads_start():
    def sampled(sample):
        return {"x": scipy.stats.special_ortho_group(2).rvs()[0, 0]}

    hidden = functools.partial(operator.methodcaller("rvs"), scipy.stats.norm())
    for function in (sampled, lambda sample: {"x": hidden()}):
        found = torch.cat([b["x"] for b in numbered(60).map(function, thread_safe=True).loader(2)])
        assert_same(found, whole(numbered(60).map(function))["x"])


def test_code_that_never_draws_runs_once_and_on_threads():
    threads = []

    def noting(sample):
        threads.append(threading.current_thread())
        return {"x": np.random.default_rng(sample["id"]).random()}

    list(numbered(200).map(noting, thread_safe=True).loader(2, workers=2))
    assert len(threads) == 200
    assert set(threads) != {threading.main_thread()}


def test_predicates_are_seeded():
    redrawn = numbered(40).shuffle().redraw(lambda sample: random.random() < 0.5)
    assert epoch(redrawn) == [redrawn[n]["id"] for n in range(40)] != epoch(numbered(40).shuffle())
    stream = fl.stream(lambda: ({"id": n} for n in range(99))).filter(
        lambda s: torch.rand(()) < 0.5
    )
    first, second = (torch.cat([b["id"] for b in stream.loader(n, steps=12 // n)]) for n in (2, 3))
    assert first.tolist() == second.tolist() != [*range(12)]


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: torch.rand(()).item()])
def test_a_batch_function_that_draws_is_refused_and_never_skipped(draw):
    noisy = numbered(8).map_batch(lambda batch: {"x": batch["id"] + draw()})
    with pytest.raises(fl.UsageError, match="for a whole batch.*keys.*map\\(\\)"):
        list(noisy.loader(4, on_error="skip"))


def test_a_batch_function_may_seed_the_generators_or_build_a_model():
    def seeding(batch, keys):
        return {"x": [torch.manual_seed(int(k)) and torch.rand(()).item() for k in keys]}

    model = functools.cache(lambda: torch.nn.Linear(1, 1).requires_grad_(False))
    embedded = numbered(8).map_batch(lambda b: {"x": model()(torch.ones(len(b["id"]), 1))})
    for pipeline in (numbered(8).map_batch(seeding), embedded):
        assert_same(pipeline.read([5])["x"], whole(pipeline)["x"][5:6])


def test_what_draws_is_not_frozen_by_a_cache():
    with pytest.raises(fl.UsageError, match="would freeze it"):
        mapped().cache()


def test_torchs_samplers_are_seeded_for_each_epoch():
    def build():
        sampler = torch.utils.data.WeightedRandomSampler([1, 2, 3] * 10, 30)
        return numbered(30).reorder(lambda epoch, rng: sampler)

    with build().loader(7, workers=2, processes=True) as loader:
        passes = [torch.cat([batch["id"] for batch in loader]).tolist() for _ in range(2)]
    assert passes[1] == epoch(build(), 1) != passes[0] == epoch(build(), 0)


def test_a_sampler_that_divides_by_rank_is_refused():
    sampler = torch.utils.data.DistributedSampler(range(8), num_replicas=2, rank=0)
    with pytest.raises(fl.UsageError, match="one rank's part"):
        numbered(8).reorder(lambda epoch, rng: sampler)


def test_albumentations_of_one_seed_stay_in_step():
    crops = [
        albumentations.Compose([albumentations.RandomCrop(1, 1)], seed=s) for s in (1, 1, None)
    ]
    plane = np.arange(1600, dtype=np.float32).reshape(40, 40)
    cropped = numbered(9).map(lambda s: {"x": [c(image=plane)["image"][0, 0] for c in crops]})
    for _ in range(2):
        ((first, paired, other),) = (batch["x"].T for batch in cropped.loader(9))
        assert first.tolist() == paired.tolist() != other.tolist()
        assert len(first.unique()) > 1


def forked(sample):
    with torch.random.fork_rng():
        return {"x": torch.rand(())}


@pytest.mark.parametrize("function", [forked, lambda s: {"x": torch.initial_seed() % 2**32}])
def test_code_that_leaves_no_trace_in_a_generator_is_seeded_too(function):
    assert len(set(numbered(4).map(function).read(range(8))["x"])) == 8


def test_code_that_always_draws_runs_once_for_a_sample():
    calls = []
    list(numbered(9).map(lambda s: calls.append(s["id"]) or {"x": draws()}).loader(4))
    assert calls == [*range(9)]
