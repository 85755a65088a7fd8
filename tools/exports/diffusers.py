"""A folder that diffusers loads: a whole pipeline, or as many of its parts as have a counterpart."""

import logging
from pathlib import Path
from typing import Any

from ...modules.pretrained.hub import library_class
from ...utils.errors import NoCounterpart
from ...utils.interfaces.base import implements
from ...utils.interfaces.components import AutoEncoder, StockPipeline
from ..pipeline import Pipeline
from .adapters import write_adapters

log = logging.getLogger(__name__)


def write(pipeline: Pipeline, folder: Path) -> None:
    stock = pipeline.model.stock_pipeline
    parts, obstacles = _counterparts("model", pipeline.model), []
    if pipeline.adapters:
        write_adapters(pipeline, parts, folder)
    for key, component in _other_components(pipeline).items():
        try:
            parts |= _counterparts(key, component)
        except NoCounterpart as obstacle:
            obstacles.append(str(obstacle))
    _set_default_size(pipeline, parts)
    for caveat in stock.caveats(pipeline.cfg) if stock else ():
        log.warning(caveat)

    if stock is not None and not (obstacles := obstacles or _misfits(stock, parts)):
        library_class("diffusers", stock.name)(**parts, **stock.options).save_pretrained(folder)
        return
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    log.warning("The export is no whole pipeline; it has %s. %s", ", ".join(parts), ". ".join(obstacles))


def _other_components(pipeline: Pipeline) -> dict[str, Any]:
    encoders = {key: pipeline.frozen.modules.get(key) for key in ("auto_encoder", "embedder")}
    return encoders | {"diffusion": pipeline.diffusion}


def _counterparts(key: str, component: Any) -> dict[str, Any]:
    if component is None:
        raise NoCounterpart(f"{key}: the run has none")
    if not implements(component.to_diffusers):
        raise NoCounterpart(f"{key}: {type(component).__name__} has no counterpart in diffusers")
    return dict(component.to_diffusers())


def _set_default_size(pipeline: Pipeline, parts: dict[str, Any]) -> None:
    """Stock pipelines take their default size from the UNet. It is a square, of the run's shorter side."""
    if "unet" in parts:
        compression = pipeline.frozen.modules.get("auto_encoder", AutoEncoder).spatial_compression
        parts["unet"].register_to_config(sample_size=min(pipeline.cfg.data.resolution) // compression)


def _misfits(stock: StockPipeline, parts: dict[str, Any]) -> list[str]:
    """The parts of a kind that the stock pipeline would not use as the run did."""
    return [
        f"{stock.name} takes a {name} of the class {' or '.join(classes)}, not {found}"
        for name, classes in stock.parts.items()
        if (found := type(parts.get(name)).__name__) not in classes
    ]
