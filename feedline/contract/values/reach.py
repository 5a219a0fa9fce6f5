"""What a user's function or object refers to: its globals, closures and attributes, and theirs.

The look is brief, since it is taken before each pass. Of a long list it sees only some items, and
it does not enter the code of libraries.
"""

import collections
import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from feedline.contract.values.copies import is_tensor
from feedline.contract.values.evidence import is_installed

_MOST_VALUES = 20_000
_LONGEST_WHOLE, _ITEMS_OF_LONGER = 256, 16
_MOST_HASHED_ITEMS = 2**18
_MOST_HASHED_BYTES, _VALUES_OF_LARGER = 2**25, 4096
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
#: Their objects lead to the whole program, and change all the time.
_NOT_ENTERED = {"logging", "threading", "multiprocessing", "feedline"}


class _Mentions(NamedTuple):
    #: A name, and the attributes that are taken of it in a row, as in ``np.random.normal``.
    chains: list[list[str]]
    imports: list[str]


@functools.lru_cache(maxsize=1024)
def _mentions(code: CodeType) -> _Mentions:
    found, is_open = _Mentions([], []), False
    for each in dis.get_instructions(code):
        if is_open and each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found.chains[-1].append(each.argval)
        elif each.opname != "EXTENDED_ARG":
            is_open = each.opname.startswith(
                ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
            )
            if is_open:
                found.chains.append(
                    [each.argval if isinstance(each.argval, str) else each.argval[-1]]
                )
        if each.opname == "IMPORT_NAME":
            found.imports.extend({each.argval, each.argval.partition(".")[0]})
        elif each.opname == "IMPORT_FROM":
            found.chains.append(["", each.argval])
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        for known, more in zip(found, _mentions(inner), strict=True):
            known.extend(more)  # type: ignore[attr-defined]
    return found


def _followed(value: Any, attributes: list[str]) -> Any:
    """As far as they lead through modules."""
    for name in attributes:
        if isinstance(value, ModuleType):
            try:
                value = getattr(value, name)
            except Exception:
                return None
    return value


class _Walk:
    def __init__(self, owners: Iterable[Any]) -> None:
        self._pending = collections.deque(owners)
        #: Installed packages whose code is looked into like the user's.
        self._packages = {_package_of(getattr(each, "__module__", "")) for each in self._pending}
        self._packages -= {"feedline", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}

    def __iter__(self) -> Iterator[Any]:
        seen: dict[int, Any] = {}
        for _ in range(_MOST_VALUES):
            if not self._pending:
                return
            value = self._pending.popleft()
            if isinstance(value, _SCALARS):
                yield value
            elif id(value) not in seen:
                yield seen.setdefault(id(value), value)
                self._pending.extend(self._parts_of(value))

    def _is_users(self, module: Any) -> bool:
        return _package_of(module) in self._packages or not is_installed(str(module))

    def _parts_of(self, value: Any) -> Iterable[Any]:
        if isinstance(value, ModuleType | np.ndarray | CodeType) or is_tensor(value):
            return ()
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, MethodType | BuiltinMethodType):
            owner = () if isinstance(value.__self__, ModuleType) else (value.__self__,)
            return (*owner, getattr(value, "__func__", None))
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, classmethod | staticmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, type):
            own = (vars(kind) for kind in value.__mro__ if self._is_users(kind.__module__))
            return [each for members in own for n, each in members.items() if n != "__slotnames__"]
        if _package_of(type(value).__module__) in _NOT_ENTERED:
            return ()
        items = _some_items(value) if isinstance(value, _CONTAINERS) else ()
        return (*items, *_attributes(value), type(value))

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        code, scope = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                scope[name] = cell.cell_contents
        yield from (function.__defaults__, function.__kwdefaults__, *vars(function).values())
        if not self._is_users(function.__globals__.get("__name__")):
            yield from scope.values()
            return
        yield code
        chains, imports = _mentions(code)
        modules = [sys.modules[name] for name in imports if name in sys.modules]
        for name, *attributes in chains:
            if name in scope or (name in function.__globals__ and name not in code.co_varnames):
                yield _followed(scope.get(name, function.__globals__.get(name)), attributes)
            elif attributes:
                yield from (_followed(module, attributes) for module in modules)


def _package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def _attributes(value: Any) -> list[Any]:
    with contextlib.suppress(AttributeError, TypeError):
        return [*object.__getattribute__(value, "__dict__").values()]
    slots = vars(type(value)).get("__slots__", ())
    return [getattr(value, name, None) for name in slots if isinstance(name, str)]


def _some_items(container: Any) -> list[Any]:
    items = container.items() if isinstance(container, dict) else container
    if len(container) <= _LONGEST_WHOLE:
        return [*items]
    if isinstance(container, list | tuple):
        return [*container[:: len(container) // _ITEMS_OF_LONGER]]
    return [*itertools.islice(items, _ITEMS_OF_LONGER)]


def reachable(*owners: Any) -> Iterator[Any]:
    """The nearest come first. A function of the user's is followed by its code."""
    return iter(_Walk(owners))


def _hash_of(container: Any) -> int:
    """Of items that can change, it knows only which objects they are."""
    items = tuple(container.values() if isinstance(container, dict) else container)
    try:
        return hash(items)
    except TypeError:
        return hash(tuple(map(id, items)))


def stamp_of(*owners: Any) -> int:
    """Within one process, it changes when their code is defined anew, or a value that it uses."""
    stamp, room = xxhash.xxh3_64(), _MOST_HASHED_BYTES
    for value in reachable(*owners):
        if is_tensor(value):
            with contextlib.suppress(TypeError, RuntimeError):
                value = value.detach().numpy()
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            is_whole = value.nbytes <= room and not isinstance(value, np.memmap)
            room -= value.nbytes * is_whole
            some = value if is_whole else value.flat[:: value.size // _VALUES_OF_LARGER + 1]
            stamp.update(np.ascontiguousarray(some).reshape(-1).view(np.uint8).data)
            mark: Any = value.shape
        elif isinstance(value, (*_SCALARS, CodeType)):
            # The hashes of -1 and -2 are equal.
            mark = type(value), value if isinstance(value, int | float) else hash(value)
        elif isinstance(value, _CONTAINERS):
            mark = len(value), _LONGEST_WHOLE < len(value) <= _MOST_HASHED_ITEMS and _hash_of(value)
        else:
            mark = None if isinstance(value, MethodType | BuiltinMethodType) else id(value)
        stamp.update(repr(mark).encode())
    return stamp.intdigest()
