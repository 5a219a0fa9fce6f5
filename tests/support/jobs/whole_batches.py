"""Run by test_frameworks on two processes: parts, views and batches by budget under the trainers.

Each rank writes the batches that counted in each run to ``FOLDER/RANK.json``.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

import feedline as fl

EPOCHS = 2


def data(order=lambda rows: rows.shuffle()):
    def noisy(view):
        return view.map(lambda s, rng: s | {"noise": rng.integers(10**6)}, writes="noise")

    def part(row, number):
        return {"id": 2 * row["id"] + number, "label": 0, "length": row["id"] % 5 + 1}

    rows = fl.source("arrays", data={"id": np.arange(10)}).expand(2, part)
    return order(rows).batch("length", budget=12).views({"a": noisy})


def rows_of(batch):
    return torch.stack([batch["id"], batch["a_noise"]], 1).tolist()


def with_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(data().loader())
    passes = (batch for _ in range(EPOCHS) for batch in loader)
    return [row for b in passes for row in accelerator.gather_for_metrics(rows_of(b))]


def with_lightning(pipeline):
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def training_step(self, batch):
            trained.append(rows_of(batch) if batch["__valid__"].all() else [])
            return self.layer(batch["id"].float()[:, None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model, trained = Model(), []
    model.layer = torch.nn.Linear(1, 1)
    Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    ).fit(model, pipeline.loader())  # fmt: skip
    return trained


def with_trainer(folder):
    from transformers import TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, id, a_noise, labels):
            value = 0 * super().forward(id.float()[:, None]).sum() + id.float().mean()
            seen = torch.stack([id, a_noise], 1)
            if self.training:  # A row has counted if its loss has a gradient.
                value.register_hook(lambda weight: runs[-1].append(seen.tolist() if weight else []))
            return {"loss": value, "logits": seen}

    args = TrainingArguments(
        folder, num_train_epochs=EPOCHS, save_steps=1, use_cpu=True, disable_tqdm=True
    )
    runs = []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        runs.append([])
        (trainer := fl.make_trainer(Model(1, 1), args, train_dataset=data())).train(checkpoint)
        torch.distributed.barrier()
        args.save_strategy = "no"
    predicted = trainer.predict(data())
    return [*runs, predicted.predictions.tolist(), predicted.metrics["test_loss"]]


def drawn():
    return data(lambda rows: rows.sample(np.ones(20), size=11))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = {"accelerate": with_accelerate(), "trainer": with_trainer(folder / "saved")}
    found |= {"lightning": with_lightning(data()), "drawn": with_lightning(drawn())}
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    os._exit(0)
