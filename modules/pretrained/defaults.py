"""A recipe's defaults, from the files of the pipeline that it names."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.errors import UserError
from ...utils.registry import Registry
from ..diffusion.flow import TIME_SCALE
from ..diffusion.multistep import SCHEDULERS
from ..diffusion.schedulers import TrainedSchedule
from .hub import Published, optional_json, pipeline_index

KEY = "model.pretrained"
LORA_RANK = 32
COMMON_PARTS = ("scheduler", "text_encoder", "tokenizer", "vae")
SHORTER = [1, 9, *range(17, 258, 16)]  # for photos and short clips; each family takes these lengths
#: The options of diffusers' schedulers that `FlowMatching` lacks, each at the value where it has no effect.
PLAIN_SCHEDULER = {
    **dict.fromkeys(("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False),
    **dict.fromkeys(("stochastic_sampling", "invert_sigmas", "thresholding"), False),
    "num_train_timesteps": TIME_SCALE,
    "time_shift_type": "exponential",
    "final_sigmas_type": "zero",
    "algorithm_type": "dpmsolver++",
    "predict_x0": True,
    "lower_order_final": True,
}

#: Under the name of a diffusers pipeline's class, a function from a `Pipeline` to a recipe.
FAMILY = Registry("FAMILY", KEY)


@dataclass(frozen=True)
class Pipeline:
    """A diffusers pipeline, of which only configs are read, and the user's recipe for it."""

    name: str
    index: Mapping[str, Any]
    recipe: Mapping[str, Any]
    earlier: Mapping[str, Any]  # the config in the run's folder, if it has begun
    notify: Callable[[str], object]

    @property
    def kind(self) -> str:
        return str(self.index.get("_class_name"))

    @property
    def parts(self) -> set[str]:
        return {name for name, value in self.index.items() if isinstance(value, list) and any(value)}

    def config(self, part: str, file: str = "config.json") -> dict[str, Any]:
        if (found := optional_json(Published(KEY, self.name, "", {}), part, file)) is None:
            raise UserError(f"{KEY}: {self.name} lacks {part}/{file}")
        return found

    def require_known(self, further: Collection[str] = (), denoiser: str = "transformer") -> None:
        """Refuse a pipeline with any part but the common ones and these."""
        if unknown := self.parts - {*COMMON_PARTS, denoiser, *further}:
            raise UserError(f"{KEY}: {self.name} has a {min(unknown)}, which fine-tuning would leave out")
        if lacking := {*COMMON_PARTS, denoiser} - self.parts:
            raise UserError(f"{KEY}: {self.name} has no {min(lacking)}")

    def given(self, section: str, key: str) -> Any:
        """What the recipe says, which has not been validated yet."""
        return found.get(key) if isinstance(found := self.recipe.get(section), dict) else None

    def components(self, model: str, auto_encoder: str, embedder: str, **of_embedder: Any) -> dict[str, Any]:
        """The specs. Text encoders overflow in fp16. A run keeps their type under another precision."""
        dtype = "bf16" if self.given("train", "precision") in ("bf16", "fp16") else "fp32"
        of_embedder["dtype"] = (self.earlier.get("embedder") or {}).get("dtype", dtype)
        return {
            "model": {"type": model, "pretrained": self.name},
            "auto_encoder": {"type": auto_encoder, "pretrained": self.name},
            "embedder": {"type": embedder, "pretrained": self.name, **of_embedder},
        }

    def unet_components(self, model: str) -> dict[str, Any]:
        """The specs of a pipeline that is built as Stable Diffusion's is."""
        self.require_known(("safety_checker", "feature_extractor"), denoiser="unet")
        width = self.config("unet").get("cross_attention_dim")
        return self.components(model, "AutoencoderKL", "CLIPEmbedder", dim=width)

    def clips(self, size: tuple[int, int], side: int, frames: int, fps: float) -> dict[str, Any]:
        """The `data` section. Unless the recipe has a size, upright and square footage get theirs too."""
        lengths = self.given("data", "frame_lens")
        slots = len(lengths) if isinstance(lengths, list) else 1
        data = {"resolution": list(size), "frame_lens": [frames], "sample_fps": [fps] * slots}
        dataset = self.given("data", "dataset")
        if not isinstance(dataset, dict) or dataset.get("type", "MediaDataset") == "MediaDataset":
            data["shorter_frame_lens"] = SHORTER
        has_size = self.given("data", "resolution") is not None
        return data | ({} if has_size else {"aspect_buckets": [[size[1], size[0]], [side, side]]})

    def gaussian(self) -> dict[str, Any]:
        """The `diffusion` section with the pipeline's noise schedule and target."""
        config = self.config("scheduler", "scheduler_config.json")
        if "beta_schedule" not in config:
            raise UserError(f"{KEY}: the {config.get('_class_name')} of {self.name} has no beta_schedule")
        return {"type": "GaussianDiffusion"} | TrainedSchedule(self.name, config).arguments()

    def flow(self, even_steps: bool = False) -> dict[str, Any]:
        """The `diffusion` section that samples as the pipeline does."""
        config = self.config("scheduler", "scheduler_config.json")
        kind, samplers = config.get("_class_name"), {theirs: ours for ours, theirs in SCHEDULERS.items()}
        shift = config.get("flow_shift" if kind in samplers else "shift", 1)  # a config may have both
        flow: dict[str, Any] = {"type": "FlowMatching", "shift": shift, "even_steps": even_steps}
        lost = [
            f"{key}={config[key]}"
            for key, plain in PLAIN_SCHEDULER.items()
            if config.get(key, plain) != plain
        ]
        if kind in samplers and config.get("use_flow_sigmas"):
            flow["sampler"] = {"type": samplers[kind], "order": config.get("solver_order", 2)}
            lost += ["solver_type"] * (config.get("solver_type") in ("bh1", "heun"))
            lost += filter(config.get, ("shift_terminal", "use_dynamic_shifting", "disable_corrector"))
        elif kind != "FlowMatchEulerDiscreteScheduler":
            lost, flow["shift"] = [str(kind)], config.get("flow_shift", shift)
        else:
            flow["last_sigma"] = config.get("shift_terminal") or None
        if "last_sigma" in flow and config.get("use_dynamic_shifting"):
            ends = {"base": (256, 0.5), "max": (4096, 1.15)}  # diffusers' defaults
            flow["shift"] = [
                [config.get(f"{end}_image_seq_len", positions), math.exp(config.get(f"{end}_shift", shift))]
                for end, (positions, shift) in ends.items()
            ]
        if lost:
            self.notify(f"Samples are made without the {', '.join(lost)} of {self.name}'s scheduler")
        return flow


