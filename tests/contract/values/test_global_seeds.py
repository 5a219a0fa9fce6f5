"""Transforms and datasets that draw from global generators keep the promise too."""

import random
import threading

import albumentations
import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import feedline as fl
from tests.support import assert_same, epoch, numbered, whole
from tests.support.sources import pictures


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
    return numbered(12).map(lambda sample: {"x": draws()}, seed_globals=True)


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
    return source.map(lambda s: {"image": transform(s["image"])}, seed_globals=True)


def with_albumentations():
    transform = albumentations.Compose(
        [albumentations.RandomCrop(4, 4), albumentations.GaussNoise()]
    )
    source = pictures()[0]
    return source.map(lambda s: transform(image=s["image"].transpose(1, 2, 0)), seed_globals=True)


@pytest.mark.parametrize("build", [with_torchvision, with_albumentations])
def test_real_transform_libraries(build):
    first = build().read(np.arange(12))["image"]
    assert_same(build().read(np.arange(12)[::-1])["image"], first[::-1])
    assert not np.array_equal(first[:6], first[6:])


def test_workers_never_share_draws_and_unseeded_ones_are_warned_of():
    unseeded = numbered(16).map(lambda sample: {"x": draws()})
    with (
        pytest.warns(UserWarning, match="seed_globals=True"),
        unseeded.loader(2, workers=2, processes=True) as loader,
    ):
        assert len(torch.cat([batch["x"] for batch in loader]).unique()) == 48


@pytest.mark.filterwarnings("error:.*global generator")
def test_seeded_draws_in_workers_are_not_warned_of():
    with mapped().loader(2, workers=2, processes=True) as loader:
        assert len(list(loader)) == 6


def test_workers_never_share_the_draws_of_albumentations():
    noise = albumentations.Compose([albumentations.GaussNoise(p=1)])
    grey = np.full((8, 8, 3), 128, np.uint8)
    with numbered(16).map(lambda s: noise(image=grey)).loader(1, workers=2, processes=True) as each:
        assert len({batch["image"].numpy().tobytes() for batch in each}) == 16
