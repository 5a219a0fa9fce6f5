"""Disjoint parts that are the same in every epoch."""

import math
from collections.abc import Mapping

import numpy as np
import xxhash

from feedline.core.batch import Array, promoted
from feedline.core.checking import checked_weights, field_name
from feedline.core.columns import categories, id_text
from feedline.core.digest import call_text, derive_key
from feedline.core.errors import UsageError, warn
from feedline.core.runs import run_starts
from feedline.pipelines.nodes.select.subset import Runs, Subset
from feedline.pipelines.ordering.partition import partition
from feedline.pipelines.plan.calls import Built
from feedline.pipelines.plan.node import Node, every_position, walk
from feedline.pipelines.plan.tree import has_whole_blocks, origins, reordered_by, sources_among

_ONE_FIELD = " Put such values into one field first, with map() or fl.join()."


def split(
    base: Built[Node],
    fractions: Mapping[str, float],
    seed: int | None,
    stratify: str | None,
    group: str | bool | None,
    key: str | None,
) -> dict[str, Built[Node]]:
    lineage, draws = base.lineage.keyed("split", seed)
    if has_whole_blocks(base.node):
        # Such blocks are known by their content, so every source over them can rank them alike.
        draws = derive_key(lineage.seed, "split")
    used_seed = 0 if key is not None and seed is None else lineage.seed
    if key is None:
        parts = _by_groups(base.node, fractions, stratify, group, draws)
    elif stratify is None and group is None:
        parts = _by_key(base.node, fractions, key, derive_key(used_seed, "split by key"))
    else:
        raise UsageError(
            "split() takes key= with neither stratify= nor group=, since a sample's part must "
            "not depend on other samples. To keep groups together, make their field the key."
        )
    call = call_text("split", fractions, seed=used_seed, stratify=stratify, group=group, key=key)
    return {
        name: base.then(part, lineage.part(f"{call}[{name!r}]", part.stamp))
        for name, part in parts.items()
    }


def _by_groups(
    node: Node,
    fractions: Mapping[str, float],
    stratify: str | None,
    group: str | bool | None,
    key: int,
) -> dict[str, Subset | Runs]:
    names, shares = _checked_shares(node, fractions)
    if not (group is None or isinstance(group, bool)):
        field_name("group", group, _ONE_FIELD)
    if stratify is not None:
        field_name("stratify", stratify, _ONE_FIELD)
    for source in sources_among(walk(node)):
        if caveat := source.adapter.traits.split_caveat:
            warn(caveat)
    is_by_blocks = group is None and stratify is None and has_whole_blocks(node)
    runs = node.blocks[node.blocks > 0] if is_by_blocks else None
    groups = _groups(node, group) if runs is None else origins(node, run_starts(runs)[:-1])
    if len(names) > (group_count := len(np.unique(groups))):
        which = "samples" if group_count == node.size else "groups of samples that stay together"
        remedy = ""
        if group is None and has_whole_blocks(node):
            remedy = " Each block is one group, so give its source block= or the like to make more."
        raise UsageError(
            f"split() cannot make {len(names)} parts from {group_count} {which}.{remedy}"
        )
    strata = None if stratify is None else _strata(node, stratify)
    parts = partition(groups, strata, shares / shares.sum(), key, runs)
    if runs is not None:
        kept = {name: parts == names.index(name) for name in fractions}
        return {n: Runs(node, run_starts(runs)[:-1][k], runs[k]) for n, k in kept.items()}
    return {name: Subset.of(node, parts == names.index(name)) for name in fractions}


def _by_key(
    node: Node, fractions: Mapping[str, float], field: str, key: int
) -> dict[str, Subset | Runs]:
    names, shares = _checked_shares(node, fractions)
    if not math.isclose(shares.sum(), 1, abs_tol=1e-6):
        raise UsageError("split() with key= cannot meet counts. Give fractions that add up to 1.")
    ids, codes = categories(promoted(node.column(field_name("key", field, _ONE_FIELD))), field)
    hashes = (
        xxhash.xxh3_64_intdigest(id_text(each).encode(errors="surrogatepass"), key) for each in ids
    )
    places = np.fromiter(hashes, np.uint64, len(ids)) / 2.0**64
    parts = np.searchsorted(np.cumsum(shares)[:-1], places, side="right")
    for number, name in enumerate(names):
        if number not in parts:
            raise UsageError(
                f"none of the {len(ids):,} values of field {field!r} falls in the part {name!r}. "
                "Use a key with more values, a larger fraction or another seed."
            )
    return {name: Subset.of(node, (parts == names.index(name))[codes]) for name in fractions}


def _checked_shares(node: Node, fractions: Mapping[str, float]) -> tuple[list[str], Array]:
    if cause := reordered_by(node):
        raise UsageError(
            f"split() follows {cause}, so samples would leak between the parts from one epoch "
            "to the next. Split first, then do that to each part."
        )
    if not isinstance(fractions, Mapping):
        raise UsageError("split() takes a dict such as {'train': 0.9, 'valid': 0.1}")
    # By name, so that the order in which parts are written down does not decide their members.
    names = sorted(fractions, key=str)
    shares = checked_weights([fractions[name] for name in names], "the fractions of split()")
    if not (math.isclose(shares.sum(), 1, abs_tol=1e-6) or shares.sum() == node.size):
        raise UsageError(
            f"the fractions of split() add up to {shares.sum():g}. They must add up to 1, or be "
            f"counts that add up to {node.size:,}."
        )
    if not shares.all():
        raise UsageError(f"the part {names[int(shares.argmin())]!r} would be empty. Leave it out.")
    return names, shares


def _groups(node: Node, group: str | bool | None) -> Array:
    if group is False:
        return every_position(node)
    if isinstance(group, str):
        return categories(promoted(node.column(group)), group)[1]
    return origins(node, every_position(node))


def _strata(node: Node, field: str) -> Array:
    column = promoted(node.column(field))
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return np.unique(column, axis=0, return_inverse=True)[1].reshape(-1)
    return categories(column, field)[1].astype(np.int64)
