"""Runs the `PRETRAIN` strategy, before the model is spread over the ranks."""

from torch import nn

from ...utils.config import Config
from ...utils.config.specs import build, is_built_in
from ...utils.errors import UserError
from ...utils.interfaces.training import Start
from ...utils.registry import PRETRAIN
from ...utils.weights import on_meta
from .initialise import materialise


def run_strategy(cfg: Config, model: nn.Module, has_weights: bool) -> Start:
    """What the strategy leaves for the engine to apply. On the meta device, it only checks its arguments."""
    if cfg.pretrain is None:
        return Start()
    if not is_built_in(PRETRAIN.target(cfg.pretrain)):
        if on_meta():
            return Start()
        materialise(model, "", cfg.seed)  # a plugin may read or change any weight
    result = build("pretrain", cfg.pretrain, model=model, has_weights=has_weights)
    if isinstance(result, Start):
        if unknown := {*result.weights, *result.gradient_factors} - model.state_dict().keys():
            raise UserError(f"pretrain: {cfg.pretrain.type} names '{min(unknown)}', which the model lacks")
        return result
    returned = result[0] if isinstance(result, tuple) and result else result  # VGen's give (model, step)
    if isinstance(returned, nn.Module) and returned is not model:
        raise UserError(f"pretrain: {cfg.pretrain.type} must change the model in place, not return another")
    if cfg.parallel.strategy != "ddp" and any(p._backward_hooks for p in model.parameters()):
        raise UserError(
            f"pretrain: sharding would lose the gradient hooks that {cfg.pretrain.type} sets. "
            "Return Start(gradient_factors=...) instead, or use parallel.strategy=ddp"
        )
    return Start()
