"""The frozen encoders beside a model, and how checkpoints hold or name them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from ...utils.config.specs import SELECTORS, frozen_section
from ...utils.errors import UserError
from ...utils.interfaces.data import CacheStore
from ...utils.published_names import to_published
from ...utils.resident import Resident
from ...utils.weights import first_release_digest, match_state, read_state
from ..checkpoint.stored import Stored, for_saving, frozen_file

ENCODERS = ("auto_encoder", "embedder")


def encoder_specs(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """The spec of each component that may be a frozen encoder, under the name that it is stored by."""
    conditions = {f"conditions.{spec['name']}": spec for spec in cfg["conditions"]}
    return {key: cfg[key] for key in ENCODERS if cfg[key] is not None} | conditions


class Encoders:
    """A stored run names an encoder that has `pretrained` weights by their hash, and holds any other."""

    def __init__(self, modules: Mapping[str, Any], specs: Mapping[str, Any]) -> None:
        self._trainable = {
            name: [p for p in m.parameters() if p.requires_grad] for name, m in modules.items()
        }
        self.modules = {name: module.requires_grad_(False).eval() for name, module in modules.items()}
        self.pretrained = {name: specs[name].pretrained for name in modules if specs[name].get("pretrained")}
        #: Where hashes are remembered, so that a later job need not read the weights to know them.
        self.store: CacheStore | None = None
        self._specs, self._residents = specs, {name: Resident.of(m) for name, m in modules.items()}

    @cached_property
    def digests(self) -> dict[str, str]:
        """Read this only once the weights are final."""
        return {name: self._digest(name) for name in self.modules}

    def _digest(self, name: str) -> str:
        resident, store = self._residents[name], self.store
        if store is None or not resident.can_drop:
            return resident.digest(lambda signature: None)
        reading = json.dumps(SELECTORS[name].spec(self._specs[name]), sort_keys=True)

        def recall(signature: str) -> str | None:
            found = store.read(f"weights/{reading}/{signature}")
            return found[0].decode() if found else None

        digest = resident.digest(recall)
        if (signature := resident.known_signature) and recall(signature) is None:
            store.write(f"weights/{reading}/{signature}", [digest.encode()])
        return digest

    def cached_as(self, name: str) -> str | None:
        """The hash under which the store has this encoder's outputs: its own, or the first release's."""
        digest = self.digests.get(name)
        found = self.store.read(f"cached as/{digest}") if self.store and digest else None
        return found[0].decode() if found else digest

    def can_drop(self, name: str) -> bool:
        """Whether this encoder can give up its weights, and read them again."""
        return name in self._residents and self._residents[name].can_drop

    def check_tiles(self, size: int | Literal["auto"] | None) -> None:
        if not isinstance(size, int):
            return
        auto_encoder = self.modules.get("auto_encoder")
        if auto_encoder is None or (multiple := auto_encoder.tile_multiple) is None:
            cause = (
                "there is no frozen autoencoder"
                if auto_encoder is None
                else f"{type(auto_encoder).__name__} cannot work in tiles"
            )
            raise UserError(f"train.tile_size: {cause}; set it to null")
        if size % multiple:
            nearest = max(1, round(size / multiple)) * multiple
            raise UserError(
                f"train.tile_size: should be a multiple of {multiple}, such as {nearest}, got {size}"
            )

    def place(self, train: Any, device: torch.device, cached: bool = False) -> None:
        """Apply `train.offload_encoders` and `train.tile_size`, once the weights are final.

        With a cache, an encoder may never be needed, so it waits for its first work.
        """
        self.check_tiles(train.tile_size)
        if isinstance(train.tile_size, int):
            self.modules["auto_encoder"].tile_size = train.tile_size
        for name, module in self.modules.items():
            resident = Resident.of(module, device)
            resident.offloads = train.offload_encoders is True and name in ENCODERS
            if resident.offloads or (cached and name in ENCODERS):
                resident.fetch_when_called()
            else:
                resident.fetch()

    def drop(self, name: str) -> None:
        """From now on, an offloaded encoder that can read its weights again has them only while it works."""
        if self.can_drop(name):
            self._residents[name].drops = True

    def loaded(self, name: str) -> Any:
        """The module, with its weights."""
        self._residents[name].load()
        return self.modules[name]

    @contextmanager
    def thawed(self, name: str) -> Iterator[Any]:
        """An encoder as it was built, to be trained."""
        for parameter in self._trainable[name]:
            parameter.requires_grad_()
        yield self.modules[name]
        self.modules[name].cpu().requires_grad_(False).eval().zero_grad()

    def held_states(self) -> dict[str, dict[str, Tensor]]:
        """The weights that a checkpoint must hold, on the CPU."""
        held = {name: module for name, module in self.modules.items() if name not in self.pretrained}
        states = {name: to_published(module, module.state_dict()) for name, module in held.items()}
        return {name: for_saving(state) for name, state in states.items() if state}

    def load(self, files: Mapping[str, Path]) -> None:
        for name in files.keys() & self.modules.keys():
            module, path = self.loaded(name), files[name]
            if self.can_drop(name):
                module.defers_weights = False  # its own files no longer say what it is
            module.load_state_dict(match_state(module, read_state(path), str(path)))

    def restore(self, stored: Stored) -> None:
        """Take the weights that `stored` holds, and check that the others are those it was trained with."""
        self.load(
            {name: path for name in self.modules if (path := frozen_file(stored.folder, name)).is_file()}
        )
        for name, digest in self.digests.items():
            if (expected := stored.info["frozen"].get(name, digest)) == digest:
                continue
            if expected != first_release_digest(self.loaded(name)):
                source = self.pretrained.get(name, "the config")
                other_cause = f", or {name}.dtype has changed" * (
                    "dtype" in frozen_section(stored.config, name)
                )
                raise UserError(
                    f"{name}: the weights from {source} are not those that {stored.folder} trained with"
                    + other_cause
                )
            if self.store and self.cached_as(name) == digest:
                self.store.write(f"cached as/{digest}", [expected.encode()])
