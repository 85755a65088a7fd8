"""A denoiser in one file, as ComfyUI loads it, read a tensor at a time under diffusers' names."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...utils.deferred import Deferred, loaded
from ...utils.errors import UserError
from ...utils.layer_names import Layer, OriginalNames
from ...utils.weights import first_few, list_misfits, open_state

log = logging.getLogger(__name__)

PREFIXES = ("model.diffusion_model.", "model.model.", "diffusion_model.", "transformer.", "model.", "")
OTHER_PARTS = ("vae.", "text_encoders.", "model_sampling.")  # of a checkpoint that has a whole pipeline
SCALES = ("scale_weight", "weight_scale")  # ComfyUI's older and newer name
FOR_FP8_KERNELS = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant")  # they change no weight
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class SingleFile(NamedTuple):
    key: str  # the config path that names it, for messages
    path: Path

    def __str__(self) -> str:
        return f"{self.key}: {self.path}"

    def state(self, network: nn.Module, names: OriginalNames, *, quietly: bool = False) -> dict[str, Tensor]:
        """All of `network`'s state dict, or an error that says what differs."""
        tensors, others = self._open()
        if others and not quietly:
            log.info("%s also has %s, which come from the pipeline instead", self, first_few(others))
        layers, wanted = names.layers(network), network.state_dict()
        state: dict[str, Tensor] = {}
        misfits: dict[str, list[str]] = {"missing": [], "unexpected": [], "misshapen": []}
        unseen = dict.fromkeys(wanted)
        for name, tensor in self._widened(tensors).items():
            owner, _, kind = name.rpartition(".")
            is_lone = kind not in ("weight", "bias", "scale")  # ComfyUI has called a norm's weight `scale`
            layer = layers.get(name if is_lone else owner)
            ending = "" if is_lone else ".bias" if kind == "bias" else ".weight"
            if layer is None or any(part + ending not in unseen for part in layer.parts):
                misfits["unexpected"].append(name)
                continue
            shapes = {part: wanted[part + ending].shape for part in layer.parts}
            expected = [sum(shape[0] for shape in shapes.values()), *next(iter(shapes.values()))[1:]]
            if list(tensor.shape) != expected:
                misfits["misshapen"].append(f"{name} is {list(tensor.shape)} but should be {expected}")
            for part, shape in shapes.items():
                del unseen[part + ending]
                state[part + ending] = Deferred(shape, tensor.dtype, partial(_part, layer, tensor, part))
        misfits["missing"] = list(unseen)
        if misfits := {kind: items for kind, items in misfits.items() if items}:
            raise UserError(f"{self}: does not fit the pipeline's transformer{list_misfits(misfits)}")
        return state

    def _open(self) -> tuple[dict[str, Tensor], list[str]]:
        """The denoiser's tensors without their prefix, and the file's other parts."""
        if self.path.suffix.lower() == ".gguf":
            raise UserError(
                f"{self}: GGUF files are not read. Give the model as bf16, fp16 or fp8 safetensors"
            )
        if not self.path.exists():
            raise UserError(f"{self}: no such file. If it has moved, set {self.key} to where it is")
        try:
            found = open_state(self.path)
        except UserError as error:
            raise UserError(f"{self.key}: {error}") from error
        if sum("lora" in name for name in found) > len(found) / 2:
            raise UserError(f"{self}: holds LoRA adapters, and no model. Give it as init_from")
        own = {name: tensor for name, tensor in found.items() if not name.startswith(OTHER_PARTS)}
        prefix = next(p for p in PREFIXES if 2 * sum(name.startswith(p) for name in own) >= len(own))
        others = sorted({name.partition(".")[0] for name in found.keys() - own.keys()})
        return {name.removeprefix(prefix): tensor for name, tensor in own.items()}, others

    def _widened(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Without fp8, in a type that holds its values exactly. Adapters could not be merged into fp8."""
        scales, result = {}, {}
        for name, tensor in tensors.items():
            owner, _, kind = name.rpartition(".")
            if kind in SCALES and f"{owner}.weight" in tensors:
                scales[f"{owner}.weight"] = tensor
            elif kind not in FOR_FP8_KERNELS:
                result[name] = tensor
        for name, tensor in result.items():
            scale = scales.get(name)
            is_blockwise = scale is not None and scale.shape.numel() not in (1, *tensor.shape[:1])
            if tensor.dtype not in (*WIDE, *FP8) or is_blockwise:
                kind = str(tensor.dtype).removeprefix("torch.") + " with scales for blocks" * is_blockwise
                raise UserError(f"{self}: {name} is quantised as {kind}. Give a bf16, fp16 or fp8 file")
            if scale is not None:
                result[name] = Deferred(tensor.shape, torch.float32, partial(_scaled, tensor, scale))
            elif tensor.dtype in FP8:
                result[name] = Deferred(tensor.shape, torch.bfloat16, tensor.bfloat16)
        return result


def _part(layer: Layer, tensor: Tensor, part: str) -> Tensor:
    return layer.split(loaded(tensor))[part]


def _scaled(weight: Tensor, scale: Tensor) -> Tensor:
    return loaded(weight).float() * loaded(scale).float().view(-1, *[1] * (weight.ndim - 1))
