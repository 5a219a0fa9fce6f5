"""Run by test_frameworks as ``frameworks.py FOLDER NAME...``, to train on two processes.

Each rank writes what it saw in each run to ``FOLDER/RUN.RANK.json``. The runs are ``unbroken``,
``validated``, and one for each checkpoint, whose name ends in the number of steps before it.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

import feedline as fl

EPOCHS, BATCH_SIZE = 3, 2


def data():
    """The last step of an epoch has one sample, so it borrows another."""
    ids = fl.source("arrays", data={"id": np.arange(9)})
    return ids.shuffle().map(lambda sample, rng: sample | {"noise": rng.integers(10**9)})


def rows(batch):
    return torch.stack([batch["id"], batch["noise"]], 1).tolist()


def loss(layer, batch):
    return layer(batch["id"].float()[:, None]).sum()


def report(folder, run, steps):
    (folder / f"{run}.{torch.distributed.get_rank()}.json").write_text(json.dumps(steps))


def by_hand(folder, make_loader, save, load):
    def run(checkpoint=None):
        loader, trained = make_loader(), []
        if checkpoint:
            load(checkpoint, loader)
        for _ in range(loader.epoch, EPOCHS):
            for batch in loader:
                trained.append(rows(batch))
                if not checkpoint:
                    save(folder / "saved" / f"step={len(trained)}", loader)
        torch.distributed.barrier()
        report(folder, checkpoint.name if checkpoint else "unbroken", trained)

    run()
    for checkpoint in sorted((folder / "saved").iterdir()):
        run(checkpoint)
    report(folder, "validated", [rows(batch) for batch in make_loader()])


def with_torch(folder):
    from torch.distributed import checkpoint

    torch.distributed.init_process_group("gloo")
    by_hand(
        folder,
        lambda: data().loader(BATCH_SIZE),
        lambda path, loader: checkpoint.save({"loader": loader}, checkpoint_id=path),
        lambda path, loader: checkpoint.load({"loader": loader}, checkpoint_id=path),
    )


def with_fabric(folder):
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    by_hand(
        folder,
        lambda: fabric.setup_dataloaders(data().loader(BATCH_SIZE)),
        lambda path, loader: fabric.save(path, {"loader": loader}),
        lambda path, loader: fabric.load(path, {"loader": loader}),
    )


def with_accelerate(folder):
    from accelerate import Accelerator

    accelerators = {}

    def make_loader():
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(data().loader(BATCH_SIZE))
        accelerator.register_for_checkpointing(loader)
        accelerators[loader] = accelerator
        return loader

    by_hand(
        folder,
        make_loader,
        lambda path, loader: accelerators[loader].save_state(path),
        lambda path, loader: accelerators[loader].load_state(path),
    )


def with_lightning(folder, strategy="ddp", only=None, **options):
    from lightning import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    from tests.support.jobs.lightning_recorder import Recorder

    def fit(checkpoint=None, callbacks=()):
        train, valid = data().loader(BATCH_SIZE), data().loader(BATCH_SIZE)
        trainer = Trainer(
            accelerator="cpu", devices=2, strategy=strategy, max_epochs=EPOCHS, logger=False,
            callbacks=list(callbacks), enable_checkpointing=bool(callbacks),
            enable_progress_bar=False, enable_model_summary=False, **options,
        )  # fmt: skip
        model = Recorder(folder, checkpoint.stem if checkpoint else "unbroken")
        trainer.fit(model, train, valid, ckpt_path=checkpoint)

    saving = {"dirpath": folder / "saved", "save_top_k": -1}
    each_step = ModelCheckpoint(**saving, filename="{step}", every_n_train_steps=1)
    fit(None, [each_step, ModelCheckpoint(**saving, filename="end-{step}")])
    for checkpoint in sorted((folder / "saved").iterdir()):
        if only is None or checkpoint.stem in only:
            fit(checkpoint)


def with_trainer(folder):
    from transformers import TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, id, noise, labels):
            value = super().forward(id.float()[:, None]).sum()
            seen = torch.stack([id, noise], 1)
            if self.training:  # A row has counted if its loss has a gradient.
                value.register_hook(lambda weight: trained.append(seen.tolist() if weight else []))
            return {"loss": value, "logits": seen}

    labelled = data().map(lambda sample: sample | {"label": 0})
    args = TrainingArguments(
        folder / "saved", per_device_train_batch_size=BATCH_SIZE, num_train_epochs=EPOCHS,
        per_device_eval_batch_size=BATCH_SIZE, save_steps=1, use_cpu=True, disable_tqdm=True,
    )  # fmt: skip
    for step in range(3 * EPOCHS):
        trained, trainer = [], fl.make_trainer(Model(1, 1), args, train_dataset=labelled)
        trainer.train(str(folder / "saved" / f"checkpoint-{step}") if step else None)
        report(folder, f"step={step}" if step else "unbroken", trained)
        torch.distributed.barrier()
        args.save_strategy = "no"
    predicted, rank = trainer.predict(labelled).predictions.tolist(), args.process_index
    report(folder, "validated", [predicted[n + rank : n + 4 : 2] for n in range(0, 12, 4)])


JOBS = {
    "torch": with_torch,
    "fabric": with_fabric,
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning": with_lightning,
    "limited": lambda folder: with_lightning(folder, limit_train_batches=2),
    # Each fit starts two interpreters.
    "spawn": lambda folder: with_lightning(folder, "ddp_spawn", only=["step=4"]),
}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        (folder := Path(sys.argv[1], name)).mkdir(exist_ok=True)
        JOBS[name](folder)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)
