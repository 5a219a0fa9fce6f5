"""A digest of users' code, of all that it refers to, and whether that is all that it follows.

A digest that differs for no reason costs a comparison. One that stays the same after a change
keeps stale data. So whatever cannot be seen into leaves the evidence incomplete.
"""

import builtins
import copyreg
import dis
import functools
import inspect
import json
import math
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from feedline.contract.values.digests import Digests
from feedline.contract.values.mapped import offset_in_file
from feedline.core.batch import Array
from feedline.core.digest import digest
from feedline.storage.paths import file_times

#: Modules that compute from their arguments alone, except where a name says otherwise.
_COMPUTING = re.compile(
    r"(?!.*\.(datasets|hub|io|distributed|pipelines)\b)(?:"
    r"feedline$|feedline\.(contract|core|integrations|kernels|plugins\.(?!sources))"
    r"|(_?(abc|bisect|codecs|collections|functools|hashlib|heapq|json|operator|random|struct)"
    r"|__future__|_thread|argparse|base64|builtins|cmath|contextlib|copy|copyreg|dataclasses|decimal|enum"
    r"|datetime|annotated_types|pydantic|pydantic_core"
    r"|fractions|itertools|logging|math|numbers|re|statistics|string|textwrap|threading|types"
    r"|typing|unicodedata|warnings|zlib|albucore|albumentations|cv2|einops|kornia|numba|numpy|PIL"
    r"|scipy|sentencepiece|skimage|sklearn|tiktoken|timm|tokenizers|torch|torchaudio|torchvision"
    r"|transformers)\b)"
)
#: Names by which those modules, and the values in a sample, reach outside.
_REACHING = re.compile(
    r"(^|_)(open|(im)?read|read(lines?|into)|load|load(txt|mat)|genfromtxt|from_?file|memmap"
    r"|pretrained|decode_image|truetype|exists|stat|r?glob|iterdir|is_file|DataSource|(utc)?now|today"
    r"|parse_args|FileType)($|_)"
)
_REACHING_BUILTINS = {"open", "input", "eval", "exec", "globals", "__import__", "SystemRandom"}
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_CONSTANTS = (bool, int, float, str, bytes, tuple, frozenset, type(None))
_CLASS_BOOKKEEPING = re.compile(
    r"_abc_impl|__(dict|weakref|doc|pydantic_\w+|signature|module|annotat\w+|firstlineno|slotnames|dataclass_\w+|orig_bases|parameters)__"
)


def is_installed(module: str) -> bool:
    """By its file, since users may edit a checkout of a library without changing its version."""
    package = module.partition(".")[0]
    homes = (getattr(sys.modules.get(each), "__file__", None) for each in (module, package))
    file = next(filter(None, homes), "")
    is_library = file.startswith(_INSTALLED) if file else package in sys.stdlib_module_names
    return package == "feedline" or (is_library and module != "__main__")


