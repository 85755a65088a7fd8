"""Maps the live training state to a checkpoint's tensors, and back."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.weights import match_state
from ..distributed.shards import as_sharded
from ..loop.update import Updater
from .stored import Checkpoint
from .tensors import read_tensors

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """How far a run has come."""

    step: int = 0  # updates made
    micro_batches: int = 0  # g of the next micro-batch; a skipped update advances only this
    epoch: int = 0  # epochs completed
    skipped_in_a_row: int = 0
    best_score: float | None = None
    best_step: int | None = None


def tied_names(model: nn.Module) -> dict[str, str]:
    """For each further name of a shared tensor, its first name. Only that one is stored."""
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(t), name) for name, t in model.state_dict(keep_vars=True).items()}
    return {alias: name for alias, name in names.items() if alias != name}


def _model_tensors(model: nn.Module) -> dict[str, Tensor]:
    tied = tied_names(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in tied}


def collect_state(updater: Updater) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and the optimizer's other values. Under DDP too, a rank gives only its slice."""
    model, mesh = updater.model.module, updater.model.mesh
    parameters = dict(model.named_parameters())
    tensors = {
        f"model/{name}": as_sharded(tensor, mesh) if name in parameters else tensor
        for name, tensor in _model_tensors(model).items()
    }
    tensors |= {f"ema/{name}": t for name, t in updater.ema.weights.items()} if updater.ema else {}
    scalars: dict[str, Any] = {}
    for name, parameter in parameters.items():
        for key, value in updater.optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor) and value.ndim > 0:
                tensors[f"optimizer/{name}/{key}"] = as_sharded(value, mesh)
            else:
                scalars.setdefault(name, {})[key] = value
    return tensors, scalars


def restore_state(updater: Updater, checkpoint: Checkpoint) -> None:
    """Load the weights, the optimizer's state and the EMA. Rates and decays come from the config."""
    model, stored = updater.model.module, checkpoint.tensors
    weights = {key.removeprefix("model/"): t for key, t in stored.items() if key.startswith("model/")}
    match_state(model, weights, str(checkpoint.folder))
    parameters = dict(model.named_parameters())

    into = {f"model/{name}": tensor for name, tensor in _model_tensors(model).items()}
    moments: dict[str, dict[str, Any]] = defaultdict(dict, checkpoint.state["optimizer"])
    for key, like in stored.items():
        if key.startswith("optimizer/"):
            name, _, moment = key.removeprefix("optimizer/").rpartition("/")
            into[key] = moments[name][moment] = torch.empty_like(parameters[name], dtype=like.dtype)
    read_tensors(checkpoint.folder, into)

    names = {parameter: name for name, parameter in parameters.items()}
    order = [names[p] for group in updater.optimizer.param_groups for p in group["params"]]
    state = {index: moments[name] for index, name in enumerate(order) if name in moments}
    updater.optimizer.load_state_dict(updater.optimizer.state_dict() | {"state": state})

    if updater.ema:
        updater.ema.reset()
        averages = {f"ema/{name}": t for name, t in updater.ema.weights.items() if f"ema/{name}" in stored}
        if averages:
            read_tensors(checkpoint.folder, averages)
        else:
            log.warning("The checkpoint has no EMA. It starts from the current weights")
