"""A stored run, built again. Its networks' weights stay in their files, as far as they can."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import modules  # noqa: F401  (registers the built-in components)
from ..engine.checkpoint.snapshot import load_own_state
from ..engine.checkpoint.stored import MODEL, Export, Stored, Weights
from ..engine.distributed.world import choose_device
from ..engine.setup.assembly import assemble
from ..engine.setup.initialise import supplied_state, supply
from ..engine.setup.lora import DOWN, UP, merged_state
from ..engine.setup.networks import Network
from ..engine.setup.plan import Origin
from ..engine.setup.starting_weights import build_base, supply_stored
from ..utils.config import Config, Overrides, resolve_config
from ..utils.config.merge import override
from ..utils.config.schema import NO_SAVINGS
from ..utils.deferred import Deferred, loaded
from ..utils.errors import UserError
from ..utils.published_names import from_published
from ..utils.seeding import keeping_generators

log = logging.getLogger(__name__)


class Configured:
    """A stored run with its config, of which nothing has been built."""

    def __init__(self, stored: Stored, weights: Weights | None, overrides: Overrides) -> None:
        self.stored, self.weights = stored, weights or stored.kinds[0]
        self.cfg = _config_of(stored, overrides)
        if stored.info.get("lora_base") and self.cfg.lora is None:
            raise UserError(f"lora: cannot be switched off, since {stored.folder} holds adapters")


class Opened(Configured):
    """`model` is the trained module, and `cfg` the config that it was built from."""

    def __init__(
        self, stored: Stored, weights: Weights | None, overrides: Overrides, with_twins: bool = False
    ) -> None:
        """`with_twins` opens a teacher and a critic too, which only a task's loss needs."""
        super().__init__(stored, weights, overrides)
        self.device = choose_device(self.cfg.device)
        with keeping_generators():
            self.parts = parts = assemble(self.cfg, self.device, stored, with_twins=with_twins)
        self.task: Any = parts.task
        self.model, self.frozen, self.diffusion = parts.task.model, parts.encoders, parts.diffusion
        self.networks = {name: network.module for name, network in parts.networks.items()}
        self._kind, self._has_adapters = weights, bool(stored.info.get("lora_base"))
        trained = from_published(self.model, stored.trained_weights(weights)) if self._has_adapters else {}
        self.adapters = {name: loaded(t) for name, t in trained.items() if name.endswith((DOWN, UP))}
        #: The `train.frozen_dtype` of a LoRA's base, or of the export that it was merged into.
        self.base_dtype: str = (
            stored.config["train"]["frozen_dtype"]
            if self.adapters
            else stored.info.get("frozen_dtype", "fp32")
        )
        self._prepare(trained)

    def _prepare(self, with_adapters: dict[str, Tensor]) -> None:
        """Check the weights, and tell each network where its own are."""
        stored = self.stored
        self.frozen.restore(stored)
        for name, network in self.networks.items():
            if name == MODEL and self._has_adapters:
                with keeping_generators():
                    build_base(network, Origin.of(self.cfg), stored)
                own = network.state_dict().keys()  # buffers, and the conditions' encoders
                supply(network, {key: t for key, t in with_adapters.items() if key in own})
            elif name in stored.networks and self.parts.networks[name].shares_base:
                continue  # it gets its parts once the model has its adapters
            elif name in stored.networks:
                supply_stored(network, stored.trained_weights(self._kind, name), str(stored.folder))
            elif self._needs_weights(self.parts.networks[name]):
                advice = ". An export leaves that out, so give the run" * isinstance(stored, Export)
                raise UserError(f"{stored.folder}: has no weights for the task's network '{name}'{advice}")
            network.eval().requires_grad_(False)
        if "task" in stored.state:
            load_own_state(self.task, stored.state["task"])

    def _needs_weights(self, network: Network) -> bool:
        is_left_out = bool(network.copied) and "networks" in self.stored.info  # the first release stored none
        is_empty = network.shares_base or any(p.is_meta for p in network.module.parameters())
        return network.is_trained or is_left_out or is_empty

    def exported_state(self, name: str = MODEL) -> dict[str, Tensor]:
        """A network's state dict with any adapters merged in, read as it is used.

        A base that was not trained on in float32 keeps the types of its files.
        """
        network = self.networks[name]
        state = supplied_state(network)
        like = state if name == MODEL and self.base_dtype != "fp32" else network.state_dict()
        merged = (
            merged_state(state, self.adapters, self.cfg.lora.alpha) if name == MODEL and self.adapters else {}
        )
        return {
            key: Deferred(tensor.shape, like[key].dtype, partial(_as_type, tensor, like[key].dtype))
            for key, tensor in (state | merged).items()
        }


def _as_type(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return loaded(tensor).to(dtype)


def _config_of(stored: Stored, overrides: Overrides) -> Config:
    """The stored config, for this machine, and for wherever the folder lies now."""
    content: dict[str, Any] = stored.relocated_config() | {"device": "auto"}
    content["train"] |= dict.fromkeys(NO_SAVINGS, "auto") | {"memory_gb": None}
    if override({}, overrides)["imports"]:
        content["imports"] = []  # the plugins have moved, and the caller says where to
    content = override(content, overrides)
    if content["imports"]:
        log.info("Importing the run's plugins: %s", ", ".join(content["imports"]))
    return resolve_config(content)
