"""Which sources, stages and codecs exist, and which package each came from."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import pluggy

from feedline.contract import hooks
from feedline.contract.usual_names import advice_on_name
from feedline.core.errors import FeedlineWarning, PluginError, UsageError, explain, unknown, warn
from feedline.core.runtime.locks import Lock

_EXTENSION = re.compile(r"[a-z0-9_]+")


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    factory: Callable[..., Any]
    package: str


class Registry:
    def __init__(self) -> None:
        # Keyed by id, since a plugin need not be hashable; the value keeps it alive.
        self._plugins: dict[int, tuple[object, list[Entry]]] = {}
        #: Why each installed plugin that is missing here could not be loaded.
        self.failures: dict[str, str] = {}

    def discover(self) -> None:
        """Add the built-ins and every installed plugin. One that fails is noted and left out."""
        for module in hooks.BUILT_IN:
            self.add(import_module(module), hooks.PROJECT)
        for point in metadata.entry_points(group=hooks.PROJECT):
            package = point.dist.name if point.dist else point.module
            try:
                plugin = point.load()
                # A clash is kept, and raised when its name is asked for: neither package wins.
                self._plugins[id(plugin)] = plugin, _entries_of(plugin, package)
            except (Exception, SystemExit) as error:
                self.failures[f"{point.name} (package {package})"] = explain(error)

    def add(self, plugin: object, package: str) -> None:
        """Add all of a plugin or none of it. Adding one again renews its entries."""
        entries = _entries_of(plugin, package)
        kept = {
            key: each
            for key, each in self._plugins.items()
            if key != id(plugin) and not _is_replaced(*each, plugin, entries)
        }
        others = [entry for _, own in kept.values() for entry in own]
        for entry in entries:
            if rivals := [e for e in others if (e.kind, e.name) == (entry.kind, entry.name)]:
                raise _clash([*rivals, entry])
        self._plugins = kept | {id(plugin): (plugin, entries)}

    def remove(self, plugin: object) -> None:
        self._plugins.pop(id(plugin), None)

    def entries(self, kind: str) -> list[Entry]:
        found = [e for _, own in list(self._plugins.values()) for e in own if e.kind == kind]
        return sorted(found, key=lambda entry: entry.name)

    def find(self, kind: str, name: str) -> Entry:
        matches = [entry for entry in self.entries(kind) if entry.name == name]
        if len(matches) > 1:
            raise _clash(matches)
        if not matches:
            raise self.lacks(kind, name, self.names(kind))
        return matches[0]

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self.entries(kind)))

    def lacks(self, kind: str, name: str, valid: list[str]) -> UsageError:
        """The error for an unknown name, which may be that of a plugin that failed to load."""
        error = unknown(kind, name, valid, advice=advice_on_name(kind, str(name)))
        return UsageError(" ".join([str(error), *self.failure_reports()]))

    def failure_reports(self) -> list[str]:
        return [f"Plugin {name} failed to load: {why}" for name, why in self.failures.items()]


def _is_replaced(old: object, old_entries: list[Entry], new: object, entries: list[Entry]) -> bool:
    """Whether a notebook's cell has been run again: a class of that name is made or used anew."""
    packages = {entry.package for entry in old_entries} & {entry.package for entry in entries}
    # Such a name may stand for any number of plugins.
    if not packages or any("<locals>" in each or each.startswith("types.") for each in packages):
        return False
    old_names, names = ({(e.kind, e.name) for e in each} for each in (old_entries, entries))
    return type(old) is not type(new) or isinstance(new, type) or bool(old_names & names)


_lock = Lock()
_registry: Registry | None = None


def registry() -> Registry:
    """The registry of this process; the first call discovers plugins."""
    global _registry
    with _lock:
        if _registry is None:
            # Set before discovery, because importing a plugin may call back in here.
            _registry = Registry()
            try:
                _registry.discover()
            except BaseException:  # After Ctrl-C, the next call must start over.
                _registry = None
                raise
            for report in _registry.failure_reports():
                warn(report, PluginWarning)
        return _registry


