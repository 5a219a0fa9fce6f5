"""The first release's rules for storing values, under which the sets that it began are finished.

They keep picture files whatever codec is chosen, and do not check that a value will come back.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from feedline.contract.codec_adapter import CodecChain, Codecs
from feedline.contract.values.pictures import is_pil
from feedline.core.batch import Column
from feedline.core.errors import UsageError, warn
from feedline.pipelines.writing.codec_choice import CodecChoice, plain_extension, scalar_dtype_of
from feedline.pipelines.writing.encoding import Choice, Encoder, is_file
from feedline.shards.format.schema import PICTURE_CODECS, Schema
from feedline.shards.writing.destination import Destination, OtherSetError
from feedline.shards.writing.tar import FieldMembers
from feedline.storage.folder import Folder

Result = TypeVar("Result")


def by_either_rules(
    write: Callable[[CodecChoice], Result], choice: CodecChoice, folder: Folder
) -> Result:
    """Write by today's rules, unless the folder holds a set that was begun under earlier ones.

    If today's rules give another set than the one there, the codecs' earlier encoders are tried,
    and then the first release's rules. If neither matches, the first error is raised.
    """
    try:
        return write(choice)
    except OtherSetError:
        if not (found := Destination(folder).begun()):
            raise
        earlier = Codecs(as_earlier=True)
        if _has_revised_codec(found.schema, choice.codecs):
            with contextlib.suppress(OtherSetError):
                return write(dataclasses.replace(choice, codecs=earlier))
        with contextlib.suppress(OtherSetError):
            result = write(_FirstChoice(choice.chosen, choice.preferred, earlier, found.schema))
            warn(
                f"The set in {folder} was begun under earlier rules for storing values, and "
                "keeps them. It may be larger or less exact. To write it anew, give "
                "overwrite=True."
            )
            return result
        raise


def _has_revised_codec(schema: Schema, codecs: Codecs) -> bool:
    try:
        return any(codecs(each).is_revised for field in schema.values() for each in field.codecs)
    except UsageError:  # This write does not know that codec, so it cannot have used it.
        return False


@dataclass(frozen=True)
class _FirstChoice(CodecChoice):
    stored: Schema = field(default_factory=dict)

    def _encoder(self, name: str, column: Column) -> Encoder:
        _, values = self._without_files(column, _is_picture_file)
        asked = self.chosen.get(name)
        # The first release dropped a source's preferred codec after more kinds of stage than we
        # do, so only the stored set can say whether it was used.
        if not asked and name in self.stored:
            asked = next((c for c in self.stored[name].codecs if c == self.preferred.get(name)), "")
        codec = self.codecs(asked or plain_extension(values))
        choice = Choice.CHOSEN if asked else Choice.DEFAULT
        return _FirstEncoder(name, codec, choice, scalar_dtype_of(values), self.codecs)


class _FirstEncoder(Encoder):
    def encode(self, column: Column) -> FieldMembers:
        if isinstance(column, list) and self.codec.extension.startswith("npy"):
            column = [np.asarray(value) if is_pil(value) else value for value in column]
        return super().encode(column)

    def _keeps(self, value: Any) -> bool:
        return _is_picture_file(value)

    def _codec_for(self, value: Any) -> CodecChain:
        is_guessed_json = self.choice is Choice.DEFAULT and self.codec.extension == "json"
        is_array_among_others = is_guessed_json and isinstance(value, np.ndarray)
        return self.codecs("npy") if is_array_among_others else self.codec

    def _is_in_doubt(self, codec: CodecChain, value: Any) -> bool:
        return False


def _is_picture_file(value: Any) -> bool:
    return is_file(value) and value.extension in PICTURE_CODECS
