"""The splits that a Hugging Face repository declares at the top of its README."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

import yaml
from fsspec.utils import glob_translate

from feedline.core.errors import UsageError, listing, unknown


def declared_files(
    readme: bytes, config: str | None, names: Sequence[str], shown: str
) -> tuple[str, dict[str, list[str]]]:
    """The folder of the configuration, and the files of each split that it lists."""
    head = re.match(rb"(?:\xef\xbb\xbf)?\s*---\s(.*?)\n---", readme, re.DOTALL)
    if not (head and re.search(rb"(?m)^configs:", head[1])):
        return config or "", {}
    try:
        configs = {str(each["config_name"]): each for each in yaml.safe_load(head[1])["configs"]}
        chosen = _chosen(configs, config, shown)
        folder, listed = chosen.get("data_dir") or "", _as_list(chosen.get("data_files") or [])
        patterns = {
            str(each["split"]): _as_list(each["path"]) for each in listed if isinstance(each, dict)
        }
        patterns = patterns or ({"train": listed} if listed else {})
        files = {split: _matching(each, folder, names) for split, each in patterns.items()}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the README.md of {shown} does not list its configs as Hugging Face does ({error!r}). "
            "Fix it, or name the files by a glob or a list."
        ) from None
    if files and not any(files.values()):
        raise UsageError(
            f"{shown} has none of the files that its README.md lists. Fetch them, or name other "
            "files by a glob or a list."
        )
    return folder, {split: each for split, each in files.items() if each}


def _chosen(configs: dict[str, Any], asked: str | None, shown: str) -> Any:
    if asked is not None:
        if asked not in configs:
            raise unknown("config", asked, configs)
        return configs[asked]
    usual = [each for name, each in configs.items() if name == "default" or each.get("default")]
    if len(found := usual or [*configs.values()]) > 1:
        raise UsageError(
            f"{shown} holds several configurations: {listing(configs)}. Choose one with config=."
        )
    return found[0] if found else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matching(patterns: list[str], folder: str, names: Sequence[str]) -> list[str]:
    whole = (posixpath.normpath(posixpath.join(folder, each)) for each in patterns)
    return [
        *dict.fromkeys(n for p in whole for n in filter(re.compile(glob_translate(p)).match, names))
    ]