class PluginWarning(FeedlineWarning):
    """An installed plugin could not be loaded."""


def register(plugin: object) -> None:
    """Make a plugin's sources, stages and codecs available by name in this process.

    Either all of them are added or none. Registering a plugin again renews its entries, also
    if a notebook's cell has defined its class anew. An installed package needs no call if it names
    its plugin in the entry-point group ``feedline``.

    Args:
        plugin: A module or object with one or more of the functions ``feedline_sources``,
            ``feedline_stages`` and ``feedline_codecs``. Each is marked with ``@fl.hookimpl``, takes
            no arguments, and returns ``{name: factory}``.

    Raises:
        PluginError: If it has no hook, a hook is misspelled or returns something else, or another
            plugin has taken one of its names.

    Example:
        >>> class Plugin:
        ...     @fl.hookimpl
        ...     def feedline_sources(self):
        ...         return {"squares": lambda size=3: [{"x": n * n} for n in range(size)]}
        >>> fl.register(plugin := Plugin())
        >>> fl.source("squares", size=4).column("x")
        array([0, 1, 4, 9])
        >>> fl.unregister(plugin)
    """
    if inspect.ismodule(plugin):
        name = plugin.__name__
    else:
        owner: Any = plugin if hasattr(plugin, "__qualname__") else type(plugin)
        name = f"{owner.__module__}.{owner.__qualname__}"
    registry().add(plugin, name)


def unregister(plugin: object) -> None:
    """Undo ``register``. Pipelines that are built already go on working.

    Args:
        plugin: The very module or object that was registered. Anything else is ignored.

    Example:
        >>> class Plugin:
        ...     @fl.hookimpl
        ...     def feedline_sources(self):
        ...         return {"greeting": lambda: [{"word": "hello"}]}
        >>> fl.register(plugin := Plugin())
        >>> data = fl.source("greeting")
        >>> fl.unregister(plugin)
        >>> data[0]
        {'word': 'hello'}
    """
    registry().remove(plugin)


def _entries_of(plugin: object, package: str) -> list[Entry]:
    # A manager of its own tells us which plugin returned what, and confines its failures.
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    try:
        manager.register(plugin, package)
    except pluggy.PluginValidationError as error:
        raise PluginError(f"plugin {package}: hooks take no arguments. {error}") from error
    implemented = [caller.name for caller in manager.get_hookcallers(plugin) or ()]
    for name in implemented:
        if name not in hooks.HOOKS.values():
            raise PluginError(f"plugin {package}: {unknown('hook', name, hooks.HOOKS.values())}")
    if not implemented:
        raise PluginError(
            f"plugin {package} implements no hook. Give a module or an object that has one of "
            f"{', '.join(hooks.HOOKS.values())}, marked with @fl.hookimpl."
        )
    make = functools.partial(_entry, package=package)
    entries = []
    for kind, hook in hooks.HOOKS.items():
        for table in getattr(manager.hook, hook)():
            if not isinstance(table, Mapping):
                raise PluginError(f"plugin {package}: {hook} must return {{name: callable}}.")
            entries += [make(kind, name, factory) for name, factory in table.items()]
    return entries


def _entry(kind: str, name: Any, factory: Any, package: str) -> Entry:
    if kind == "codec" and not isinstance(factory, type) and hasattr(factory, "decode"):
        factory = functools.partial(_itself, factory)
    if not isinstance(name, str) or not callable(factory):
        raise PluginError(f"plugin {package}: {kind} {name!r} must be a name for a callable.")
    if kind == "codec" and not _EXTENSION.fullmatch(name):
        raise PluginError(
            f"plugin {package}: codec {name!r} must be a lower-case file extension without dots."
        )
    return Entry(kind, name, factory, package)


def _itself(codec: Any) -> Any:
    return codec


def _clash(entries: list[Entry]) -> PluginError:
    packages = " and ".join(entry.package for entry in entries)
    return PluginError(
        f"the {entries[0].kind} {entries[0].name!r} is registered by both {packages}. "
        "Rename it in one of them, or remove one."
    )
