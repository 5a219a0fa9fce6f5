"""The methods that add a stage, which pipelines and streams share."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from feedline.contract.arguments import bind
from feedline.contract.protocols import Stage, Upstream
from feedline.contract.registry import registry
from feedline.contract.secrets import masked
from feedline.contract.signatures import parameters_of
from feedline.contract.stage_adapter import StageAdapter
from feedline.contract.usual_names import advice_on_method, with_advice_on_arguments
from feedline.contract.values.functions import PerBatch, per_sample
from feedline.core.batch import Batch, Sample
from feedline.core.digest import call_text
from feedline.core.errors import PluginError, UsageError
from feedline.core.layouts import Layout, layouts_of
from feedline.core.serialising import as_plain_json
from feedline.pipelines.plan.lineage import Lineage
from feedline.pipelines.released import keeps_twin

Fields = str | Iterable[str] | None
#: How many samples ``fields`` looks at.
EXAMPLES = 32


class Staging:
    __slots__ = ()

    _lineage: Lineage

    if not TYPE_CHECKING:  # A type checker would let every misspelled method through.

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # A property has raised this error: let it show.
                return object.__getattribute__(self, name)
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            advice = advice_on_method(name)
            if not (advice or name.startswith("_")) and name in registry().names("stage"):
                advice = f"Use apply({name!r})."
            raise AttributeError(f"{message}. {advice}" if advice else message, name=name, obj=self)

    def _upstream(self) -> Upstream:
        raise NotImplementedError

    def _with_stage(
        self, stage: StageAdapter, key: int, meta: dict[str, Any], lineage: Lineage
    ) -> Self:
        raise NotImplementedError

    def _with_entries(self, entries: dict[str, Any], lineage: Lineage) -> Self:
        raise NotImplementedError

    def _as_twin(self) -> Self:
        """A copy on which further stages keep the first release's orders."""
        return self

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

    @with_advice_on_arguments
    @keeps_twin
    def apply(self, name: str, /, *, seed: int | None = None, **arguments: Any) -> Self:
        """Add a registered stage, such as a crop, a flip or ``normalize``.

        The command ``feedline plugins`` lists the stages, and ``feedline plugins NAME`` shows the
        arguments of one. Most stages do nothing until samples are read, but some look at the data
        now, as ``normalize`` does to compute its statistics.

        Args:
            name: The stage's name.
            seed: Seeds the stage's random draws. By default, the last seed given earlier in the
                chain, else 0. It is also passed to a stage that has an argument of this name.
            **arguments: The stage's own arguments, which are checked against its signature.

        Returns:
            A new pipeline or stream, whose samples pass through the stage.

        Raises:
            UsageError: If the stage is unknown, or an argument is unknown, missing or invalid.
            PluginError: If two packages register the name, or its factory returns no stage.

        Example:
            >>> images = fl.source("gaussian", size=8, as_image=True)
            >>> images.apply("random_crop", size=24).apply("flip")[0]["image"].shape
            (3, 24, 24)
        """
        if not isinstance(name, str):
            raise UsageError("apply() takes the name of a stage. For a function, use map().")
        if name not in registry().names("stage") and callable(getattr(type(self), name, None)):
            raise UsageError(f"{name} is a method, not a registered stage. Call .{name}(...).")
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
        """Apply a function to each sample, whenever that sample is read.

        Results can be reproduced only if the function draws from its ``rng``, or ``seed_globals``
        is set. An exception in it reaches the reader as a ``SampleError``.

        Args:
            fn: ``fn(sample)``, which returns the new sample as a dict. If it has a parameter named
                ``rng``, it gets a NumPy generator seeded for that position.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            reads: The only fields that it needs. It is then given just these and those in
                ``writes``. The others pass by, and are not decoded unless something else needs
                them.
            writes: The only fields that it changes or adds. This is checked, and lets ``balance``,
                ``where`` and ``column`` get other fields without running the function.
            thread_safe: Whether it may be called from several threads at once.
            seed_globals: Whether to seed ``random``, ``np.random``, torch's CPU generator and any
                albumentations transforms that it refers to for each sample, as torchvision's
                transforms need. The global generators are restored afterwards. A loader then uses
                no threads, but can use processes.

        Returns:
            A new pipeline or stream, with the function's results as its samples.

        Raises:
            UsageError: If ``fn`` cannot be called, or ``reads`` is empty.

        Example:
            >>> def jitter(sample, rng):
            ...     return {**sample, "x": sample["x"] + rng.normal(0, 0.1)}
            >>> noisy = fl.source("arrays", data={"x": [1.0, 2.0]}).map(jitter, writes="x")
            >>> noisy[0] == noisy[0]
            True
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
        """Apply a function to many samples at once, which is faster than ``map`` for array code.

        The function must keep the number of rows. Each row of its result must depend on that row
        and its key alone, or results will change with the batch size and the number of ranks. An
        exception in it reaches the reader as a ``SampleError``.

        Args:
            fn: ``fn(batch)``, which takes and returns a dict of columns. A column is a NumPy array,
                or a list if its values are not numbers of one shape and dtype. If it has a
                parameter named ``keys``, it gets one uint64 for each row to seed random draws with.
            seed: Seeds the keys. By default, the last seed given earlier in the chain, else 0.
            reads: The only fields that it needs, as for ``map``.
            writes: The only fields that it changes or adds, as for ``map``.
            thread_safe: Whether it may be called from several threads at once.

        Returns:
            A new pipeline or stream, with the rows of the function's results as its samples.

        Raises:
            UsageError: If ``fn`` cannot be called, or ``reads`` is empty.

        Example:
            >>> data = fl.source("arrays", data={"x": [1, 2, 3]})
            >>> data.map_batch(lambda batch: {**batch, "y": batch["x"] ** 2}).column("y")
            array([1, 4, 9])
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
