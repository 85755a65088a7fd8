"""AdamW, with float32 and with 8-bit moments."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...utils.errors import UserError
from ...utils.libraries import library
from ..distributed.shards import is_cut_by_rows, local

BLOCK = 256  # the kernel's
FEWEST_VALUES, SHORTEST_ROW = 4096, 16  # below these, little would be saved
MOMENTS, SCALES = ("exp_avg", "exp_avg_sq"), ("exp_avg_scale", "exp_avg_sq_scale")
ZEROS = (127, 0)  # the bytes that stand for 0, among the signed and the unsigned levels


class AdamW(torch.optim.AdamW):
    """Steps on each rank's own shards. On DTensors, the first step takes time quadratic in their count."""

    def __init__(self, groups: Any, lr: float, betas: Any, eps: float, weight_decay: float) -> None:
        # The fused kernel walks memory, so it needs a parameter and its gradient laid out alike.
        parameters = (parameter for group in groups for parameter in group["params"])
        fused = all(p.is_contiguous() and p.device.type in ("cuda", "cpu") for p in parameters)
        super().__init__(groups, lr, tuple(betas), eps, weight_decay, fused=fused or None)

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[Tensor]) -> Any:
        has_complex = super()._init_group(group, *tensor_lists)  # type: ignore[no-untyped-call]
        if group["params"] and isinstance(group["params"][0], DTensor):
            for tensors in tensor_lists:
                tensors[:] = map(local, tensors)
        return has_complex


class AdamW8bit(AdamW):
    """Its moments take a byte each (Dettmers et al. 2022), through the kernel of bitsandbytes.

    A block of values with one scale never crosses a row. FSDP cuts between rows, so the state is the same
    on any number of ranks. Small and narrow parameters keep plain moments.
    """

    def _init_group(self, group: dict[str, Any], *tensor_lists: list[Tensor]) -> Any:
        plain = [parameter for parameter in group["params"] if not _is_quantised(parameter)]
        return super()._init_group(group | {"params": plain}, *tensor_lists)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = super().step(closure)
        for group in self.param_groups:
            for parameter in filter(_is_quantised, group["params"]):
                if parameter.grad is not None:
                    _update(parameter, self.state[parameter], group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would turn all of the bytes into float32 at once."""
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        plain = {i: state for i, state in state_dict["state"].items() if not _is_quantised(parameters[i])}
        super().load_state_dict(state_dict | {"state": plain})
        for index in state_dict["state"].keys() - plain.keys():
            parameter, state = parameters[index], state_dict["state"][index]
            self.state[parameter] = state | {k: state[k].to(parameter.device) for k in MOMENTS + SCALES}


def _is_quantised(parameter: Tensor) -> bool:
    is_large = parameter.numel() >= FEWEST_VALUES and parameter.shape[1:].numel() >= SHORTEST_ROW
    return is_large and parameter.dtype == torch.float32


def _update(parameter: Any, state: dict[str, Any], group: dict[str, Any]) -> None:
    blocks, levels = -(-parameter.shape[1:].numel() // BLOCK), _levels(parameter.device)
    if not state:
        state["step"] = 0
        for moment, scale, zero in zip(MOMENTS, SCALES, ZEROS, strict=True):
            state[moment] = torch.full_like(parameter, zero, dtype=torch.uint8)
            state[scale] = parameter.new_zeros(len(parameter), blocks)
    state["step"] += 1
    for key in SCALES if isinstance(parameter, DTensor) else ():
        if not is_cut_by_rows(state[key]):  # a new or a resumed one is whole on each rank
            state[key] = state[key].redistribute(placements=parameter.placements)
    tensors = [local(tensor) for tensor in (parameter.grad, parameter, *(state[key] for key in MOMENTS))]
    if not len(tensors[0]):
        return
    rows = [_padded(t, blocks * BLOCK, zero) for t, zero in zip(tensors, (0, 0, *ZEROS), strict=True)]
    settings = *group["betas"], 0.0, 0.0, group["eps"], state["step"], group["lr"]  # Adam ignores the zeros
    scales = (local(state[key]).view(-1) for key in SCALES)
    torch.ops.bitsandbytes.optimizer_update_8bit_blockwise(
        "adam", *rows, *settings, *levels, *scales, group["weight_decay"], 1.0
    )
    for tensor, padded in zip(tensors[1:], rows[1:], strict=True):
        if padded is not tensor:
            tensor.copy_(padded[:, : tensor[0].numel()].view(tensor.shape))


def _padded(tensor: Tensor, width: int, value: int) -> Tensor:
    """A dense tensor with rows of this width, which is `tensor` itself if it can be."""
    missing = width - tensor.shape[1:].numel()
    if not missing and tensor.is_contiguous():
        return tensor
    return F.pad(tensor.flatten(1), (0, missing), value=value).contiguous()


@cache
def _levels(device: torch.device) -> list[Tensor]:
    """What each byte stands for, in the first and in the second moment."""
    if device.type not in ("cuda", "cpu"):
        raise UserError(f"optimizer: AdamW8bit has no kernel for the device '{device.type}'; use AdamW")
    create = library("bitsandbytes.functional").create_dynamic_map  # the import also registers the kernel
    with torch.device("cpu"):
        return [create(signed).to(device, non_blocking=True) for signed in (True, False)]
