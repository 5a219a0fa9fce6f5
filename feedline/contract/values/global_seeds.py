"""Lending the global generators to code that draws from them, and giving them back unchanged."""

import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.core.runtime.locks import Lock, cached_property

_SEARCH_DEPTH = 5
_LONGEST_SEARCHED = 200
_lock = Lock()


class GlobalSeeds:
    """Seeds ``random``, ``np.random``, torch's CPU generator, and the owner's albumentations."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return GlobalSeeds, (self._owner,)

    @cached_property
    def _transforms(self) -> list[Any]:
        """Albumentations keeps generators inside its transforms, so we must find those."""
        found: dict[int, Any] = {}
        if "albumentations" in sys.modules:
            _find_transforms(self._owner, _SEARCH_DEPTH, found)
        return list(found.values())

    @contextmanager
    def borrowed(self) -> Iterator[Callable[[int], None]]:
        """Yield ``seed(key)``."""
        with _lock:
            torch = sys.modules.get("torch")
            states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
            try:
                yield self.seed
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])
                if torch:
                    torch.set_rng_state(states[2])

    def seed(self, key: int) -> None:
        """For good, unless they are ``borrowed``."""
        # All three are Mersenne twisters, so equal seeds would give them equal streams.
        random.seed(key)
        np.random.seed([key >> 32, key & 0xFFFFFFFF, 1])
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(key)
        for number, transform in enumerate(self._transforms, 1):
            transform.set_random_seed(key + number * 2**64)


def global_states() -> dict[str, Any]:
    """Comparable values that change with each draw from a global generator."""
    _, words, *position = np.random.get_state()
    states = {"random": random.getstate(), "np.random": (np.array(words).tobytes(), position)}
    if torch := sys.modules.get("torch"):
        return states | {"torch": torch.get_rng_state().numpy().tobytes()}
    return states


def _find_transforms(value: Any, depth: int, found: dict[int, Any]) -> None:
    if inspect.ismodule(value) or isinstance(value, type):
        return
    if callable(getattr(type(value), "set_random_seed", None)):
        found[id(value)] = value
    elif depth:
        for part in _parts_of(value)[:_LONGEST_SEARCHED]:
            _find_transforms(part, depth - 1, found)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        short = len(value) <= _LONGEST_SEARCHED
        return [*(value.values() if isinstance(value, dict) else value)] if short else []
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        try:
            names = inspect.getclosurevars(value)
        except ValueError:  # A variable of the enclosing function has no value yet.
            return []
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*names.nonlocals.values(), *names.globals.values(), *defaults]
    methods = (vars(type(value)).get(name) for name in ("__call__", "__getitem__", "__iter__"))
    return [*getattr(value, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]
