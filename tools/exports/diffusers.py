"""A folder that diffusers loads: a whole pipeline, or as many of its parts as have a counterpart."""

import json
import logging
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from ...engine.setup.initialise import materialise, supply
from ...modules.pretrained.diffusers_network import DiffusersNetwork
from ...modules.pretrained.hub import library_class
from ...modules.pretrained.weight_files import STEM
from ...utils.config.specs import is_built_in
from ...utils.deferred import write_safetensors
from ...utils.errors import NoCounterpart
from ...utils.interfaces.base import implements
from ...utils.interfaces.components import AutoEncoder, StockPipeline
from ..opened import Opened
from .adapters import write_adapters
from .usage import write_usage

log = logging.getLogger(__name__)

SHARD_BYTES = 10**10


def write(run: Opened, folder: Path) -> None:
    stock = run.model.stock_pipeline
    parts, obstacles = _model_parts(run), []
    if run.adapters:
        write_adapters(run, parts, folder)
    for key, component in _other_components(run).items():
        try:
            parts |= _counterparts(key, component)
        except NoCounterpart as obstacle:
            obstacles.append(str(obstacle))
    _set_default_size(run, parts)
    for caveat in stock.caveats(run.cfg) if stock else ():
        log.warning(caveat)

    if stock is not None and not (obstacles := obstacles or _misfits(stock, parts)):
        options = stock.options(run.cfg) if callable(stock.options) else stock.options
        library_class("diffusers", stock.name)(**parts, **options).save_pretrained(folder)
    else:
        for name, part in parts.items():
            part.save_pretrained(folder / name)
        log.warning("The export is no whole pipeline; it has %s. %s", ", ".join(parts), ". ".join(obstacles))
    write_usage(run, folder)
    # Unless told a type, diffusers loads float32, and transformers what the config names. Pipelines need one.
    for file in folder.glob("text_encoder*/config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"dtype": "float32"}, indent=2) + "\n")


def _model_parts(run: Opened) -> dict[str, Any]:
    """A network that is diffusers' own streams from its files. Any other is converted in memory."""
    model, state = run.model, run.exported_state()
    if not (isinstance(model, DiffusersNetwork) and is_built_in(model.to_diffusers)):
        supply(model, state)
        materialise(model, "", run.cfg.seed)
        return _counterparts("model", model)
    paths, parts = {part: f"{path}." for path, part in model.named_children()}, model.to_diffusers()
    for network in parts.values():
        own = {
            name.removeprefix(paths[network]): t
            for name, t in state.items()
            if name.startswith(paths[network])
        }
        network.save_pretrained = partial(_save_streaming, network, own)
    return parts


def _save_streaming(network: Any, state: dict[str, Tensor], folder: Path) -> None:
    network.save_config(folder)
    ends = accumulate(tensor.nbytes for tensor in state.values())
    shards = [
        [name for name, _ in group]
        for _, group in groupby(zip(state, ends, strict=True), lambda item: item[1] // SHARD_BYTES)
    ]
    numbers = [f"-{n + 1:05d}-of-{len(shards):05d}" * (len(shards) > 1) for n in range(len(shards))]
    files = {f"{STEM}{number}.safetensors": names for number, names in zip(numbers, shards, strict=True)}
    for file, names in files.items():
        write_safetensors(Path(folder, file), {name: state[name] for name in names})
    if len(files) > 1:
        places = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(t.nbytes for t in state.values())}, "weight_map": places}
        Path(folder, f"{STEM}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _other_components(run: Opened) -> dict[str, Any]:
    encoders = {key: run.frozen.modules.get(key) for key in ("auto_encoder", "embedder")}
    return encoders | {"diffusion": run.diffusion}


def _counterparts(key: str, component: Any) -> dict[str, Any]:
    if component is None:
        raise NoCounterpart(f"{key}: the run has none")
    if not implements(component.to_diffusers):
        raise NoCounterpart(f"{key}: {type(component).__name__} has no counterpart in diffusers")
    return dict(component.to_diffusers())


def _set_default_size(run: Opened, parts: dict[str, Any]) -> None:
    """Stock pipelines take their default size from the UNet. It is a square, of the run's shorter side."""
    if "unet" in parts:
        compression = run.frozen.modules.get("auto_encoder", AutoEncoder).spatial_compression
        parts["unet"].register_to_config(sample_size=min(run.cfg.data.resolution) // compression)


def _misfits(stock: StockPipeline, parts: dict[str, Any]) -> list[str]:
    """The parts of a kind that the stock pipeline would not use as the run did."""
    return [
        f"{stock.name} takes a {name} of the class {' or '.join(classes)}, not {found}"
        for name, classes in stock.parts.items()
        if (found := type(parts.get(name)).__name__) not in classes
    ]
