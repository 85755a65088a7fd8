"""The numbers that decide what a shot is and which are kept. Each is a flag of `cineloom prepare`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from ...utils.errors import UserError


def _threshold(default: float, meaning: str, least: float = 0, most: float = math.inf) -> Any:
    return field(default=default, metadata={"help": meaning, "range": (least, most)})


@dataclass(frozen=True)
class Splitting:
    """How a video is divided. Changing one of these reads its trace again."""

    cut_threshold: float = _threshold(
        3.0, "a cut changes the picture this many times as much as the frames around it", least=1
    )
    black_level: float = _threshold(12.0, "a frame is black if no part of it is brighter, of 255", most=255)
    frozen_level: float = _threshold(
        3.0, "a stretch is frozen if no part changes this much, of 255", most=255
    )
    max_seconds: float = _threshold(30.0, "a longer shot is divided into equal parts", least=1, most=600)


@dataclass(frozen=True)
class Thresholds(Splitting):
    min_seconds: float = _threshold(1.0, "drop shorter shots")
    min_motion: float = _threshold(0.0, "drop shots that score less")
    min_sharpness: float = _threshold(0.0, "drop shots that score less")
    min_exposure: float = _threshold(0.0, "drop darker shots", most=1)
    max_exposure: float = _threshold(1.0, "drop brighter shots", most=1)
    duplicate_similarity: float = _threshold(
        0.8, "drop a shot that moves so much like a kept one; 1 keeps all", least=0.1, most=1
    )

    def __post_init__(self) -> None:
        for known in fields(self):
            value, (least, most) = getattr(self, known.name), known.metadata["range"]
            if not (least <= value <= most and math.isfinite(value)):
                allowed = f"{least:g} or more" if most == math.inf else f"from {least:g} to {most:g}"
                raise UserError(f"{flag(known.name)}: should be {allowed}, got {value:g}")
        if self.max_seconds < 2 * self.min_seconds:
            raise UserError(
                f"--max-seconds: is {self.max_seconds:g}, but must be at least twice --min-seconds "
                f"({self.min_seconds:g}), or the parts of a long shot would be too short"
            )
        if self.min_exposure > self.max_exposure:
            raise UserError("--min-exposure: is above --max-exposure")

    @property
    def splitting(self) -> Splitting:
        return Splitting(**{known.name: getattr(self, known.name) for known in fields(Splitting)})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
