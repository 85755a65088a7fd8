"""Reading weight files, and checking them against a model."""

import hashlib
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from .deferred import Deferred, loaded, raw_bytes, write_safetensors
from .errors import UserError, first_sentence
from .interfaces.components import Model
from .published_names import as_published, from_published
from .vgen.names import vgen_spelling
from .vgen.rank_files import RankSet, is_rank_file

T = TypeVar("T")

TORCH_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt")
SUFFIXES = (".safetensors", *TORCH_SUFFIXES)
NAMES_SHOWN = 4
HASHED_AT_ONCE = 2**20  # values
CHECKSUM = "cineloom_sha256"

_deferring = ContextVar("deferring", default=False)


def on_meta() -> bool:
    """Whether new tensors go to the meta device, so that a constructor should load nothing."""
    return torch.get_default_device().type == "meta"


@contextmanager
def deferring_weights(wanted: bool = True) -> Iterator[None]:
    token = _deferring.set(wanted)
    try:
        yield
    finally:
        _deferring.reset(token)


def weights_are_deferred() -> bool:
    """Whether a constructor may leave its pretrained weights in their files, until the engine wants them."""
    return _deferring.get()


def read_state(path: Path) -> dict[str, Tensor]:
    """The named tensors of a safetensors or torch file, on the CPU. Nothing in the file is executed.

    One of VGen's per-rank EMA files stands for its whole set, and a diffusers folder for its network.
    """
    return _state(path, partial(_read_tensors, load_file))


def open_state(path: Path) -> dict[str, Tensor]:
    """The same, but a tensor of a safetensors file takes memory only while it is used."""
    return _state(path, partial(_read_tensors, _deferred_tensors))


def write_checked(path: Path, state: Mapping[str, Tensor]) -> None:
    """A safetensors file whose damage every reader here notices, for weights that no manifest covers."""
    write_safetensors(path, state, **{CHECKSUM: _digest(state, {})})


def _state(path: Path, read: Callable[[Path], dict[str, Tensor]]) -> dict[str, Tensor]:
    if files := diffusers_files(path):
        return {name: tensor for file in files for name, tensor in read(file).items()}
    return RankSet(path, read) if is_rank_file(path) else read(path)


def _deferred_tensors(path: Path) -> dict[str, Tensor]:
    def read(name: str) -> Tensor:
        # Each has its own mapping, whose pages go when the tensor does.
        with torch.device("cpu"), safe_open(path, "pt") as file:
            return file.get_tensor(name)  # type: ignore[no-any-return]

    return {name: Deferred(t.shape, t.dtype, partial(read, name)) for name, t in load_file(path).items()}


def diffusers_files(path: Path) -> list[Path]:
    """The weights of a diffusers folder's network, or of a pipeline's denoiser. Other paths have none."""
    found = (published_files(path / part, "diffusion_pytorch_model") for part in ("unet", "transformer", ""))
    return next(filter(None, found), [])


def published_files(folder: Path, stem: str) -> list[Path]:
    """One copy of a model's weights, in all its shards. Published folders often hold several."""
    files = sorted(file for suffix in ("safetensors", "bin") for file in folder.glob(f"{stem}*.{suffix}"))
    ranks = {file: (variant_of(file), file.suffix == ".bin") for file in files}
    return [file for file in files if ranks[file] == min(ranks.values())]


def variant_of(file: Path) -> str:
    """`fp16` for `model.fp16.safetensors`, and empty for the main copy."""
    return file.stem.partition(".")[2].partition("-")[0]


def _read_tensors(read_safetensors: Callable[[Path], object], path: Path) -> dict[str, Tensor]:
    content = _read_file(path, read_safetensors)
    if isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping):
        content = content["state_dict"]
    entries = content.items() if isinstance(content, Mapping) else ()
    state = {name: value for name, value in entries if isinstance(name, str) and isinstance(value, Tensor)}
    if not state:
        raise UserError(f"{path}: holds no named tensors, either at the top or under 'state_dict'")
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            checksum = (file.metadata() or {}).get(CHECKSUM)
        if checksum and checksum != _digest(state, {}):
            raise UserError(f"{path}: is damaged, since its tensors do not match its checksum")
    if all(name.startswith("module.") for name in state):  # saved from inside DistributedDataParallel
        return {name.removeprefix("module."): value for name, value in state.items()}
    return state


