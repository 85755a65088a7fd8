"""The weights of a published diffusers model, read from its files without building it."""

from contextlib import suppress
from pathlib import Path

from torch import Tensor, nn

from ...utils.errors import UserError
from ...utils.weights import first_few, open_state, published_files
from .hub import Published, _fetch, optional_json

STEM = "diffusion_pytorch_model"


def published_state(source: Published, network: nn.Module) -> dict[str, Tensor]:
    """What `network` takes of them. As in diffusers, further tensors are passed over."""
    with source.reading():
        files = _files(source)
    if not files:
        raise UserError(f"{source}: has no {STEM}.safetensors or {STEM}.bin")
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


def _files(source: Published) -> list[Path]:
    from huggingface_hub.errors import EntryNotFoundError

    for name in (f"{STEM}.safetensors", f"{STEM}.bin"):
        index = optional_json(source, source.subfolder, f"{name}.index.json")
        with suppress(*() if index else [EntryNotFoundError]):
            names = sorted(set(index["weight_map"].values())) if index else [name]
            files = [_fetch(source.name, source.subfolder, file) for file in names]
            if index or files[0].is_file():
                return files
    return published_files(Path(source.name, source.subfolder), STEM)  # a folder may have only a variant