def pipeline_defaults(
    recipe: Mapping[str, Any], earlier: Mapping[str, Any], notify: Callable[[str], object]
) -> dict[str, Any]:
    if not (isinstance(name := recipe["model"].get("pretrained"), str) and name.strip()):
        raise UserError(f"{KEY}: give the folder or the hub name of a diffusers pipeline to fine-tune")
    path = Path(name).expanduser()
    if path.is_file():
        raise UserError(f"{KEY}: {name} is one file. Give it as model.file, and its pipeline as {KEY}")
    if not (index := pipeline_index(KEY, name := str(path) if path.is_dir() else name)):
        raise UserError(f"{KEY}: {name} has no model_index.json; give a pipeline in diffusers' format")
    pipeline = Pipeline(name, index, recipe, earlier, notify)
    if pipeline.kind not in FAMILY:
        supported = ", ".join(FAMILY.names())
        raise UserError(f"{KEY}: {name} is a {pipeline.kind}, and the supported pipelines are {supported}")
    defaults: dict[str, Any] = FAMILY.build({"type": pipeline.kind}, pipeline=pipeline)
    if "lora" not in recipe:
        del defaults["lora"]
    else:  # an adapter file that the run continues comes before these defaults
        unset = [key for key in ("rank", "alpha", "targets") if pipeline.given("lora", key) is None]
        defaults["lora"] |= {"rank": LORA_RANK, "inherited": unset}
    return defaults
