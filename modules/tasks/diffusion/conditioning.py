"""Computes a diffusion task's conditions: from training clips, with some left out, or from users' files."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ....utils.arguments import named_parameters
from ....utils.devices import to_device
from ....utils.errors import UserError, suggest
from ....utils.interfaces.base import implements
from ....utils.interfaces.conditions import Chosen, Condition, Given
from ....utils.interfaces.data import Bucket
from ....utils.resident import Resident
from ...conditions import files
from ...pixels import to_pixels


class Conditioning:
    """`encode` turns uint8 clips into latents. `stretches` says that training does not crop its clips."""

    def __init__(
        self,
        chosen: Mapping[str, Chosen],
        encode: Callable[[Tensor], Tensor],
        device: torch.device,
        stretches: bool = False,
    ) -> None:
        self.chosen = {name: Chosen(Condition.adapt(c.condition), c.p_drop) for name, c in chosen.items()}
        self._encode, self._device, self._stretches = encode, device, stretches
        self._residents = {name: Resident.of(item.condition, device) for name, item in self.chosen.items()}

    @property
    def need_frames(self) -> bool:
        return not all(item.condition.on_latents for item in self.chosen.values())

    def usable(self, frames: int) -> list[str]:
        """The conditions that clips of this length have."""
        return [name for name, item in self.chosen.items() if frames >= item.condition.min_frames]

    def draw(
        self, batch_size: int, frames: int, p_drop_all: float, p_keep_all: float
    ) -> dict[str, list[int]]:
        """Which samples get each condition. It is drawn on the host, so nothing waits for the device."""
        kept: dict[str, list[int]] = {name: [] for name in self.usable(frames)}
        for row in range(batch_size):
            lot = random.random()
            for name, rows in kept.items():
                own = random.random() >= self.chosen[name].p_drop
                if lot >= p_drop_all and (own or lot < p_drop_all + p_keep_all):
                    rows.append(row)
        return {name: rows for name, rows in kept.items() if rows}

    @torch.no_grad()
    def of_batch(
        self, kept: Mapping[str, Sequence[int]], clips: Tensor | None, latents: Tensor
    ) -> dict[str, Given]:
        given = {}
        for name, places in kept.items():
            rows = to_device(torch.tensor(places), self._device)
            if self.chosen[name].condition.on_latents:
                source = latents[rows]
            else:
                assert clips is not None
                source = to_pixels(clips[rows])
            given[name] = Given(self._compute(name, source), rows)
        return given

    @torch.no_grad()
    def of_files(self, named: Mapping[str, files.File], bucket: Bucket) -> dict[str, Tensor]:
        """Batches of one. `NAME.part` is a further file for the condition NAME."""
        values, bucket = {}, self.framed(bucket)
        for name, parts in self._grouped(named).items():
            try:
                values[name] = self._of_file(name, named[name], bucket, parts).to(self._device)
            except UserError as error:
                raise UserError(f"condition {name}: {error}") from error
        return values

    def framed(self, bucket: Bucket) -> Bucket:
        """The bucket at which a user's file is read."""
        return files.Stretched(*bucket) if self._stretches else bucket

    def _grouped(self, named: Mapping[str, files.File]) -> dict[str, dict[str, files.File]]:
        valid = [
            key
            for name, item in self.chosen.items()
            for key in (name, *(f"{name}.{part}" for part in _further_files(item.condition)))
        ]
        for key in named:
            if key not in valid:
                advice = suggest(key, valid) if valid else "It was trained without any."
                raise UserError(f"condition {key}: the model has no such condition. {advice}")
            if (name := key.partition(".")[0]) not in named:
                raise UserError(f"condition {key}: needs {name} beside it")
        return {
            name: {key.partition(".")[2]: file for key, file in named.items() if key.startswith(f"{name}.")}
            for name in self.chosen
            if name in named
        }

    def _of_file(
        self, name: str, file: files.File, bucket: Bucket, parts: Mapping[str, files.File]
    ) -> Tensor:
        condition = self._residents[name].fetch()
        if bucket.frames < (least := condition.min_frames):
            raise UserError(f"it applies to clips of {least} frames or more, not of {bucket.frames}")
        if implements(condition.from_file):
            value: Tensor = condition.from_file(file, bucket, **parts)
            return value
        has_reader = implements(condition.read)
        clip = condition.read(file, bucket) if has_reader else files.read_whole(file, bucket, least)
        return self.of_clip(name, torch.as_tensor(clip)[None])

    @torch.no_grad()
    def of_clip(self, name: str, clips: Tensor) -> Tensor:
        """From uint8 `[batch, frames, height, width, 3]`."""
        convert = self._encode if self.chosen[name].condition.on_latents else to_pixels
        return self._compute(name, convert(clips.to(self._device)))

    def _compute(self, name: str, source: Tensor) -> Tensor:
        condition = self._residents[name].fetch()
        value: Tensor = condition(source)
        expected = [len(source), condition.channels, *(() if condition.is_vector else source.shape[2:])]
        if not torch.is_tensor(value) or list(value.shape) != expected:
            found = list(value.shape) if torch.is_tensor(value) else type(value).__name__
            raise UserError(f"conditions: {name} should give a tensor of {expected}, not {found}")
        return value


def _further_files(condition: Any) -> list[str]:
    return list(named_parameters(type(condition).from_file))[3:] if implements(condition.from_file) else []
