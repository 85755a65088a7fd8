"""Keeps an encoder off the device while the cache spares it."""

from typing import Any

import torch
from torch import nn

IDLE_BATCHES = 32  # an encoder that the cache has spared for this long leaves the device


class Resident:
    """A frozen encoder that is on the device only while it is needed."""

    def __init__(self, encoder: Any, device: torch.device) -> None:
        self.encoder, self._device = encoder, device
        self._idle: int | None = None  # batches since its last use; None while it is off the device

    def fetch(self) -> Any:
        if self._idle is None and isinstance(self.encoder, nn.Module):
            self.encoder.to(self._device)
        self._idle = 0
        return self.encoder

    def rest(self) -> None:
        """Count one batch."""
        if self._idle is not None:
            self._idle += 1
            if self._idle > IDLE_BATCHES:
                self.park()

    def park(self) -> None:
        if self._idle is not None and isinstance(self.encoder, nn.Module):
            self.encoder.to("cpu")
        self._idle = None
