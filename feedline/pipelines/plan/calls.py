"""What a pipeline was built from: its calls, their text, its keys, and what decides its order."""

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from feedline.contract.facts import Facts
from feedline.contract.secrets import as_given, for_storage, masked
from feedline.core.checking import whole_number
from feedline.core.digest import derive_key, digest
from feedline.kernels.ahead import helpers
from feedline.pipelines.plan.node import Flat

Body = TypeVar("Body")


@functools.lru_cache(maxsize=64)
def _stored_order(order: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(for_storage(step, is_stamped=True) for step in order)


@dataclass(frozen=True)
class Lineage:
    #: Stands for the source, or for all the sources of a mix.
    identity: str
    #: The pipeline as one would type it, without paths. Show and store only the forms below.
    text: str
    #: The source and the ordering stages, each with all that its order depends on.
    order: tuple[str, ...]
    seed: int = 0
    kinds: tuple[str, ...] = ()
    #: What the sources say of their content beyond their identity. A state is held to it
    #: only if it has some too.
    evidence: str = ""
    #: What the sources want shown beside the text. It is no part of any name or order.
    details: tuple[str, ...] = ()
    #: Of its loaders' states, if it was built as for a state of an earlier version.
    state_version: int | None = None

    @property
    def _detailed(self) -> str:
        return self.text + "".join(f" [{each}]" for each in self.details)

    @property
    def shown_text(self) -> str:
        return masked(self._detailed)

    @property
    def shown_order(self) -> tuple[str, ...]:
        return tuple(map(masked, self.order))

    @property
    def stored_text(self) -> str:
        return for_storage(self._detailed)

    @property
    def stored_order(self) -> tuple[str, ...]:
        return _stored_order(self.order)

    @property
    def name(self) -> tuple[str, ...]:
        """What a shard set knows its pipeline by."""
        return masked(self.text), *self.shown_order, *([self.evidence] if self.evidence else [])

    @classmethod
    def of_source(cls, call: str, length: int, fingerprint: str | None) -> "Lineage":
        content = "" if fingerprint is None else f", content {digest(fingerprint)}"
        order = f"{call} [{length:,} samples{content}]" if length else call
        identity = digest(as_given(order))
        if masked(call) != as_given(
            call
        ):  # A value that will be hidden decides the order all the same.
            order += f" [identity {identity[:8]}]"
        return cls(identity, call, (order,))

    @classmethod
    def of_parts(
        cls, name: str, parts: list["Lineage"], arguments: str = "", shares: str | None = None
    ) -> "Lineage":
        """``shares`` stands for the arguments of a mix, however they were spelled."""
        seeds = [part.seed for part in parts]
        seed = seeds[0] if len(set(seeds)) == 1 else derive_key(*seeds)
        order = f"{name}([{', '.join('.'.join(part.order) for part in parts)}])"
        return cls(
            identity=digest(*(part.identity for part in parts)),
            text=f"{name}([{', '.join(part.text for part in parts)}]{arguments})",
            order=(order if shares is None else f"{order} [shares {shares}] [seed {seed}]",),
            seed=seed,
            kinds=tuple(kind for part in parts for kind in part.kinds),
            evidence=digest(*evidence) if any(evidence := [p.evidence for p in parts]) else "",
            details=tuple(dict.fromkeys(each for part in parts for each in part.details)),
            state_version=min(filter(None, (part.state_version for part in parts)), default=None),
        )

    @classmethod
    def of_joined(cls, parts: list["Lineage"], arguments: str) -> "Lineage":
        """It keeps the first part's identity and order, so joining moves no split or shuffle."""
        first, every = parts[0], cls.of_parts("join", parts, arguments)
        kinds = functools.reduce(operator.or_, (Counter(part.kinds) for part in parts))
        content = (text for part in parts[1:] for text in (*part.shown_order, part.evidence))
        return replace(
            every,
            identity=first.identity,
            order=first.order,
            seed=first.seed,
            kinds=tuple(kinds.elements()),
            evidence=digest(first.evidence, arguments, *content),
        )

    def keyed(self, kind: str, seed: int | None) -> tuple["Lineage", int]:
        """The lineage with a random stage counted, and that stage's key."""
        seed = self.seed if seed is None else whole_number("seed", seed, least=None)
        key = derive_key(seed, self.identity, kind, self.kinds.count(kind))
        return replace(self, seed=seed, kinds=(*self.kinds, kind)), key

    def then(self, call: str) -> "Lineage":
        return replace(self, text=f"{self.text}.{call}")

    def then_ordering(self, call: str, deciding: str | None = None, **stamps: str) -> "Lineage":
        """``deciding`` is the call without the arguments that the stamps cover.

        Stamps stand for what the stage found in the data, such as its selection or blocks.
        """
        order = " ".join([deciding or call, *(f"[{name} {each}]" for name, each in stamps.items())])
        return replace(self.then(call), order=(*self.order, order))

    def part(self, call: str, selection: str) -> "Lineage":
        """A subset is a source of its own: its positions must not share keys with its sibling's."""
        subset = self.then_ordering(call, selection=selection)
        return replace(subset, identity=digest(self.identity, selection))


class Call(NamedTuple):
    """``build(*inputs, **arguments)``, as it was asked for, so that it can be made again."""

    build: Callable[..., Any]
    #: The calls that made what it builds on: none for a source, and several for a mix.
    inputs: tuple["Call", ...]
    arguments: Mapping[str, Any]
    #: For a call that gives several parts, the name of this one.
    part: str | None = None


@dataclass(frozen=True, eq=False)
class Built(Generic[Body]):
    """All that a pipeline or stream is. A *builder* makes one from those before it."""

    #: A tree of nodes, or a stream's chain.
    node: Body
    lineage: Lineage
    facts: Facts
    #: The last call. None after pickling, which the arguments need not survive.
    call: Call | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Built, (Flat(self.node), self.lineage, self.facts)

    def then(self, node: Body, lineage: Lineage) -> "Built[Body]":
        return Built(node, lineage, self.facts)

    @property
    def last_call(self) -> Call:
        return self.call or Call(_itself, (), {"built": self})


class Holder(Protocol):
    """What users have in their hands: a pipeline, a loader or a dataset."""

    _built: Built[Any]

    def _rebuilt(self, built: Built[Any]) -> None:
        """Go on with another pipeline in place of its own."""


#: If a stored thing turns out to have another split, these must not keep the other parts of ours.
HOLDERS: weakref.WeakSet[Holder] = weakref.WeakSet()


def called(build: Callable[..., Any], /, *inputs: Built[Any], **arguments: Any) -> Any:
    """Run a builder, and record the call on what it gives: a ``Built``, or a dict of parts."""
    call = Call(build, tuple(each.last_call for each in inputs), arguments)
    if isinstance(name := arguments.get("name"), str) and name.isidentifier():
        helpers.expect(name)
    made = build(*inputs, **arguments)
    if isinstance(made, dict):
        return {name: replace(each, call=call._replace(part=name)) for name, each in made.items()}
    return replace(made, call=call)


def _itself(built: Built[Any]) -> Built[Any]:
    return built
