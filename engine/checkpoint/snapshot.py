"""All that a checkpoint keeps of a running job: taking it, and putting it back."""

import io
import logging
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.training import Hook, Stateful
from ..distributed.shards import local
from ..loop.update import Updater
from ..precision import LossScale
from ..setup.encoders import Encoders
from ..setup.networks import refuse_late_strays
from ..setup.plan import Stage
from .state import collect_state, restore_state, tied_names
from .stored import Checkpoint

log = logging.getLogger(__name__)

READING = 2  # which rules made rows of the data. The first release's checkpoints name none.


@dataclass
class Progress:
    """How far a run has come."""

    step: int = 0  # updates made
    micro_batches: int = 0  # g of the next micro-batch; a skipped update advances only this
    epoch: int = 0  # epochs completed
    skipped_in_a_row: int = 0
    best_score: float | None = None
    best_step: int | None = None


class Snapshot(NamedTuple):
    """A copy of the training state, which later updates cannot change."""

    step: int
    tensors: Mapping[str, Tensor]
    info: Mapping[str, Any]
    state: bytes


@dataclass
class RunState:
    stage: Stage
    updater: Updater
    encoders: Encoders
    hooks: Mapping[str, Hook]
    listing: str  # the data's fingerprint
    lora_base: str | None
    commits: Mapping[str, str]
    task_has_state: bool = field(default=False, init=False)  # as `check` found it

    def snapshot(self, progress: Progress, total_steps: int) -> Snapshot:
        parallel, model = self.updater.parallel, self.updater.task.model
        tensors, states = self._collect(parallel.device_mesh)
        with torch.no_grad():
            copies = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        info = self._order() | {
            "progress": asdict(progress),
            "total_steps": total_steps,
            "reading": READING,
            "loss_scale": self.updater.scale and asdict(self.updater.scale),
            "world_size": parallel.world.size,
            "frozen": self.encoders.digests,
            "network_config": model.network_config,
            "vocabulary": model.vocabulary,
            "lora_base": self.lora_base,
            "commits": dict(self.commits),
            "tied": tied_names(model),
            "networks": self._optimizer_types(),
        }
        return Snapshot(progress.step, copies, info, _pack(states))

    def _collect(self, mesh: DeviceMesh | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors, and all else."""
        parallel, tensors = self.updater.parallel, dict[str, Tensor]()
        states = _storable({name: self._state_of(name, owner) for name, owner in self._owners().items()})
        for name, network in parallel.networks.items():
            own = self.updater.optimizations.get(name)
            found, values = collect_state(name, network.module, own, mesh)
            tensors, states = tensors | found, states | values
        return tensors, states

    def check(self) -> None:
        """What cannot be trained or stored should show at once, and not at the first save. A collective."""
        refuse_late_strays(self.updater.task, self.updater.parallel.networks.values())
        self.task_has_state = bool(_storable(self._collect(None)[1]).get("task"))

    def is_finite(self) -> bool:
        """Whether this rank's part of the trained weights is."""
        trained = (p for own in self.updater.optimizations.values() for p in own.parameters)
        return all(local(parameter).isfinite().all() for parameter in trained)

    def restore(self, checkpoint: Checkpoint) -> Progress:
        kinds, stored_kinds = self._optimizer_types(), checkpoint.info.get("networks", {})
        for name, kind in stored_kinds.items():
            if kind and kinds.get(name) != kind:
                raise UserError(
                    f"task: {checkpoint.folder} trained the network '{name}' with {kind}, and so must its "
                    "resume. Undo the change, or choose another run_dir"
                )
        for name, network in self.updater.parallel.networks.items():
            if name in checkpoint.networks:
                restore_state(name, network.module, self.updater.optimizations.get(name), checkpoint)
            elif network.is_trained:
                log.warning("The checkpoint has no network '%s', which starts afresh", name)
        if self.updater.scale and checkpoint.info["loss_scale"]:
            self.updater.scale = LossScale(**checkpoint.info["loss_scale"])
        for name, owner in self._owners().items():
            if name in checkpoint.state:
                load_own_state(owner, checkpoint.state[name])
        progress, before = Progress(**checkpoint.info["progress"]), checkpoint.config["checkpoint"]
        if (before["best"], before["best_mode"]) != (
            self.stage.checkpoint.best,
            self.stage.checkpoint.best_mode,
        ):
            progress.best_score = progress.best_step = None
        return progress

    def has_length_of(self, checkpoint: Checkpoint) -> bool:
        """Whether the run's length, and all that it follows from, is as it was."""
        before, train = checkpoint.config["train"], self.stage.train
        same_length = (before["steps"], before["epochs"]) == (train.steps, train.epochs)
        return same_length and all(checkpoint.info[key] == value for key, value in self._order().items())

    def _order(self) -> dict[str, Any]:
        return {
            "micro_batches_per_update": self.stage.per_update,
            "batch_sizes": dict(self.stage.record.data.batch_sizes),
            "listing": self.listing,
        }

    def _optimizer_types(self) -> dict[str, str | None]:
        networks = self.updater.parallel.networks
        return {name: network.optimizer and network.optimizer.type for name, network in networks.items()}

    def _owners(self) -> dict[str, Stateful]:
        owners = {"task": self.updater.task} | {f"hook {name}": hook for name, hook in self.hooks.items()}
        return {n: owner for n, owner in owners.items() if _is_module(owner) or implements(owner.state_dict)}

    def _state_of(self, name: str, owner: Any) -> Any:
        if not _is_module(owner):
            if not implements(owner.load_state_dict):
                raise UserError(f"{name}: has state_dict(), so a resume needs its load_state_dict(state)")
            return owner.state_dict()
        networks = (network.module for network in self.updater.parallel.networks.values())
        stored_apart = {part for m in (*networks, *self.encoders.modules.values()) for part in m.modules()}
        paths = owner.named_modules(remove_duplicate=False)
        prefixes = tuple(path and f"{path}." for path, module in paths if module in stored_apart)
        return {k: value for k, value in nn.Module.state_dict(owner).items() if not k.startswith(prefixes)}


def load_own_state(owner: Any, state: Any) -> None:
    """Give a task or a hook what it kept."""
    if not _is_module(owner):
        owner.load_state_dict(state)
    elif implements(owner.load_state_dict):
        owner.load_state_dict(state, strict=False)
    else:
        nn.Module.load_state_dict(owner, state, strict=False)


def _is_module(owner: Any) -> bool:
    """Whether its state is that of a torch module, which would include the networks and the encoders."""
    return isinstance(owner, nn.Module) and type(owner).state_dict in (
        nn.Module.state_dict,
        Stateful.state_dict,
    )


def _storable(states: dict[str, Any]) -> dict[str, Any]:
    """Each is read back, so that no resume fails on it."""
    for name, state in states.items():
        try:
            torch.load(io.BytesIO(_pack(state)), map_location="cpu", weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UserError(
                f"{name}: its state_dict() cannot be stored. It may hold only tensors, "
                "and Python's own numbers, strings, lists and dicts"
            ) from error
    return states


def _pack(state: object) -> bytes:
    torch.save(state, packed := io.BytesIO())
    return packed.getvalue()
