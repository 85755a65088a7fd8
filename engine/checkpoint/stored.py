"""The two stored formats, checkpoints and exports, as they are read.

Both folders hold `manifest.json` (format, version and each file's SHA-256), `info.json` (counters
and hashes), `config.yaml`, `state.pt` (what the task and the hooks keep) and `frozen/`.
"""

import copy
import hashlib
import itertools
import json
import logging
import pickle
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch
from filelock import FileLock
from torch import Tensor

from ...utils.config.bundled import FIRST_RELEASE
from ...utils.config.parse import read_yaml
from ...utils.config.schema import NO_SAVINGS, Data
from ...utils.config.specs import frozen_section
from ...utils.deferred import write_safetensors
from ...utils.errors import UserError
from ...utils.files import sync, write_text
from ...utils.progress import note_progress
from ...utils.storage.remote import Remote
from ...utils.weights import open_state
from ..run_folder import CONFIG
from .tensors import list_tensors, open_tensors, read_tensors

log = logging.getLogger(__name__)

S = TypeVar("S", bound="Stored")

MANIFEST, INFO, STATE, EXPORTED_MODEL = "manifest.json", "info.json", "state.pt", "model.safetensors"

UNFINISHED = ".unfinished_"  # the prefix of a folder that is being written or removed

MODEL = "model"  # the name of a task's main network

