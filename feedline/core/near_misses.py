"""Which name a mistyped one was meant to be. A far-fetched guess is worse than none."""

import difflib
import re
from collections.abc import Iterable

_LONGEST_ENDING = 3


def spelling(name: str) -> str:
    """One form for ``RandomCrop``, ``random-crop`` and ``random_crop``."""
    return re.sub(r"[-_ ]", "", name).casefold()


def near_miss(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that differs from this one by a slip of the hand or an ending, if any."""
    given = spelling(name)
    matchers = {each: difflib.SequenceMatcher(None, given, spelling(each)) for each in valid}
    near = [each for each, matcher in matchers.items() if _is_near(given, spelling(each), matcher)]
    return max(near, key=lambda each: matchers[each].ratio(), default=None)


def _is_near(given: str, valid: str, matcher: difflib.SequenceMatcher[str]) -> bool:
    shorter, longer = sorted((given, valid), key=len)
    if len(shorter) < 3:
        return given == valid
    if len(longer) - len(shorter) > _LONGEST_ENDING:
        return False
    if longer.startswith(shorter):
        return True
    unmatched = len(longer) - sum(block.size for block in matcher.get_matching_blocks())
    return unmatched <= (1 if len(longer) < 6 else 2)
