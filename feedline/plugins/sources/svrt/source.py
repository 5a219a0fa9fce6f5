"""SVRT as a source."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.contract.argument_types import Count, Seed
from feedline.core.batch import Batch, Column, Indices
from feedline.core.digest import derive_key
from feedline.core.errors import RowError, UsageError
from feedline.core.runtime import buffers
from feedline.plugins.sources.base import GeneratedSource, Wanted, is_wanted
from feedline.plugins.sources.svrt.problems import PROBLEMS, SAME_DIFFERENT, SPATIAL
from feedline.plugins.sources.svrt.scene import SIDE, Scene

if TYPE_CHECKING:
    from feedline.plugins.sources.svrt.machine import Programs

# The scenes of a problem, in order: label 0, label 1, and the rarer kind of label 0.
_SCENES = 3


class Svrt(GeneratedSource):
    """The 23 problems of the Synthetic Visual Reasoning Test, as 128×128 line drawings.

    Samples have ``image``, as uint8 of 1×128×128 with lines of 0 on 255; ``label``, 0 or 1 with
    equal chance; and ``problem``. Each picture is drawn when it is read. Labels are known without
    drawing, so ``balance`` and ``where`` are cheap. The first use on a machine compiles the
    generator.

    Args:
        problem: A number from 1 to 23, a list of them, ``"all"``, ``"same-different"`` or
            ``"spatial"``. Several problems take turns.
        size: The number of samples, over all the problems.
        seed: Seeds the labels and the pictures. With one, a problem has the same pictures at any
            size and in any mix. Without, each size has others.
    """

    def __init__(
        self,
        problem: int | Sequence[int] | str = 1,
        size: Count = 100_000,
        seed: Seed = None,
    ) -> None:
        super().__init__(size, seed)
        numbers = _problem_numbers(problem)
        self._problems = np.array(numbers)
        self._rare_shares = np.array([PROBLEMS[number].rare_share for number in numbers])
        self.meta = {"classes": 2, "problems": numbers}
        self.preferred_codecs = {"image": "npy.gz"}

    def read(self, indices: Indices, fields: Wanted = None) -> Batch:
        from feedline.kernels.random import row_keys

        # Problems take turns, and a problem has the same pictures in any mix of them.
        turns, places = np.divmod(indices, len(self._problems))
        keys = row_keys(derive_key("svrt", self._seed), turns * 1024 + self._problems[places])
        labels = (keys & np.uint64(1)).astype(np.int64)
        facts = {"label": labels, "problem": self._problems[places]}
        if not is_wanted("image", fields):
            return facts
        # The label is the key's lowest bit, and the kind of label 0 comes from its highest.
        rare = (labels == 0) & (keys * 2.0**-64 < self._rare_shares[places])
        images = buffers.empty((len(indices), 1, SIDE, SIDE), np.uint8)
        programs = _programs(tuple(self._problems.tolist()))
        scenes = places * _SCENES + labels + 2 * rare
        failed = programs.draw(scenes, keys, images.reshape(-1, SIDE * SIDE))
        if failed >= 0:
            number = self._problems[places[failed]]
            raise RowError(failed) from UsageError(f"no layout meets the rule of problem {number}")
        return {"image": images, **facts}

    def column(self, name: str) -> Column:
        if name not in ("label", "problem"):
            raise KeyError(name)
        return self.read(np.arange(self._size), [name])[name]


@functools.cache
def _programs(numbers: tuple[int, ...]) -> "Programs":
    from feedline.plugins.sources.svrt.machine import Programs

    scenes = []
    for problem in (PROBLEMS[number] for number in numbers):
        rare = {"rare": True} if problem.rare_share else {}
        for label, options in ((0, {}), (1, {}), (0, rare)):
            scenes.append(Scene())
            problem.rule(scenes[-1], label, **options)
    return Programs(scenes)


def _problem_numbers(problem: Any) -> list[int]:
    if problem in ("all", SAME_DIFFERENT, SPATIAL):
        return [number for number, each in PROBLEMS.items() if problem in ("all", each.family)]
    if isinstance(problem, str):
        numbers = [int(part) if part.strip().isdecimal() else part for part in problem.split(",")]
    else:
        numbers = [problem] if isinstance(problem, int) else list(problem)
    strangers = [number for number in numbers if number not in PROBLEMS]
    if strangers or not numbers:
        raise UsageError(
            f"SVRT has no problem {(strangers or [problem])[0]!r}. Give a number from 1 to "
            f"{max(PROBLEMS)}, a list of them, 'all', {SAME_DIFFERENT!r} or {SPATIAL!r}."
        )
    if len(set(numbers)) < len(numbers):
        raise UsageError(f"problem={problem} names a problem twice. To weight them, use mix().")
    return [int(number) for number in numbers]
