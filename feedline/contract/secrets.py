"""Keeping credentials out of identities, and out of every text that is shown or stored.

Leaving an argument out of a source's identity changes its orders and splits, so that is done only
for names that surely are credentials. Hiding a value changes no result, so a suspicion is enough.
"""

import re
from collections.abc import Mapping
from typing import Any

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


def without_credentials(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in arguments.items()
        if not (isinstance(value, str | bytes) and _CREDENTIAL.fullmatch(name))
    }


def masked(call: str) -> str:
    """The text of some calls, with ``***`` for whatever may be a secret."""
    call = _IN_CONNECTION_TEXT.sub(r"\1=***", call)
    return redacted(_NAMED_VALUE.sub(r"\1'***'", call))
