"""Two ways in which Lightning's resumes go wrong, and of which it does not tell a loader."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from feedline.core.errors import warn

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINING_LOOPS = [f"{package}.loops.fit_loop" for package in _PACKAGES]
# The training loop calls these in turn, for loaders that are not resumed.
_EVALUATION_LOOPS = [f"{package}.loops.evaluation_loop" for package in _PACKAGES]


def _resuming_trainer() -> Any:
    """The Trainer whose training loop is calling us, if that was given a checkpoint."""
    frame = caller_in(*_TRAINING_LOOPS, *_EVALUATION_LOOPS)
    if frame is None or frame.f_globals["__name__"] in _EVALUATION_LOOPS:
        return None
    trainer = getattr(frame.f_locals.get("self"), "trainer", None)
    return trainer if getattr(trainer, "ckpt_path", None) else None


def warn_if_epoch_is_cut(steps_done: int, count_steps: Callable[[], tuple[int, int]]) -> None:
    """Lightning counts on from the saved step, and ends the epoch at the new loader's length.

    ``count_steps`` gives the steps that are left and that length. It needs the ranks to be known.
    """
    if not _resuming_trainer():
        return
    steps_left, length = count_steps()
    if steps_left and steps_done + steps_left > length:
        lost = min(steps_done + steps_left - length, steps_left)
        warn(
            f"Lightning will skip up to {lost:,} of the {steps_left:,} steps left in this epoch. "
            "The checkpoint was saved in mid-epoch with a smaller batch or fewer ranks, and it "
            "counts those steps as if they were as wide as the new ones. Resume from the end of an "
            "epoch, or finish this one with the same batch size times ranks."
        )


def steps_withheld(epoch: int, length: int) -> int:
    """The steps before this epoch, if Lightning resumes there without loading a loader's state.

    It does so from the checkpoint that it saves by default, at the end of an epoch.
    """
    trainer = _resuming_trainer()
    if not (trainer and epoch) or trainer.reload_dataloaders_every_n_epochs:
        return 0
    steps = epoch * int(min(trainer.num_training_batches, length))
    warn(
        "Lightning has not given this stream's loader its state, so it finds its place by reading "
        f"{steps:,} batches again. That is exact if the batch size and ranks are as before. To "
        "avoid it, resume from a checkpoint of ModelCheckpoint(every_n_train_steps=...)."
    )
    return steps


def caller_in(*modules: str) -> FrameType | None:
    """The nearest frame in one of these modules, unless another package's code lies in between."""
    packages = {"feedline", *(module.partition(".")[0] for module in modules)}
    frame: FrameType | None = sys._getframe(1)
    while frame and (name := frame.f_globals.get("__name__", "")).partition(".")[0] in packages:
        if name in modules:
            return frame
        frame = frame.f_back
    return None
