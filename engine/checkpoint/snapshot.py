"""All that a checkpoint keeps of a running job: taking it, and putting it back."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...utils.config import Config
from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ..loop.update import Updater
from ..precision import LossScale
from ..setup.encoders import Frozen
from .state import Progress, collect_state, restore_state, tied_names
from .stored import Checkpoint


class Snapshot(NamedTuple):
    """A copy of the training state, which later updates cannot change."""

    step: int
    tensors: Mapping[str, Tensor]
    info: Mapping[str, Any]
    state: bytes


@dataclass
class RunState:
    cfg: Config
    updater: Updater
    frozen: Frozen
    hooks: Mapping[str, Any]
    listing: str  # the data's fingerprint

    def snapshot(self, progress: Progress, total_steps: int) -> Snapshot:
        tensors, optimizer = collect_state(self.updater)
        info = self._plan() | {
            "progress": asdict(progress),
            "total_steps": total_steps,
            "loss_scale": self.updater.scale and asdict(self.updater.scale),
            "world_size": self.updater.world.size,
            "frozen": self.frozen.digests,
            "network_config": getattr(self.updater.model.module, "network_config", None),
            "vocabulary": getattr(self.updater.model.module, "vocabulary", None),
            "lora_base": getattr(self.updater.model.module, "lora_base", None),
            "tied": tied_names(self.updater.model.module),
        }
        with torch.no_grad():
            copies = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        return Snapshot(progress.step, copies, info, _pack(self.own_states() | {"optimizer": optimizer}))

    def own_states(self) -> dict[str, Any]:
        """What the task and the hooks keep. It is read back at once, so that no resume fails on it."""
        states = {name: self._state_of(name, owner) for name, owner in self._owners().items()}
        for name, state in states.items():
            try:
                torch.load(io.BytesIO(_pack(state)), map_location="cpu", weights_only=True)
            except (pickle.PickleError, AttributeError, TypeError) as error:
                raise UserError(
                    f"{name}: its state_dict() cannot be stored. It may hold only tensors, "
                    "and Python's own numbers, strings, lists and dicts"
                ) from error
        return states

    def restore(self, checkpoint: Checkpoint) -> Progress:
        restore_state(self.updater, checkpoint)
        if self.updater.scale and checkpoint.info["loss_scale"]:
            self.updater.scale = LossScale(**checkpoint.info["loss_scale"])
        for name, owner in self._owners().items():
            if name in checkpoint.state:
                load_own_state(owner, checkpoint.state[name])
        progress = Progress(**checkpoint.info["progress"])
        if any(checkpoint.config["checkpoint"][k] != self.cfg.checkpoint[k] for k in ("best", "best_mode")):
            progress.best_score = progress.best_step = None
        return progress

    def has_plan_of(self, checkpoint: Checkpoint) -> bool:
        """Whether the run's length, and all that it follows from, is as it was."""
        same_length = all(checkpoint.config["train"][k] == self.cfg.train[k] for k in ("steps", "epochs"))
        return same_length and all(checkpoint.info[key] == value for key, value in self._plan().items())

    def _plan(self) -> dict[str, Any]:
        return {
            "micro_batches_per_update": self.updater.world.size * self.cfg.train.grad_accum,
            "batch_sizes": dict(self.cfg.data.batch_sizes),
            "listing": self.listing,
        }

    def _owners(self) -> dict[str, Any]:
        owners = {"task": self.updater.task} | {f"hook {name}": hook for name, hook in self.hooks.items()}
        return {name: owner for name, owner in owners.items() if implements(owner.state_dict)}

    def _state_of(self, name: str, owner: Any) -> Any:
        if not implements(owner.load_state_dict):
            raise UserError(f"{name}: has state_dict(), so a resume needs its load_state_dict(state)")
        if not _has_module_state(owner):
            return owner.state_dict()
        stored_apart = {self.updater.model.module, *self.frozen.modules.values()}
        paths = owner.named_modules(remove_duplicate=False)
        prefixes = tuple(path and f"{path}." for path, module in paths if module in stored_apart)
        return {key: value for key, value in owner.state_dict().items() if not key.startswith(prefixes)}


def load_own_state(owner: Any, state: Any) -> None:
    """Give a task or a hook what it kept."""
    owner.load_state_dict(state, **({"strict": False} if _has_module_state(owner) else {}))


def _has_module_state(owner: object) -> bool:
    """Whether its state is that of a torch module, which would include the model and the encoders."""
    return isinstance(owner, nn.Module) and type(owner).state_dict is nn.Module.state_dict


def _pack(state: object) -> bytes:
    torch.save(state, packed := io.BytesIO())
    return packed.getvalue()
