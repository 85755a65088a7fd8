"""Plain lists of prompts, for a task that makes its own clips."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from ...utils.caption_prefix import prefixed
from ...utils.errors import UserError
from ...utils.interfaces.data import Bucket, Dataset
from ...utils.registry import DATASETS
from ...utils.seeding import derive_seed
from ...utils.storage.paths import Location, Storage
from ...utils.text import read_text, text_blocks
from .listing.files import mentions_media
from .video.sources import plain_paths, validation_share


@DATASETS.register_class()
class PromptDataset(Dataset):
    """Text files with a prompt on each line. A batch has `caption`, `fps` and its `bucket`, and no clips."""

    applied_keys = ("caption_prefix",)

    def __init__(self, data: Any, world: Any = None) -> None:
        if data.path is None:
            raise UserError("data.path: is not set. Give a text file with a prompt on each line")
        if data.aspect_buckets:
            raise UserError("data.aspect_buckets: prompts have no shape to be sorted by. Set it to []")
        self._data, self._storage = data, Storage.of(data, world)
        prompts = self._read("path")
        distinct = len(set(prompts))
        share = 0 if data.val_path else validation_share(data.val_fraction, distinct)
        count = min(distinct - 1, max(1, round(share * distinct))) if share else 0
        held = set(sorted(set(prompts), key=derive_seed)[:count])
        self._prompts = [prompt for prompt in prompts if prompt not in held]
        self._validation = [prompt for prompt in prompts if prompt in held]

    def _read(self, key: str) -> list[str]:
        prompts = []
        try:
            for path in plain_paths(self._data[key], self._storage):
                if not path.is_file():
                    raise UserError(f"{path} is not a file. Give a text file with a prompt on each line")
                if not (own := _lines(read_text(path))):
                    raise UserError(f"{path} holds no prompts")
                prompts += own
        except UserError as error:
            raise UserError(f"data.{key}: {error}") from None
        return prompts

    def __len__(self) -> int:
        return len(self._prompts)

    def name(self, row: int) -> str:
        return repr(self._prompts[row])

    def captions_of(self, row: int) -> list[str]:
        return [prefixed(self._data.caption_prefix, self._prompts[row])]

    def fingerprint(self) -> str:
        return hashlib.sha256("\n".join(self._prompts).encode()).hexdigest()

    def describe(self) -> str:
        return f"{len(self):,} prompts, and {len(self._validation):,} more are held out for validation"

    def held_out(self, split: Literal["val", "test"]) -> "PromptDataset | None":
        other, key = copy.copy(self), f"{split}_path"
        other._prompts = self._read(key) if self._data[key] else self._validation * (split == "val")
        return other if other._prompts else None

    def load(self, row: int, bucket: Bucket, rng: np.random.Generator) -> tuple[str, Bucket]:
        return self.captions_of(row)[0], bucket

    def collate(self, samples: Sequence[tuple[str, Bucket]]) -> dict[str, Any]:
        captions, (bucket, *_) = zip(*samples, strict=True)
        return {"caption": list(captions), "fps": torch.full((len(samples),), bucket.fps), "bucket": bucket}


def is_prompt_list(path: Location) -> bool:
    """Whether it is a text file whose first lines, for the most part, name no media."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    lines = _lines(next(text_blocks(path), (1, ""))[1])
    return 2 * sum(map(mentions_media, lines)) < max(1, len(lines))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
