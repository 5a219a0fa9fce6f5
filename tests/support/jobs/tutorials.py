"""Run by test_frameworks on two processes: each framework's usual loop, with either loader.

Each rank writes the samples of its steps, its learning rates and its metrics to
``FOLDER/RANK.json``. Where a framework itself would count its padding, the evaluation is even.
"""

import json
import os
import sys
import warnings
from pathlib import Path

import lightning
import numpy as np
import torch
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader, DistributedSampler

import feedline as fl

EPOCHS, BATCH_SIZE = 2, 4


def rows(size):
    x = np.random.default_rng(size).normal(size=(size, 3)).astype(np.float32)
    return [{"id": n, "x": x[n], "labels": int(x[n].sum() > 0)} for n in range(size)]


def ours(size, is_divided):
    return fl.source(rows(size)).loader(BATCH_SIZE)


def theirs(size, is_divided):
    sampler = DistributedSampler(rows(size), shuffle=False) if is_divided else None
    return DataLoader(rows(size), BATCH_SIZE, sampler=sampler)


class Model(torch.nn.Module):
    def __init__(self, log):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.log = torch.nn.Linear(3, 2), log

    def forward(self, id, x, labels):
        if self.training:
            self.log["samples"].append(id.tolist())
        logits = self.layer(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def run(model, batch):
    return model(batch["id"], batch["x"], batch["labels"])


def scheduled(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)


def by_hand(model, optimizer, schedule, train, valid, backward, log):
    for _ in range(EPOCHS):
        model.train()
        for batch in train:
            log["rates"] += schedule.get_last_lr()
            optimizer.zero_grad()
            backward(run(model, batch)["loss"])
            optimizer.step(), schedule.step()
        model.eval()
        with torch.no_grad():
            total = sum(run(model, batch)["logits"].square().sum() for batch in valid)
        torch.distributed.all_reduce(total)
        log["metrics"].append(total.item() / 22)


def with_torch(loader, log, folder):
    model = torch.nn.parallel.DistributedDataParallel(Model(log))
    train, valid = loader(40, True), loader(22, True)
    steps = EPOCHS * len(train)
    by_hand(model, *scheduled(model, steps), train, valid, torch.Tensor.backward, log)


def with_fabric(loader, log, folder):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    train, valid = fabric.setup_dataloaders(loader(40, False), loader(22, False))
    optimizer, schedule = scheduled(model := Model(log), EPOCHS * len(train))
    model, optimizer = fabric.setup(model, optimizer)
    by_hand(model, optimizer, schedule, train, valid, fabric.backward, log)


def with_lightning(loader, log, folder):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(log)

        def training_step(self, batch):
            log["rates"] += self.lr_schedulers().get_last_lr()
            return run(self.model, batch)["loss"]

        def validation_step(self, batch):
            loss = run(self.model, batch)["loss"]
            self.log("loss", loss, sync_dist=True, batch_size=len(batch["id"]))

        def on_train_epoch_end(self):
            log["metrics"].append(self.trainer.callback_metrics["loss"].item())

        def configure_optimizers(self):
            optimizer, schedule = scheduled(self, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    # Undivided, a DataLoader gives each rank the true mean of an uneven set.
    valid = loader(21, False)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=EPOCHS, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        use_distributed_sampler=False,
    ).fit(Module(), loader(40, True), valid)  # fmt: skip


def with_accelerate(loader, log, folder):
    """Five steps an epoch, so that its end falls within an accumulation."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    train, evaluations = loader(40, False), [loader(size, False) for size in (1, 17, 21)]
    next(iter(train))
    optimizer, schedule = scheduled(model := Model(log), EPOCHS * (len(train) + 2) // 2)
    model, optimizer, schedule, train, *evaluations = accelerator.prepare(
        model, optimizer, schedule, train, *evaluations
    )
    for _ in range(EPOCHS):
        model.train()
        for batch in train:
            with accelerator.accumulate(model):
                log["rates"] += schedule.get_last_lr()
                accelerator.backward(run(model, batch)["loss"])
                optimizer.step(), schedule.step(), optimizer.zero_grad()
        model.eval()
        for valid in evaluations:
            gathered = []
            for batch in valid:
                with torch.no_grad():
                    logits = accelerator.pad_across_processes(run(model, batch)["logits"], dim=1)
                scores, ids = accelerator.gather_for_metrics((logits[:, 0], batch["id"]))
                names = accelerator.gather_for_metrics([str(int(each)) for each in batch["id"]])
                gathered += zip(scores.tolist(), ids.tolist(), map(int, names), strict=True)
            log["metrics"] += np.ravel(gathered).tolist()


def with_trainer(loader, log, folder):
    def collate(samples):
        batch = torch.utils.data.default_collate(samples)
        boxes = [{"boxes": torch.full((int(n) % 3, 4), n)} for n in batch["id"]]
        return batch if model.training else batch | {"labels": boxes}

    class Detector(Model):
        def forward(self, id, x, labels):
            return super().forward(id, x, labels if self.training else id % 2)

    args = transformers.TrainingArguments(
        folder, per_device_train_batch_size=BATCH_SIZE, per_device_eval_batch_size=BATCH_SIZE,
        num_train_epochs=EPOCHS, train_sampling_strategy="sequential", learning_rate=0.1,
        save_strategy="no", logging_steps=1, use_cpu=True, disable_tqdm=True,
        eval_do_concat_batches=False,
    )  # fmt: skip
    make, data = (fl.make_trainer, fl.source) if loader is ours else (transformers.Trainer, list)
    model = Detector(log)
    trainer = make(model.train(), args, train_dataset=data(rows(40)), data_collator=collate)
    trainer.train()
    log["rates"] = [each["learning_rate"] for each in trainer.state.log_history[:-1]]
    if loader is theirs:  # It cannot gather uneven targets from several ranks.
        trainer.args.label_names = trainer.label_names = []
    predicted = trainer.predict(data(rows(17)))
    if loader is ours:
        counts = [len(target["boxes"]) for batch in predicted.label_ids for target in batch]
        assert counts == [n % 3 for n in range(17)], counts
    logits = [each if loader is ours else each[1] for each in predicted.predictions]
    log["metrics"] = np.concatenate(logits).ravel().tolist()


if __name__ == "__main__":
    warnings.simplefilter("error", fl.FeedlineWarning)
    torch.distributed.init_process_group("gloo")
    logs, out = {}, Path(sys.argv[1])
    for job in (with_torch, with_fabric, with_lightning, with_accelerate, with_trainer):
        for side in (ours, theirs):
            own = {"samples": [], "rates": [], "metrics": []}
            logs.setdefault(job.__name__.removeprefix("with_"), {})[side.__name__] = own
            job(side, own, out)
    (out / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(logs))
    torch.distributed.barrier()
    os._exit(0)
