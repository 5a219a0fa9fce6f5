"""Lending the global generators to code that draws from them, and giving them back unchanged.

Code runs between two looks at the generators' states. If one has changed that was not seeded, that
result is thrown away, and from then on each sample is made with that generator seeded by its key.

The model draws from the same generators, so all this is sound only while the training loop waits.
Code that may draw therefore never runs on a loader's threads.
"""

import ctypes
import random
import re
import secrets
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from feedline.contract.values.reach import reachable
from feedline.core.errors import ChainError, listing
from feedline.core.runtime.locks import Lock, cached_property

Result = TypeVar("Result")
#: Takes a sample's key.
Seed: TypeAlias = Callable[[int], None]

_lock = Lock()
_ALL = ("random", "np.random", "torch")
_TWISTER_BYTES = 624 * 4 + 4
_TORCH_DRAWS = re.compile(r"rand(n|int|perm)?(_like)?|normal|bernoulli|multinomial|poisson|dropout")
_DRAWING_METHODS = {"normal_", "uniform_", "bernoulli_", "random_", "exponential_", "rvs"}
_PEEKS = {"initial_seed", "fork_rng", "get_rng_state", "get_state", "getstate"}
_RANDOM_TRANSFORM = re.compile("Random|Jitter|Augment|AugMix|Gaussian|Elastic|JPEG")


class AgainError(Exception):
    """The code has drawn without a seed. Call it again, on input that it has not touched."""


def until_settled(work: Callable[..., Result], *arguments: Any) -> Result:
    while True:
        try:
            return work(*arguments)
        except AgainError:
            continue


class _NumPyStates:
    """``get_state`` takes 40 µs, and most reads find the state that the last one left."""

    def __init__(self) -> None:
        self._latest: tuple[bytes, Any] = b"", None

    def current(self) -> tuple[Any, Any]:
        """What to compare, and what to give ``set_state``."""
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if not isinstance(bits, np.random.MT19937):
            return repr(state := np.random.get_state(legacy=False)), state
        words = ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
        # A normal number that is held back lies not in the words, but in the object around them.
        owner = np.random.random.__self__  # type: ignore[attr-defined]
        memory = ctypes.string_at(id(owner), type(owner).__basicsize__)[object.__basicsize__ :]
        known, state = self._latest
        if words + memory != known:
            self._latest = words + memory, (state := np.random.get_state(legacy=False))
        return (words, state["has_gauss"]), state


_numpy = _NumPyStates()


class _States:
    def __init__(self) -> None:
        marks, self._numpy = _numpy.current()
        self.marks = {"random": random.getstate(), "np.random": marks}
        if torch := sys.modules.get("torch"):
            self._torch = torch.default_generator.get_state()
            self.marks["torch"] = self._torch.numpy().tobytes()

    def changed_in(self, later: "_States") -> set[str]:
        return {name for name, mark in self.marks.items() if later.marks[name] != mark}

    def restore(self, names: Collection[str]) -> None:
        if "random" in names:
            random.setstate(self.marks["random"])
        if "np.random" in names:
            np.random.set_state(self._numpy)
        if "torch" in names and "torch" in self.marks:
            sys.modules["torch"].default_generator.set_state(self._torch)


def seed_generators(key: int, names: Collection[str] = _ALL) -> None:
    # All three are Mersenne twisters, so equal seeds would give them equal streams.
    if "random" in names:
        random.seed(key)
    if "np.random" in names:
        np.random.seed([key >> 32, key & 0xFFFFFFFF, 1])
    if "torch" in names and (torch := sys.modules.get("torch")):
        torch.default_generator.manual_seed(key)


