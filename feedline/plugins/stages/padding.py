"""Padding sequences to one length, and the labels of a model that predicts the next token."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np

from feedline.contract.argument_types import Fields, Side, Unspoken, as_names
from feedline.contract.bases import Upstream
from feedline.contract.facts import BY_FIELD
from feedline.contract.fields import Records
from feedline.contract.padding import IGNORED, are_tokens, fills_for, padded_as
from feedline.contract.values.copies import as_array
from feedline.core.batch import Array, Batch, Keys, column_of
from feedline.core.checking import fill_value
from feedline.core.compact import Ragged
from feedline.core.errors import ChainError, RowError, UsageError, unknown
from feedline.core.runs import run_starts
from feedline.core.runtime import buffers
from feedline.plugins.stages.base import BuiltinStage, on_arrays

_MASK = "attention_mask"


def _beside(field: str, name: str) -> str:
    """As ``chosen_labels`` stands beside ``chosen``, or beside ``chosen_input_ids``."""
    return f"{field.removesuffix('_input_ids')}_{name}"


class Pad(BuiltinStage):
    """Pad an axis to length, or to the batch's longest, and add <field>_length.

    ``<field>_length`` is each sample's length without its padding.

    Args:
        field: The field to pad, or a list of them.
        length: The length to pad to. Without it a sample's padding depends on its batch, and
            ``cache`` cannot follow this stage.
        value: What to pad with, or ``{field: value}``. By default a field's no-data value, -100 for
            ``labels``, and else 0. One number is not used for labels and masks beside tokens.
        axis: The axis of a sample to pad, or a list of them, which gives a length for each. Samples
            must agree along all other axes.
        truncate: Whether to cut the end off a sample that is longer than ``length``. If not, it is
            an error.
        side: Where the padding goes. Generating text from a batch needs ``"left"``.
        attention_mask: Whether to add the int64 field ``attention_mask``, which is 1 on the first
            field's own values and 0 on its padding. With several fields of tokens, each also gets
            ``<field>_attention_mask``. By default, only with ``side="left"``.
    """

    # Even with a fixed length, an empty row takes its dtype from the others.
    feedline_row_wise = False

    def __init__(
        self,
        field: Fields,
        length: Side | None = None,
        value: Annotated[float | Mapping[str, float] | None, Unspoken(0)] = None,
        axis: int | Sequence[int] = 0,
        truncate: bool = False,
        side: Literal["right", "left"] = "right",
        attention_mask: bool | None = None,
    ) -> None:
        self._is_left = side == "left"
        self._adds_mask = self._is_left if attention_mask is None else attention_mask
        if self._adds_mask and not isinstance(axis, int):
            raise UsageError("an attention mask needs one axis. Give attention_mask=False.")
        self._fields = as_names(field)
        self._length, self._value, self._axis, self._truncate = length, value, axis, truncate
        for name in value.keys() - self._fields if isinstance(value, Mapping) else ():
            raise unknown("field", name, self._fields, "value=")
        self.feedline_reads = self._fields
        self.feedline_takes_ragged = self._fields if axis in (0, -1) else ()
        self.feedline_follows_batch = length is None
        self._settle(Records())

    def _settle(self, records: Records) -> None:
        self.fills = fills_for(self._fields, records, self._value)
        tokens = [name for name in self._fields if are_tokens(name, records)] or [self._fields[0]]
        #: For each attention mask, its field. An earlier ``pad`` keeps the usual name.
        self.masks: dict[str, str] = {}
        if self._adds_mask and records[_MASK].made_for in (None, *self._fields):
            self.masks[_MASK] = tokens[0]
        if self._adds_mask and (len(tokens) > 1 or not self.masks):
            others = (
                name for name in tokens if self.masks.get(_MASK) != name or name != "input_ids"
            )
            self.masks |= {_beside(name, _MASK): name for name in others}
        self.writes = (*self._fields, *(f"{name}_length" for name in self._fields), *self.masks)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        """``causal_labels`` takes padding without a mask to be at the end."""
        self._settle(upstream.records)
        hiding = self._fields if self._is_left and not self._adds_mask else ()
        facts: dict[str, Any] = {name: {"hides_padding": True} for name in hiding}
        return {BY_FIELD: facts | {mask: {"made_for": name} for mask, name in self.masks.items()}}

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        batch = dict(batch)
        for name in self._fields:
            column = column_of(batch, name)
            if padded := self._pad_ends(column, name, [len(column)]):
                batch |= padded[0]
            else:
                values = [np.asarray(as_array(value)) for value in column]
                batch[name], batch[f"{name}_length"] = self._pad(values, name)
        return self._with_mask(batch)

    def feedline_for_steps(
        self, batch: Batch, keys: Keys, step_rows: list[int]
    ) -> list[Batch] | None:
        steps: list[Batch] = [{} for _ in step_rows]
        for name in self._fields:
            if not (padded := self._pad_ends(column_of(batch, name), name, step_rows)):
                return None
            for step, fields in zip(steps, padded, strict=True):
                step |= fields
        return [*map(self._with_mask, steps)]

    def _with_mask(self, batch: Batch) -> Batch:
        masks = {}
        for mask, name in self.masks.items():
            places = np.arange(batch[name].shape[1:][self._axis])
            is_own = (places[::-1] if self._is_left else places) < batch[f"{name}_length"][:, None]
            masks[mask] = is_own.astype(np.int64)
        return batch | masks

    def _pad_ends(self, rows: Any, name: str, step_rows: list[int]) -> list[Batch] | None:
        """For each step. None but in the usual case, in which each row is one run of memory."""
        from feedline.kernels.copying import fill_rows

        if not isinstance(rows, Ragged):
            return None
        lengths, inner = rows.shapes[:, 0].copy(), rows.shapes[0, 1:].tolist()
        if inner and (self._axis != 0 or (rows.shapes[:, 1:] != inner).any()):
            return None
        firsts = run_starts(step_rows)[:-1]
        longest = np.maximum.reduceat(lengths, firsts)
        if self._length is not None:
            if longest.max() > self._length and not self._truncate:
                return None
            longest[:], lengths = self._length, np.minimum(lengths, self._length)

        dtype, fill = padded_as(rows.values.dtype, self.fills[name])
        values, unit = rows.values.astype(dtype, copy=False), dtype.itemsize
        rooms = np.repeat(longest * math.prod(inner), step_rows)
        out = buffers.empty((int(rooms.sum()),), dtype)
        blank = np.full(rooms.max(), fill_value(fill, dtype, name)[0], dtype)
        runs = rows.starts * unit, rows.sizes * unit, rooms * unit, self._is_left
        fill_rows(values.view(np.uint8), *runs, blank.view(np.uint8), out.view(np.uint8))

        steps, at = [], 0
        for first, count, length in zip(firsts.tolist(), step_rows, longest.tolist(), strict=True):
            own = lengths[first : first + count]
            shape = len(own), length, *inner
            padded = out[at : (at := at + math.prod(shape))].reshape(shape)
            steps.append({name: padded, f"{name}_length": own})
        return steps

    def _pad(self, values: list[Array], name: str) -> tuple[Array, Array]:
        axes, rank = np.atleast_1d(self._axis), values[0].ndim
        alike = all(value.ndim == rank and value.dtype.kind in "biufc" for value in values)
        if not (alike and -rank <= axes.min() <= axes.max() < rank):
            raise UsageError(f"field {name!r} must hold arrays that all have the axis {self._axis}")
        shapes = np.array([value.shape for value in values])
        shape = shapes.max(axis=0)
        if (np.delete(shapes != shape, axes, axis=1)).any():
            raise UsageError(
                f"the samples of field {name!r} differ along other axes than {self._axis}. "
                "List all that differ in axis=, or resize first."
            )
        if self._length is not None:
            shape[axes] = self._length
        if (too_long := (shapes > shape).any(axis=1)).any() and not self._truncate:
            raise RowError(int(too_long.argmax())) from UsageError(
                f"field {name!r} is longer than {self._length}. Raise length, or add truncate=True."
            )
        # An empty list has no dtype of its own.
        dtype = np.result_type(*{v.dtype for v in values if v.size} or {values[0].dtype})
        dtype, fill = padded_as(dtype, self.fills[name])
        out = np.full((len(values), *shape), fill_value(fill, dtype, name)[0], dtype)
        kept = np.minimum(shapes, shape)
        for row, value in enumerate(values):
            part = tuple(map(slice, kept[row]))
            place = tuple(map(slice, shape - kept[row], shape)) if self._is_left else part
            out[row][place] = value[part]
        return out, kept[:, self._axis if isinstance(self._axis, int) else axes].copy()


class CausalLabels(BuiltinStage):
    """Add labels for next-token prediction, as transformers expects them, and make tokens int64.

    ``labels`` holds the tokens, not shifted, with -100 on the first token of each document and on
    padding. It follows ``pack`` or ``pad``. If there is a ``labels`` field already, as with -100
    on prompts, that is taken in place of the tokens.

    Args:
        field: The field of tokens.
        mask: A field as long as the tokens that is 0 or false on those not to be learnt.
        labels: The field to take and to write in place of ``labels``, for a second field of tokens.
            By default it is ``<field>_labels`` if the samples have that.
    """

    def __init__(
        self, field: str = "input_ids", mask: str | None = None, labels: str | None = None
    ) -> None:
        self._field, self._mask, self._length = field, mask, f"{field}_length"
        self._needed = (field,) if mask is None else (field, mask)
        self._named_labels, self._others = labels, ("document_ids", self._length)
        self._labelled_before: str | None = None
        self._settle(Records())

    def _settle(self, records: Records) -> None:
        usual = [_beside(self._field, "labels"), records.holder("labels")]
        #: In each of these two lists, the first that a batch has counts.
        self._labels = [self._named_labels] if self._named_labels else usual
        self._masks = [_beside(self._field, _MASK)]
        if records[_MASK].made_for in (None, self._field):
            self._masks.append(_MASK)
        self.writes = (self._field, *self._labels)
        self.feedline_reads = (*self._needed, *self._labels, *self._masks, *self._others)

    def prepare(self, upstream: Upstream) -> dict[str, Any]:
        records = upstream.records
        if records[self._field].hides_padding:
            raise UsageError("padding on the left needs its mask. Give pad attention_mask=True.")
        if self._mask and records[self._mask].hides_cut_prompts:
            raise UsageError(
                f"{self._mask!r} hides prompts, and pack() has cut documents that are longer than "
                "a row, which parts an answer from its prompt. Raise its length, or give it "
                "too_long='truncate', 'drop' or 'cut'."
            )
        self._settle(records)
        if (other := records[self._labels[-1]].made_for) not in (None, self._field):
            self._labelled_before = other
            return {}
        return {BY_FIELD: {self._labels[-1]: {"made_for": self._field}}}

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        if "document_ids" in batch and self._mask is not None and self._mask not in batch:
            raise UsageError(
                f"these packed rows have no field {self._mask!r}. Pack it beside the tokens, as in "
                f"pack([{self._field!r}, {self._mask!r}], length)."
            )
        target = next(filter(batch.__contains__, self._labels), self._labels[-1])
        if self._labelled_before and target == self._labels[-1] and target in batch:
            raise ChainError(
                f"{target!r} holds the labels of {self._labelled_before!r}. Give these another "
                f"name, as in labels={_beside(self._field, 'labels')!r}."
            )
        mask = next(filter(batch.__contains__, self._masks), _MASK)
        optional = target, *self._others, *([mask] if mask in self._masks else [])
        names = [*self._needed, *(name for name in optional if name in batch)]
        return on_arrays(lambda arrays, rows: self._labelled(arrays, target, mask), batch, names)

    def _labelled(self, arrays: Batch, target: str, mask: str) -> Batch:
        tokens = arrays[self._field]
        if tokens.ndim != 2 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise UsageError(
                f"field {self._field!r} must hold a row of whole numbers, not {tokens.dtype} of "
                f"shape {tokens.shape[1:]}. Tokenise with map() first."
            )
        for name, array in arrays.items():
            if name != self._length and array.shape != tokens.shape:
                raise UsageError(
                    f"field {name!r} has the shape {array.shape[1:]}, and {self._field!r} has "
                    f"{tokens.shape[1:]}. Pack or pad them together."
                )
        documents = self._documents(arrays, mask)
        is_learnt = np.zeros(tokens.shape, bool)
        is_learnt[:, 1:] = (documents[:, 1:] == documents[:, :-1]) & (documents[:, 1:] >= 0)
        if self._mask is not None:
            is_learnt &= arrays[self._mask] != 0
        labels = np.array(arrays.get(target, tokens), np.int64)
        labels[~is_learnt] = IGNORED
        return {self._field: tokens.astype(np.int64), target: labels}

    def _documents(self, arrays: Batch, mask: str) -> Array:
        """The number of each token's document, and -1 on padding."""
        shape = arrays[self._field].shape
        documents = arrays.get("document_ids", np.zeros(shape, np.int8))
        if mask in arrays:
            return np.where(arrays[mask] != 0, documents, -1)
        if self._length in arrays:
            return np.where(np.arange(shape[1]) < arrays[self._length][:, None], documents, -1)
        return documents
