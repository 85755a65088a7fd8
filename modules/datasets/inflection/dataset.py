"""The inflection data set: its splits, its vocabulary and its augmentation."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from ....utils.errors import UserError
from ....utils.interfaces.data import Bucket
from ....utils.registry import DATASETS
from ....utils.seeding import derive_seed
from ....utils.storage.paths import Storage
from ....utils.text import recorded_encodings
from ..synthetic.sample_sets import write_for_all
from ..video.sources import plain_paths, validation_share
from .examples import Example, Row, Word, vocabulary_of
from .files import find_splits, read_examples
from .sample_language import write_sample_language

log = logging.getLogger(__name__)

SCORED_ROWS = 100  # fewer validation rows would pick the best checkpoint by luck
KEPT_AT_START, KEPT_AT_END = 2, 2  # characters of a stem that a swap leaves, since affixes react to them


@DATASETS.register_class()
class InflectionDataset:
    """SIGMORPHON tables, or `.src` and `.tgt` files. A batch is a list of examples.

    Args:
        max_length: training lines with more tokens on either side are left out, and named.
        stem_swap: the chance that the middle of an example's stem is replaced by part of another word.
        sample_set: what to write into the run folder and train on, if there is no `data.path`.
    """

    def __init__(
        self,
        data: Any,
        run_dir: Path,
        world: Any,
        max_length: PositiveInt = 100,
        stem_swap: Annotated[float, Field(ge=0, le=1)] = 0.0,
        sample_set: Literal["made_up_language"] | None = None,
    ) -> None:
        if data.path is None and sample_set is None:
            raise UserError("data.path: is not set. Give a table of lemma, form and tags, or a .src file")
        self._data, self._stem_swap, self._storage = data, stem_swap, Storage.of(data, world)
        self._paths = data.path or str(write_for_all(write_sample_language, run_dir, world))
        rows = _read(self._storage, self._paths, "data.path", "train")
        self._validation = (
            [] if data.val_path else _read(self._storage, self._paths, "data.path", "val", declared=True)
        )
        if not (data.val_path or self._validation):
            rows, self._validation = _hold_out(
                rows, validation_share(data.val_fraction, len(rows), SCORED_ROWS)
            )
        self._rows = [row for row in rows if row.example.length <= max_length]
        if long := [row.line.place for row in rows if row.example.length > max_length]:
            log.warning("%d lines are over data.dataset.max_length and left out, from %s", len(long), long[0])

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, row: int) -> str:
        return self._rows[row].line.place

    def fingerprint(self) -> str:
        return hashlib.sha256(ascii([row.example for row in self._rows]).encode()).hexdigest()

    def vocabulary(self) -> dict[str, list[str]]:
        return vocabulary_of(row.example for row in self._rows)

    def describe(self) -> str:
        found = self.vocabulary()
        return (
            f"{len(self):,} training examples, with {len(found['characters'])} characters and "
            f"{len(found['tags'])} tags; the longest has {max(r.example.length for r in self._rows)} tokens"
        )

    def held_out(self, split: Literal["val", "test"]) -> "InflectionDataset | None":
        other = copy.copy(self)
        other._stem_swap = 0.0
        if paths := self._data[f"{split}_path"]:
            other._rows = _read(self._storage, paths, f"data.{split}_path", split)
        else:
            other._rows = (
                self._validation
                if split == "val"
                else _read(self._storage, self._paths, "data.path", split, True)
            )
        return other if other._rows else None

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> Example:
        example = self._rows[row].example
        if self._stem_swap and rng.random() < self._stem_swap:
            return swap_stem(example, self._rows[rng.integers(len(self))].example.target, rng)
        return example

    def collate(self, samples: list[Example]) -> list[Example]:
        return samples


def swap_stem(example: Example, donor: Word, rng: np.random.Generator) -> Example:
    """The same inflection on a made-up stem, after Anastasopoulos and Neubig (2019).

    The stem is the longest run that the source and the target share.
    """
    spelt = [form for form in example.sources if form.characters]
    source, target = spelt[0].characters, example.target
    in_source, in_target, size = SequenceMatcher(None, source, target, autojunk=False).find_longest_match()
    count = min(size - KEPT_AT_START - KEPT_AT_END, len(donor))
    if len(spelt) > 1 or count < 1:
        return example
    first = rng.integers(len(donor) - count + 1)

    def swapped(word: Word, start: int) -> Word:
        return (
            word[: start + KEPT_AT_START] + donor[first : first + count] + word[start + size - KEPT_AT_END :]
        )

    sources = [f._replace(characters=f.characters and swapped(source, in_source)) for f in example.sources]
    return Example(tuple(sources), swapped(target, in_target), example.separator, example)


def _read(storage: Storage, paths: Any, key: str, split: str, declared: bool = False) -> list[Row]:
    """With `declared`, only what folders name as this split."""
    rows: list[Row] = []
    try:
        for path in plain_paths(paths, storage):
            file = find_splits(path).get(split) if path.is_dir() else None if declared else path
            if file is not None:
                with recorded_encodings() as encodings:
                    rows += (found := read_examples(file))
                log.info("%s: %s examples in %s", key, f"{len(found):,}", file)
                for note in encodings.notes():
                    log.info("  %s", note)
            elif not declared:
                raise UserError(f"{path} has no file that is named for the '{split}' split")
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    return rows


def _hold_out(rows: Sequence[Row], share: float) -> tuple[list[Row], list[Row]]:
    """The training and validation rows. A row's sources alone decide, so adding data moves no row."""
    hashes = [derive_seed(ascii(row.example.sources)) / 2**63 for row in rows]
    highest = max(share, min(hashes)) if share else -1
    held = [row for row, value in zip(rows, hashes, strict=True) if value <= highest]
    if held:
        log.info("%s examples are held out for validation", f"{len(held):,}")
    return [row for row, value in zip(rows, hashes, strict=True) if value > highest], held
