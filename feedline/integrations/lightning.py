"""What Lightning does not tell a loader, and where it would miscount one's steps."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from feedline.core.errors import CheckpointError
from feedline.core.runtime.callers import callers, module_of
from feedline.integrations.wrapping import wrap_method

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")


def take_part(loader_class: type) -> None:
    """``setup_dataloaders`` may have been looked up already. Without these it refuses a loader."""
    for name in _FABRICS:
        if kind := getattr(sys.modules.get(name), "Fabric", None):
            wrap_method(kind, "_validate_setup_dataloaders", partial(_validate, loader_class))
            wrap_method(kind, "_setup_dataloader", partial(_set_up, loader_class))


def _validate(ours: type, original: Any, fabric: Any, loaders: Any) -> None:
    others = [each for each in loaders if not isinstance(each, ours)]
    if others or not loaders:
        original(fabric, others)


def _set_up(ours: type, original: Any, fabric: Any, loader: Any, **options: Any) -> Any:
    if not isinstance(loader, ours):
        return original(fabric, loader, **options)
    own: Any = loader
    own._deliver_to(fabric.device if options.get("move_to_device", True) else None)
    return own


def allow_uneven_ranks() -> None:
    """``self.log`` divides by the ranks' mean count of samples, which it would round down."""
    if trainer := _calling_trainer():
        wrap_method(type(trainer.strategy), "reduce", _reduce)


def _reduce(original: Any, strategy: Any, tensor: Any, *more: Any, **options: Any) -> Any:
    import torch

    operation = more[1] if len(more) > 1 else options.get("reduce_op", "mean")
    is_count = torch.is_tensor(tensor) and tensor.dtype == torch.int64 and not tensor.ndim
    if is_count and operation in ("mean", "avg") and strategy.world_size > 1:
        tensor = tensor.float()
    return original(strategy, tensor, *more, **options)


def _calling_trainer() -> Any:
    """None unless the call comes from Lightning's own code."""
    kinds = tuple(sys.modules[name].Trainer for name in _PACKAGES if name in sys.modules)
    for frame in callers():
        if not module_of(frame).startswith(_PACKAGES + _FABRICS):
            return None
        owner = frame.f_locals.get("self")
        if isinstance(trainer := getattr(owner, "trainer", owner), kinds):
            return trainer
    return None


def hide_length(call: str) -> None:
    """It would end each epoch at the first one's length. Without a length it reads to the end."""
    if _calling_trainer():
        raise TypeError(f"the batches of {call} differ in number from epoch to epoch")


def set_epoch(loader: Any, epoch: int) -> None:
    """The shorter of two loaders goes through several of its epochs in one of Lightning's."""
    trainer = _calling_trainer()
    if trainer and trainer.overfit_batches:
        epoch = 0
    elif trainer and trainer.training:
        _load_withheld_state(trainer, loader)
        steps = trainer.num_training_batches
        cycles = max(math.ceil(steps / len(loader)), 1) if math.isfinite(steps) else 1
        is_resumed = trainer.ckpt_path and cycles > 1 and loader.epoch // cycles == epoch
        epoch = loader.epoch if is_resumed else epoch * cycles
    loader.set_epoch(epoch)


def _load_withheld_state(trainer: Any, loader: Any) -> None:
    """It saves one in every checkpoint, and never loads that from the end of an epoch.

    Nor does it once ``estimated_stepping_batches`` has been asked. These names have no public form.
    """
    if not trainer.ckpt_path or trainer.reload_dataloaders_every_n_epochs:
        return
    loop = trainer.fit_loop
    states = loop._combined_loader_states_to_load
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    if len(states) != len(stateful) or loader not in stateful:
        return
    state, states[at] = states[at := stateful.index(loader)], None
    try:
        if state is not None:
            loader.load_state_dict(state)
    except CheckpointError:
        # Between epochs, a pipeline may be exchanged for another. A stream would lose its place.
        if loop.restarting or "own" in state:
            raise


def recount_steps(loader: Any, steps_done: int, count_left: Callable[[], int]) -> None:
    """Lightning counts on from the saved step, and ends the epoch at the new loader's length.

    After a change of the batch size or the ranks, that is too early or too late.
    """
    trainer = _calling_trainer()
    if not (trainer and trainer.ckpt_path and steps_done and (left := count_left())):
        return
    version = sys.modules[type(trainer).__module__.partition(".")[0]].__version__
    if tuple(map(int, version.split(".")[:2])) < (2, 5):
        raise CheckpointError(
            f"Lightning {version} counts a checkpoint from mid-epoch one step short. Upgrade it to "
            "2.5 or later, or resume from the end of an epoch."
        )
    if not math.isfinite(trainer.num_training_batches) and loader.batch_size is None:
        return
    loop, length = trainer.fit_loop, len(loader)
    lengths = [len(each) for each in loop._combined_loader.flattened if hasattr(each, "__len__")]
    is_whole = trainer.limit_train_batches == 1 and isinstance(trainer.limit_train_batches, float)
    if is_whole and length == max(lengths) and steps_done + left != length:
        counts = loop.epoch_loop.batch_progress.current
        shift = length - left - counts.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + shift)
