"""What ``make_trainer`` adds to a ``Trainer``."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from transformers import Trainer, TrainerCallback, default_data_collator

from feedline.contract.padding import IGNORED
from feedline.core.batch import VALID, Batch
from feedline.core.errors import CheckpointError, UsageError
from feedline.pipelines.loader.collating import takes_lists, tokens_as_list
from feedline.pipelines.loader.loader import Loader
from feedline.pipelines.loader.passes import Passes
from feedline.pipelines.loader.whole_batches import batching_of
from feedline.pipelines.nodes.sequence.steps import step_shape
from feedline.pipelines.pipeline import Pipeline
from feedline.pipelines.stream import Stream

_STATE_KEY = "FeedlineLoader"


class Share(NamedTuple):
    """How many rows of a step are not filler. A rank with none has only filler."""

    own: int
    total: int
    ranks: int

    @property
    def weight(self) -> float:
        """This rank's rows over those of the average rank."""
        return self.own * self.ranks / self.total


class Inputs(dict[str, Any]):
    """A batch for the model. The share is no item, since the model would be given that."""

    share: Share | None = None


class _TrainerBatches:
    """A pipeline's loader in the shape that a ``Trainer`` expects of a data loader."""

    def __init__(
        self,
        pipeline: Pipeline,
        loader: Loader,
        collate: Callable[[Batch], Mapping[str, Any]],
        accelerator: Any,
    ) -> None:
        self.dataset, self.loader, self._collate = pipeline, loader, collate
        self._rank, self._ranks = accelerator.process_index, accelerator.num_processes
        self._steps_to_skip = 0
        # With nothing borrowed, each step has the same samples on any number of ranks.
        loader._discounts_filler = True
        loader._deliver_to(None, is_prepared=True)

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        self.loader._skip_to(0, epoch)

    def skip(self, steps: int) -> None:
        """Begin the next pass after that many steps."""
        self._steps_to_skip = steps

    def __iter__(self) -> Iterator[Inputs]:
        first, self._steps_to_skip = self._steps_to_skip, 0
        if first:
            self.loader._skip_to(first)
        for batch in self.loader:
            step = self.loader._latest_step()
            _, own = step.rows_of(self._rank, self._ranks)
            del batch[VALID]
            inputs = Inputs(self._collate(batch))
            inputs.share = Share(own, step.samples, self._ranks)
            yield inputs


class PipelineTrainer(Trainer):  # type: ignore[misc]
    _loader_options: ClassVar[dict[str, Any]]
    _always_collates: ClassVar[bool]
    #: Of the batch that the model is being given; None if that is not a pipeline's.
    _share: Share | None = None

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *more: Any, **options: Any
    ) -> Any:
        if isinstance(dataset, Stream):
            raise UsageError("make_trainer() takes no streams. Write the stream to shards first.")
        if isinstance(dataset, Passes):
            raise UsageError("make_trainer() makes its own loaders. Give it the pipeline itself.")
        if not isinstance(dataset, Pipeline):
            return super()._get_dataloader(dataset, description, batch_size, *more, **options)
        self._refuse_other_divisions()
        if is_training := options.get("is_training", False):
            dataset = self._in_order(dataset)
        batching = batching_of(dataset._node)
        if batching and is_training and not batching.is_steady:
            raise UsageError(
                f"the batches of {batching.name} may differ in number from epoch to epoch, and a "
                "Trainer needs one number. Give every epoch the same samples: in place of mix() "
                "or balance(), use concat() and repeat(), or write() their results first."
            )
        is_whole = batching is not None and not batching.is_given
        options = self._options_of_loader(is_training)
        loader = dataset.loader(None if is_whole else batch_size, **options)
        loader._loss_repeats = batch_size
        collate = functools.partial(self._collated, description)
        batches = _TrainerBatches(dataset, loader, collate, self.accelerator)
        if is_training:
            step_size = self.get_total_train_batch_size(self.args) // (
                batch_size if is_whole else 1
            )
            self.pop_callback(_Checkpointing)
            self.add_callback(_Checkpointing(batches, step_size))
        return batches

    def _options_of_loader(self, is_training: bool) -> dict[str, Any]:
        may_collate = self.data_collator is not default_data_collator
        options = {
            "workers": self.args.dataloader_num_workers or None,
            "rank": self.accelerator.process_index,
            "world_size": self.accelerator.num_processes,
            "device": None if may_collate else self.args.device,
            "tail": "drop" if is_training and self.args.dataloader_drop_last else "keep",
        } | self._loader_options
        return options if is_training else options | {"on_error": "raise"}

    def _refuse_other_divisions(self) -> None:
        shares_batches = self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
        if shares_batches or self.accelerator.split_batches:
            raise UsageError(
                "make_trainer() gives each rank batches of its own, which does not go with "
                "split_batches or with tensor, context or sequence parallelism. Give the Trainer "
                "pipeline.dataset() instead."
            )

    def _in_order(self, pipeline: Pipeline) -> Pipeline:
        strategy = self.args.train_sampling_strategy
        if strategy not in ("random", "sequential"):
            raise UsageError(
                f"train_sampling_strategy={strategy!r} would not be used, since the pipeline "
                "decides the order. Leave it out, and group by length with bucket()."
            )
        if strategy == "sequential" or not pipeline._node.is_fixed:
            return pipeline
        if step_shape(pipeline._node):
            raise UsageError(
                "a Trainer shuffles, which would break tracks(). Give the TrainingArguments "
                "train_sampling_strategy='sequential'."
            )
        return pipeline.shuffle(
            self.args.seed if self.args.data_seed is None else self.args.data_seed
        )

    def _collated(self, description: str, batch: Batch) -> Mapping[str, Any]:
        if "document_ids" in batch and self.args.use_cache:
            raise UsageError(
                "with a cache, the documents of a packed row would see each other. Leave use_cache "
                "out of the TrainingArguments."
            )
        batch = self._get_collator_with_removed_columns(list, description)([batch])[0]
        ragged = [name for name, column in batch.items() if _is_ragged(column)]
        if ragged and self.data_collator is default_data_collator:
            raise UsageError(
                f"the values of {ragged[0]!r} differ in shape, so they make no tensor. Use pack() "
                "or the pad stage, or give a data_collator."
            )
        # A tokenizer's padding adds an attention mask, under which packed documents see each other.
        if self._always_collates or ragged:
            columns = [*batch.values()]
            if takes_lists(self.data_collator):
                columns = [[*map(tokens_as_list, column)] for column in columns]
            rows = zip(*columns, strict=True)
            return self.data_collator([dict(zip(batch, row, strict=True)) for row in rows])
        for name in batch.keys() & {"label", "label_ids"}:
            labels = batch.pop(name)
            if isinstance(labels, torch.Tensor):
                labels = labels.float() if labels.is_floating_point() else labels.long()
            batch["labels"] = labels
        return batch

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(dataloader, _TrainerBatches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skip(num_batches)
        return dataloader

    def evaluation_loop(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _TrainerBatches):
            return super().evaluation_loop(dataloader, *more, **options)
        with dataloader.loader:
            return super().evaluation_loop(dataloader, *more, **options)

    def _prepare_inputs(self, inputs: Any) -> Any:
        """Both kinds of step begin with this, and some call it again on what it returned."""
        prepared = super()._prepare_inputs(inputs)
        self._share = getattr(inputs, "share", None)
        if isinstance(prepared, Inputs):
            prepared.share = self._share
        return prepared

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        counted = [_without_labels(each) if _is_filler(each) else each for each in batch_samples]
        count = super()._get_num_items_in_batch(counted, device)
        # Filler's loss gets a weight of 0, which would not undo a division by 0.
        may_be_zero = count is not None and any(map(_is_filler, batch_samples))
        return count.clamp(min=1) if may_be_zero else count

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, *more: Any, **options: Any
    ) -> Any:
        share = self._share
        result = super().compute_loss(model, inputs, return_outputs, *more, **options)
        if share is None or share.weight == 1:
            return result
        is_counted = (more[0] if more else options.get("num_items_in_batch")) is not None
        is_part_of_sum = is_counted and self.args.average_tokens_across_devices
        weight = _loss_weight(share, is_part_of_sum, model.training)
        return (result[0] * weight, *result[1:]) if return_outputs else result * weight


