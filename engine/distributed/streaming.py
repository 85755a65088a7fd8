"""Runs copies of networks whose blocks stay in shards, and are each gathered for the length of a call.

Ranks may do unequal work. Before a gathering each says what it wants, and all serve the lowest wish. A
rank that has finished, or has come to another collective, goes on serving until the others have too.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ...utils.errors import UserError
from .shards import gather_bytes, gather_together

TYPES = (torch.float32, torch.bfloat16, torch.float16)  # a wish is `len(TYPES) * block + type`
AT_COLLECTIVE, FINISHED = 2**30, 2**30 + 1


class Weight(NamedTuple):
    """One of a block's sharded parameters in a copy."""

    shard: Any
    dtype: torch.dtype  # when whole
    is_rounded: bool  # by autocast, so it may as well be gathered that way


class Block:
    """A copy's block. Between its calls, its parameters are the shards."""

    def __init__(self, module: nn.Module, weights: Sequence[Weight]) -> None:
        self.module, self.weights = module, weights
        self.dtype: torch.dtype | None = None  # of its rounded weights, while it is whole
        self.is_kept = False
        numbers = {id(weight.shard): number for number, weight in enumerate(weights)}
        self.slots: dict[nn.Module, dict[str, int]] = {}
        for layer in module.modules():
            if found := {name: numbers[id(p)] for name, p in layer._parameters.items() if id(p) in numbers}:
                self.slots[layer] = found

    def dtypes(self, rounded: torch.dtype) -> list[torch.dtype]:
        return [rounded if weight.is_rounded else weight.dtype for weight in self.weights]

    def put(self, parameters: Sequence[Tensor], dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        for layer, slots in self.slots.items():
            dict.update(layer._parameters, {name: parameters[number] for name, number in slots.items()})


class Stream:
    """All ranks add the same networks, and then enter `running`."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._handles: list[Any] = []
        self._watch: Any = _BeforeCollectives(partial(self._serve_until, AT_COLLECTIVE))
        self._is_serving = False
        self._sharded_passes = 0  # that are running
        self._was_watching: list[bool] = []  # for each block that is running

    def add(self, network: nn.Module, blocks: Sequence[Block], trains_sharded: bool) -> None:
        for block in blocks:
            number = len(self._blocks)
            self._blocks.append(block)
            self._around(block.module, partial(self._enter, number), partial(self._leave, number))
            for layer, slots in block.slots.items():
                layer._parameters = _Watched(layer._parameters, slots, partial(self._read, number))
        if trains_sharded:
            self._around(network, partial(self._count_pass, 1), partial(self._count_pass, -1))

    @contextmanager
    def running(self) -> Iterator[None]:
        """A collective. Afterwards the blocks cannot be called."""
        if not self._blocks:
            yield
            return
        try:
            with self._watch:
                yield
            self._serve_until(FINISHED)
        finally:
            self._close()

    def _around(self, module: nn.Module, before: Callable[[], None], after: Callable[[], None]) -> None:
        # `deepcopy` passes over a function, and would follow a `partial` to the process group.
        def hook(action: Callable[[], None]) -> Callable[..., None]:
            return lambda *_: action() if self._blocks else None  # a deep copy may outlive the stream

        self._handles.append(module.register_forward_pre_hook(hook(before), prepend=True))
        self._handles.append(module.register_forward_hook(hook(after), always_call=True))

    def _count_pass(self, change: int) -> None:
        self._sharded_passes += change

    def _enter(self, number: int) -> None:
        # Watching slows each operator, and most of those are in the blocks.
        self._was_watching.append(_get_current_dispatch_mode() is self._watch)
        if self._was_watching[-1]:
            self._watch.__exit__(None, None, None)
        if not self._blocks[number].is_kept:
            self._fetch(number, self._compute_type(number))

    def _leave(self, number: int) -> None:
        if not (block := self._blocks[number]).is_kept:
            block.put([weight.shard for weight in block.weights], None)
        if self._was_watching.pop():
            self._watch.__enter__()

    def _read(self, number: int) -> None:
        """Whoever uses a block's weights without calling it gets them whole, to keep and to change."""
        block = self._blocks[number]
        if block.dtype is None:
            if not self._sharded_passes:  # such a pass makes do with the shards, as it does in training
                self._fetch(number, torch.float32)
                block.is_kept = True
        elif block.dtype not in (torch.float32, self._compute_type(number)):  # it has left autocast
            self._fetch(number, torch.float32)

    def _compute_type(self, number: int) -> torch.dtype:
        device = self._blocks[number].weights[0].shard.device.type
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32

    def _fetch(self, number: int, dtype: torch.dtype) -> None:
        block = self._blocks[number]
        self._serve_until(len(TYPES) * number + TYPES.index(dtype))
        with self._serving():
            whole = gather_together([weight.shard for weight in block.weights], block.dtypes(dtype))
        block.put([nn.Parameter(tensor, False) for tensor in whole], dtype)

    def _serve_until(self, wish: int) -> None:
        """Take part in the others' gatherings, until this wish is the lowest."""
        if self._is_serving:
            return
        mesh = self._blocks[0].weights[0].shard.device_mesh
        with self._serving():
            while True:
                lowest = torch.tensor(wish, device="cpu")
                dist.all_reduce(lowest, dist.ReduceOp.MIN, mesh.get_group(mesh.ndim - 1))
                if int(lowest) == wish:
                    return
                if int(lowest) < AT_COLLECTIVE:
                    number, kind = divmod(int(lowest), len(TYPES))
                    block = self._blocks[number]
                    gather_bytes([weight.shard for weight in block.weights], block.dtypes(TYPES[kind]))

    @contextmanager
    def _serving(self) -> Iterator[None]:
        self._is_serving = True
        try:
            yield
        finally:
            self._is_serving = False

    def _close(self) -> None:
        """This also breaks the cycles that would keep the copies' memory until a garbage collection."""
        for handle in self._handles:
            handle.remove()
        for block in self._blocks:
            for layer in block.slots:
                layer._parameters = dict(dict.items(layer._parameters))
            if not block.is_kept:
                block.module.register_forward_pre_hook(_refuse, prepend=True)
        self._blocks.clear()


def _refuse(block: nn.Module, inputs: Any) -> None:
    raise UserError(
        "the model of a preview, an evaluation or inference_task() was called after that had ended. "
        "training.inference_model() gives one that can be kept"
    )


class _BeforeCollectives(TorchDispatchMode):
    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._action = action

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace and not op.__name__.startswith(("wait_tensor", "_wrap_tensor")):
            self._action()
        return op(*args, **kwargs or {})


class _Watched(dict[str, Any]):
    """A layer's `_parameters`, which announce each use of those that have one of `names`."""

    def __init__(
        self, parameters: dict[str, Any], names: Collection[str], announce: Callable[[], None]
    ) -> None:
        super().__init__(parameters)
        self._names, self._announce = names, announce

    def __getitem__(self, name: str) -> Any:
        if name in self._names:
            self._announce()
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._names:
            self._announce()
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        self._announce()
        return super().items()

    def values(self) -> Any:
        self._announce()
        return super().values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (list(self.items()),)
