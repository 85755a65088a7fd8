"""The frozen encoders beside a model, and how checkpoints hold or name them."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ...utils.config import Config
from ...utils.config.specs import frozen_section
from ...utils.errors import UserError
from ...utils.weights import match_state, read_state, state_digest
from ..checkpoint.stored import Stored, frozen_file


class Frozen:
    """A stored run names an encoder that has `pretrained` weights by their hash, and holds any other."""

    def __init__(self, modules: Mapping[str, nn.Module], cfg: Config) -> None:
        self.modules = {name: module.requires_grad_(False).eval() for name, module in modules.items()}
        sections = {name: frozen_section(cfg, name) for name in modules}
        self.pretrained = {name: spec.pretrained for name, spec in sections.items() if spec.get("pretrained")}

    @cached_property
    def digests(self) -> dict[str, str]:
        """Read this only once the weights are final."""
        return {name: state_digest(module) for name, module in self.modules.items()}

    def to(self, device: torch.device) -> None:
        for module in self.modules.values():
            module.to(device)

    def held_states(self) -> dict[str, dict[str, Tensor]]:
        """The weights that a checkpoint must hold, on the CPU."""
        states = {name: m.state_dict() for name, m in self.modules.items() if name not in self.pretrained}
        return {name: for_saving(state) for name, state in states.items() if state}

    def load(self, name: str, path: Path) -> None:
        module = self.modules[name]
        module.load_state_dict(match_state(module, read_state(path), str(path)))

    def restore(self, stored: Stored) -> None:
        """Take the weights that `stored` holds, and check that the others are those it was trained with."""
        for name in self.modules:
            if (path := frozen_file(stored.folder, name)).is_file():
                self.load(name, path)
        for name, digest in self.digests.items():
            if stored.info["frozen"].get(name, digest) != digest:
                source = self.pretrained.get(name, "the config")
                raise UserError(
                    f"{name}: the weights from {source} are not those that {stored.folder} trained with"
                    + (
                        f", or {name}.dtype has changed"
                        if "dtype" in frozen_section(stored.config, name)
                        else ""
                    )
                )


def for_saving(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies as safetensors wants them: dense, on the CPU, and sharing no memory."""
    return {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in state.items()}


def write_held(states: Mapping[str, dict[str, Tensor]], folder: Path) -> None:
    for name, state in states.items():
        path = frozen_file(folder, name)
        path.parent.mkdir(exist_ok=True)
        save_file(state, path)
