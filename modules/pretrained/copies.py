"""Chooses one of the copies in which a model's weights are published, and gets all its shards."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

VARIANTS = ("", "fp16", "bf16")
#: The weights file of each library, in the order of preference.
FILES = {
    "diffusers": ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    "transformers": ("model.safetensors", "pytorch_model.bin"),
}


class Copy(NamedTuple):
    files: list[Path]
    variant: str  # empty for the main copy

    @property
    def is_preferred(self) -> bool:
        return not self.variant and self.files[0].suffix == ".safetensors"


def first_copy(package: str, get: Callable[[str], Path | None]) -> Copy | None:
    """The first whole copy among the files that `get` has. It is asked for no other copy's weights."""
    for variant, name in _candidates(package):
        if (path := get(name)) is None:
            continue
        is_index = path.suffix == ".json"
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values())) if is_index else [name]
        files = [file for shard in shards if (file := get(shard))]
        if files and len(files) == len(shards):
            return Copy(files, variant)
    return None


def _candidates(package: str) -> Iterator[tuple[str, str]]:
    for variant in VARIANTS:
        infix = f".{variant}" if variant else ""
        for file in map(Path, FILES[package]):
            names = (
                f"{file}.index{infix}.json",
                f"{file}{infix}.index.json",
                file.stem + infix + file.suffix,
            )
            yield from ((variant, name) for name in dict.fromkeys(names))
