"""``feedline plugins``."""

import collections
import inspect
import warnings

from feedline.cli.output import errors, print_table, printable
from feedline.plugins.registry import KINDS, Entry, PluginWarning, registry


def plugins() -> None:
    """List every source, stage and codec, with the package that it comes from."""
    with warnings.catch_warnings(action="ignore", category=PluginWarning):
        known = registry()
    entries = [entry for kind in KINDS for entry in known.entries(kind)]
    rows: list[list[object]] = [[e.kind, e.name, e.package, _summary(e)] for e in entries]
    print_table(rows, "Kind", "Name", "Package", "Summary")
    for report in known.failure_reports():
        errors.print(printable(report))
    for (kind, name), count in collections.Counter((e.kind, e.name) for e in entries).items():
        if count > 1:
            errors.print(
                printable(f"The {kind} {name!r} cannot be used: {count} packages claim it.")
            )


def _summary(entry: Entry) -> str:
    return inspect.cleandoc(entry.factory.__doc__ or "").partition("\n")[0]