class Look(NamedTuple):
    """What can be told of some code without running it."""

    names_a_generator: bool
    #: Whether it may go by a generator's state, and leave that as it was.
    peeks: bool
    #: Albumentations keeps generators inside its transforms. Those of one seed share a number.
    transforms: list[tuple[int, Any]]
    has_torchvision_v2: bool
    has_to_tensor: bool

    @classmethod
    def at(cls, owner: Any) -> "Look":
        values = [*reachable(owner)]
        codes = [value for value in values if isinstance(value, CodeType)]
        keywords = {name for c in codes for e in c.co_consts if isinstance(e, tuple) for name in e}
        is_named = any(map(_is_generator, values)) or (
            "generator" not in keywords and any(map(_draws_from_torch, values))
        )
        transforms = [v for v in values if callable(getattr(type(v), "set_random_seed", None))]
        # Seeding one seeds those inside it.
        inner = {id(each) for one in transforms for each in [*reachable(one)][1:]}
        outer = [each for each in transforms if id(each) not in inner]
        seeds = [each if (seed := getattr(each, "seed", None)) is None else seed for each in outer]
        theirs = [v for v in values if _home_of(v).startswith("torchvision.transforms")]
        names = {name for code in codes for name in code.co_names}
        return cls(
            is_named,
            peeks=bool(names & _PEEKS) and (is_named or "torch" in names),
            transforms=[(seeds.index(s) + 1, each) for s, each in zip(seeds, outer, strict=True)],
            has_torchvision_v2=any(".v2" in _home_of(each) for each in theirs),
            has_to_tensor=any(_name_of(each) == "ToTensor" for each in theirs),
        )


def _name_of(value: Any) -> str:
    return (value if isinstance(value, type) else type(value)).__name__


def _home_of(value: Any) -> str:
    if isinstance(value, type(sys)):
        return value.__name__
    return str((value if isinstance(value, type) else type(value)).__module__)


def _is_generator(value: Any) -> bool:
    functions: Any = random.random, np.random.random
    generators = (random, np.random, np.random.seed, *(each.__self__ for each in functions))
    is_random_step = _home_of(value).startswith(("torchvision.transforms", "kornia", "timm.data"))
    return any(value is each for each in generators) or bool(
        is_random_step and _RANDOM_TRANSFORM.search(_name_of(value))
    )


def _draws_from_torch(value: Any) -> bool:
    if isinstance(value, CodeType):
        return not _DRAWING_METHODS.isdisjoint(value.co_names)
    is_torchs = type(value) is type(len) and str(value.__module__).startswith("torch")
    return is_torchs and bool(_TORCH_DRAWS.fullmatch(value.__name__))


