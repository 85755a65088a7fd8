"""The base of the open video models' transformers."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...utils.errors import NoCounterpart, UserError
from ...utils.interfaces.components import Diffusion, Opening, PipelinePart
from ...utils.interfaces.conditions import ConditionShape, Given
from ...utils.layer_names import OriginalNames, expert_in
from ...utils.weights import on_meta
from ..diffusion.gaussian import GaussianDiffusion
from ..models.layers.basic import Patch
from ..models.layers.condition_encoders import ConditionEncoders
from .diffusers_network import DiffusersNetwork, require_widths
from .hub import find, sibling_config
from .single_file import SingleFile
from .weight_files import published_state

log = logging.getLogger(__name__)

FACTS = "_pipeline"  # the key of `network_config` for what `model_index.json` says
FACT_NAMES = ("_class_name", "boundary_ratio", "expand_timesteps")
#: The arguments that name a single file, each with the network whose weights that has.
FILES = {"file": "network", "file_high": "network", "file_low": "network_2"}
EULER = ("FlowMatchEulerDiscreteScheduler",)

Caveats = Callable[[Mapping[str, Any]], Iterator[str]]


class VideoTransformer(DiffusersNetwork):
    """A transformer that was trained by flow matching. Its pipeline may have a second, as `network_2`."""

    subfolder = "transformer"
    adjustable = (*DiffusersNetwork.adjustable, *FILES)  # they may move; a LoRA checks its base's hash
    original_names: ClassVar[OriginalNames]
    block_lists: ClassVar[tuple[str, ...]]  # the network's attributes that hold its blocks
    patch_embedding: ClassVar[str]  # and the one that makes its tokens
    network_2: Any

    def __init__(
        self,
        pretrained: str | None,
        network_config: Mapping[str, Any] | None,
        arguments: Mapping[str, Any],
        keep_schedule: bool,
        base_config: Mapping[str, Any] | None = None,
        **files: str | None,
    ) -> None:
        """`files` are those of `FILES`. Stored weights, which `network_config` stands for, need none."""
        given = {key: Path(path) for key, path in files.items() if path and not network_config}
        replacements = {FILES[key]: SingleFile(f"model.{key}", path) for key, path in given.items()}
        super().__init__(pretrained, network_config, arguments, "network" in replacements)
        self._files = replacements
        self.in_dim = self.network.config.out_channels or self.in_dim
        self._needs_flow = bool(pretrained) and keep_schedule
        self.sources = {"network": self.source}
        index = (self.source and sibling_config(self.source, "", "model_index.json")) or {}
        if stored := network_config or base_config:  # the first release knew nothing of the pipeline
            self.facts = dict(stored.get(FACTS, {}))
            if index.get("boundary_ratio") and FACTS not in stored and not on_meta():
                log.warning("%s has a transformer_2, which this run began without and leaves out", pretrained)
        else:
            self.facts = {name: index[name] for name in FACT_NAMES if index.get(name)}
            if any(index.get("transformer_2") or ()) != ("boundary_ratio" in self.facts):
                raise UserError(f"{self.source}: its pipeline needs both transformer_2 and boundary_ratio")
        if "boundary_ratio" in self.facts:
            self._add_second()
        self.network_config |= {FACTS: self.facts}
        if self.source or not pretrained:  # a dry run only assumes a hub model's architecture
            self._check_files(given)

    def _check_files(self, given: Mapping[str, Path]) -> None:
        is_pair = "network_2" in self.sources
        if is_pair and "file" in given:
            raise UserError(
                "model.file: the pipeline has two experts. Give model.file_high and model.file_low"
            )
        if not is_pair and (keys := given.keys() - {"file"}):
            raise UserError(f"model.{min(keys)}: the pipeline has one transformer. Give model.file")
        for name, file in self._files.items():
            state = file.state(network := self.get_submodule(name), self.original_names, quietly=True)
            if not (self._is_deferred or on_meta()):
                network.load_state_dict(state)

    def _add_second(self) -> None:
        second = self.source and find(self.source.key, self.source.name, "transformer_2")
        self.sources["network_2"] = second
        self.network_2 = self.open_network(second, self.network_config, "network_2" in self._files)
        if any(self.network_2.config[key] != self.network.config[key] for key in self.network_config):
            raise UserError(f"{second}: should have the architecture of the pipeline's transformer")

    @property
    def networks(self) -> dict[str, Any]:
        """By their names in a pipeline."""
        return {name.replace("network", self.subfolder): self.get_submodule(name) for name in self.sources}

    def pipeline_parts(self) -> list[PipelinePart]:
        experts = ("high", "low") if len(self.sources) > 1 else ("",)
        return [
            PipelinePart(name, self.subfolder, expert, name.replace("network", "conditions") + ".")
            for name, expert in zip(self.sources, experts, strict=True)
        ]

    def fit_to(self, in_dim: int, context_dim: int | None, further_channels: int = 0) -> None:
        config = dict(self.network.config, out_channels=self.in_dim)
        require_widths(self.source, in_dim, context_dim, config, self.text_key, further_channels)

    def take_conditions(self, shapes: Mapping[str, ConditionShape] | None) -> None:
        """Each network gets encoders of its own, whose outputs are added to its tokens."""
        config = self.network.config
        side = config.patch_size
        patch: Patch = (config.patch_size_t, side, side) if isinstance(side, int) else tuple(side)
        if patch[0] != 1 or patch[1] != patch[2]:
            raise UserError(f"{self.source}: has patches of {patch}; only square ones of 1 frame will do")
        self._patch, self.spatial_multiple = patch, patch[1]
        width = config.num_attention_heads * config.attention_head_dim
        names = [name.replace("network", "conditions") for name in self.sources]
        for name in names:
            self.add_module(name, ConditionEncoders(shapes or {}, patch, width, width))
        self.optional_parts = [f"{name}.{condition}" for name in names for condition in shapes or ()]

    def conditioned(
        self, x: Tensor, given: Mapping[str, Given] | None, suffix: str = ""
    ) -> AbstractContextManager[Any]:
        """Within this, the network with this suffix sees the conditions."""
        grid = [side // step for side, step in zip(x.shape[2:], self._patch, strict=True)]

        def add(layer: nn.Module, inputs: Any, tokens: Tensor) -> Tensor:
            maps = tokens.movedim(1, -1) if tokens.ndim == 5 else tokens.unflatten(1, grid)
            maps, vector = self.get_submodule(f"conditions{suffix}")(
                given, maps, torch.zeros_like(maps[:, 0, 0, 0])
            )
            both: Tensor = maps + vector[:, None, None, None]
            return both.movedim(-1, 1) if tokens.ndim == 5 else both.flatten(1, 3)

        embedding = self.get_submodule(f"network{suffix}.{self.patch_embedding}")
        return embedding.register_forward_hook(add) if given else nullcontext()

    def with_kept_frame(self, x: Tensor, t: Tensor, opening: Opening) -> tuple[Tensor, Tensor]:
        """`x` with the picture as its first frame, and a timestep for each token, which is 0 there."""
        frames, tokens = x.shape[2], x.shape[3] * x.shape[4] // self.spatial_multiple**2
        times = torch.cat([t.new_zeros(len(t), tokens), t[:, None].expand(-1, (frames - 1) * tokens)], dim=1)
        return torch.cat([opening.latents.to(x.dtype), x[:, :, 1:]], dim=2), times

    def check_diffusion(self, diffusion: Diffusion) -> None:
        if self._needs_flow and isinstance(diffusion, GaussianDiffusion):
            raise UserError(
                "diffusion.type: the pretrained weights were trained with FlowMatching. "
                "To retrain them for another target, set model.keep_schedule=false"
            )

    def repeated_blocks(self) -> Sequence[Any]:
        lists = (network.get_submodule(n) for network in self.networks.values() for n in self.block_lists)
        return [block for blocks in lists for block in blocks]

    def published_weights(self) -> dict[str, Tensor]:
        parts = self.pipeline_parts() if self._is_deferred else ()
        return {f"{part.path}.{key}": t for part in parts for key, t in self._weights_of(part).items()}

    def _weights_of(self, part: PipelinePart) -> dict[str, Tensor]:
        network, source = self.get_submodule(part.path), self.sources[part.path]
        if not (file := self._files.get(part.path)):
            return published_state(source, network) if source else {}
        if part.expert and expert_in(file.path.stem) not in ("", part.expert):
            log.warning("%s: by its name, this is the other expert", file)
        return file.state(network, self.original_names)

    def to_diffusers(self) -> dict[str, Any]:
        if self.optional_parts:
            raise NoCounterpart(f"diffusers' {self.network_class} has no place for {self.optional_parts[0]}")
        return self.networks


def text_length(default: int) -> Caveats:
    """The caveat of a pipeline that keeps the length of its texts in no config."""

    def caveats(cfg: Mapping[str, Any]) -> Iterator[str]:
        if (length := cfg["embedder"].get("max_length", default)) != default:
            yield f"Pass max_sequence_length={length} to the pipeline, or it pads texts otherwise"

    return caveats


def even_steps(cfg: Mapping[str, Any]) -> Iterator[str]:
    """The caveat of a pipeline that gives its scheduler the levels."""
    if not cfg["diffusion"].get("even_steps"):
        yield "The stock pipeline spaces its steps evenly, which this run did not (diffusion.even_steps)"
