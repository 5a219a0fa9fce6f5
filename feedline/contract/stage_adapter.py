"""Calling a stage on a batch and holding it to its traits, for pipelines and streams alike."""

import functools
from typing import Any

import numpy as np

from feedline.contract.calling import run_user_code
from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import Encoded, decoded
from feedline.contract.pictures import is_pil
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, FieldSet, Request
from feedline.contract.returned import checked_batch
from feedline.contract.traits import RunTraits, StageTraits
from feedline.contract.values import is_tensor
from feedline.core.batch import ORIGIN, Batch, promoted_batch, same_values
from feedline.core.errors import PluginError, RowError, explain, listing
from feedline.core.nested import map_leaves


class StageAdapter:
    """A stage, or one pass for several, whose ``keys`` are then a list with those of each."""

    def __init__(self, stage: Any, name: str, traits: StageTraits | None = None) -> None:
        self.stage, self.name = stage, name
        self.traits = traits = traits or StageTraits.of(stage, name)
        self.code = RunTraits(
            thread_safe=traits.thread_safe and not traits.seeds_globals,
            row_wise=traits.row_wise and not traits.follows_batch,
            seeds_globals=traits.seeds_globals,
            follows_batch=traits.follows_batch,
            objects=(stage, traits.function),
        )
        self._codecs = Codecs()

    def needs(self, request: Request) -> Request:
        """What to ask of the pipeline before this stage, in order to serve a request."""
        traits = self.traits
        if traits.only_names_fields:
            return self._needs_for_naming(request)
        if request is PLAIN and not traits.takes_encoded:
            return request
        # A field that it only looks at stays encoded too, and is decoded on the side.
        encoded = NO_FIELDS if traits.writes is None else request.encoded.minus(traits.writes)
        fields = request.fields
        if fields is not ALL_FIELDS:
            fields = ALL_FIELDS if traits.reads is None else fields.plus(traits.reads)
        return request.asking(fields, encoded.plus(traits.takes_encoded))

    def _needs_for_naming(self, request: Request) -> Request:
        """The stage checks that its fields exist, for which none need be decoded."""
        renames, keeps = self.traits.renames or {}, self.traits.keeps
        encoded = request.encoded.before(renames)
        if request.fields is ALL_FIELDS:
            return request.asking(ALL_FIELDS if keeps is None else FieldSet.of(keeps), encoded)
        wanted = request.fields.before(renames)
        named = {*renames, *renames.values(), *(keeps or ())}
        fields = wanted.plus(named) if keeps is None else FieldSet.of(keeps)
        return request.asking(fields, encoded.plus(named - wanted.names))

    def __call__(self, batch: Batch, keys: Any, rows: int, request: Request = PLAIN) -> Batch:
        """``batch`` was read as ``needs(request)`` says."""
        traits = self.traits
        given = self._ready({n: c for n, c in batch.items() if n != ORIGIN and traits.is_given(n)})
        before = given if traits.pure else self._snapshot(given)
        try:
            result = self._run(given, keys, request)
        except RowError:
            raise
        except Exception as error:
            if len(given) < len(batch) - (ORIGIN in batch):
                self._explain_failure(error, batch, keys, request)
            raise
        result = checked_batch(result, rows, given, traits.returns_copies, traits.reads is not None)
        self._check_writes(result, before)

        if traits.reads is None:
            merged = result | {n: c for n, c in batch.items() if n == ORIGIN}
        else:
            merged = {n: c for n, c in batch.items() if n not in given or n in result} | result
        if request.encoded is not NO_FIELDS and not traits.only_names_fields:
            merged |= {n: batch[n] for n in result if self._stays_encoded(n, batch, request)}
        return request.fitted(merged, self._codecs)

    def _ready(self, batch: Batch) -> Batch:
        traits = self.traits
        if traits.only_names_fields:
            return batch
        batch = {
            name: column if name in traits.takes_encoded else decoded(column, self._codecs)
            for name, column in batch.items()
        }
        return batch if self.code.row_wise else promoted_batch(batch)

    def _run(self, given: Batch, keys: Any, request: Request) -> Any:
        owner = self.stage if self.traits.function is None else self.traits.function
        call = functools.partial(self.stage, dict(given), keys)
        return run_user_code(owner, self.code.thread_safe, request, call)

    def _explain_failure(self, error: Exception, batch: Batch, keys: Any, request: Request) -> None:
        """On the whole batch, the stage can say which fields there are."""
        self._run(self._ready({n: c for n, c in batch.items() if n != ORIGIN}), keys, request)
        raise PluginError(
            f"it declares that it reads only [{listing(self.traits.reads or ())}], but fails "
            f"without the other fields ({explain(error)}). Add what it needs to reads."
        ) from error

    def _snapshot(self, given: Batch) -> Batch:
        """Copies of the fields that it must not change, since it might do so in place."""
        untouchable = (name for name in given if not self.traits.may_write(name))
        return {name: map_leaves(_copy_if_mutable, given[name]) for name in untouchable}

    def _check_writes(self, result: Batch, before: Batch) -> None:
        traits = self.traits
        for name, column in result.items():
            if traits.may_write(name):
                continue
            if not same_values(column, before.get(traits.earlier_name(name))):
                raise PluginError(
                    f"it changed the field {name!r}, but declares that it writes only "
                    f"[{listing(traits.writes or ())}]. Add the field to writes."
                )

    def _stays_encoded(self, name: str, batch: Batch, request: Request) -> bool:
        if self.traits.may_write(name) or name not in request.encoded:
            return False
        return isinstance(batch[name], list) and Encoded in map(type, batch[name])


def _copy_if_mutable(value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_pil(value):
        return value.copy()
    return value.clone() if is_tensor(value) else value
