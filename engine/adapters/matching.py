"""Finds the model's layer for each adapter in a file, whichever tool named it."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...utils.deferred import loaded
from ...utils.errors import UserError
from ...utils.interfaces.components import Model, PipelinePart
from ...utils.layer_names import Layer, OriginalNames
from ...utils.published_names import from_published
from ...utils.weights import first_few
from ..checkpoint.stored import Stored
from ..setup.lora import DOWN, UP, adaptable_layers, adapted_layers, trained_whole
from .files import Adapter, AdapterFile, open_adapters

log = logging.getLogger(__name__)

#: What ComfyUI, diffusers, peft and kohya put before a layer's name. kohya also turns its dots into `_`.
PREFIX = re.compile(
    r"(model\.)?diffusion_model\.|(transformer\.|unet\.)?(base_model\.model\.)?(lora_(unet|transformer)_+)?"
)


class Continued(NamedTuple):
    """What adapter files hold, under the model's names."""

    adapters: Mapping[str, Adapter]
    whole: Mapping[str, Tensor]  # the conditions' encoders, from one of our snapshots


def match_adapters(model: Model, paths: Sequence[Path]) -> Continued:
    adaptable, adapters, whole = set(adaptable_layers(model)), dict[str, Adapter](), dict[str, Tensor]()
    for part, file in _assigned(model, [open_adapters(path) for path in paths]).items():
        adapters |= _matched(model, part, file, adaptable)
        whole |= {name: loaded(tensor) for name, tensor in file.others.items()}
    return Continued(adapters, whole)


def stored_adapters(model: Model, run: Stored) -> Continued:
    """Those of a LoRA run of this model."""
    state = {name: loaded(t) for name, t in from_published(model, run.trained_weights()).items()}
    lora, adapters = run.config["lora"], dict[str, Adapter]()
    for layer in adapted_layers(state):
        down, up = state.pop(layer + DOWN).flatten(1), state.pop(layer + UP).flatten(1)
        adapters[layer] = Adapter(down, up, lora["alpha"] / len(down))
    if unknown := sorted(state.keys() - model.state_dict().keys()):
        raise UserError(f"init_from: the model lacks what {run.folder} has trained: {first_few(unknown)}")
    return Continued(adapters, state)


def trained_parts(model: Model) -> list[PipelinePart]:
    idle = [expert.module for expert in model.timestep_experts() if not expert.is_trained]
    return [part for part in model.pipeline_parts() if model.get_submodule(part.path) not in idle]


def _assigned(model: Model, files: Sequence[AdapterFile]) -> dict[PipelinePart, AdapterFile]:
    """Each file with the network that it is for."""
    parts, trained = {part.expert: part for part in model.pipeline_parts()}, trained_parts(model)
    if len(files) > 1 and sorted(file.expert for file in files) != sorted(parts):
        names = first_few([file.path.name for file in files])
        wanted = "one for high noise and one for low" if len(parts) > 1 else "one"
        raise UserError(
            f"{files[0].path.parent}: has the adapter files {names}, and the model takes {wanted}"
        )
    if len(parts) == 1:
        return {trained[0]: files[0]}
    if files[0].expert not in parts and len(trained) > 1:
        raise UserError(
            f"{files[0].path}: does not say which expert it is for. Put high_noise or low_noise into its "
            "name, or set model.expert"
        )
    assigned = {parts.get(file.expert, trained[0]): file for file in files}
    for part in assigned.keys() - trained:
        if len(files) == 1:
            raise UserError(
                f"{files[0].path}: is for {part.expert} noise, which model.expert leaves untrained"
            )
        log.warning("%s is left out, since its expert is not trained", assigned.pop(part).path)
    for part in trained - assigned.keys():
        log.warning("There is no adapter file for %s noise, so that expert starts from its base", part.expert)
    return assigned


def _matched(model: Model, part: PipelinePart, file: AdapterFile, adaptable: set[str]) -> dict[str, Adapter]:
    network, prefix = model.get_submodule(part.path), part.prefix
    layers = (model.original_names or OriginalNames()).layers(network)
    layers = {name.replace(".", "_"): layer for name, layer in layers.items()} | layers
    own = {name: t.shape for name, t in model.named_parameters() if name.startswith(trained_whole(model))}
    unknown = [name for name, tensor in file.others.items() if own.get(name) != tensor.shape]
    adapters: dict[str, Adapter] = {}
    for key, adapter in file.adapters.items():
        name = PREFIX.sub("", key, count=1).replace(".processor.", ".")  # as diffusers had it before peft
        layer = layers.get(key) or layers.get(name + ".0" * (".processor.to_out" in key))
        if layer is None or not {prefix + piece for piece in layer.parts} <= adaptable:
            unknown.append(key)
            continue
        shapes = [network.get_parameter(f"{piece}.weight").shape for piece in layer.parts]
        size = [sum(shape[0] for shape in shapes), shapes[0][1:].numel()]
        if (found := [len(adapter.up), adapter.down.shape[1]]) != size:
            raise UserError(f"{file.path}: {key} is for a weight of {found}, and the model's is {size}")
        for piece, share in _shares(layer, adapter):
            if adapters.setdefault(prefix + piece, share) is not share:
                raise UserError(f"{file.path}: {key} adapts {piece}, and so does another of its keys")
    if unknown:
        raise UserError(
            f"{file.path}: {len(unknown)} of its keys are no LoRA of a layer in {type(model).__name__}: "
            + first_few(unknown)
        )
    return adapters


def _shares(layer: Layer, adapter: Adapter) -> Iterator[tuple[str, Adapter]]:
    """Each part of a fused layer gets the directions that change it, which undoes our own fusing."""
    for part, up in layer.split(adapter.up).items():
        used = up.any(dim=0) | (len(layer.parts) == 1)
        if used.any():
            yield part, Adapter(adapter.down[used], up[:, used], adapter.scale)
