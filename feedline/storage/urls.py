"""URLs: splitting and joining them, and keeping their credentials out of sight."""

import os
import re
from collections.abc import Iterator, Mapping
from string import punctuation
from typing import Any
from urllib.parse import quote, unquote

from feedline.core.errors import UsageError

_SCHEME = re.compile(r"([a-zA-Z][\w+.:-]*)://")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_HOST = re.compile(r"(\w+://)([^/?]*)(.*)", re.DOTALL)
_BARE_PERCENT = re.compile(r"%(?![0-9a-fA-F]{2})")
_SHORTEST_SECRET = 6


def checked(url: str | os.PathLike[str]) -> str:
    """A remote URL as it is, and anything local as an absolute path."""
    text = os.fspath(url).removeprefix("file://")
    if text.startswith("pipe:"):
        raise UsageError("pipe: URLs run a shell, which Feedline never does. Give the file's URL.")
    if match := _SCHEME.match(text):
        if "::" in match[1]:
            raise UsageError("chained URLs are not read; Feedline has a cache of its own.")
        return text
    return os.path.abspath(os.path.expanduser(text))


def is_remote(url: str) -> bool:
    return bool(_SCHEME.match(url))


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return path, mark + query


def join(folder: str, name: str, spelled_start: str = "") -> str:
    """A folder's query, which may be a signature, goes to its files too."""
    path, query = split_query(folder)
    return f"{path.rstrip('/')}/{spelled_start}{quote(name) if is_http(folder) else name}{query}"


def as_sent(url: str) -> str:
    """Only what cannot stand in a request is escaped, such as a space."""
    if not is_http(url):
        return url
    scheme, host, rest = _HOST.match(url).groups()  # type: ignore[union-attr]
    user, at, host = host.rpartition("@")
    host = host if host.isascii() else host.encode("idna").decode()
    user = quote(user, safe=":%")
    return scheme + user + at + host + quote(_BARE_PERCENT.sub("%25", rest), safe=punctuation)


def spelled_name(url: str) -> str:
    return split_query(url)[0].rstrip("/").rpartition("/")[2]


def parent_and_name(url: str) -> tuple[str, str]:
    path, query = split_query(url)
    parent, _, name = path.rstrip("/").rpartition("/")
    return (parent or "/") + query, unquote(name) if is_http(url) else name


def shown(url: str) -> str:
    """One URL without its credentials. It may hold a space, which ends a URL in other text."""
    return redacted(split_query(url)[0])


def redacted(text: str, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """Some text without the user, password and query of any URL, nor the values of options."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    parts = [*_USER.findall(url), split_query(url)[1]]
    words = [word for part in parts for word in re.split(r"[:@?&]|(?:^|(?<=[?&]))\w+=", part)]
    for secret in sorted({*words, *map(unquote, words), *_texts(options)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)