class Draws:
    """The use that some code of the user's makes of the global generators."""

    def __init__(self, owner: Any, is_declared: bool = False, is_likely: bool = False) -> None:
        self._owner, self._is_declared, self._is_likely = owner, is_declared, is_likely
        self._is_untried = True
        #: The generators that it has been seen to use.
        self._used: frozenset[str] = frozenset()
        #: For code that cannot be seeded, the states in which it left them at its first try.
        self._first_end: _States | None = None
        self._is_alone = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Draws, (self._owner, self._is_declared, self._is_likely)

    @cached_property
    def look(self) -> Look:
        return Look.at(self._owner)

    def look_again(self) -> None:
        """The user may have given it other transforms since."""
        vars(self).pop("look", None)

    @property
    def may_draw(self) -> bool:
        return self._is_likely or bool(
            self._seeded or self.look.transforms or self.look.names_a_generator
        )

    @property
    def _seeded(self) -> Collection[str]:
        return _ALL if self._is_declared or self.look.peeks else self._used

    @property
    def _is_watched(self) -> bool:
        is_in_the_loop = threading.current_thread() is threading.main_thread()
        return is_in_the_loop or self._is_alone or self.may_draw

    def _seed(self, key: int, names: Collection[str] | None = None) -> None:
        seed_generators(key, self._seeded if names is None else names)
        for number, transform in self.look.transforms:
            transform.set_random_seed(key + number * 2**64)

    def by_sample(self, work: Callable[[Seed | None], Result]) -> Result:
        """``work`` calls its argument before each sample, unless that is None. It may be redone."""
        if not self._is_watched:
            return work(None)
        if self._is_untried and self.may_draw and "torch" in sys.modules:
            return self._first_try(work)
        with _lock, self._watching(self._note):
            return work(self._seed if self._seeded or self.look.transforms else None)

    def _first_try(self, work: Callable[[Seed], Result]) -> Result:
        """With all the seeds and a look at each sample, so that no usual draw needs a redo."""
        seeded: list[_States] = []

        def note() -> None:
            self._used |= seeded.pop().changed_in(_States()) if seeded else set()

        with self.borrowed() as seed_all:

            def seed(key: int) -> None:
                note()
                seed_all(key)
                seeded.append(_States())

            result = work(seed)
            note()
        self._is_untried = False
        return result

    def _note(self, drawn: set[str], after: _States) -> None:
        if drawn.difference(self._seeded):
            self._used |= drawn
            raise AgainError

    def by_batch(self, work: Callable[[], Result]) -> Result:
        """For code that cannot be seeded sample by sample. It may seed the generators itself."""
        if not self._is_watched:
            return work()
        if self.look.transforms:
            raise _unseedable(["albumentations"])
        with _lock, self._watching(self._judge, scrambles=self._first_end is not None):
            return work()

    def _judge(self, drawn: set[str], after: _States) -> None:
        """A second try from other states tells a draw from a seed, and from a model being built."""
        first, self._first_end = self._first_end, None
        if drawn <= self._used:
            return
        if first is None:
            self._first_end = after
            raise AgainError
        if free := drawn & first.changed_in(after):
            raise _unseedable(sorted(free))
        self._used |= drawn

    @contextmanager
    def _watching(
        self, conclude: Callable[[set[str], _States], None], scrambles: bool = False
    ) -> Iterator[None]:
        """A failure may follow from an unseeded draw too, so ``conclude`` comes first."""
        before = start = _States()
        if scrambles:
            seed_generators(secrets.randbits(63))
            start = _States()
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        finally:
            after = _States()
            before.restore(before.changed_in(after))
        if after.marks.keys() != before.marks.keys():  # It has imported torch.
            raise AgainError
        conclude(start.changed_in(after), after)
        if failure:
            raise failure

    @contextmanager
    def borrowed(self) -> Iterator[Seed]:
        """For code that cannot be run twice. Yields what seeds all the generators."""
        with _lock:
            before = _States()
            try:
                yield lambda key: self._seed(key, _ALL)
            finally:
                before.restore(_ALL)

    def once(self, key: int, work: Callable[[], Result]) -> Result:
        """For one call that cannot be redone."""
        if not self._is_watched:
            return work()
        with self.borrowed() as seed:
            seed(key)
            if self.may_draw:
                return work()
            start, result = _States(), work()
            self._used |= start.changed_in(_States())
            return result


def changes_generators(work: Callable[[], object]) -> bool:
    """Whether it draws from, or seeds, any of them. They are left as they were."""
    with Draws(None).borrowed() as seed:
        seed(0x5EED)  # Or a seed that it has set before would change nothing.
        start = _States()
        work()
        return bool(start.changed_in(_States()))


@contextmanager
def alone(draws: Iterable[Draws]) -> Iterator[None]:
    """While the training loop waits for a read, that can be watched on any thread."""
    for each in (draws := [*draws]):
        each._is_alone = True
    try:
        yield
    finally:
        for each in draws:
            each._is_alone = False


def _unseedable(names: list[str]) -> ChainError:
    return ChainError(
        f"it draws from {listing(names)} for a whole batch, so its samples would change with the "
        "batch size. Give it the parameter keys, and draw for each row from "
        "np.random.default_rng(key). Or use map(), whose draws are seeded for each sample, or "
        "loader(collate_fn=), whose draws follow from the step."
    )
