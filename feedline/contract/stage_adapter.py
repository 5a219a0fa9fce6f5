"""Calling a stage on a batch and holding it to its traits, for pipelines and streams alike."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.contract.bases import Upstream, offered
from feedline.contract.calling import run_user_code
from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import Encoded
from feedline.contract.facts import Facts
from feedline.contract.fields import Writer
from feedline.contract.request import ALL_FIELDS, NO_FIELDS, PLAIN, FieldSet, Request, in_form
from feedline.contract.secrets import is_built_in
from feedline.contract.traits import RunTraits, StageTraits
from feedline.contract.values.copies import is_tensor
from feedline.contract.values.evidence import Evidence
from feedline.contract.values.global_seeds import AgainError, Draws, Seed, until_settled
from feedline.contract.values.pictures import is_pil
from feedline.contract.values.returned import checked_batch
from feedline.core.batch import (
    ORIGIN,
    Batch,
    Keys,
    Sample,
    collate,
    cut,
    promoted_batch,
    same_values,
    samples_of,
)
from feedline.core.compact import Ragged, as_ragged
from feedline.core.errors import (
    ChainError,
    PluginError,
    RowError,
    UsageError,
    explain,
    in_rows,
    listing,
)
from feedline.core.nested import map_leaves
from feedline.core.serialising import as_plain_json

_INSPECTED_ROWS = 16


class StageAdapter:
    """Calls one stage, or a fused pass, which takes as ``keys`` a list with each stage's keys."""

    def __init__(
        self, stage: Any, name: str, traits: StageTraits, fused: Sequence["StageAdapter"] = ()
    ) -> None:
        self.stage, self.name, self.traits = stage, name, traits
        # A stage that calls a function of the user's has no code of its own to speak of.
        own = traits.function if traits.function is not None and is_built_in(stage) else stage
        #: The user's code in it.
        self.owners: list[Any] = [own] if not (fused or is_built_in(own)) else []
        self.owners += [owner for each in fused for owner in each.owners]
        self.draws = Draws(self.owners, traits.seeds_globals) if self.owners else None
        self._is_fused = bool(fused)
        self.code = RunTraits(
            thread_safe=traits.thread_safe,
            row_wise=traits.row_wise and not traits.follows_batch,
            follows_batch=traits.follows_batch,
            objects=(stage, traits.function),
            draws=(self.draws,) if self.draws else (),
        )
        self._codecs, self._forms = Codecs(), traits.forms
        self._inspected: set[tuple[str, ...]] = set()

    def needs(self, request: Request) -> Request:
        """What to ask of the pipeline before this stage, in order to serve a request."""
        traits = self.traits
        if request is PLAIN and not (self._forms or traits.takes_mapped):
            return request
        # A field that it only looks at stays encoded too, and is decoded on the side.
        encoded = NO_FIELDS if traits.writes is None else request.encoded.minus(traits.writes)
        fields = request.fields
        if fields is not ALL_FIELDS:
            fields = ALL_FIELDS if traits.reads is None else fields.plus(traits.reads)
        passing = {name: form for name, form in request.forms.items() if not traits.is_given(name)}
        needed = request.asking(fields, encoded, passing | self._forms)
        if not traits.takes_mapped:
            return needed
        given = ALL_FIELDS if traits.reads is None else FieldSet.of(traits.reads)
        return dataclasses.replace(needed, mapped=given)

    @property
    def is_random(self) -> bool:
        """Whether it may be, by its keys or through the global generators."""
        return self.traits.random is not False or self.code.may_draw

    def affects(self, fields: FieldSet) -> bool:
        """Whether a read of some fields needs this stage at all."""
        return fields is ALL_FIELDS or any(map(self.traits.may_write, fields.names))

    def facts_after(self, facts: Facts) -> Facts:
        if not self.traits.keeps_meaning:
            facts = facts.forgetting("codec", of=self.traits.may_write)
        written = {n: r for n, r in facts.records.current.items() if self.traits.may_write(n)}
        if not self.traits.augments:
            named = {name: r for name, r in written.items() if r.numbering or r.lookup}
            writers = {n: (*(r.writers or ()), Writer(self, n)) for n, r in named.items()}
            facts = facts.stating({name: {"writers": each} for name, each in writers.items()})
        if not (self.traits.augments or self.traits.keeps_meaning):
            facts = facts.forgetting("figures", "is_blended", of=written.__contains__)
        return facts.stating({name: {"is_final": True} for name in self.traits.final})

    def __call__(
        self,
        batch: Batch,
        keys: Any,
        rows: int,
        request: Request = PLAIN,
        partners: Sequence[Batch] = (),
    ) -> Batch:
        """``batch`` and ``partners`` were read as ``needs(request)`` says.

        After an ``AgainError`` they have to be read anew, since the stage may have changed them.
        """
        traits, given = self.traits, self._given(batch)
        arguments = (keys, [*map(self._given, partners)]) if traits.partners else (keys,)
        before = given if traits.pure else self._snapshot(given)
        try:
            result = self._run(given, arguments, request)
        except (RowError, AgainError, ChainError):
            raise
        except Exception as error:
            if len(given) < len(batch) - (ORIGIN in batch):
                self._explain_failure(error, batch, arguments, request)
            raise
        result = checked_batch(result, rows, given, traits.returns_copies, traits.reads is not None)
        self._check_writes(result, before)
        is_new = not request.scan and tuple(batch) not in self._inspected
        if traits.inspect and is_new and not traits.inspect(_first_samples(batch)):
            self._inspected.add(tuple(batch))

        if traits.reads is None:
            merged = result | {n: c for n, c in batch.items() if n == ORIGIN}
        else:
            merged = {n: c for n, c in batch.items() if n not in given or n in result} | result
        if request.encoded is not NO_FIELDS:
            merged |= {n: batch[n] for n in result if self._stays_encoded(n, batch, request)}
        return request.fitted(merged, self._codecs)

    def for_steps(self, batch: Batch, keys: Keys, step_rows: list[int]) -> list[Batch] | None:
        """What the stage writes in each step, if it has a way to work on several at once."""
        traits = self.traits
        if not (traits.for_steps and traits.pure and self.code.thread_safe):
            return None
        given = {name: column for name, column in batch.items() if traits.is_given(name)}
        if (results := traits.for_steps(self._in_forms(given), keys, step_rows)) is None:
            return None
        if len(results) != len(step_rows) or not all(map(traits.may_write, set().union(*results))):
            raise PluginError("its feedline_for_steps must give the fields that it writes, a step")
        return [
            checked_batch(result, rows, {}, traits.returns_copies)
            for result, rows in zip(results, step_rows, strict=True)
        ]

    def _given(self, batch: Batch) -> Batch:
        is_given = self.traits.is_given
        return self._ready({n: c for n, c in batch.items() if n != ORIGIN and is_given(n)})

    def _ready(self, batch: Batch) -> Batch:
        batch = self._in_forms(batch)
        return batch if self.code.row_wise else promoted_batch(batch)

    def _in_forms(self, batch: Batch) -> Batch:
        batch = {n: in_form(c, self._forms.get(n), self._codecs) for n, c in batch.items()}
        for name in self.traits.takes_ragged:
            if name in batch and (rows := as_ragged(batch[name])) is not None:
                batch[name] = rows
        return batch

    def _run(self, given: Batch, arguments: tuple[Any, ...], request: Request) -> Any:
        owner = self.stage if self.traits.function is None else self.traits.function
        call = functools.partial(self.stage, dict(given), *arguments)
        if self.draws and self.code.row_wise and not self._is_fused:
            work = functools.partial(self._seeded, given, arguments)
            call = functools.partial(self.draws.by_sample, work)
        elif self.draws:
            call = functools.partial(self.draws.by_batch, call)
        return run_user_code(owner, self.code.thread_safe, request, call)

    def _seeded(self, given: Batch, arguments: tuple[Any, ...], seed: Seed | None) -> Any:
        if seed is None:
            return self.stage(dict(given), *arguments)
        keys, *partners = arguments
        results: list[Sample] = []
        for row, key in enumerate(keys.tolist()):
            seed(key)
            one = slice(row, row + 1)
            others = [[cut(batch, one) for batch in each] for each in partners]
            with in_rows([row]):
                result = self.stage(cut(given, one), keys[one], *others)
            result = checked_batch(result, 1, {}, self.traits.returns_copies, may_be_empty=True)
            results += samples_of(result) if result else [{}]
        return collate(results)

    def _explain_failure(
        self, error: Exception, batch: Batch, arguments: tuple[Any, ...], request: Request
    ) -> None:
        """Run a stage that has failed once more, with the fields that it was not given.

        If it fails again, its own error can list all the fields. If not, ``reads`` is to blame.
        """
        until_settled(self._run, self._ready(_without_origins(batch)), arguments, request)
        raise PluginError(
            f"it declares that it reads only [{listing(self.traits.reads or ())}], but fails "
            f"without the other fields ({explain(error)}). Add what it needs to reads."
        ) from error

    def _snapshot(self, given: Batch) -> Batch:
        """Copies of the fields that it must not change, since it might do so in place."""
        untouchable = (name for name in given if not self.traits.may_write(name))
        return {name: map_leaves(copy_if_mutable, given[name]) for name in untouchable}

    def _check_writes(self, result: Batch, before: Batch) -> None:
        traits = self.traits
        for name, column in result.items():
            earlier, *merged = traits.earlier_names(name)
            if traits.may_write(name) or merged:
                continue
            if not _is_unchanged(column, before.get(earlier)):
                raise PluginError(
                    f"it changed the field {name!r}, but declares that it writes only "
                    f"[{listing(traits.writes or ())}]. Add the field to writes."
                )

    def _stays_encoded(self, name: str, batch: Batch, request: Request) -> bool:
        if self.traits.may_write(name) or name not in request.encoded:
            return False
        return isinstance(batch[name], list) and Encoded in map(type, batch[name])


