"""Resumes of which Lightning does not tell a loader enough. Two ranks are in test_frameworks."""

import warnings
from types import SimpleNamespace

import lightning
import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DeepSpeedStrategy

import feedline as fl
from tests.support import epoch, numbered, python


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch):
        batch = batch.get("short", batch)
        self.trained += batch["id"].tolist()
        return self.layer(batch["id"].float()[:, None]).sum()

    def validation_step(self, batch):
        self.validated += batch["id"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loaders, epochs, saving=None, checkpoint=None, kind=Model, **options):
    """The model, and Feedline's warnings."""
    trainer = Trainer(
        accelerator="cpu", max_epochs=epochs, logger=False, enable_progress_bar=False,
        enable_model_summary=False, enable_checkpointing=bool(saving), num_sanity_val_steps=0,
        callbacks=[ModelCheckpoint(**saving, filename="{step}", save_top_k=-1)] if saving else [],
        **options,
    )  # fmt: skip
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model := kind(), *loaders, ckpt_path=checkpoint)
    return model, [each for each in caught if each.category is fl.FeedlineWarning]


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
    assert said == []


@pytest.mark.parametrize("step", [3, 4])
def test_a_stream_needs_no_such_help_with_a_checkpoint_of_a_step(step, tmp_path):
    stream = fl.stream(numbers)
    fit([stream.loader(2, steps=3)], 2, {"dirpath": tmp_path, "every_n_train_steps": 1})
    rest, said = fit([stream.loader(2, steps=3)], 3, checkpoint=tmp_path / f"step={step}.ckpt")
    assert (rest.trained, said) == (list(range(2 * step, 18)), [])


class Scheduling(Model):
    """Asking this makes Lightning set up its loaders before it has their states."""

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


@pytest.mark.parametrize("kind", [Model, Scheduling])
@pytest.mark.parametrize("batch_size", [1, 2, 5, 64])
def test_another_width_in_mid_epoch_loses_no_sample_and_no_validation(batch_size, kind, tmp_path):
    fit([numbered(64).loader(2)], 1, {"dirpath": tmp_path, "every_n_train_steps": 12})
    loaders = [numbered(64).loader(batch_size), numbered(2).loader(2)]
    rest, said = fit(loaders, 2, checkpoint=tmp_path / "step=12.ckpt", kind=kind)
    assert (rest.trained, rest.validated, said) == ([*range(24, 64), *range(64)], [0, 1] * 2, [])


def test_another_pipeline_may_follow_the_end_of_an_epoch(tmp_path):
    fit([numbered(4).loader(2)], 1, {"dirpath": tmp_path})
    rest, _ = fit([numbered(6).loader(2)], 2, checkpoint=tmp_path / "step=2.ckpt")
    assert rest.trained == [*range(6)]


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 1}])
def test_the_shorter_of_two_loaders_is_never_replayed(saving, tmp_path):
    def loaders():
        return [{"short": short.loader(4), "long": numbered(10).loader(2)}]

    short = numbered(8).shuffle()
    whole, _ = fit(loaders(), 3, {"dirpath": tmp_path, **saving})
    assert whole.trained == [n for e in range(9) for n in epoch(short, e)[: 4 if e % 3 == 2 else 8]]
    for step in (5, 6, 7, 9) if saving else (5,):
        rest, _ = fit(loaders(), 3, checkpoint=tmp_path / f"step={step}.ckpt")
        assert rest.trained == whole.trained[4 * step :]


@pytest.mark.parametrize("batches", [1, 2])
def test_overfitting_holds_its_batches(batches):
    model, _ = fit([numbered(40).shuffle().loader(4)], 3, overfit_batches=batches)
    assert model.trained == model.trained[: 4 * batches] * 3


def test_a_version_that_miscounts_is_refused(tmp_path, monkeypatch):
    fit([numbered(8).loader(2)], 1, {"dirpath": tmp_path, "every_n_train_steps": 2})
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.raises(fl.CheckpointError, match="2.5 or later"):
        fit([numbered(8).loader(2)], 2, checkpoint=tmp_path / "step=2.ckpt")
    assert len(fit([numbered(8).loader(2)], 2, checkpoint=tmp_path / "step=4.ckpt")[0].trained) == 8


def test_deepspeed_finds_the_batch_size():
    """The strategy itself needs a GPU, so only this step of its set-up is run."""
    model = Model()
    model.trainer = Trainer(accelerator="cpu", logger=False)
    model.trainer.fit_loop._data_source.instance = numbered(8).loader(4)
    assert DeepSpeedStrategy._auto_select_batch_size(SimpleNamespace(lightning_module=model)) == 4


def test_a_validation_that_counts_filler_is_told():
    loaders = [numbered(2).loader(2), numbered(3).loader(1, rank=1, world_size=2)]
    assert ["counted those twice" in str(each.message) for each in fit(loaders, 1)[1]] == [True]


@pytest.mark.slow
def test_the_first_loader_may_be_made_within_the_call_that_takes_it():
    script = """if True:
        import accelerate, feedline as fl
        accelerator = accelerate.Accelerator(cpu=True)
        for _ in accelerator.prepare(fl.source("gaussian", size=4).loader(2)):
            print(accelerator.gradient_state.end_of_dataloader)
    """
    assert python("-c", script).stdout.split() == ["False", "True"]
