"""Counts the bytes that a module's passes hold, by running them on tensors that have no memory.

Fake CPU tensors, unlike meta ones, follow autocast and choose the fused attention kernel.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...utils.seeding import keeping_generators
from ..precision import autocast
from .link import Link, Transfer

CPU = torch.device("cpu")

# What CUDA's autocast runs in float32 and the CPU's does not, as far as denoisers use it on large tensors.
WIDENED = {"layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax", "interpolate", "softplus"}
WIDENED |= {"pow", "__pow__", "exp", "log", "rsqrt", "sum", "cumsum"}


class Tally(TorchDispatchMode):
    """The bytes of the storages that operators have made, while those live."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = self.host = 0
        self._known: set[int] = set()

    def add(self, tensors: Iterable[Tensor], counted: bool = True) -> None:
        for storage in (tensor.untyped_storage() for tensor in tensors if not tensor.is_meta):
            if id(storage) not in self._known:
                self._known.add(id(storage))
                self.live += (size := storage.nbytes() * counted)
                weakref.finalize(storage, self._free, id(storage), size)
        self.peak = max(self.peak, self.live)

    def _free(self, identity: int, size: int) -> None:
        self._known.discard(identity)
        self.live -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple | list):
            self.add(filter(torch.is_tensor, [result] if isinstance(result, Tensor) else result))
        return result


class TracedLink(Link):
    """Copies nothing, and counts the host's bytes."""

    def __init__(self, tally: Tally) -> None:
        self.device, self._tally = CPU, tally

    def host_bytes(self, count: int) -> Tensor:
        self._tally.host += 1 << (count - 1).bit_length()
        return torch.empty(count, dtype=torch.uint8, device="meta")

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Transfer:
        return Transfer((targets, sources), None)


class _AsOnCuda(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in WIDENED and torch.is_autocast_enabled("cpu"):
            args = tree_map_only(Tensor, lambda t: t.float() if t.is_floating_point() else t, args)
        elif name == "scaled_dot_product_attention":  # its fused kernels also do dropout
            args, kwargs = args[:4], kwargs | {"dropout_p": 0.0}
        elif name == "dropout" and kwargs.get("training") and kwargs.get("p"):  # it keeps a mask of bytes
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return function(*args, **kwargs)


class Trace:
    def __init__(self, precision: str, on_cuda: bool) -> None:
        self.tally, self._fakes = Tally(), FakeTensorMode(allow_non_fake_inputs=True)
        self._precision, self._on_cuda = precision, on_cuda

    def fake(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """One of this shape, which is not counted."""
        with self._fakes:
            fake = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
        self.tally.add([fake], counted=False)
        return fake.requires_grad_(tensor.requires_grad)

    def on_device(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """`forward` with the device's choice of types and kernels, also when a backward pass calls it."""

        def run(*arguments: Any, **named: Any) -> Any:
            with _AsOnCuda() if self._on_cuda else nullcontext():
                return forward(*arguments, **named)

        return run

    @contextmanager
    def counting(self) -> Iterator[None]:
        with keeping_generators(), torch.device("cpu"), self._fakes, self.tally:
            yield

    def call(self, function: Callable[..., Any], arguments: Any, named: Any) -> Any:
        """Within `counting`. The inputs count too."""
        inputs = tree_map_only(Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), (arguments, named))
        with autocast(self._precision, CPU):
            return self.on_device(function)(*inputs[0], **inputs[1])


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
