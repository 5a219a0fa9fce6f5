"""Keeping credentials out of identities, and out of every text that is shown or stored.

Leaving an argument out of a source's identity changes its orders, so that is done only for names
that surely are credentials. Hiding a value changes no result, so a suspicion is enough for what is
shown, and what is stored has no text at all that was given to a user's own code.
"""

import re
from collections.abc import Mapping
from typing import Any

from feedline.core.digest import PRIVATE_END, PRIVATE_START, Private, digest
from feedline.storage.urls import redacted

_CREDENTIAL = re.compile(
    r"(.+_)?("
    r"(hf|huggingface|hub|github|gitlab|wandb|session|security|bearer|refresh|oauth|sas|private"
    r"|access|api|auth)_token"
    r"|(api|access|secret|private|account)_?key(_id)?|passwd|passphrase|authorization"
    r")",
    re.IGNORECASE,
)
_SUSPECT_NAME = (
    r"(?!(?:eos|bos|pad|unk|sep|cls|mask|start|end|stop)_token)[\w-]*"
    r"(?:token|secret[\w-]*|passw(?:or)?d|passphrase|credentials?|auth|authorization|cookies?"
    r"|(?:api|access|private|account)[_-]?key(?:_id)?|connection_string)"
)
_QUOTED = r"""b?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_VALUE = rf"{_QUOTED}|\[{_QUOTED}(?:, {_QUOTED})*\]"
# As a keyword or in a dict, the way that ``literal`` spells them.
_NAMED_VALUE = re.compile(rf"((?<![\w-]){_SUSPECT_NAME}(?:=|': ))(?:{_VALUE})", re.IGNORECASE)
_IN_CONNECTION_TEXT = re.compile(r"\b(password|pwd|accountkey)=[^\s;&'\"]+", re.IGNORECASE)
_PRIVATE = re.compile(f"{PRIVATE_START}(.*?){PRIVATE_END}", re.DOTALL)


def without_credentials(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in arguments.items()
        if not (isinstance(value, str | bytes) and _CREDENTIAL.fullmatch(name))
    }


def masked(call: str) -> str:
    """The text of some calls, with ``***`` for whatever may be a secret."""
    call = _IN_CONNECTION_TEXT.sub(r"\1=***", as_given(call))
    return redacted(_NAMED_VALUE.sub(r"\1'***'", call))


def is_built_in(factory: Any) -> bool:
    return str(getattr(factory, "__module__", "")).startswith("feedline.")


def as_private(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if value is None else Private(value) for name, value in arguments.items()}


def as_given(call: str) -> str:
    """Without the marks of what is private. Identities follow this text."""
    return _PRIVATE.sub(r"\1", call)


def for_storage(call: str, is_stamped: bool = False) -> str:
    """As ``masked``, and without any text that is private. A stamp tells if that text changes."""

    def hidden(match: re.Match[str]) -> str:
        shown = re.sub(_QUOTED, "'***'", match[1])
        has_stamp = is_stamped and shown != match[1]
        return f"{shown}#{digest(masked(match[1]))[:8]}" if has_stamp else shown

    return masked(_PRIVATE.sub(hidden, call))
