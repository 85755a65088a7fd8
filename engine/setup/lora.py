"""Low-rank adaptation (Hu et al. 2022) of any model, through peft.

The base stays frozen. A checkpoint holds the adapters and the base's hash, and whoever reads it builds
the base again the way the run did.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...utils.config import Config
from ...utils.deferred import Deferred
from ...utils.errors import UserError, suggest
from ...utils.interfaces.components import Model
from ...utils.libraries import library
from ...utils.seeding import derive_seed, keeping_generators
from ...utils.weights import on_meta
from ..adapters.files import Adapter
from .initialise import allocate, supplied_state, supply

ADAPTER = "default"  # peft's name for a model's only adapter
DOWN, UP = f".lora_A.{ADAPTER}.weight", f".lora_B.{ADAPTER}.weight"
DEFAULT_TARGET = "*Attention*"
LAYER_TYPES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
WHOLE = "_trained_beside_adapters"  # on the model, from where a deep copy takes it along


def merged_state(
    base: Mapping[str, Tensor], adapters: Mapping[str, Tensor], alpha: float
) -> dict[str, Tensor]:
    """The weights of the adapted layers with `alpha / rank * B @ A` added, in float32, as they are used."""

    def merged(layer: str) -> Tensor:
        weight, down, up = base[f"{layer}.weight"], adapters[layer + DOWN], adapters[layer + UP]
        change = (up.flatten(1) @ down.flatten(1)).view(weight.shape)
        return weight.to(torch.float32, copy=True).add_(change, alpha=alpha / len(down))

    shapes = {layer: base[f"{layer}.weight"].shape for layer in adapted_layers(adapters)}
    return {f"{n}.weight": Deferred(shape, torch.float32, partial(merged, n)) for n, shape in shapes.items()}


def adapted_layers(adapters: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(DOWN) for name in adapters if name.endswith(DOWN)]


def add_adapters(model: nn.Module, lora: Config, seed: int) -> None:
    """Freeze `model` and add adapters, which change no output yet. Its state dict then omits the base."""
    peft, layers = library("peft"), target_layers(model, lora.targets)
    exactly = "|".join(map(re.escape, layers))  # in a list, peft would take each name as an ending
    settings = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=exactly
    )
    with keeping_generators():
        peft.inject_adapter_in_model(settings, model, ADAPTER)
        for name in layers:
            layer: Any = model.get_submodule(name)
            layer.cast_input_dtype_enabled = False  # or autocast would save a copy of the input per adapter
            for adapter in () if on_meta() else (layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]):
                allocate(adapter)  # they follow a base that has no weights yet
            torch.default_generator.manual_seed(derive_seed(seed, "lora", name))
            layer.reset_lora_parameters(ADAPTER, True)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(_is_trained(model, name))
    model.register_state_dict_post_hook(_omit_base)


@torch.no_grad()
def continue_adapters(model: nn.Module, adapters: Mapping[str, Adapter], lora: Config) -> None:
    """Give new adapters these weight changes. Rank that is left over stays as new, and changes nothing."""
    for layer, (down, up, scale) in adapters.items():
        model.get_parameter(layer + DOWN).flatten(1)[: len(down)] = down
        model.get_parameter(layer + UP).flatten(1)[:, : len(down)] = up * (scale / (lora.alpha / lora.rank))


def merge_adapters(model: nn.Module, adapters: Mapping[str, Adapter]) -> None:
    """Add their changes to the weights that `model` has, or is about to read."""
    state: dict[str, Tensor] = {}
    for layer, (down, up, scale) in adapters.items():
        state |= {layer + DOWN: down, layer + UP: up * (scale * len(down))}
    supply(model, merged_state(supplied_state(model), state, alpha=1))


def train_whole(model: nn.Module, parts: Sequence[str]) -> None:
    """Have these sub-modules trained beside the adapters. They are then no part of the base."""
    vars(model)[WHOLE] = tuple(f"{part}." for part in parts)


def trained_whole(model: nn.Module) -> tuple[str, ...]:
    """What the names of their weights start with."""
    return tuple(vars(model).get(WHOLE, ()))


def base_alone(model: nn.Module) -> AbstractContextManager[object]:
    """Within this, its state dict omits what is trained whole."""

    def omit(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        for name in [name for name in state if name.removeprefix(prefix).startswith(trained_whole(model))]:
            del state[name]

    return model.register_state_dict_post_hook(omit)  # type: ignore[no-any-return]


def _is_trained(model: nn.Module, parameter: str) -> bool:
    return parameter.endswith((DOWN, UP)) or parameter.startswith(trained_whole(model))


def trained_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _omit_base(model: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    for name, _ in model.named_parameters(remove_duplicate=False):
        if not _is_trained(model, name):
            del state[prefix + name]


def target_layers(model: nn.Module, targets: Sequence[str] | None) -> list[str]:
    """The names of the layers to adapt. By default those of attention, or all in a model without any."""
    adaptable, kind = adaptable_layers(model), type(model).__name__
    if not adaptable:
        raise UserError(f"lora: {kind} has no plain linear or convolutional layers to adapt")
    chosen: set[str] = set()
    for target in targets or [DEFAULT_TARGET]:
        selected = _select(model, target)
        if targets and not selected:
            words = {part for name in adaptable for part in name.split(".") if not part.isdecimal()}
            raise UserError(f"lora.targets: '{target}' matches no layer of {kind}. {suggest(target, words)}")
        if targets and selected.isdisjoint(adaptable):
            raise UserError(
                f"lora.targets: '{target}' has no layer that can be adapted. Those are linear and "
                "convolutional layers with torch's own forward, and with a weight of their own"
            )
        chosen |= selected
    return [name for name in adaptable if name in chosen] or adaptable


def _select(model: nn.Module, target: str) -> set[str]:
    """All that lies within the modules which have `target` as their class, or as whole parts of a name."""
    selected: set[str] = set()
    for name, module in model.named_modules():  # parents come first
        matches = fnmatchcase(f".{name}.", f"*.{target}.*") or fnmatchcase(type(module).__name__, target)
        if matches or name.rpartition(".")[0] in selected:
            selected.add(name)
    return selected


def adaptable_layers(model: nn.Module) -> list[str]:
    """The layers in which an adapter does the same as a change of the weight, and of nothing else."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    # Torch's attention reads this layer's weight, and never calls it.
    bypassed: set[nn.Module] = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    experts = model.timestep_experts() if isinstance(model, Model) else ()
    bypassed |= {layer for expert in experts if not expert.is_trained for layer in expert.module.modules()}
    bypassed |= {part for name, part in model.named_modules() if f"{name}.".startswith(trained_whole(model))}
    return [
        name
        for name, layer in model.named_modules()
        if name and _is_plain(layer) and uses[id(layer.weight)] == 1 and layer not in bypassed
    ]


def _is_plain(layer: Any) -> bool:
    """peft's adapters imitate torch's forward, and of a convolution's options only stride and padding."""
    if not any(isinstance(layer, kind) and type(layer).forward is kind.forward for kind in LAYER_TYPES):
        return False
    return isinstance(layer, nn.Linear) or (
        layer.groups == 1 and set(layer.dilation) == {1} and layer.padding_mode == "zeros"
    )
