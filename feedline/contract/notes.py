"""What is known about single fields, and how much of it survives a stage."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

from feedline.contract.traits import Derivation, SourceTraits, StageTraits


@dataclass(frozen=True)
class FieldNotes:
    #: The codec that suits a field.
    codecs: Mapping[str, str] = field(default_factory=dict)
    #: For a column that a source works out from a field, that field.
    derivations: Mapping[str, Derivation] = field(default_factory=dict)
    #: The fields whose Pillow images were asked for, so that the loader delivers them as they are.
    final: frozenset[str] = frozenset()

    @classmethod
    def of_source(cls, traits: SourceTraits) -> "FieldNotes":
        derivations = {name: each for name, each in (traits.columns or {}).items() if each}
        return cls(traits.preferred_codecs or {}, derivations)

    @classmethod
    def of_parts(cls, parts: Sequence["FieldNotes"]) -> "FieldNotes":
        """For samples that come from any of several pipelines."""
        return cls(
            {n: c for n, c in parts[0].codecs.items() if all(p.codecs.get(n) == c for p in parts)},
            _all_derivations(parts),
            frozenset.intersection(*(part.final for part in parts)),
        )

    @classmethod
    def side_by_side(
        cls, parts: Sequence["FieldNotes"], fields: Sequence[Container[str]]
    ) -> "FieldNotes":
        """For samples that have ``fields[i]`` from ``parts[i]``."""
        pairs = list(zip(parts, fields, strict=True))
        return cls(
            {
                name: each
                for part, own in pairs
                for name, each in part.codecs.items()
                if name in own
            },
            _all_derivations(parts),
            frozenset.union(*(part.final for part in parts)),
        )

    def after(self, stage: StageTraits) -> "FieldNotes":
        codecs = {
            stage.later_name(name): codec
            for name, codec in self.codecs.items()
            if stage.keeps_meaning or not stage.may_write(name)
        }
        derivations = {
            stage.later_name(name): each._replace(field=stage.later_name(each.field))
            for name, each in self.derivations.items()
        }
        final = {stage.later_name(name) for name in self.final}
        return FieldNotes(codecs, derivations, frozenset({*final, *stage.final}))


def _all_derivations(parts: Sequence[FieldNotes]) -> dict[str, Derivation]:
    return {name: each for part in parts for name, each in part.derivations.items()}