class Projection(StageAdapter):
    """A stage that only renames or drops fields. Values pass through it in any form."""

    def needs(self, request: Request) -> Request:
        """It must be given the fields that it names, to check that they exist, but not decoded."""
        renames, keeps = self.traits.renames or {}, self.traits.keeps
        encoded = request.encoded.before(renames)
        forms = {
            earlier: form
            for name, form in request.forms.items()
            if name not in renames or name in renames.values()
            for earlier in self.traits.earlier_names(name)
        }
        if request.fields is ALL_FIELDS:
            fields = ALL_FIELDS if keeps is None else FieldSet.of(keeps)
            return request.asking(fields, encoded, forms)
        wanted = request.fields.before(renames)
        named = {*renames, *renames.values(), *(keeps or ())}
        fields = wanted.plus(named) if keeps is None else FieldSet.of(keeps)
        return request.asking(fields, encoded.plus(named - wanted.names), forms)

    def affects(self, fields: FieldSet) -> bool:
        return True

    def facts_after(self, facts: Facts) -> Facts:
        return facts.projected(self.traits.renames or {}, self.traits.keeps)

    def _ready(self, batch: Batch) -> Batch:
        return batch

    def _stays_encoded(self, name: str, batch: Batch, request: Request) -> bool:
        return False


