"""The labels of a model that predicts the next token."""

import numpy as np

from feedline.contract.protocols import Upstream
from feedline.core.batch import Array, Batch, Keys
from feedline.core.errors import UsageError
from feedline.plugins.stages.base import BuiltinStage, on_arrays
from feedline.plugins.stages.padding import UNMASKED_LEFT

#: What torch's cross entropy ignores.
_IGNORED = -100


class CausalLabels(BuiltinStage):
    """Add labels for next-token prediction, as transformers expects them, and make tokens int64.

    ``labels`` holds the tokens, not shifted, with -100 on the first token of each document and on
    padding. It follows ``pack`` or ``pad``. If there is a ``labels`` field already, as with -100
    on prompts, that is taken in place of the tokens.

    Args:
        field: The field of tokens.
        mask: A field as long as the tokens that is 0 or false on those not to be learnt.
    """

    def __init__(self, field: str = "input_ids", mask: str | None = None) -> None:
        self._field, self._mask, self._length = field, mask, f"{field}_length"
        self._needed = (field,) if mask is None else (field, mask)
        self._optional = ("labels", "document_ids", "attention_mask", self._length)
        self.writes = (field, "labels")
        self.feedline_reads = (*self._needed, *self._optional)

    def prepare(self, upstream: Upstream) -> None:
        if self._field in upstream.meta.get(UNMASKED_LEFT, ()):
            raise UsageError("padding on the left needs its mask. Give pad attention_mask=True.")

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        if "document_ids" in batch and self._mask is not None and self._mask not in batch:
            raise UsageError(
                f"these packed rows have no field {self._mask!r}. Pack it beside the tokens, as in "
                f"pack([{self._field!r}, {self._mask!r}], length)."
            )
        names = [*self._needed, *(name for name in self._optional if name in batch)]
        return on_arrays(lambda arrays, rows: self._labelled(arrays), batch, names)

    def _labelled(self, arrays: Batch) -> Batch:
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
        documents = self._documents(arrays)
        is_learnt = np.zeros(tokens.shape, bool)
        is_learnt[:, 1:] = (documents[:, 1:] == documents[:, :-1]) & (documents[:, 1:] >= 0)
        if self._mask is not None:
            is_learnt &= arrays[self._mask] != 0
        labels = np.array(arrays.get("labels", tokens), np.int64)
        labels[~is_learnt] = _IGNORED
        return {self._field: tokens.astype(np.int64), "labels": labels}

    def _documents(self, arrays: Batch) -> Array:
        """The number of each token's document, and -1 on padding."""
        shape = arrays[self._field].shape
        documents = arrays.get("document_ids", np.zeros(shape, np.int8))
        if "attention_mask" in arrays:
            return np.where(arrays["attention_mask"] != 0, documents, -1)
        if self._length in arrays:
            return np.where(np.arange(shape[1]) < arrays[self._length][:, None], documents, -1)
        return documents
