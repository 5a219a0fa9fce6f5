"""Stages that choose and name fields."""

from collections.abc import Mapping

from feedline.contract.argument_types import Fields, as_names
from feedline.core.batch import Batch, Keys, column_of
from feedline.core.errors import UsageError
from feedline.plugins.stages.base import BuiltinStage


class Select(BuiltinStage):
    """Keep only some fields.

    A source that can read fields separately, as shards can, then skips those that nothing needs.

    Args:
        fields: The field to keep, or a list of them. Each must exist.
    """

    def __init__(self, fields: Fields) -> None:
        self._fields = self.feedline_keeps = as_names(fields)
        if not self._fields:
            raise UsageError("select needs at least one field")

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        return {name: column_of(batch, name) for name in self._fields}


class Rename(BuiltinStage):
    """Give fields new names, as old="new" or fields={"old": "new"}.

    Each old name must exist, and no two fields may end up with one name.

    Args:
        fields: ``{old: new}``, for old names that cannot be keywords here, such as ``"seg.png"``,
            ``"seed"`` or ``"fields"``.
        **pairs: Further names, as in ``jpg="image"``.
    """

    def __init__(self, fields: Mapping[str, str] | None = None, **pairs: str) -> None:
        self.feedline_renames = {**(fields or {}), **pairs}
        if not self.feedline_renames:
            raise UsageError("rename needs at least one pair, as in apply('rename', jpg='image')")

    def __call__(self, batch: Batch, keys: Keys) -> Batch:
        for name in self.feedline_renames:
            column_of(batch, name)
        names = [self.feedline_renames.get(name, name) for name in batch]
        if taken := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"two fields would be named {taken[0]!r}. Rename or drop the other.")
        return dict(zip(names, batch.values(), strict=True))
