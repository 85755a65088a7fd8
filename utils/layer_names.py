"""A network's layers as ComfyUI and the models' authors name them, beside diffusers' names."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Layer(NamedTuple):
    """A module or a lone parameter in a file. Its rows are those of its `parts`, one after the other."""

    name: str
    parts: Mapping[str, int]  # diffusers' names, each with its number of rows if there are several
    is_swapped: bool = False  # shift comes before scale, where diffusers has it after

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        pieces = rows.split(list(self.parts.values())) if len(self.parts) > 1 else [self._swap(rows)]
        return dict(zip(self.parts, pieces, strict=True))

    def join(self, pieces: Sequence[Tensor]) -> Tensor:
        return self._swap(torch.cat(list(pieces)))

    def _swap(self, rows: Tensor) -> Tensor:
        return torch.cat(rows.chunk(2)[::-1]) if self.is_swapped else rows


class OriginalNames(NamedTuple):
    """A family's table. `*` stands for a block's number, and what it leaves out has one name in both."""

    #: `"ComfyUI's name | another spelling": "diffusers' name + the next one that is fused with it"`.
    #: Where two rows have the same part, the first is the one that ComfyUI's model has.
    table: Mapping[str, str] = {}
    swapped: Collection[str] = ()  # of diffusers' names

    def layers(self, network: nn.Module) -> dict[str, Layer]:
        """Each of its layers under every spelling: the table's in their order, and then diffusers'."""
        modules = dict(network.named_modules())
        own = [*modules, *(name for name, _ in network.named_parameters())]
        numbers = defaultdict(list)
        for name in own:
            numbers[name].append("")
            if number := re.search(r"(?<=\.)\d+(?=\.)", name):
                numbers[f"{name[: number.start()]}*{name[number.end() :]}"].append(number[0])
        found: dict[str, Layer] = {}
        for spellings, fused in self.table.items():
            for block in numbers[fused.split(" + ")[0]]:
                names = spellings.replace("*", block).split(" | ")
                parts = fused.replace("*", block).split(" + ")
                rows = {part: modules[part].out_features if len(parts) > 1 else 0 for part in parts}
                found |= dict.fromkeys(names, Layer(names[0], rows, fused in self.swapped))
        return found | {name: Layer(name, {name: 0}) for name in own if name not in found}


def within(original: str, ours: str, table: Mapping[str, str]) -> dict[str, str]:
    """The rows of a block, with the block's two names before theirs."""
    return {
        " | ".join(f"{original}.{name}" for name in spellings.split(" | ")): " + ".join(
            f"{ours}.{part}" for part in fused.split(" + ")
        )
        for spellings, fused in table.items()
    }


def expert_in(file_name: str) -> str:
    """`high` or `low`, if a file's name says for which noise it is. Otherwise it is empty."""
    for pattern in (r"(high|low)[ _-]?noise", r"(?<![a-z])(high|low)(?![a-z])"):
        if len(found := set(re.findall(pattern, file_name.lower()))) == 1:
            return str(found.pop())
    return ""
