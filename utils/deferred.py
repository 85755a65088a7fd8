"""Tensors that stay in their files until they are used, so that a model streams in and out."""

import json
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """Has a shape and a type, and no memory. Each operation on it calls `read`, which gives its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    read: Callable[[], Tensor]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Self:
        tensor: Self = Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=dtype, device=torch.device("cpu")
        )
        tensor.read = read
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:  # torch does not dispatch this one
        return loaded(self).tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, loaded, (args, kwargs or {}))
        return op(*args, **kwargs)


def loaded(tensor: Tensor) -> Tensor:
    return loaded(tensor.read()) if isinstance(tensor, Deferred) else tensor


def write_safetensors(path: Path, state: Mapping[str, Tensor], **metadata: str) -> None:
    """Holds one tensor at a time, where the library's writer needs them all."""
    tensors = sorted(state.items(), key=lambda item: -item[1].element_size())  # which keeps each aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for name, tensor in tensors:
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _type_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in tensors:
            file.write(raw_bytes(loaded(tensor)))


def raw_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride() != (1,):  # as a tensor of one value may have, and still count as contiguous
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def _type_name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"empty": torch.empty(0, dtype=dtype, device="cpu")})[8:])["empty"]["dtype"])
