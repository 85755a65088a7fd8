"""Gives a model that was built on the meta device its weights, a part at a time."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...utils.seeding import derive_seed

SOURCES = "_weights_to_come"  # on a part, by the names of its own tensors


class _Sources(dict[str, Tensor]):
    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)()


@torch.no_grad()
def supply(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give `module` some of its state dict. A tensor that has no memory yet is read by `materialise`.

    A value on the meta device leaves its tensor without initial values, for a checkpoint to fill.
    """
    targets, places = module.state_dict(keep_vars=True), _places(module)
    for name, value in state.items():
        if (target := targets[name]).is_meta:
            for part, key in places[target]:
                vars(part).setdefault(SOURCES, _Sources())[key] = value
        elif not value.is_meta:
            target.copy_(value)


def supplied_state(module: nn.Module) -> dict[str, Tensor]:
    """The state dict as it will be, without reading what is to come. That keeps the type of its file."""
    coming = {
        t: source for t, found in _places(module).items() if (source := source_of(*found[0])) is not None
    }
    state = module.state_dict(keep_vars=True)
    return {name: coming[t] if t in coming else t.detach() for name, t in state.items()}


def source_of(part: nn.Module, key: str) -> Tensor | None:
    found: Tensor | None = vars(part).get(SOURCES, {}).get(key)
    return found


def replace_parameter(part: nn.Module, key: str, new_key: str, value: Tensor, later: bool) -> None:
    """Put a frozen parameter in another's place. With `later`, it is `materialise` that reads `value`."""
    sources = vars(part).setdefault(SOURCES, _Sources())
    sources.pop(key, None)
    if later:
        sources[new_key], value = value, torch.empty(value.shape, dtype=value.dtype, device="meta")
    if new_key != key:
        del part._parameters[key]
    part._parameters[new_key] = nn.Parameter(value, requires_grad=False)


def materialise(module: nn.Module, name: str, seed: int, aliases: Mapping[str, str] | None = None) -> None:
    """Allocate and fill, on the CPU, whatever in `module` is still on the meta device."""
    for path, part in module.named_modules(prefix=name):
        _fill(part, derive_seed(seed, "weights", (aliases or {}).get(path, path)))


def initialise(module: nn.Module, seed: int, aliases: Mapping[str, str] | None = None) -> None:
    """`materialise` for only those parts that need initial values, since not all theirs were supplied."""
    for path, part in module.named_modules():
        if _lacks_values(part):
            _fill(part, derive_seed(seed, "weights", (aliases or {}).get(path, path)))


@torch.no_grad()
def _fill(part: nn.Module, seed: int) -> None:
    """Each part has a seed of its own, so that its weights depend on no order, strategy or device."""
    needs_reset, own = _lacks_values(part), _own(part)
    allocate(part)
    if needs_reset:
        torch.default_generator.manual_seed(seed)
        part.reset_parameters()  # type: ignore[operator]
    for key, value in vars(part).pop(SOURCES, {}).items():
        if not value.is_meta:
            own[key].copy_(value)


def allocate(part: nn.Module) -> None:
    """Give memory to its own tensors that have none, in place: `to_empty` would untie and wipe others."""
    for tensor in _own(part).values():
        if tensor.is_meta:
            real = torch.empty_like(tensor, device="cpu")
            real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
            torch.utils.swap_tensors(tensor, real)


def _lacks_values(part: nn.Module) -> bool:
    return any(t.is_meta and source_of(part, key) is None for key, t in _own(part).items())


def _own(part: nn.Module) -> dict[str, Tensor]:
    tensors: ChainMap[str, Any] = ChainMap(part._buffers, part._parameters)
    return {key: tensor for key, tensor in tensors.items() if tensor is not None}


def _places(module: nn.Module) -> dict[Tensor, list[tuple[nn.Module, str]]]:
    """Where each tensor lies. A tied one has several places."""
    places: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for part in module.modules():
        for key, tensor in _own(part).items():
            places.setdefault(tensor, []).append((part, key))
    return places
