"""Which draws of each part a schedule has made, so that another can go on from there."""

from dataclasses import dataclass

import numpy as np

from feedline.core.batch import Indices


@dataclass(frozen=True)
class Used:
    """A schedule that stops inside a run has made some of its draws, and not the first ones."""

    #: For each part, all draws below this number are used.
    firsts: Indices
    #: For some parts, further draws that are used, ascending.
    later: dict[int, Indices]

    @classmethod
    def of(cls, firsts: Indices, parts: Indices, draws: Indices) -> "Used":
        is_later = draws >= firsts[parts]
        parts, draws = parts[is_later], draws[is_later]
        return cls(firsts, {p: np.sort(draws[parts == p]) for p in np.unique(parts).tolist()})

    @property
    def stops(self) -> Indices:
        """For each part, the draw from which on none is used."""
        stops = self.firsts.copy()
        for part, draws in self.later.items():
            stops[part] = draws[-1] + 1
        return stops

    def pairs(self) -> tuple[Indices, Indices]:
        """The part and the number of each of the later draws."""
        parts = np.repeat(np.array(list(self.later), int), [*map(len, self.later.values())])
        return parts, np.concatenate([np.empty(0, np.int64), *self.later.values()])

    def unused(self, parts: Indices, counters: Indices) -> Indices:
        """Of each of ``parts``, the unused draw that has ``counters`` unused ones before it."""
        draws = self.firsts[parts] + counters
        for part in self.later.keys() & set(parts.tolist()):
            rows, later = parts == part, self.later[part]
            draws[rows] += np.searchsorted(later - np.arange(len(later)), draws[rows], "right")
        return draws

    def then(self, drawn: Indices, more: "Used") -> "Used":
        """With the draws of the next schedule, whose parts are ``drawn`` among these."""
        firsts = self.firsts.copy()
        firsts[drawn] = self.unused(drawn, more.firsts)
        (parts, draws), (new_parts, counters) = self.pairs(), more.pairs()
        new_draws = self.unused(drawn[new_parts], counters)
        return Used.of(firsts, np.append(parts, drawn[new_parts]), np.append(draws, new_draws))
