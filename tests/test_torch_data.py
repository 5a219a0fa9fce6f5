import pytest
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import epoch, numbered, with_noise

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
