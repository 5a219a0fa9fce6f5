"""The way in to transformers' ``Trainer``, which imports it only when it is called."""

from collections.abc import Mapping
from typing import Any

from feedline.core.errors import UsageError, unknown

# The others follow from the TrainingArguments.
_LOADER_OPTIONS = ("workers", "processes", "channels_last", "on_error", "max_errors")
#: An override of one that has gone would never be called, and the Trainer would go its own way.
_RELIED_ON = (
    "get_resumed_dataloader",
    "_get_dataloader",
    "_prepare_inputs",
    "_get_num_items_in_batch",
    "_get_collator_with_removed_columns",
)


def make_trainer(
    model: Any = None,
    args: Any = None,
    *,
    trainer_class: type | None = None,
    loader_options: Mapping[str, Any] | None = None,
    **arguments: Any,
) -> Any:
    """Make a transformers ``Trainer`` that reads pipelines with Feedline's loader.

    On any number of processes, it shuffles a pipeline that has no order of its own. Each epoch
    has new augmentation, and filler counts in no loss or metric. ``predict`` gives one row for each
    sample, in order. ``resume_from_checkpoint`` goes on at the very sample and reads nothing to get
    there, also on other ranks if the total batch size is the same.

    As in any ``Trainer``, fields that the model does not take are removed, and ``label`` becomes
    ``labels``. A ``data_collator`` is given the samples of each batch. Without one, batches go to
    the model as they are, and a tokenizer given as ``processing_class`` pads only ragged ones.

    Args:
        model: As for ``Trainer``.
        args: The ``TrainingArguments``. They give the batch sizes, and ``dataloader_drop_last``
            and ``dataloader_num_workers`` apply.
        trainer_class: A subclass of ``Trainer`` to build on, such as ``Seq2SeqTrainer``.
        loader_options: ``workers``, ``processes``, ``channels_last``, ``on_error`` and
            ``max_errors``, as for ``Pipeline.loader``. An evaluation never skips a sample.
        **arguments: The other arguments of the class. ``train_dataset`` and ``eval_dataset`` may be
            pipelines, and so may what is later given to ``evaluate`` and ``predict``.

    Returns:
        An instance of ``trainer_class``, by default ``Trainer``.

    Raises:
        UsageError: If transformers is missing or too old. Training refuses streams, a sampling
            strategy of the ``Trainer``'s own, and models that are split between ranks by tensor or
            by sequence.

    Example:
        >>> import torch, transformers
        >>> class Model(torch.nn.Linear):
        ...     def forward(self, x, labels):
        ...         return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}
        >>> data = fl.source("gaussian", size=20)
        >>> args = transformers.TrainingArguments("run", num_train_epochs=1, disable_tqdm=True)
        >>> trainer = fl.make_trainer(Model(64, 2), args, train_dataset=data)
        >>> len(trainer.get_train_dataloader())
        3
    """
    for name in loader_options or ():
        if name not in _LOADER_OPTIONS:
            raise unknown("loader option", name, _LOADER_OPTIONS, "make_trainer()")
    try:
        from transformers import Trainer
    except ImportError:
        raise UsageError(
            "make_trainer() needs transformers and accelerate. Install Feedline's trainer extra."
        ) from None
    from feedline.integrations.accelerate import take_part
    from feedline.integrations.trainer import PipelineTrainer
    from feedline.pipelines.loader.passes import Passes

    if missing := [name for name in _RELIED_ON if not hasattr(Trainer, name)]:
        raise UsageError(
            f"the Trainer of this transformers has no {missing[0]}, which make_trainer() builds "
            "on. Upgrade both, or give a plain Trainer pipeline.dataset()."
        )
    take_part(Passes)  # Before the Trainer keeps a method of its Accelerator.
    base = trainer_class or Trainer
    if not (isinstance(base, type) and issubclass(base, Trainer)):
        raise UsageError(f"trainer_class must be a subclass of Trainer, not {trainer_class!r}")
    members = {
        "_loader_options": dict(loader_options or {}),
        "_always_collates": arguments.get("data_collator") is not None,
    }
    return type(base.__name__, (PipelineTrainer, base), members)(
        model=model, args=args, **arguments
    )
