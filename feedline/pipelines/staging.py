"""The methods that add a stage, which pipelines and streams share."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self

from feedline.contract.arguments import bind
from feedline.contract.bases import Stage, Upstream
from feedline.contract.fields import Field
from feedline.contract.registry import registry
from feedline.contract.secrets import as_private, is_built_in, masked
from feedline.contract.signatures import parameters_of
from feedline.contract.stage_adapter import StageAdapter, adapted
from feedline.contract.usual_names import advice_on_method, with_advice_on_arguments
from feedline.contract.values.functions import PerBatch, per_sample
from feedline.core.batch import Batch, Sample
from feedline.core.digest import Private, call_text
from feedline.core.errors import PluginError, UsageError
from feedline.core.serialising import as_plain_json
from feedline.pipelines.plan.calls import HOLDERS, Body, Built, called

Fields = str | Iterable[str] | None
#: How many samples ``fields`` looks at.
EXAMPLES = 32


class Staging(Generic[Body]):
    __slots__ = ("__weakref__", "_built")

    def __init__(self, built: Built[Body]) -> None:
        self._built = built
        HOLDERS.add(self)

    def _rebuilt(self, built: Built[Body]) -> None:
        self._built = built

    if not TYPE_CHECKING:  # A type checker would let every misspelled method through.

        def __getattr__(self, name: str) -> Any:
            if hasattr(type(self), name):  # A property has raised this error: let it show.
                return object.__getattribute__(self, name)
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            advice = advice_on_method(name)
            if not (advice or name.startswith("_")) and name in registry().names("stage"):
                advice = f"Use apply({name!r})."
            raise AttributeError(f"{message}. {advice}" if advice else message, name=name, obj=self)

    def _then(self, build: Callable[..., Built[Body]], /, **arguments: Any) -> Self:
        return type(self)(called(build, self._built, **arguments))

    @staticmethod
    def _attached(base: Built[Any], stage: StageAdapter, key: int, /) -> Any:
        """The node or chain with a further stage."""
        raise NotImplementedError

    @staticmethod
    def _fair_sample(node: Any, most_samples: int, /) -> Iterator[Batch]:
        """What a stage's ``prepare`` may read."""
        raise NotImplementedError

    @classmethod
    def _training_sample(
        cls, base: Built[Any], most_samples: int, fields: Sequence[str], /
    ) -> Iterator[Batch]:
        return cls._fair_sample(base.node, most_samples)

    @classmethod
    def _upstream(cls, base: Built[Any]) -> Upstream:
        batches = functools.partial(cls._fair_sample, base.node)
        return Upstream(base.facts, batches, functools.partial(cls._training_sample, base))

    @staticmethod
    def _stages_of(node: Any, /) -> list[StageAdapter]:
        raise NotImplementedError

    def _examples(self) -> list[Sample]:
        """A few samples, each as it is when it is read alone."""
        raise NotImplementedError

    @property
    def fields(self) -> dict[str, Field]:
        """Each field's record: its ``dtype`` and ``shape``, ``kind``, ``nodata`` and ``classes``.

        The dtype and shape are as up to 32 samples show them. Those come from all over an epoch, or
        from its start if reading elsewhere would fetch or decode further files. They are read anew
        each time.

        Example:
            >>> fl.source("arrays", data={"words": [[1], [2, 3]]}).fields
            {'words': Field(dtype=dtype('int64'), shape=(None,))}
        """
        return self._built.facts.records.seen_in(self._examples())

    @property
    def meta(self) -> dict[str, Any]:
        """A copy of what the source and stages say about the data, such as class names.

        It holds only what JSON can hold, and shard sets keep it. Add to it with ``with_meta``.

        Example:
            >>> fl.source("gaussian", classes=3).meta
            {'classes': 3}
        """
        return dict(as_plain_json(self._built.facts.meta))

    def with_meta(self, /, **entries: Any) -> Self:
        """Add to ``meta``, which later stages see and shard sets keep. No sample changes.

        Args:
            **entries: Values that JSON can hold. One replaces an earlier entry of its name.

        Returns:
            The same samples in the same order, with those entries in their ``meta``.

        Raises:
            UsageError: If JSON cannot hold an entry, or it gives a class another number than the
                samples have.

        Example:
            >>> fl.source("gaussian").with_meta(class_to_idx={"cat": 0, "dog": 1}).meta
            {'classes': 2, 'class_to_idx': {'cat': 0, 'dog': 1}}
        """
        try:
            plain = as_plain_json(entries)
        except (TypeError, ValueError) as error:
            raise UsageError(f"with_meta() takes what JSON can hold. {error}.") from None
        return self._then(self._with_meta, entries=plain)

    @with_advice_on_arguments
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
        return self._then(self._apply, name=name, factory=factory, seed=seed, arguments=arguments)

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

        It may draw from its ``rng``, or from ``random``, ``np.random``, torch's CPU generator and
        albumentations: those are seeded for each sample and then restored. An exception in it
        reaches the reader as a ``SampleError``.

        Args:
            fn: ``fn(sample)``, which returns the new sample as a dict. If it has a parameter named
                ``rng``, it gets a NumPy generator seeded for that position. Or one of torchvision's
                transforms, which is given each field as its kind.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            reads: The only fields that it needs. It is then given just these and those in
                ``writes``. The others pass by, and are not decoded unless something else needs
                them.
            writes: The only fields that it changes or adds. This is checked, and lets ``balance``,
                ``where`` and ``column`` get other fields without running the function.
            thread_safe: Whether it may be called from several threads at once.
            seed_globals: Says that it draws from the global generators, which keeps it off a
                loader's threads. Feedline finds that out by itself, except for rare draws that
                lie inside another library.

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
        return self._then(self._map, kind="map", stage=stage, seed=seed)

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
        and its key alone, or results will change with the batch size and the number of ranks. So
        one that draws from a global generator is refused. An exception in it reaches the reader as
        a ``SampleError``.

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
        return self._then(self._map, kind="map_batch", stage=stage, seed=seed)

    @classmethod
    def _with_meta(cls, base: Built[Body], entries: dict[str, Any]) -> Built[Body]:
        def may_be_written(name: str) -> bool:
            return any(each.traits.may_write(name) for each in cls._stages_of(base.node))

        # An entry about the label is for a renamed one, unless a stage has made a new label since.
        facts = base.facts
        for role in filter(may_be_written, facts.roles_in_doubt(entries)):
            if role in next(cls._fair_sample(base.node, 1), ()):
                facts = facts.stating({role: {"is_left": None}})
        facts = facts.given(entries)
        base.facts.refuse_renumbering(facts)
        return Built(base.node, base.lineage.then(call_text("with_meta", **entries)), facts)

    @classmethod
    def _apply(
        cls,
        base: Built[Body],
        name: str,
        factory: Callable[..., Any],
        seed: int | None,
        arguments: dict[str, Any],
    ) -> Built[Body]:
        own_seed = {"seed": seed} if seed is not None and "seed" in parameters_of(factory) else {}
        bound = bind(f"stage {name!r}", factory, arguments | own_seed)
        if not callable(stage := factory(**bound.values)):
            raise PluginError(f"the factory of stage {name!r} must return fn(batch, keys)")
        given = bound.identifying if is_built_in(factory) else as_private(bound.identifying)
        call = call_text("apply", name, **given | {"seed": seed})
        return cls._staged(base, stage, name, f"stage {name!r}", call, seed)

    @classmethod
    def _map(cls, base: Built[Body], kind: str, stage: Stage, seed: int | None) -> Built[Body]:
        name, call = (
            call_text(kind, Private(stage.feedline_function), seed=each) for each in (None, seed)
        )
        return cls._staged(base, stage, kind, name, call, seed)

    @classmethod
    def _staged(
        cls, base: Built[Body], stage: Any, kind: str, name: str, call: str, seed: int | None
    ) -> Built[Body]:
        adapter, facts = adapted(stage, masked(name), cls._upstream(base))
        lineage, key = base.lineage.keyed(kind, seed)
        return Built(cls._attached(base, adapter, key), lineage.then(call), facts)


def named_entry(entry: Any, what: str) -> tuple[str, dict[str, Any]]:
    """The name and arguments of a source or stage, as a recipe spells them."""
    if isinstance(entry, str):
        return entry, {}
    if not isinstance(entry, dict) or not isinstance(entry.get("name"), str):
        raise UsageError(f'{what} must be a name, or a table that has name = "..."')
    arguments = {key: value for key, value in entry.items() if key != "name"}
    nested = arguments.pop("arguments") if isinstance(arguments.get("arguments"), dict) else {}
    return entry["name"], arguments | nested
