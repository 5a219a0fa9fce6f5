import pytest
import torch
from torch import nn

import feedline as fl
from tests.support import assert_same, contents, whole


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.BatchNorm2d(4), nn.Dropout()
    return nn.Sequential(nn.Sequential(*layers), nn.Flatten(), nn.Linear(144, 5))


def images(size=300):
    return fl.source("gaussian", size=size, shape=(3, 8, 8)).apply("rename", x="image")


def test_features_are_stored_in_order_beside_the_labels_and_a_write_continues(tmp_path):
    model = network()
    pipeline = images().map_batch(fl.features(model, ["0.0", ""], batch_size=50))
    stored = whole(pipeline.write(tmp_path, 200))
    assert model.training
    inputs = torch.from_numpy(whole(images())["image"])
    with torch.no_grad():
        torch.testing.assert_close(torch.from_numpy(stored["0_0"]), model[0][0](inputs))
        torch.testing.assert_close(torch.from_numpy(stored["output"]), model.eval()(inputs))
    assert_same(stored["label"], images().column("label"))

    before = contents(tmp_path)
    for name in ("index.json", "shard-000001.tar"):
        (tmp_path / name).unlink()
    pipeline.write(tmp_path, 200)
    assert contents(tmp_path) == before
    model[2].bias.data += 1
    with pytest.raises(fl.ShardError, match="'output' of sample 0 differs"):
        pipeline.write(tmp_path, 200)


def test_an_unknown_layer():
    with pytest.raises(fl.UsageError, match=r"unknown layer 'fc'.*0\.0"):
        fl.features(network(), "fc")


def test_average_views():
    (batch,) = images(4).apply("multiview", size=8).loader(4)
    model, plain = network().eval(), torch.from_numpy(whole(images(4))["image"])
    expected = (model(plain) + model(plain.flip(-1))) / 2
    torch.testing.assert_close(fl.average_views(model, batch["image"]), expected)
