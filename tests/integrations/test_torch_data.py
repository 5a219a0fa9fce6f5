import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import feedline as fl
from tests.support import epoch, numbered, python, with_noise

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


def pipeline():
    return numbered(10).shuffle().map(with_noise)


def noise(batches):
    return [value for batch in batches for value in batch["noise"].tolist()]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_dataset_under_dataloader(workers):
    dataset = pipeline().dataset()
    loader = DataLoader(dataset, 3, num_workers=workers, persistent_workers=workers > 0)
    for number in (0, 1, 7):
        dataset.set_epoch(number)
        assert noise(loader) == epoch(pipeline(), number, "noise")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_under_stateful_dataloader(workers):
    first, second = (
        StatefulDataLoader(pipeline().dataset(), 3, num_workers=workers) for _ in range(2)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert noise(second) == epoch(pipeline(), 0, "noise")[3:]


def test_a_node_in_a_graph_resumes_from_every_step():
    def graph():
        return nodes.Loader(nodes.Prefetcher(nodes.Mapper(pipeline().node(4), dict), 2))

    loader = graph()
    run = [(noise([batch]), loader.state_dict()) for _ in range(3) for batch in loader]
    values = [value for batch, _ in run for value in batch]
    assert values == pipeline().read(range(30))["noise"].tolist()
    for done, (_, state) in enumerate(run[:5], 1):
        resumed, position = graph(), sum(len(batch) for batch, _ in run[:done])
        resumed.load_state_dict(state)
        assert noise(resumed) + noise(resumed) == values[position : position // 10 * 10 + 20]


def prepared(dataset, processes=1, **options):
    """As the Trainer of transformers does it, on the first of some processes."""
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    plain = DataLoader(dataset, 1, shuffle=True, **options)
    return prepare_data_loader(
        plain, num_processes=processes, process_index=0, use_seedable_sampler=True
    )


def epochs_served(batches):
    epochs = {value: at // 10 for at, value in enumerate(pipeline().read(range(100))["noise"])}
    return {epochs[value] for value in noise(batches)}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]
)
def test_a_dataset_follows_accelerate_and_the_user_has_the_last_word(processes, options):
    from accelerate import skip_first_batches

    loader = prepared(dataset := pipeline().dataset(), processes, **options)
    assert [epochs_served(loader) for _ in range(2)] == [{0}, {1}]
    loader.set_epoch(3)
    assert epochs_served(loader) == {3}
    rest = skip_first_batches(loader, 2)
    rest.set_epoch(5)
    assert epochs_served(rest) == {5}
    dataset.set_epoch(8)
    assert [epochs_served(loader) for _ in range(2)] == [{8}, {9}]


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_epoch_that_is_served_again_is_refused(ranks, monkeypatch, recwarn):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    dataset = pipeline().dataset()
    loader = DataLoader(dataset, 1, sampler=DistributedSampler(dataset, ranks, 0))
    for _ in range(3):
        dataset.set_epoch(4)
        next(iter(loader)), list(loader)
    fixed = DataLoader(numbered(10).map(dict).dataset())
    list(fixed), list(fixed), list(DataLoader(pipeline().dataset()))
    assert not recwarn.list
    with pytest.raises(fl.UsageError, match="serve epoch 4 .* again.*set_epoch"):
        list(loader)


def test_what_loses_nothing_is_served_again():
    class Plain(Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return {"id": index}

    order = torch.Generator().manual_seed(0)
    for given in (lambda data: data, fl.Pipeline.dataset):
        reshuffled = DataLoader(given(numbered(10).shuffle()), 5, shuffle=True, generator=order)
        for loader in (reshuffled, DataLoader(given(fl.source(Plain())), 5)):
            assert [len(list(loader)) for _ in range(3)] == [2] * 3
        in_order = DataLoader(given(numbered(10).shuffle()), 5)
        with pytest.raises(fl.UsageError, match="again"):
            list(in_order), list(in_order)


@pytest.mark.slow
def test_workers_that_live_for_one_pass_notice_it_too():
    script = """if True:
        import torch, feedline as fl
        data = fl.source("gaussian", size=8).shuffle().dataset()
        for number in range(3):
            list(torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"))
    """
    assert "would serve epoch 0 of this pipeline again" in python("-c", script, check=False).stderr


def test_a_bare_pipeline_follows_accelerate_or_serves_one_pass():
    loader = prepared(pipeline())
    assert [epochs_served(loader) for _ in range(2)] == [{0}, {1}]
    plain = DataLoader(pipeline(), 3)
    assert noise(plain) == epoch(pipeline(), 0, "noise")
    for loader in (plain, DataLoader(pipeline(), 3, num_workers=1)):
        with pytest.raises(fl.UsageError, match=r"pipeline.dataset\(\)"):
            list(loader)