def adapted(stage: Any, name: str, upstream: Upstream) -> tuple[StageAdapter, Facts]:
    """Prepare a stage. Gives its adapter, and what becomes of the facts before it."""
    facts, prepare = upstream._facts, offered(stage, "prepare")
    try:
        entries = prepare(upstream) if prepare else None
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    traits = StageTraits.of(stage, name)
    if prepare:  # It may have gone by a fact that is not known.
        facts.refuse_disputes(of=traits.is_given)
    adapter = (Projection if traits.projects else StageAdapter)(stage, name, traits)
    return adapter, adapter.facts_after(facts).given(as_plain_json(entries or {}))


def _is_unchanged(column: Any, before: Any) -> bool:
    """Objects inside a value come back as deep copies, which ``==`` may deny or fail to compare."""
    with contextlib.suppress(ValueError, RuntimeError):
        if same_values(column, before):
            return True
    evidence = Evidence()
    return isinstance(column, list) and evidence.of(column) == evidence.of(before)


def _without_origins(batch: Batch) -> Batch:
    return {name: column for name, column in batch.items() if name != ORIGIN}


def _first_samples(batch: Batch) -> list[Sample]:
    return list(itertools.islice(samples_of(_without_origins(batch)), _INSPECTED_ROWS))


def copy_if_mutable(value: Any) -> Any:
    if isinstance(value, (np.ndarray, np.void)) or is_pil(value):
        return value.copy()
    if isinstance(value, Ragged):
        return [row.copy() for row in value]
    return value.clone() if is_tensor(value) else value
