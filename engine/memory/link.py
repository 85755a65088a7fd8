"""Copies between a CUDA device and pinned host memory, on a stream beside the one that computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

# torch rounds each pinned allocation up to a power of two, so only such sizes are asked for.
PIECE, LARGEST_SLAB = 2**25, 2**31
ALIGNMENT = 512


class Transfer:
    """Copies that are under way. It keeps their tensors, or the allocator would hand the memory out."""

    def __init__(self, tensors: object, done: "torch.cuda.Event | None") -> None:
        self._tensors, self._done = tensors, done

    def wait(self) -> None:
        """Make the device's later work wait for them. The host does not."""
        if self._done is not None:
            torch.cuda.current_stream().wait_event(self._done)
        self._tensors = self._done = None

    __del__ = wait


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)

    def host_bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Transfer:
        """Start once the work so far is done, which made the sources, and may have used the targets."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return Transfer((targets, sources), self._stream.record_event())

    def host_tensors(self, like: Sequence[Tensor]) -> list[Tensor]:
        """Pinned tensors of these shapes and types, laid closely into a few slabs."""
        waiting = sorted(range(len(like)), key=lambda index: -like[index].nbytes)
        found: dict[int, Tensor] = {}
        while waiting := [index for index in waiting if index not in found]:
            rest = min(LARGEST_SLAB, sum(like[index].nbytes for index in waiting))
            bits = max(rest.bit_length() - 1, (like[waiting[0]].nbytes - 1).bit_length())
            slab, end = self.host_bytes(2**bits), 0
            for index in waiting:
                if end + (size := like[index].nbytes) <= len(slab):
                    found[index] = slab[end : end + size].view(like[index].dtype).view(like[index].shape)
                    end += size + -size % ALIGNMENT
        return [found[index] for index in range(len(like))]