def _read_file(path: Path, read_safetensors: Callable[[Path], object]) -> object:
    suffix = path.suffix.lower()
    if not path.exists():
        raise UserError(f"{path}: no such weights file")
    if not path.is_file() or suffix not in SUFFIXES:
        raise UserError(f"{path}: weights should be a file that ends in one of {', '.join(SUFFIXES)}")
    try:
        with torch.device("cpu"):  # older versions of safetensors follow the default device
            return _read_torch(path) if suffix in TORCH_SUFFIXES else read_safetensors(path)
    except MemoryError:
        raise
    except PermissionError as error:
        raise UserError(f"{path}: no permission to read it") from error
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path}: is damaged, or holds objects that cannot be read without running code; "
            "fetch it again, or save its state dict alone"
        ) from error
    except Exception as error:  # damage surfaces as whichever error the parser happens to trip on
        raise UserError(f"{path}: is damaged or not a weights file ({first_sentence(error)})") from error


def _read_torch(path: Path) -> object:
    if not zipfile.is_zipfile(path):  # the format before torch 1.6 can be neither mapped nor inspected
        return torch.load(path, map_location="cpu", weights_only=True)
    # Training checkpoints pickle callbacks and configs beside the weights. Stand-ins take their places.
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [
        (_InertDict if name.lower().endswith("dict") else _Inert, name) for name in foreign
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class _Inert:
    """Stands in for a class or function that a pickle names: it takes any arguments and keeps none."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertDict:
    """Stands in for a subclass of dict, since torch's unpickler fills only the standard ones."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def match_state(model: nn.Module, state: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """`state` as `model.load_state_dict` takes it, or an error that names `source` and what does not fit."""
    fitting, misfits = compare_state(model, state)
    if misfits:
        raise UserError(f"{source}: the tensors do not fit {type(model).__name__}{list_misfits(misfits)}")
    return fitting


def match_start(model: nn.Module, state: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """`match_state` for initial weights, which may lack whole sub-modules named in `model.optional_parts`."""
    parts = (f"{part}." for part in Model.adapt(model).optional_parts)
    absent = tuple(part for part in parts if not any(name.startswith(part) for name in state))
    own = {name: t for name, t in model.state_dict().items() if name.startswith(absent)}
    matched = match_state(model, {**own, **state} if own else state, source)
    return {name: tensor for name, tensor in matched.items() if name not in own}


def compare_state(
    model: nn.Module, state: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, list[str]]]:
    """The tensors that fit, under the model's names, and the others by their kind of misfit.

    Tied tensors may be listed once.
    """
    expected, named = model.state_dict(keep_vars=True), own_names(model, state)
    spelt = vgen_spelling(model, state, [*expected, *named]) if named.keys() - state.keys() else {}
    if isinstance(state, RankSet):  # its tensors were dealt out in the model's order, or by name
        state.require_whole(named, expected)
        state.require_whole(named, sorted(expected, key=lambda name: spelt.get(name, name)))
    given = {id(expected[name]): named[name] for name in reversed(expected) if name in named}
    named = {name: given[id(tensor)] for name, tensor in expected.items() if id(tensor) in given} | named

    fitting = {n: named[n] for n, tensor in expected.items() if n in named and named[n].shape == tensor.shape}
    misfits = {
        "missing": [spelt.get(name, name) for name in expected if name not in named],
        "unexpected": [spelt.get(name, name) for name in named if name not in expected],
        "misshapen": [
            f"{spelt.get(name, name)} is {list(named[name].shape)} but should be {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in named and name not in fitting
        ],
    }
    return fitting, {kind: items for kind, items in misfits.items() if items}


def own_names(model: nn.Module, named: Mapping[str, T]) -> dict[str, T]:
    """`named` with its keys translated from published ones, and by the model's `rename_foreign`."""
    return from_published(model, getattr(model, "rename_foreign", dict)(named))


def list_misfits(misfits: Mapping[str, Sequence[str]]) -> str:
    return "".join(f"\n  {len(items)} {kind}: {first_few(items)}" for kind, items in misfits.items())


def first_few(items: Sequence[str]) -> str:
    return ", ".join(items[:NAMES_SHOWN]) + (", ..." if len(items) > NAMES_SHOWN else "")


def state_digest(module: nn.Module, values: Mapping[str, Tensor] | None = None) -> str:
    """The SHA-256 of a module's state dict, as it is or with `values`.

    Device and layout do not change it, and neither do the names that transformers uses in memory.
    """
    state = module.state_dict()
    given = {name: (values or {}).get(name, tensor) for name, tensor in state.items()}
    return _digest(as_published(module, state), as_published(module, given))


def first_release_digest(module: nn.Module, values: Mapping[str, Tensor] | None = None) -> str:
    """What the first release stored for `state_digest`: it hashed the names in memory."""
    return _digest(module.state_dict(), values or {})


def _digest(state: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        for piece in loaded(values.get(name, tensor)).cpu().reshape(-1).split(HASHED_AT_ONCE):
            digest.update(raw_bytes(piece.to(tensor.dtype)))
    return digest.hexdigest()
