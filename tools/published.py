"""A published video-language model, in the place of a run."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..engine.checkpoint.stored import MANIFEST, Weights
from ..engine.distributed.world import choose_device
from ..engine.profiling.out_of_memory import advising_on_memory
from ..modules.datasets.video.inputs import media_files
from ..modules.models.captioners.video_language import VideoCaptioner
from ..modules.pretrained.hub import CONFIG, Published, find
from ..utils.config import Overrides
from ..utils.config.merge import override
from ..utils.errors import Unusable, UserError
from ..utils.interfaces.training import Input
from .predictor import Predictor, Source

_DEVICES = ("auto", "cpu", "cuda", "mps")


def find_published(place: Source) -> Published | None:
    """The model of transformers that a folder or a hub name stands for. None for what is meant as a run."""
    name, path = os.fspath(place), Path(place)
    if (path / CONFIG).is_file() and not (path / MANIFEST).exists():
        source = find("RUN", name, "")
        return source if source and source.model_type else None
    if path.exists() or not isinstance(place, str) or not _is_like_hub_name(name):
        return None
    try:
        return find("RUN", name, "")
    except UserError as error:
        raise UserError(
            f"{name}: does not exist; give a run folder, a checkpoint folder or an export. "
            f"If a model on the hub is meant: {str(error).removeprefix('RUN: ')}"
        ) from error


def _is_like_hub_name(name: str) -> bool:
    """`runs/typo` has the form too, as has a typo in any other folder here, unless that holds models."""
    if not (found := re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@.+)?", name)) or found[1] == "runs":
        return False
    return not Path(found[1]).is_dir() or any(Path(found[1]).glob(f"*/{CONFIG}"))


class PublishedPredictor(Predictor):
    """Captions pictures and videos. The weights are fetched when the first caption is asked for."""

    def __init__(self, source: Published, weights: Weights | None, overrides: Overrides) -> None:
        if weights is not None:
            raise UserError(f"weights: is for runs, and {source.name} is a published model")
        settings = override({"device": "auto"}, overrides)
        if others := [key for key, value in settings.items() if key != "device" and value != []]:
            raise UserError(f"{others[0]}: a published model has no config; only device can be set")
        if settings["device"] not in _DEVICES:
            raise UserError(f"device: should be one of {', '.join(_DEVICES)}, got {settings['device']!r}")
        self.name, self.device = source.name, choose_device(settings["device"])
        self._captioner = VideoCaptioner(source, device=self.device)

    def _inputs(self, source: str | Path) -> list[Input]:
        return [Input(str(file), file) for file in media_files(source)]

    def _outputs(self, inputs: Sequence[Input], options: dict[str, Any]) -> Iterator[str | Unusable]:
        if unknown := options.keys() - {"beams", "frames", "prompt"}:
            raise UserError(f"{min(unknown)}: the published model {self.name} has no such option")
        with advising_on_memory("Ask for fewer frames or beams, or name a smaller model"):
            yield from self._captioner.captions((file for _, file in inputs), **options)