#: Keys that the first release lacks, each with the value that does as it did.
_LATER_KEYS: dict[str, dict[str, Any]] = {
    "train": NO_SAVINGS,
    "data": {"shorter_frame_lens": [], "slot_repeats": {}, "download_limit_gb": Data().download_limit_gb},
    "parallel": {"sequence": 1},
    "ema": {"warmup": False},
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
    note_progress()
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

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each file's hash, as the manifest has it."""
        manifest = read_manifest(self.folder)
        if manifest["format"] != self.FORMAT:
            raise Damaged(f"{self.folder}: is not a {self.FORMAT}")
        if manifest["version"] > self.VERSION:
            raise UserError(
                f"{self.folder}: has format version {manifest['version']}, and this release reads up to "
                f"{self.VERSION}. Upgrade Cineloom"
            )
        return dict(manifest["files"])

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Check these files, or all, against their hashes."""
        for name in self.digests if names is None else names:
            if fault := self._fault(name, self.folder / name):
                self._mend(name, fault)

    def _fault(self, name: str, path: Path) -> str | None:
        if not path.is_file():
            return "is missing"
        return None if file_digest(path) == self.digests.get(name) else "does not match its checksum"

    def _mend(self, name: str, fault: str) -> None:
        raise Damaged(f"{self.folder} is damaged: {name} {fault}")

    @cached_property
    def info(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / INFO).read_text(encoding="utf-8")))

    @cached_property
    def config(self) -> dict[str, Any]:
        """The config as it was stored. Reading it loads no plugin."""
        config = read_yaml(self.folder / CONFIG)
        config.setdefault("recipes", FIRST_RELEASE)
        return config | {name: keys | config[name] for name, keys in _LATER_KEYS.items()}

    def relocated_config(self, prefer_copies: bool = True) -> dict[str, Any]:
        """The config, in which an export's copies stand for its encoders, and for plugins that are gone."""
        content, folder = copy.deepcopy(self.config), self.folder.absolute()
        for name, place in self.info.get("pretrained", {}).items():
            spec = frozen_section(content, name)
            if prefer_copies or not Path(spec["pretrained"]).exists():
                spec["pretrained"] = str(folder / place)
        copies = {name: str(folder / place) for name, place in self.info.get("plugins", {}).items()}
        content["imports"] = [n if Path(n).exists() else copies.get(n, n) for n in content["imports"]]
        return content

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

    def __init__(self, folder: Path, source: Remote | None = None) -> None:
        """A file that the folder lacks, or has in a damaged state, is fetched from `source`."""
        super().__init__(folder)
        self.source, self._read_before = source, set[str]()

    def fetch_manifest(self) -> None:
        """If the folder has none. Where the source has none either, it counts as damaged later."""
        if self.source and not (self.folder / MANIFEST).exists():
            with suppress(FileNotFoundError):
                content = (self.source / MANIFEST).read_bytes()
                self.folder.mkdir(parents=True, exist_ok=True)
                write_text(self.folder / MANIFEST, content.decode(errors="replace"))

    def _mend(self, name: str, fault: str) -> None:
        if self.source is None or {"..", ""} & set(name.split("/")):
            return super()._mend(name, fault)
        path, scratch = self.folder / name, self.folder.with_name(f"{UNFINISHED}downloads")
        scratch.mkdir(exist_ok=True)
        fetched = scratch / f"{self.folder.name}_{path.name}"
        with FileLock(f"{fetched}.lock"):  # a machine's ranks share one download
            if self._fault(name, path) is None:
                return None
            with suppress(FileNotFoundError):  # the next line says so
                (self.source / name).download(fetched)
            if second := self._fault(name, fetched):
                fetched.unlink(missing_ok=True)
                raise Damaged(f"{self.source} is damaged: {name} {second}")
            path.parent.mkdir(exist_ok=True)
            fetched.replace(path)
        return None

    def _require(self, name: str) -> None:
        """Of the other ranks' shards, a machine fetches only those that it reads."""
        if self.source and name not in self._read_before:
            try:
                self.verify([name])
            except Damaged as fault:  # too late to fall back: its writer's own copy had passed the check
                raise Damaged(
                    f"{fault}. Upload a whole copy from the machine that wrote it, "
                    "or give resume= an earlier checkpoint"
                ) from None
            self._read_before.add(name)

    def read(self, into: Mapping[str, Tensor]) -> None:
        """Fill whole or sharded tensors, however they were sharded when saved. Each rank reads by itself."""
        read_tensors(self.folder, into, self._require)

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
        found = open_tensors(self.folder, self._require)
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
    path = folder / MANIFEST
    return parse_manifest(path.read_bytes() if path.is_file() else b"", folder)


def parse_manifest(content: bytes, folder: object) -> dict[str, Any]:
    try:
        manifest = json.loads(content)
    except ValueError as error:
        raise Damaged(f"{folder} is damaged: {MANIFEST} is missing or cut off") from error
    match manifest:
        case {"format": str(), "version": int(), "files": dict()}:
            return dict(manifest)
    raise Damaged(f"{folder} is damaged: {MANIFEST} is not a Cineloom manifest")


def checkpoint_name(step: int) -> str:
    return f"step_{step:08d}"


def checkpoint_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / checkpoint_name(step)


def step_of(name: str) -> int | None:
    """Of a checkpoint's name. One that is being written or was set aside has another, and no step."""
    return int(found[1]) if (found := re.fullmatch(r"step_(\d+)", name)) else None


def newest_first(names: Iterable[str]) -> list[str]:
    """The checkpoints among these names."""
    steps = {name: step for name in names if (step := step_of(name)) is not None}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def list_checkpoints(run_dir: Path) -> list[Path]:
    """A run's checkpoint folders, newest first."""
    names = newest_first(path.name for path in run_dir.glob("checkpoints/step_*"))
    return [run_dir / "checkpoints" / name for name in names]


def beyond_keep(names: Iterable[str], keep: int, best_step: int | None) -> list[str]:
    """The checkpoints that `checkpoint.keep` has no room for. The best is never among them."""
    return [name for name in newest_first(names)[keep:] if keep and step_of(name) != best_step]


def set_aside(folder: Path) -> None:
    """Give a checkpoint a name under which it does not count."""
    names = (folder.with_name(f"set_aside_{n}_{folder.name}") for n in itertools.count(1))
    aside = folder.rename(next(name for name in names if not name.exists()))
    log.warning("%s is kept as %s", folder.name, aside)


def newest_whole(run: object, names: Iterable[str], check: Callable[[str], S]) -> tuple[S, list[Damaged]]:
    """The first of a run's checkpoints that passes `check`, and what was wrong with those before it."""
    faults: list[Damaged] = []
    for name in names:
        try:
            return check(name), faults
        except Damaged as fault:
            faults.append(fault)
    raise UserError("\n".join([f"{run}: has no whole checkpoint", *map(str, faults)]))
