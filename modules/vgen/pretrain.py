"""Starting from weights that fit only in part, and protecting some of them."""

import json
import logging
from pathlib import Path

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from ...utils.config.schema import FilePath
from ...utils.errors import UserError
from ...utils.interfaces.training import Start
from ...utils.registry import PRETRAIN
from ...utils.text import read_text
from ...utils.weights import compare_state, first_few, list_misfits, on_meta, open_state, own_names

log = logging.getLogger(__name__)


@PRETRAIN.register_function("pretrain_specific_strategies")
@PRETRAIN.register_function()
def load_matching(
    model: nn.Module,
    has_weights: bool = False,
    resume_checkpoint: FilePath | None = None,
    sd_keys_path: FilePath | None = None,
    fix_weight: bool = False,
    grad_scale: NonNegativeFloat = 1.0,
) -> Start:
    """Load the tensors that match in name and shape, and report the rest. The run starts at step 0.

    Args:
        resume_checkpoint: a weights file, a diffusers folder, or any one of a set of per-rank EMA files.
        sd_keys_path: a JSON list of parameter names, usually the spatial ones.
        fix_weight: freeze those parameters.
        grad_scale: or else multiply their gradient by this, before clipping.
    """
    if fix_weight and sd_keys_path is None:
        raise UserError("pretrain.fix_weight: needs pretrain.sd_keys_path, which lists what to freeze")
    if resume_checkpoint and not has_weights and not Path(resume_checkpoint).exists():
        raise UserError(f"pretrain.resume_checkpoint: no such weights file: {resume_checkpoint}")
    if sd_keys_path and not Path(sd_keys_path).is_file():
        raise UserError(f"pretrain.sd_keys_path: no such file: {sd_keys_path}")
    if on_meta():
        return Start()

    weights = {}
    if resume_checkpoint and has_weights:
        log.info("%s is not read, since the run has weights from elsewhere", resume_checkpoint)
    elif resume_checkpoint:
        weights = _matching_weights(model, Path(resume_checkpoint))
    if sd_keys_path is None:
        if grad_scale != 1:
            log.warning("No gradient is scaled by %g, since there is no sd_keys_path", grad_scale)
        return Start(weights)

    listed = _listed_parameters(model, Path(sd_keys_path))
    amount = f"{len(listed)} tensors ({sum(p.numel() for p in listed.values()):,} parameters)"
    if not fix_weight:
        log.info("The gradients of %s are multiplied by %g", amount, grad_scale)
        return Start(weights, dict.fromkeys(listed, grad_scale))
    for parameter in listed.values():
        parameter.requires_grad_(False)
    log.info("Froze %s", amount)
    return Start(weights)


def _matching_weights(model: nn.Module, path: Path) -> dict[str, Tensor]:
    weights, misfits = compare_state(model, open_state(path))
    if not weights:
        problem = f"no tensor of {path} fits {type(model).__name__}"
        raise UserError(f"pretrain.resume_checkpoint: {problem}{list_misfits(misfits)}")
    log.info(
        "Loaded %d of the model's %d tensors from %s. Training starts at step 0, whatever that file's step",
        *(len(weights), len(model.state_dict()), path),
    )
    for kind, items in misfits.items():
        log.warning("Not loaded, %d %s: %s", len(items), kind, ", ".join(items))
    return weights


def _listed_parameters(model: nn.Module, path: Path) -> dict[str, nn.Parameter]:
    key = f"pretrain.sd_keys_path: {path}"
    try:
        names = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{key}, line {error.lineno}: not valid JSON ({error.msg})") from None
    if not isinstance(names, list | dict) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{key} should hold a JSON list of parameter names")
    wanted = own_names(model, {name: name for name in names})
    parameters = dict(model.named_parameters(remove_duplicate=False))
    unknown = [spelling for name, spelling in wanted.items() if name not in parameters]
    if len(unknown) == len(wanted):
        raise UserError(f"{key} names no parameter of {type(model).__name__}")
    if unknown:
        log.warning("%s names %d parameters that the model lacks: %s", key, len(unknown), first_few(unknown))
    return {name: parameter for name, parameter in parameters.items() if name in wanted}
