"""One inflection: source forms with their tags, and the wanted form."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

Word = tuple[str, ...]  # in a `.src` file, one character may be several code points


class Form(NamedTuple):
    tags: tuple[str, ...]
    characters: Word


@dataclass(frozen=True, slots=True)
class Example:
    sources: tuple[Form, ...]
    target: Word = ()
    separator: str = ""  # what its layout writes between two characters

    @property
    def characters(self) -> list[str]:
        """Those of all source forms."""
        return [character for form in self.sources for character in form.characters]

    @property
    def tags(self) -> list[str]:
        return [tag for form in self.sources for tag in form.tags]

    @property
    def length(self) -> int:
        return max(len(self.characters) + len(self.tags), len(self.target))


def vocabulary_of(examples: Iterable[Example]) -> dict[str, list[str]]:
    characters: set[str] = set()
    tags: set[str] = set()
    for example in examples:
        characters.update(example.characters, example.target)
        tags.update(example.tags)
    return {"characters": sorted(characters), "tags": sorted(tags)}
