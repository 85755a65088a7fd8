"""A trained model with its encoders, ready to sample or to predict."""

import copy
import inspect
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import modules  # noqa: F401  (registers the built-in components)
from ..engine.checkpoint.locate import open_stored, read_weights
from ..engine.checkpoint.snapshot import load_own_state
from ..engine.checkpoint.stored import MODEL, Stored, Weights
from ..engine.distributed.world import choose_device
from ..engine.precision import autocast, cuda_kernels, refusing_overflow, warn_if_emulated
from ..engine.profiling.out_of_memory import advising_on_memory
from ..engine.setup.assembly import assemble
from ..engine.setup.initialise import allocate
from ..engine.setup.lora import DOWN, UP, merge_adapters
from ..engine.setup.plan import Origin
from ..engine.setup.starting_weights import build_base
from ..utils.config import Config, Overrides, resolve_config
from ..utils.config.merge import override
from ..utils.config.specs import frozen_section
from ..utils.errors import Unusable, UserError
from ..utils.interfaces.base import implements
from ..utils.interfaces.data import Bucket, all_buckets, bucket_to_sample
from ..utils.interfaces.training import Input
from ..utils.seeding import derive_seed, keeping_generators, seed_globally
from ..utils.weights import match_state

log = logging.getLogger(__name__)

PIXELS_PER_BATCH = 2**20  # small clips are sampled many at a time, and large ones alone

Source = str | os.PathLike[str]


