"""The methods that add a stage, which pipelines and streams share."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from feedline.contract.arguments import bind
from feedline.contract.functions import PerBatch, per_sample
from feedline.contract.protocols import Stage, Upstream
from feedline.contract.registry import registry
from feedline.contract.secrets import masked
from feedline.contract.signatures import parameters_of
from feedline.contract.stage_adapter import StageAdapter
from feedline.core.batch import Batch, Sample
from feedline.core.digest import call_text
from feedline.core.errors import PluginError, UsageError
from feedline.core.jsonable import as_plain_json
from feedline.core.layouts import Layout, layouts_of
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.released import keeps_twin

Fields = str | Iterable[str] | None
#: How many samples ``fields`` looks at.
EXAMPLES = 32


class Staging:
    __slots__ = ()

    _lineage: Lineage

    def _upstream(self) -> Upstream:
        raise NotImplementedError

    def _with_stage(
        self, stage: StageAdapter, key: int, meta: dict[str, Any], lineage: Lineage
    ) -> Self:
        raise NotImplementedError

    def _with_entries(self, entries: dict[str, Any], lineage: Lineage) -> Self:
        raise NotImplementedError

    def _examples(self) -> list[Sample]:
        """A few samples, each as it is when it is read alone."""
        raise NotImplementedError

    @property
    def fields(self) -> dict[str, Layout]:
        """Each field's ``dtype`` and ``shape``, as up to 32 samples show them.

        ``dtype`` is NumPy's for arrays and numbers, the type for other values, and None where
        samples differ. ``shape`` has None for a side that differs, and is None for what is no
        array. The samples come from all over an epoch, or from its start if reading elsewhere
        would fetch or decode further files. They are read anew each time.

        Example:
            >>> fl.source("arrays", data={"words": [[1], [2, 3]]}).fields
            {'words': Layout(dtype=dtype('int64'), shape=(None,))}
        """
        return layouts_of(self._examples())

    @keeps_twin
    def with_meta(self, /, **entries: Any) -> Self:
        """Add to ``meta``, which later stages see and shard sets keep. No sample changes.

        Args:
            **entries: Values that JSON can hold. One replaces an earlier entry of its name.

        Returns:
            The same samples in the same order, with those entries in their ``meta``.

        Raises:
            UsageError: If JSON cannot hold an entry.

        Example:
            >>> fl.source("gaussian").with_meta(class_to_idx={"cat": 0, "dog": 1}).meta
            {'classes': 2, 'class_to_idx': {'cat': 0, 'dog': 1}}
        """
        try:
            plain = as_plain_json(entries)
        except (TypeError, ValueError) as error:
            raise UsageError(f"with_meta() takes what JSON can hold. {error}.") from None
        return self._with_entries(plain, self._lineage.then(call_text("with_meta", **plain)))

    @keeps_twin
    def apply(self, name: str, /, *, seed: int | None = None, **arguments: Any) -> Self:
        """Add a registered stage."""
        if not isinstance(name, str):
            raise UsageError("apply() takes the name of a stage. For a function, use map().")
        factory = registry().find("stage", name).factory
        own_seed = {"seed": seed} if seed is not None and "seed" in parameters_of(factory) else {}
        bound = bind(f"stage {name!r}", factory, arguments | own_seed)
        stage = factory(**bound.values)
        if not callable(stage):
            raise PluginError(f"the factory of stage {name!r} must return fn(batch, keys)")
        call = call_text("apply", name, **bound.identifying | {"seed": seed})
        return self._add(stage, name, f"stage {name!r}", call, seed)

    @keeps_twin
    def map(
        self,
        fn: Callable[..., Sample],
        *,
        seed: int | None = None,
        reads: Fields = None,
        writes: Fields = None,
        thread_safe: bool = False,
        seed_globals: bool = False,
    ) -> Self:
        """Apply ``fn(sample)``, or ``fn(sample, rng)`` if it names that parameter.

        ``writes`` names the only fields that it changes, which spares later stages a scan.
        ``seed_globals`` is for code that draws from global generators, as torchvision does.
        """
        stage = per_sample(
            fn, reads=reads, writes=writes, thread_safe=thread_safe, seed_globals=seed_globals
        )
        return self._add(stage, "map", call_text("map", fn), call_text("map", fn, seed=seed), seed)

    @keeps_twin
    def map_batch(
        self,
        fn: Callable[..., Batch],
        *,
        seed: int | None = None,
        reads: Fields = None,
        writes: Fields = None,
        thread_safe: bool = False,
    ) -> Self:
        """Apply ``fn(batch)``, or ``fn(batch, keys)`` with one uint64 key a row.

        Each row of the result must depend on that row and its key alone.
        """
        stage = PerBatch(fn, reads, writes, thread_safe)
        call = call_text("map_batch", fn, seed=seed)
        return self._add(stage, "map_batch", call_text("map_batch", fn), call, seed)

    def _add(self, stage: Stage, kind: str, name: str, call: str, seed: int | None) -> Self:
        name = masked(name)
        try:
            meta = stage.prepare(self._upstream()) if hasattr(stage, "prepare") else None
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        lineage, key = self._lineage.keyed(kind, seed)
        return self._with_stage(
            StageAdapter(stage, name), key, as_plain_json(meta or {}), lineage.then(call)
        )
