"""Encoders whose published network stays in its files until it is needed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from ...utils.interfaces.components import Encoder
from ...utils.resident import Resident
from ...utils.weights import weights_are_deferred


class _Part(NamedTuple):
    read: Callable[[], Any]
    files: Callable[[], Sequence[Path]]
    empty: Any  # as it was built, if that was without its weights


class PublishedEncoder(Encoder, nn.Module):
    """A subclass gets each of its networks through `open_network`."""

    network_name: ClassVar[str] = "network"  # the attribute that holds the first
    network: Any

    def open_network(
        self, read: Callable[[], Any], files: Callable[[], Sequence[Path]] = list, name: str | None = None
    ) -> None:
        """`read` builds the network from `files`; on the meta device, without its weights."""
        name, self.defers_weights = name or self.network_name, weights_are_deferred()
        with torch.device("meta") if self.defers_weights else nullcontext():
            network = read()
        setattr(self, name, network)
        part = _Part(read, files, network if self.defers_weights else None)
        self._parts: dict[str, _Part] = vars(self).get("_parts", {}) | {name: part}

    def loaded_network(self, name: str | None = None) -> Any:
        Resident.of(self).load()
        return self.get_submodule(name or self.network_name)

    def load_deferred(self) -> None:
        for name, (read, _, empty) in self._parts.items():
            is_trained = any(parameter.requires_grad for parameter in empty.parameters())
            setattr(self, name, read().requires_grad_(is_trained).train(empty.training))

    def drop_deferred(self) -> None:
        for name, part in self._parts.items():
            setattr(self, name, part.empty)

    def deferred_files(self) -> Sequence[Path]:
        found = [part.files() for part in self._parts.values()]
        return [file for files in found for file in files] if all(found) else []


def existing(file: Path) -> list[Path]:
    """The `files` of a network that lies in one."""
    return [file] if file.is_file() else []
