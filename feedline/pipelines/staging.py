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
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.released import keeps_twin

Fields = str | Iterable[str] | None


class Staging:
    __slots__ = ()

    _lineage: Lineage

    def _upstream(self) -> Upstream:
        raise NotImplementedError

    def _with_stage(
        self, stage: StageAdapter, key: int, meta: dict[str, Any], lineage: Lineage
    ) -> Self:
        raise NotImplementedError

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
