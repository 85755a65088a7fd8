"""The two stored formats, checkpoints and exports, as they are read.

Both folders hold `manifest.json` (format, version and each file's SHA-256), `info.json` (counters
and hashes), `config.yaml`, `state.pt` (what the task and the hooks keep) and `frozen/`.
"""

import hashlib
import json
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from ...utils.config.parse import read_yaml
from ...utils.config.schema import NO_SAVINGS, Data
from ...utils.deferred import write_safetensors
from ...utils.errors import UserError
from ...utils.files import sync, write_text
from ...utils.weights import open_state
from ..run_folder import CONFIG
from .tensors import list_tensors, open_tensors

MANIFEST, INFO, STATE, EXPORTED_MODEL = "manifest.json", "info.json", "state.pt", "model.safetensors"

MODEL = "model"  # the name of a task's main network

#: Keys that the first release lacks, each with the value that does as it did.
_LATER_KEYS: dict[str, dict[str, Any]] = {
    "train": NO_SAVINGS,
    "data": {"shorter_frame_lens": [], "download_limit_gb": Data().download_limit_gb},
    "parallel": {"sequence": 1},
}

Weights = Literal["ema", "raw"]


class Damaged(UserError):
    """A stored folder that is not as it was written."""


def frozen_file(folder: Path, name: str) -> Path:
    return folder / "frozen" / f"{name}.safetensors"


def network_prefix(name: str) -> str:
    """What a network's entries start with."""
    return "" if name == MODEL else f"networks/{name}/"


def for_saving(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies as safetensors wants them: dense, on the CPU, and sharing no memory."""
    return {name: t.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, t in state.items()}


def write_held(states: Mapping[str, dict[str, Tensor]], folder: Path) -> None:
    for name, state in states.items():
        path = frozen_file(folder, name)
        path.parent.mkdir(exist_ok=True)
        write_safetensors(path, state)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


class Stored(ABC):
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def seal(cls, folder: Path, digests: Mapping[str, str]) -> None:
        """Complete a folder by writing its manifest."""
        manifest = {"format": cls.FORMAT, "version": cls.VERSION, "files": dict(sorted(digests.items()))}
        write_text(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
        sync(folder)

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Check every file against its hash; ranks can each take one of `parts`."""
        manifest = read_manifest(self.folder)
        if manifest["format"] != self.FORMAT:
            raise Damaged(f"{self.folder}: is not a {self.FORMAT}")
        if manifest["version"] > self.VERSION:
            raise UserError(
                f"{self.folder}: has format version {manifest['version']}, and this release reads up to "
                f"{self.VERSION}. Upgrade Cineloom"
            )
        for name, digest in list(manifest["files"].items())[part::parts]:
            if not (self.folder / name).is_file():
                raise Damaged(f"{self.folder} is damaged: {name} is missing")
            if file_digest(self.folder / name) != digest:
                raise Damaged(f"{self.folder} is damaged: {name} does not match its checksum")

    @cached_property
    def info(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / INFO).read_text(encoding="utf-8")))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config as it was stored. Reading it loads no plugin."""
        config = read_yaml(self.folder / CONFIG)
        return config | {name: keys | config[name] for name, keys in _LATER_KEYS.items()}

    @cached_property
    def state(self) -> dict[str, Any]:
        try:
            return dict(torch.load(self.folder / STATE, map_location="cpu", weights_only=True))
        except pickle.UnpicklingError:
            raise UserError(f"{self.folder / STATE}: holds more than plain data, so it is not read") from None

    @property
    def networks(self) -> list[str]:
        return list(self.info.get("networks", [MODEL]))

    @property
    def commits(self) -> dict[str, str]:
        """The commit at which the run read each hub name."""
        return dict(self.info.get("commits", {}))

    @property
    @abstractmethod
    def kinds(self) -> list[Weights]:
        """The weights that are here, the default first."""

    @abstractmethod
    def _read_weights(self, kind: Weights, prefix: str) -> dict[str, Tensor]: ...

    def weights(self, kind: Weights | None = None) -> dict[str, Tensor]:
        """The model's whole state dict."""
        if self.info.get("lora_base"):
            raise UserError(
                f"{self.folder}: holds only LoRA adapters. `cineloom export` merges them into their base; "
                "give that export instead"
            )
        return self.trained_weights(kind)

    def trained_weights(self, kind: Weights | None = None, network: str = MODEL) -> dict[str, Tensor]:
        """A network's whole state dict, or of a model with LoRA all but the base's parameters.

        Its tensors are read when they are used.
        """
        if kind is not None and kind not in self.kinds:
            raise UserError(f"{self.folder}: has no '{kind}' weights, only '{self.kinds[0]}'")
        return self._read_weights(kind or self.kinds[0], network_prefix(network))


class Checkpoint(Stored):
    """Beside the common files, sharded tensors named `model/NAME`, `ema/NAME` and `optimizer/NAME/KEY`.

    Those of a further network have `network_prefix` before that.
    """

    FORMAT, VERSION = "cineloom checkpoint", 1

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return list_tensors(self.folder)

    def listed(self, prefix: str) -> dict[str, Tensor]:
        """The tensors that have this prefix, without it, on the meta device."""
        return {key.removeprefix(prefix): t for key, t in self.tensors.items() if key.startswith(prefix)}

    @property
    def kinds(self) -> list[Weights]:
        has_ema = any(self.listed(f"{network_prefix(name)}ema/") for name in self.networks)
        return ["ema", "raw"] if has_ema else ["raw"]

    def _read_weights(self, kind: Weights, prefix: str) -> dict[str, Tensor]:
        keys = {name: f"{prefix}model/{name}" for name in self.listed(f"{prefix}model/")}
        if kind == "ema":  # frozen parameters and buffers have no average
            keys |= {name: f"{prefix}ema/{name}" for name in self.listed(f"{prefix}ema/") if name in keys}
        found = open_tensors(self.folder)
        tied = {alias: found[keys[name]] for alias, name in self.info["tied"].items() if not prefix}
        return {name: found[key] for name, key in keys.items()} | tied


class Export(Stored):
    """Beside the common files, `model.safetensors` for each network, and every encoder's weights."""

    FORMAT, VERSION = "cineloom export", 1

    @property
    def kinds(self) -> list[Weights]:
        return [self.info["weights"]]

    def _read_weights(self, kind: Weights, prefix: str) -> dict[str, Tensor]:
        return open_state(self.folder / prefix / EXPORTED_MODEL)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or cut off") from error
    match manifest:
        case {"format": str(), "version": int(), "files": dict()}:
            return dict(manifest)
    raise Damaged(f"{folder} is damaged: {MANIFEST} is not a Cineloom manifest")


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step_{step:08d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """A run's checkpoint folders, newest first. One that is still being written has another name."""
    pattern = re.compile(r"step_(\d+)")
    named = [(m, path) for path in run_dir.glob("checkpoints/step_*") if (m := pattern.fullmatch(path.name))]
    return [path for _, path in sorted(named, key=lambda item: -int(item[0][1]))]


def newest_whole(run_dir: Path, verify: Callable[[Checkpoint], None]) -> tuple[Checkpoint, list[Damaged]]:
    """The newest checkpoint that passes `verify`, and what was wrong with the newer ones."""
    faults: list[Damaged] = []
    for checkpoint in map(Checkpoint, list_checkpoints(run_dir)):
        try:
            verify(checkpoint)
        except Damaged as fault:
            faults.append(fault)
        else:
            return checkpoint, faults
    raise UserError("\n".join([f"{run_dir}: has no whole checkpoint", *map(str, faults)]))
