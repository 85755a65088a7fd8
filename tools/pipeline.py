"""A trained model with its encoders, ready to sample or to predict."""

import inspect
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..engine.checkpoint.locate import open_stored, read_weights
from ..engine.checkpoint.stored import MODEL, Stored, Weights
from ..engine.memory.budget import Budget
from ..engine.memory.estimate import Load
from ..engine.memory.frozen import narrow
from ..engine.memory.sampling import Sampling
from ..engine.memory.savings import Savings
from ..engine.memory.sketch import total_bytes
from ..engine.precision import autocast, cuda_kernels, refusing_overflow, warn_if_emulated
from ..engine.profiling.out_of_memory import advising_on_memory
from ..engine.setup.initialise import initialise, materialise, supplied_state, supply
from ..engine.setup.lora import add_adapters, merged_state
from ..engine.setup.placing import place
from ..engine.setup.starting_weights import supply_stored
from ..engine.setup.twins import fill_twin
from ..utils.config import Overrides
from ..utils.config.schema import Train
from ..utils.errors import Unusable, UserError
from ..utils.interfaces.base import implements
from ..utils.interfaces.data import Bucket, all_buckets, bucket_to_sample
from ..utils.interfaces.training import Input
from ..utils.seeding import derive_seed, keeping_generators, seed_globally
from .opened import Opened
from .predictor import Predictor, Source
from .published import PublishedPredictor, find_published

log = logging.getLogger(__name__)

PIXELS_PER_BATCH = 2**20  # small clips are sampled many at a time, and large ones alone

Shape = tuple[int | None, tuple[int, int] | None, float | None]  # frames, size and rate, where given


class Pipeline(Opened, Predictor):
    """What `load` returns. `model` is the trained module, and `cfg` the config that it was built from."""

    def __init__(
        self,
        stored: Stored,
        weights: Weights | None,
        overrides: Overrides,
        shape: Shape = (None, None, None),
        with_twins: bool = False,
    ) -> None:
        """The memory settings are chosen for clips of `shape`."""
        super().__init__(stored, weights, overrides, with_twins)
        process, trained = self.cfg.diffusion or {}, stored.config.get("diffusion") or {}
        if process.get("sample_shift") and process["shift"] != trained.get("shift"):
            log.warning("diffusion.shift has no effect, since this run samples with diffusion.sample_shift")
        train = Train.model_construct(**self.cfg.train)
        budget, adapters = Budget.of(train.memory_gb, self.device), total_bytes(self.adapters.values())
        self._memory = Sampling(self.parts, train, budget, self.base_dtype, adapters)
        plan = self._memory.plan(Load(self._bucket_for(shape)))
        plan.require_fit("Sampling", "Ask for a smaller size or fewer frames, or raise train.memory_gb")
        if chosen := plan.savings():
            log.info("Saving memory with %s", chosen)
        self._train, self._is_unused = plan.train, True
        with keeping_generators():
            self._place(plan.train)

    def _place(self, train: Train) -> None:
        savings, kind, seed = Savings(train, self.device), train.frozen_dtype, self.cfg.seed
        twins = {name: network for name, network in self.parts.networks.items() if network.shares_base}
        for name, network in self.networks.items():
            initialise(network, seed)
            if name in twins:
                fill_twin(network, self.model, self.cfg.lora, twins[name].is_trained)
                supply_stored(network, self.stored.trained_weights(self._kind, name), str(self.stored.folder))
            elif name == MODEL and self.adapters and kind in ("fp32", train.precision) and not twins:
                supply(network, merged_state(supplied_state(network), self.adapters, self.cfg.lora.alpha))
            elif name == MODEL and self.adapters:  # merged, they would be rounded away with the base
                add_adapters(network, self.cfg.lora, seed)
                supply(network, self.adapters)
            narrow(network, "fp32" if name in twins else kind, self.device)
            savings.offload(network)
            place(network, self.device, seed, {})
            savings.wrap_for_inference(network.eval().requires_grad_(False))
        self.frozen.place(train, self.device)
        if train.offload_encoders:
            self.frozen.drop("embedder")

    def _bucket_for(self, shape: Shape) -> Bucket:
        return self.task.bucket_for(*shape) or bucket_to_sample(all_buckets(self.cfg.data), *shape)

    def _require_room(self, bucket: Bucket) -> None:
        if (plan := self._memory.plan(Load(bucket), self._train)).excess > 1:
            other = self._memory.plan(Load(bucket))
            advice = "Ask for less" + f", or load it with {other.savings()}" * (other.excess <= 1)
            plan.require_fit(f"A clip of {bucket}", advice)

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
        check_options(prompts, options)
        self._require_room(bucket := self._bucket_for((options["frames"], options["size"], options["fps"])))
        if named := options.pop("conditions", None):
            with keeping_generators(), autocast(self.cfg.train.precision, self.device):
                seed_globally(derive_seed(seed, "conditions"), self.device)
                options["conditions"] = task.read_conditions(named, bucket)
        takes_seeds, options = self._taken(options, bucket)
        count = max(1, min(len(prompts), PIXELS_PER_BATCH // Load(bucket).pixels))
        while count > 1 and self._memory.plan(Load(bucket, count), self._train).excess > 1:
            count //= 2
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

    def _inputs(self, source: str | Path) -> list[Input]:
        if not implements(self.task.predict):
            advice = "; use sample" * implements(self.task.generate)
            raise UserError(f"the task '{self.cfg.task.type}' does not predict{advice}")
        return list(self.task.inputs(source))

    def _outputs(self, inputs: Sequence[Input], options: dict[str, Any]) -> Iterator[str | Unusable]:
        task = self.task
        if unknown := options.keys() - inspect.signature(task.predict).parameters.keys():
            raise UserError(f"{min(unknown)}: the task '{self.cfg.task.type}' has no such option")
        outputs = iter(task.predict(self.model, inputs, **options))
        while True:
            with torch.no_grad(), self._computing():  # not across the `yield`
                output = next(outputs, None)
            if output is None:
                return
            yield output


def load(
    run: str | os.PathLike[str], *, weights: Weights | None = None, overrides: Overrides = ()
) -> Pipeline | Any:
    """Open a run folder, a checkpoint or an export. By default it has the EMA weights, if any.

    The hub name or the folder of a published video-language model gives an object that can only `predict`.
    """
    if published := find_published(run):
        return PublishedPredictor(published, weights, overrides)
    return Pipeline(open_stored(run), weights, overrides)


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a weights file, or a run's default weights, into `model`. Every tensor must fit."""
    supply_stored(model, read_weights(path), str(path))
    with keeping_generators():
        materialise(model, "", 0)


def with_first_frame(conditions: Mapping[str, Any], first_frame: Any) -> dict[str, Any]:
    if first_frame is not None and "first_frame" in conditions:
        raise UserError("condition first_frame: is given twice")
    return {**conditions, **({} if first_frame is None else {"first_frame": first_frame})}


def check_options(prompts: Sequence[str], options: dict[str, Any]) -> None:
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