class Pipeline:
    """What `load` returns. `model` is the trained module, and `cfg` the config that it was built from."""

    def __init__(self, stored: Stored, weights: Weights | None, overrides: Overrides) -> None:
        self.stored, self.weights = stored, weights or stored.kinds[0]
        self.cfg = _config_of(stored, overrides)
        self.device = choose_device(self.cfg.device)
        with keeping_generators():
            parts = assemble(self.cfg, self.device, stored)
        self._is_unused = True
        self.task: Any = parts.task
        self.model, self.frozen, self.diffusion = parts.task.model, parts.encoders, parts.diffusion
        self.networks = {name: network.module for name, network in parts.networks.items()}
        self.frozen.restore(stored)
        self.adapters: dict[str, torch.Tensor] = {}  # of a LoRA checkpoint; `model` has them merged in
        for name, network in self.networks.items():
            if name == MODEL and stored.info.get("lora_base"):
                self._merge_adapters(weights)
            elif name in stored.networks:
                _assign(network, stored.trained_weights(weights, name), str(stored.folder))
            elif parts.networks[name].is_trained or any(p.is_meta for p in network.parameters()):
                raise UserError(f"{stored.folder}: has no weights for the task's network '{name}'")
        if "task" in stored.state:
            load_own_state(self.task, stored.state["task"])
        for network in self.networks.values():
            network.to(self.device).eval().requires_grad_(False)
        self.frozen.place(self.cfg.train, self.device)

    def _merge_adapters(self, weights: Weights | None) -> None:
        """Build the base of a LoRA checkpoint again, as its run did."""
        if self.cfg.lora is None:
            raise UserError(f"lora: cannot be switched off, since {self.stored.folder} holds adapters")
        with keeping_generators():
            build_base(self.model, Origin.of(self.cfg), self.stored)
        state = self.stored.trained_weights(weights)
        self.model.load_state_dict(state, strict=False)  # the buffers, such as running statistics
        merge_adapters(self.model, state, self.cfg.lora.alpha)
        self.adapters = {name: tensor for name, tensor in state.items() if name.endswith((DOWN, UP))}

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        seed: int = 0,
        frames: int | None = None,
        size: tuple[int, int] | None = None,
        fps: float | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        guidance_rescale: float | None = None,
        negative_prompt: str | None = None,
        as_float: bool = False,
        first_frame: Source | np.ndarray | None = None,
        conditions: Mapping[str, Source | np.ndarray] | None = None,
    ) -> np.ndarray:
        """A clip for each prompt, as uint8 `[prompts, frames, height, width, 3]`. One text is one prompt.

        `size` is (width, height). What is not given comes from the recipe.
        `as_float` gives float32 from 0 to 1 instead, which is not rounded.
        `conditions` has a picture, a video or their uint8 pixels for each name; they apply to every prompt.
        """
        options: dict[str, Any] = {"frames": frames, "size": size, "fps": fps, "steps": steps}
        options |= {"guidance": guidance, "guidance_rescale": guidance_rescale}
        options |= {"negative_prompt": negative_prompt} | ({"as_float": True} if as_float else {})
        named = with_first_frame(conditions or {}, first_frame)
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        return np.stack([clip for clip, _ in self.clips(texts, seed, conditions=named, **options)])

    def starting_noise(
        self, count: int, *, seed: int = 0, frames: int | None = None, size: tuple[int, int] | None = None
    ) -> torch.Tensor:
        """What `generate` starts from for `count` prompts: `[count, channels, frames, height, width]`."""
        generators = [torch.Generator().manual_seed(derive_seed(seed, "prompt", i)) for i in range(count)]
        noise: torch.Tensor = self.task.starting_noise(self.task.bucket_for(frames, size, None), generators)
        return noise

    def clips(self, prompts: Sequence[str], seed: int, **options: Any) -> Iterator[tuple[np.ndarray, float]]:
        """Each clip and its frame rate, as soon as it is made."""
        task = self.task
        if not implements(task.generate):
            advice = "; use predict" * implements(task.predict)
            raise UserError(f"the task '{self.cfg.task.type}' does not generate clips{advice}")
        _check_options(prompts, options)
        shape = options["frames"], options["size"], options["fps"]
        bucket = task.bucket_for(*shape) or bucket_to_sample(all_buckets(self.cfg.data), *shape)
        if named := options.pop("conditions", None):
            with keeping_generators(), autocast(self.cfg.train.precision, self.device):
                seed_globally(derive_seed(seed, "conditions"), self.device)
                options["conditions"] = task.read_conditions(named, bucket)
        takes_seeds, options = self._taken(options, bucket)
        count = max(1, PIXELS_PER_BATCH // (bucket.frames * bucket.width * bucket.height))
        for start in range(0, len(prompts), count):
            batch = prompts[start : start + count]
            seeds = [derive_seed(seed, "prompt", start + index) for index in range(len(batch))]
            with torch.no_grad(), keeping_generators(), cuda_kernels(self.cfg, self.device):
                seed_globally(seeds[0], self.device)  # for a task that draws from the global generators
                with self._computing():
                    made = task.generate(self.model, batch, *[seeds] * takes_seeds, **options)
            if (clips := torch.as_tensor(made).cpu().numpy()).ndim != 5 or len(clips) != len(batch):
                found = list(clips.shape)
                raise UserError(
                    f"task: generate should give [prompts, frames, height, width, 3], not {found}"
                )
            yield from ((clip, bucket.fps) for clip in clips)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        precision, advice = self.cfg.train.precision, "Ask for less at once, or set a lower train.memory_gb"
        if self._is_unused:
            self._is_unused = False
            warn_if_emulated(precision, self.device)
        with advising_on_memory(advice), refusing_overflow(precision), autocast(precision, self.device):
            yield

    def _taken(self, options: dict[str, Any], bucket: Bucket) -> tuple[bool, dict[str, Any]]:
        """Whether the task's `generate` takes seeds, and its options. Unset ones keep its own defaults."""
        further = {p.name: p for p in list(inspect.signature(self.task.generate).parameters.values())[2:]}
        takes_seeds = any(p.kind < p.KEYWORD_ONLY and p.name not in options for p in [*further.values()][:1])
        if any(p.kind is p.VAR_KEYWORD for p in further.values()):
            return takes_seeds, options
        given = {name: value for name, value in options.items() if value is not None}
        if unknown := given.keys() - further.keys():
            raise UserError(f"{min(unknown)}: the task '{self.cfg.task.type}' has no such option")
        unset = options | {"frames": bucket.frames, "size": (bucket.width, bucket.height), "fps": bucket.fps}
        needed = {name: unset[name] for name, p in further.items() if name in unset and p.default is p.empty}
        return takes_seeds, needed | given

    def predict(
        self,
        inputs: Source | Iterable[Source],
        *,
        beams: int | None = None,
        mask: Source | np.ndarray | None = None,
    ) -> list[str]:
        """A caption for each picture or video, or the form for each line to inflect.

        An input is a file, a folder or, for inflection, a line. `mask` is for BLIP: a picture or a 2D array
        of any size, which is dark or false where the model is not to look.
        """
        sources = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        found = [item for source in sources for item in self.inputs(source)]
        outputs = []
        for item, output in zip(found, self.outputs(found, beams=beams, mask=mask), strict=True):
            if isinstance(output, Unusable):
                raise UserError(f"{item.name}: {output}")
            outputs.append(output)
        return outputs

    def inputs(self, source: Source) -> list[Input]:
        """What `source` holds for `outputs`."""
        if not implements(self.task.predict):
            advice = "; use sample" * implements(self.task.generate)
            raise UserError(f"the task '{self.cfg.task.type}' does not predict{advice}")
        if not isinstance(source, str | os.PathLike):
            raise UserError(f"inputs: each should be a path or a text, got {type(source).__name__}")
        return list(self.task.inputs(source if isinstance(source, str) else Path(source)))

    def outputs(self, inputs: Sequence[Input], **options: Any) -> Iterator[str | Unusable]:
        """Each input's output as soon as it is made, or why it has none."""
        task = self.task
        options = {name: value for name, value in options.items() if value is not None}
        if unknown := options.keys() - inspect.signature(task.predict).parameters.keys():
            raise UserError(f"{min(unknown)}: the task '{self.cfg.task.type}' has no such option")
        if options.get("beams", 1) < 1:
            raise UserError(f"beams: should be 1 or more, got {options['beams']}")
        outputs = iter(task.predict(self.model, inputs, **options))
        while True:
            with torch.no_grad(), self._computing():  # not across the `yield`
                output = next(outputs, None)
            if output is None:
                return
            yield output


def load(
    run: str | os.PathLike[str], *, weights: Weights | None = None, overrides: Overrides = ()
) -> Pipeline:
    """Open a run folder, a checkpoint or an export. By default it has the EMA weights, if any."""
    return Pipeline(open_stored(Path(run)), weights, overrides)


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a weights file, or a run's default weights, into `model`. Every tensor must fit."""
    _assign(model, read_weights(Path(path)), str(path))


def with_first_frame(conditions: Mapping[str, Any], first_frame: Any) -> dict[str, Any]:
    if first_frame is not None and "first_frame" in conditions:
        raise UserError("condition first_frame: is given twice")
    return {**conditions, **({} if first_frame is None else {"first_frame": first_frame})}


def _assign(model: nn.Module, state: dict[str, torch.Tensor], source: str) -> None:
    state = match_state(model, state, source)
    for part in model.modules():
        allocate(part)
    model.load_state_dict(state)


def _config_of(stored: Stored, overrides: Overrides) -> Config:
    """The stored config, for this machine, and for wherever the folder lies now."""
    content: dict[str, Any] = copy.deepcopy(stored.config) | {"device": "auto"}
    for name, relative in stored.info.get("pretrained", {}).items():
        frozen_section(content, name)["pretrained"] = str(stored.folder.absolute() / relative)
    copies = {
        name: str(stored.folder.absolute() / place) for name, place in stored.info.get("plugins", {}).items()
    }
    content["imports"] = [
        name if Path(name).exists() else copies.get(name, name) for name in content["imports"]
    ]
    if override({}, overrides)["imports"]:
        content["imports"] = []  # the plugins have moved, and the caller says where to
    content = override(content, overrides)
    if content["imports"]:
        log.info("Importing the run's plugins: %s", ", ".join(content["imports"]))
    return resolve_config(content)


def _check_options(prompts: Sequence[str], options: dict[str, Any]) -> None:
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise UserError("prompts: should be a text, or a list of texts that is not empty")
    for name in ("frames", "fps", "steps", "size"):
        value = options[name]
        if value is not None and not all(0 < number < math.inf for number in np.atleast_1d(value)):
            raise UserError(f"{name}: should be above 0, got {value}")
    if options["guidance"] is not None and not 0 <= options["guidance"] < math.inf:
        raise UserError(f"guidance: should be 0 or more, got {options['guidance']}")
    if not 0 <= (options.get("guidance_rescale") or 0) <= 1:
        raise UserError(f"guidance_rescale: should be from 0 to 1, got {options['guidance_rescale']}")
