"""Encoders whose published network stays in its files until it is needed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from ...utils.interfaces.components import Encoder
from ...utils.resident import Resident
from ...utils.weights import weights_are_deferred


class PublishedEncoder(Encoder, nn.Module):
    """A subclass gets its network through `open_network`."""

    network_name: ClassVar[str] = "network"  # the attribute that holds it
    network: Any

    def open_network(self, read: Callable[[], Any], files: Callable[[], Sequence[Path]] = list) -> None:
        """`read` builds the network from `files`; on the meta device, without its weights."""
        self._read, self._files, self.defers_weights = read, files, weights_are_deferred()
        with torch.device("meta") if self.defers_weights else nullcontext():
            network = read()
        setattr(self, self.network_name, network)
        self._empty = [network] if self.defers_weights else []  # in a list, it is no sub-module

    def loaded_network(self) -> Any:
        Resident.of(self).load()
        return self.get_submodule(self.network_name)

    def load_deferred(self) -> None:
        (empty,) = self._empty
        is_trained = any(parameter.requires_grad for parameter in empty.parameters())
        setattr(self, self.network_name, self._read().requires_grad_(is_trained).train(empty.training))

    def drop_deferred(self) -> None:
        setattr(self, self.network_name, *self._empty)

    def deferred_files(self) -> Sequence[Path]:
        return self._files()


def existing(file: Path) -> list[Path]:
    """The `files` of a network that lies in one."""
    return [file] if file.is_file() else []
