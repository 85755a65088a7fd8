"""The weights of a published diffusers model, read from its files without building it."""

from pathlib import Path

from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.weights import first_few, open_state
from .copies import FILES
from .hub import Published

STEM = Path(FILES["diffusers"][0]).stem


def published_state(source: Published, network: nn.Module) -> dict[str, Tensor]:
    """What `network` takes of them. As in diffusers, further tensors are passed over."""
    files = source.weights("diffusers").files
    try:
        found = {name: tensor for file in files for name, tensor in open_state(file).items()}
    except UserError as error:
        raise UserError(f"{source}: cannot be read ({error})") from error
    wanted = network.state_dict()
    if unfit := sorted(
        name for name, t in wanted.items() if name not in found or found[name].shape != t.shape
    ):
        raise UserError(f"{source}: {len(unfit)} tensors are missing or misshapen: {first_few(unfit)}")
    return {name: found[name] for name in wanted}