def _loss_weight(share: Share, is_part_of_sum: bool, is_training: bool) -> float:
    """Makes a short last step give the loss that one process would get from all its rows.

    A rank's loss is the mean over its own rows, or else its part of a sum over all ranks' tokens.
    Training then averages over ranks, and an evaluation over rows.
    """
    if not share.own:
        return 0
    if is_training:
        return 1 if is_part_of_sum else share.weight
    return 1 / share.weight if is_part_of_sum else 1


def _is_ragged(column: Any) -> bool:
    return isinstance(column, list) and all(isinstance(each, torch.Tensor) for each in column)


def _is_filler(inputs: Any) -> bool:
    return isinstance(inputs, Inputs) and inputs.share is not None and not inputs.share.own


def _without_labels(inputs: Inputs) -> dict[str, Any]:
    names = [name for name in ("labels", "shift_labels") if torch.is_tensor(inputs.get(name))]
    return inputs | {name: torch.full_like(inputs[name], IGNORED) for name in names}


class _Checkpointing(TrainerCallback):  # type: ignore[misc]
    """The Trainer finds its place from its step alone, so this makes sure that it may."""

    def __init__(self, batches: _TrainerBatches, step_size: int) -> None:
        self._loader, self._step_size = batches.loader, step_size

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        saved = {"loader": self._loader.state_dict(), "step_size": self._step_size}
        state.stateful_callbacks[_STATE_KEY] = saved

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if not state.global_step or args.ignore_data_skip:
            return
        remedy = "To go on from the start of an epoch all the same, give ignore_data_skip=True."
        if (saved := state.stateful_callbacks.get(_STATE_KEY)) is None:
            raise CheckpointError(
                "this checkpoint was not saved by make_trainer(), so its data came in another "
                f"order. {remedy}"
            )
        if saved["step_size"] != self._step_size:
            unit = "samples" if self._loader.batch_size else "batches"
            raise CheckpointError(
                f"this checkpoint was saved with {saved['step_size']:,} {unit} a step, and there "
                f"are {self._step_size:,} now, so the Trainer would miscount its steps. Keep batch "
                f"size × ranks × gradient_accumulation_steps the same. {remedy}"
            )
        try:
            self._loader.load_state_dict(saved["loader"])
        except CheckpointError as error:
            order = "If it was saved with no shuffle, give train_sampling_strategy='sequential'."
            raise CheckpointError(f"{error} {order} {remedy}") from None

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._loader.close()
