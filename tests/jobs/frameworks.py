"""Run under torchrun by test_distributed. Each rank writes what it saw as JSON."""

import json
import os
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

import feedline as fl

FOLDER = Path(sys.argv[1])
DATA = fl.source("arrays", data={"id": np.arange(11)}).shuffle()


def ids(batch):
    return batch["id"][batch["__valid__"]].tolist()


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

    def training_step(self, batch):
        self.trained.append([self.current_epoch, ids(batch)])
        return self.layer(batch["id"].float()[:, None]).sum()

    def validation_step(self, batch):
        self.validated += [] if self.trainer.sanity_checking else ids(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(checkpoint=None, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks), **quiet, **options,
    )  # fmt: skip
    model = Recorder()
    trainer.fit(model, DATA.loader(2), DATA.loader(4), ckpt_path=checkpoint)
    return trainer, model


def with_lightning(name, **options):
    saving = {"dirpath": FOLDER / name, "save_top_k": -1}
    callbacks = [
        ModelCheckpoint(**saving, filename="step-{step}", every_n_train_steps=1),
        ModelCheckpoint(**saving, filename="end-{step}"),
    ]
    trainer, model = fit(None, callbacks, **options)
    model.validated = []
    trainer.validate(model, DATA.loader(4), verbose=False)
    resumes = {
        path.stem: fit(path, **options)[1].trained for path in sorted((FOLDER / name).iterdir())
    }
    return {"unbroken": model.trained, "validated": model.validated, "resumes": resumes}


def with_accelerate():
    def run(checkpoint=None):
        accelerator = Accelerator(cpu=True)
        model, loader = accelerator.prepare(
            torch.nn.Linear(1, 1), DATA.loader(2, device=accelerator.device)
        )
        accelerator.register_for_checkpointing(loader)
        if checkpoint:
            accelerator.load_state(checkpoint)
        trained = []
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                accelerator.backward(model(batch["id"].float()[:, None]).sum())
                trained.append([epoch, ids(batch)])
                if not checkpoint:
                    accelerator.save_state(FOLDER / "accelerate" / f"step={len(trained)}")
        accelerator.wait_for_everyone()
        return trained

    unbroken = run()
    resumes = {path.name: run(path) for path in sorted((FOLDER / "accelerate").iterdir())}
    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(torch.utils.data.DataLoader(DATA.dataset(), 2))
    validated = [
        each for batch in prepared for each in accelerator.gather_for_metrics(batch["id"]).tolist()
    ]
    return {
        "unbroken": unbroken,
        "resumes": resumes,
        "validated": validated * accelerator.is_main_process,
    }


if __name__ == "__main__":
    report = {
        "lightning": with_lightning("whole"),
        "limited": with_lightning("limited", limit_train_batches=2),
    }
    report["accelerate"] = with_accelerate()
    (FOLDER / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    os._exit(0)
