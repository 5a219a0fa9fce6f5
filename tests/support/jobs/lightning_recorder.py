"""In a module of its own, so that ddp_spawn can pickle it and other jobs need no Lightning."""

import lightning
import torch

from tests.support.jobs.frameworks import loss, report, rows


class Recorder(lightning.LightningModule):
    def __init__(self, folder, run):
        super().__init__()
        self.layer, self.folder, self.run = torch.nn.Linear(1, 1), folder, run
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained.append(rows(batch))
        return loss(self.layer, batch)

    def validation_step(self, batch):
        if self.current_epoch == 0 and not self.trainer.sanity_checking:
            self.validated.append(rows(batch))

    def on_fit_end(self):
        report(self.folder, self.run, self.trained)
        if self.run == "unbroken":
            report(self.folder, "validated", self.validated)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
