"""The values of `parallel.sequence` that a job allows."""

import math
from collections.abc import Mapping

from ....utils.errors import UserError
from ...checkpoint.stored import MODEL
from ...setup.networks import Network
from .splitter import split_of


def degrees_for(networks: Mapping[str, Network], ranks: int = 0) -> list[int]:
    """Those that divide the heads of each network that is split, and `ranks` if it is given."""
    if split_of(networks[MODEL].module) is None:
        return [1]
    splits = filter(None, (split_of(network.module) for network in networks.values()))
    most = math.gcd(ranks, *(split.heads for split in splits))
    return [degree for degree in range(1, most + 1) if most % degree == 0]


def require_degree(degree: int, networks: Mapping[str, Network], ranks: int) -> None:
    if degree in (here := degrees_for(networks, ranks)):
        return
    model = networks[MODEL].module
    if (split := split_of(model)) is None:
        raise UserError(
            f"parallel.sequence: {type(model).__name__} cannot be split, since it has no sequence_split() "
            "of its own. The only degree that works is 1"
        )
    further = [other for other in degrees_for(networks) if other not in here]
    raise UserError(
        f"parallel.sequence: {degree} should divide both the {split.heads} attention heads of "
        f"{type(model).__name__} and the job's {ranks} rank{'s' * (ranks > 1)}. "
        f"The degrees that work: {_listed(here)}"
        + f". With another number of ranks, also {_listed(further)}"
        * bool(further)
    )


def _listed(degrees: list[int]) -> str:
    return ", ".join(map(str, degrees))