class _Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    imports: set[str]
    #: The globals and attributes that it assigns to.
    assigned: set[str]


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    names = _Names(set(), set(), set(), set())
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.add(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            names.attributes.add(each.argval)
        elif each.opname == "IMPORT_NAME":
            names.imports.add(each.argval)
        elif each.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF"):
            names.assigned.add(each.argval)
    for inner in filter(inspect.iscode, code.co_consts):
        for known, more in zip(names, _names_in(inner), strict=True):
            known.update(more)
    return names


class Evidence(Digests):
    most_bytes = most_mapped_bytes = most_rows = math.inf

    def __init__(self, constants_only: bool = False) -> None:
        """``constants_only`` leaves out the data that code refers to, and its counters."""
        super().__init__()
        self.is_complete, self._constants_only = True, constants_only
        #: Of each of the user's functions that was met, without the values that it refers to.
        self.code: set[str] = set()
        #: Installed packages whose code is looked into like the user's.
        self._own_packages: set[str] = set()

    def of_plugin(self, plugin: Any) -> str:
        package = str(getattr(plugin, "__module__", "")).partition(".")[0]
        if package != "feedline" and package not in sys.stdlib_module_names:
            self._own_packages.add(package)
        return self.of(plugin)

    def of_file(self, path: str | os.PathLike[str]) -> str:
        return f"{os.path.abspath(path)} {file_times(path)}"

    def _as_json(self, value: Any) -> str:
        return json.dumps(value, default=self.of)

    def _of_array(self, array: Array) -> str:
        if not (isinstance(array, np.memmap) and array.filename and array.mode == "r"):
            return super()._of_array(array)
        place = offset_in_file(array), array.shape, array.strides
        return digest(self.of_file(array.filename), f"{array.dtype} {place}")

    def _of_tensor(self, tensor: Any) -> list[str]:
        return [*super()._of_tensor(tensor), self.of(vars(tensor))]

    def _parts(self, value: Any) -> list[str]:
        try:
            return super()._parts(value)
        except Exception:  # It cannot be taken apart, or is too deep.
            return self._unseen("a value")

    def _unseen(self, what: str) -> list[str]:
        self.is_complete = False
        return [what]

    def _of_object(self, value: Any) -> list[str]:
        if isinstance(value, CodeType):
            facts = value.co_code, value.co_names, value.co_varnames, value.co_freevars
            return [self.of((*facts, value.co_exceptiontable)), *map(self.of, value.co_consts)]
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._library(value.__module__, value.__qualname__) or self._of_class(value)
        if isinstance(value, ModuleType):
            return self._library(value.__name__, "") or self._unseen(value.__name__)
        if isinstance(value, property):
            return [self.of(value.fget)]
        if type(value).__name__ == "cached_property" and hasattr(value, "func"):
            return [self.of(value.func)]
        if inspect.ismethod(value):
            return [self.of(value.__func__), self.of(value.__self__)]
        if type(value).__module__ == "_thread" or inspect.ismemberdescriptor(value):
            return []
        is_wrapper = callable(value) or isinstance(value, classmethod)
        if (
            is_wrapper
            and hasattr(value, "__wrapped__")
            and self._library(type(value).__module__, "")
        ):
            return [self.of(value.__wrapped__)]
        return self._as_pickled(value)

    def _as_pickled(self, value: Any) -> list[str]:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            home = getattr(value, "__module__", None) or type(value).__module__
            return self._library(home, reduced) or self._unseen(reduced)
        parts = (list(each) if isinstance(each, Iterator) else each for each in reduced[1:5])
        return [self.of(type(value)), *map(self.of, parts)]

    def _library(self, module: str, name: str) -> list[str]:
        """What stands for something of a library's. Empty if it is the user's own."""
        package = module.partition(".")[0]
        version = str(getattr(sys.modules.get(package), "__version__", ""))
        is_library = is_installed(module)
        if is_library and _COMPUTING.match(module):
            if _REACHING.search(name) or name in _REACHING_BUILTINS:
                self.is_complete = False
            return [module, name, version]
        if is_library and package not in self._own_packages and module != "__main__":
            return self._unseen(f"{module} {name} {version}")
        return []

    def _of_function(self, function: FunctionType) -> list[str]:
        code, space = function.__code__, function.__globals__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        values = {name: cell.cell_contents for name, cell in cells if _is_filled(cell)}
        values |= {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
        if library := self._library(str(space.get("__name__")), function.__qualname__):
            return [*library, *self._of_named(values, _Names(set(), set(), set(), set()))]
        names = _names_in(code)
        self.code.add(self.of(code))
        values |= {name: space[name] for name in sorted(names.globals & space.keys())}
        values |= {
            name: getattr(builtins, name, None) for name in sorted(names.globals - space.keys())
        }
        values |= {f".{name}": each for name, each in vars(function).items()}
        imported = [self._library(each, "") or self._unseen(each) for each in sorted(names.imports)]
        if any(map(_REACHING.search, names.attributes)):
            self.is_complete = False
        return [self.of(code), str(imported), *self._of_named(values, names)]

    def _of_class(self, kind: type) -> list[str]:
        members = {n: each for n, each in vars(kind).items() if not _CLASS_BOOKKEEPING.fullmatch(n)}
        methods = (each.__code__ for each in members.values() if isinstance(each, FunctionType))
        assigned = {name for code in methods for name in _names_in(code).assigned}
        names = _Names(set(), set(), set(), assigned)
        return [kind.__name__, *map(self.of, kind.__bases__), *self._of_named(members, names)]

    def _of_named(
        self, values: dict[str, Any], names: _Names, within: tuple[Any, ...] = ()
    ) -> Iterator[str]:
        """Of a user's module, what the code may take from it."""
        for name, value in values.items():
            is_code = callable(value) or isinstance(value, ModuleType | property | classmethod)
            is_constant = isinstance(value, _CONSTANTS) and name not in names.assigned
            if self._constants_only and not (is_code or is_constant):
                continue
            if not isinstance(value, ModuleType) or self._library(value.__name__, ""):
                yield f"{name} {self.of(value)}"
            elif value not in within:
                taken = {n: vars(value)[n] for n in sorted(names.attributes & vars(value).keys())}
                self.is_complete &= bool(taken) and "getattr" not in names.globals
                yield from self._of_named(taken, names, (*within, value))


def _is_filled(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
