"""`optimizer.lr_factors`: a rate of their own for parts of the model."""

from collections import defaultdict
from collections.abc import Mapping

from torch import nn

from ...utils.errors import UserError, suggest


def rate_groups(model: nn.Module, factors: Mapping[str, float]) -> dict[float, list[nn.Parameter]]:
    """The trainable parameters by their factor. Those at the plain rate come first, and so are logged."""
    groups = defaultdict(list)
    for parameter, factor in _factors(model, factors).items():
        if parameter.requires_grad:
            groups[factor].append(parameter)
    return dict(sorted(groups.items(), key=lambda group: group[0] != 1))


def freeze_unrated(model: nn.Module, factors: Mapping[str, float]) -> None:
    """Parts with the factor 0 need no gradients and no optimizer state."""
    for parameter, factor in _factors(model, factors).items():
        if factor == 0:
            parameter.requires_grad_(False)


def _factors(model: nn.Module, factors: Mapping[str, float]) -> dict[nn.Parameter, float]:
    """A key is one or more whole parts of a name. Of several that match, the one that ends last wins."""
    names = dict(model.named_parameters(remove_duplicate=False))
    for key in factors:
        if not any(f".{key}." in f".{name}." for name in names):
            parts = {part for name in names for part in name.split(".") if not part.isdecimal()}
            raise UserError(
                f"optimizer.lr_factors: no parameter's name has the part '{key}'. {suggest(key, parts)}"
            )
    found: dict[nn.Parameter, list[tuple[int, int, float]]] = defaultdict(list)
    for name, parameter in names.items():
        found[parameter] += [
            (start + len(key), len(key), factors[key])
            for key in factors
            if (start := f".{name}.".rfind(f".{key}.")) >= 0
        ]
    return {parameter: max(matches)[-1] if matches else 1.0 for parameter, matches in found.items()}
