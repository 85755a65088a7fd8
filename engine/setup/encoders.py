"""The frozen encoders beside a model, and how checkpoints hold or name them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...utils.config.specs import frozen_section
from ...utils.errors import UserError
from ...utils.weights import match_state, read_state, state_digest
from ..checkpoint.stored import Stored, for_saving, frozen_file

ENCODERS = ("auto_encoder", "embedder")


def encoder_specs(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The spec of each component that may be a frozen encoder, under the name that it is stored by."""
    conditions = {f"conditions.{spec['name']}": spec for spec in cfg["conditions"]}
    return {key: cfg[key] for key in ENCODERS if cfg[key] is not None} | conditions


class Encoders:
    """A stored run names an encoder that has `pretrained` weights by their hash, and holds any other."""

    def __init__(self, modules: Mapping[str, Any], specs: Mapping[str, Any]) -> None:
        self._trainable = {
            name: [p for p in m.parameters() if p.requires_grad] for name, m in modules.items()
        }
        self.modules = {name: module.requires_grad_(False).eval() for name, module in modules.items()}
        self.pretrained = {name: specs[name].pretrained for name in modules if specs[name].get("pretrained")}

    @cached_property
    def digests(self) -> dict[str, str]:
        """Read this only once the weights are final."""
        return {name: state_digest(module) for name, module in self.modules.items()}

    def to(self, device: torch.device) -> None:
        for module in self.modules.values():
            module.to(device)

    @contextmanager
    def thawed(self, name: str) -> Iterator[Any]:
        """An encoder as it was built, to be trained."""
        for parameter in self._trainable[name]:
            parameter.requires_grad_()
        yield self.modules[name]
        self.modules[name].cpu().requires_grad_(False).eval().zero_grad()

    def held_states(self) -> dict[str, dict[str, Tensor]]:
        """The weights that a checkpoint must hold, on the CPU."""
        states = {name: m.state_dict() for name, m in self.modules.items() if name not in self.pretrained}
        return {name: for_saving(state) for name, state in states.items() if state}

    def load(self, files: Mapping[str, Path]) -> None:
        for name in files.keys() & self.modules.keys():
            module, path = self.modules[name], files[name]
            module.load_state_dict(match_state(module, read_state(path), str(path)))

    def restore(self, stored: Stored) -> None:
        """Take the weights that `stored` holds, and check that the others are those it was trained with."""
        self.load(
            {name: path for name in self.modules if (path := frozen_file(stored.folder, name)).is_file()}
        )
        for name, digest in self.digests.items():
            if stored.info["frozen"].get(name, digest) != digest:
                source = self.pretrained.get(name, "the config")
                other_cause = f", or {name}.dtype has changed" * (
                    "dtype" in frozen_section(stored.config, name)
                )
                raise UserError(
                    f"{name}: the weights from {source} are not those that {stored.folder} trained with"
                    + other_cause
                )
