"""Resumes of which Lightning does not tell a loader enough. Two ranks are in test_frameworks."""

import warnings

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl
from tests.support import numbered


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch):
        self.trained += batch["id"].tolist()
        return self.layer(batch["id"].float()[:, None]).sum()

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loaders, epochs, saving=None, checkpoint=None, **options):
    """The model, and Feedline's warnings."""
    trainer = Trainer(
        accelerator="cpu", max_epochs=epochs, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=bool(saving), num_sanity_val_steps=0,
        callbacks=[ModelCheckpoint(**saving, filename="{step}", save_top_k=-1)] if saving else [],
        **options,
    )  # fmt: skip
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model := Model(), *loaders, ckpt_path=checkpoint)
    said = [str(each.message) for each in caught]
    return model, [each for each in said if each.startswith("Lightning ")]


def numbers():
    return ({"id": number} for number in range(1000))


@pytest.mark.parametrize(("options", "steps"), [({}, 3), ({"limit_train_batches": 2}, 2)])
def test_a_stream_goes_on_after_the_default_checkpoint(options, steps, tmp_path):
    def loaders():
        return [fl.stream(numbers).loader(2, steps=3) for _ in range(2)]

    whole, said = fit(loaders(), 4, {"dirpath": tmp_path}, **options)
    assert (whole.trained, said) == (list(range(8 * steps)), [])
    rest, said = fit(loaders(), 4, checkpoint=tmp_path / f"step={2 * steps}.ckpt", **options)
    assert rest.trained == whole.trained[4 * steps :]
    assert rest.validated[0] == 0
    assert len(said) == 1
    assert f"reading {2 * steps} batches again" in said[0]


@pytest.mark.parametrize("step", [3, 4])
def test_a_stream_needs_no_such_help_with_a_checkpoint_of_a_step(step, tmp_path):
    stream = fl.stream(numbers)
    fit([stream.loader(2, steps=3)], 2, {"dirpath": tmp_path, "every_n_train_steps": 1})
    rest, said = fit([stream.loader(2, steps=3)], 3, checkpoint=tmp_path / f"step={step}.ckpt")
    assert (rest.trained, said) == (list(range(2 * step, 18)), [])


@pytest.mark.parametrize(("batch_size", "lost"), [(1, 0), (2, 0), (4, 6)])
def test_a_wider_step_in_mid_epoch_says_what_will_be_lost(batch_size, lost, tmp_path):
    fit([numbered(64).loader(2)], 1, {"dirpath": tmp_path, "every_n_train_steps": 12})
    rest, said = fit([numbered(64).loader(batch_size)], 2, checkpoint=tmp_path / "step=12.ckpt")
    assert rest.trained == [*range(24, 64 - lost * batch_size), *range(64)]
    assert [f"skip up to {lost} of the 10 steps" in each for each in said] == [True] * bool(lost)
