"""Translates a config in VGen's dialect into ours. Keys of ours may stand beside VGen's, and win."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from ..arguments import describe, named_parameters, takes_any_name
from ..errors import UserError, suggest
from ..plugins import load_plugins
from ..registry import AUTO_ENCODER, DATASETS, DIFFUSION, EMBEDDER, MODEL, PRETRAIN, TASK, VISUAL, Registry
from . import vgen_keys as vgen
from .merge import Overrides, combine, merge, override, plain, read_recipe
from .parse import MAX_DEPTH
from .schema import Recipe, Section, Spec
from .specs import SELECTORS, is_built_in

S = TypeVar("S", bound=Section)

#: The keys whose values carry over as they are.
RENAMED = {
    "seed": "seed",
    "resolution": "data.resolution",
    "num_workers": "data.num_workers",
    "prefetch_factor": "data.prefetch_factor",
    "lr": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "warmup_steps": "schedule.warmup_steps",
    "num_steps": "train.steps",
    "p_zero": "task.p_zero",
    "negative_prompt": "task.negative_prompt",
    "guide_scale": "task.guide_scale",
    "viz_interval": "preview.every",
    "save_ckp_interval": "checkpoint.every",
    "log_interval": "log.every",
}
#: Each section's registry, and the types that VGen has there. The first is the default.
SECTIONS: dict[str, tuple[Registry, tuple[str, ...]]] = {
    "vid_dataset": (DATASETS, ("VideoDataset",)),
    "img_dataset": (DATASETS, ("ImageDataset",)),
    "embedder": (EMBEDDER, ("FrozenOpenCLIPEmbedder", "FrozenOpenCLIPTextVisualEmbedder")),
    "auto_encoder": (AUTO_ENCODER, ("AutoencoderKL",)),
    "UNet": (MODEL, ("UNetSD_T2VBase", "UNet3D")),
    "Diffusion": (DIFFUSION, ("DiffusionDDIM",)),
    "Pretrain": (PRETRAIN, ("pretrain_specific_strategies", "load_matching")),
    "visual_train": (VISUAL, ("VisualTrainTextImageToVideo",)),
}
OURS = frozenset(Recipe.model_fields.keys() - vgen.Keys.model_fields.keys())
TASK_TYPE = "train_t2v_entrance"
FSDP_CLIP_VALUE = 0.05


def is_vgen(content: Mapping[str, Any]) -> bool:
    return "TASK_TYPE" in content or "_BASE" in content


def translate(content: Spec, folder: Path, name: str, overrides: Overrides) -> tuple[Spec, list[str]]:
    """Our config for the file `name` in `folder`, and what its user should be told."""
    content, layer = _with_base(content, folder), override({}, overrides)
    load_plugins(imports := list(dict.fromkeys([*content["imports"], *layer["imports"]])))
    for key in layer.keys() & SECTIONS.keys():
        if isinstance(layer[key], dict) and _is_only_ours(key, layer[key].get("type")):
            content.pop(key, None)  # as anywhere, a new type drops the old one's arguments
    if isinstance(_at(layer, "Diffusion.schedule_param"), dict):  # an override changes one value, not all
        default = vgen.Ddim().schedule_param.model_dump(exclude_unset=True)
        if _at(content, "Diffusion.schedule_param") is None:
            content = combine(content, {"Diffusion": {"schedule_param": default}})

    ours = {key: value for key, value in content.items() if key in OURS}
    ours = combine(ours, override({}, {RENAMED[key]: layer[key] for key in layer.keys() & RENAMED.keys()}))
    late = {key: value for key, value in layer.items() if key in OURS}
    theirs = {key: value for key, value in combine(content, layer).items() if key not in OURS}
    translation = _Translation(theirs, merge(ours, late))
    config = merge(merge(translation.config(name), ours), late) | {"imports": imports}
    return config, translation.notices(config)


def in_vgen_names(message: str) -> str:
    """A message about the translated config, with the names that its keys have in the file."""
    names = {ours: theirs for theirs, ours in RENAMED.items()}
    names |= {f"data.{key}": key for key in ("frame_lens", "sample_fps", "batch_sizes")}
    return re.sub(r"\b[a-z]+\.[a-z_]+\b", lambda match: names.get(match[0], match[0]), message)


def _with_base(content: Spec, folder: Path, depth: int = 0) -> Spec:
    """`content` over its `_BASE`, merged at every level. A name like `./base.yaml` starts at `folder`."""
    if (name := content.pop("_BASE", None)) is None:
        return content
    if not isinstance(name, str) or "\0" in name:
        raise UserError(f"_BASE: should be a file name, got {name!r}")
    path = Path(name) if not name.startswith(".") and Path(name).is_file() else folder / name
    if not path.is_file():
        raise UserError(f"_BASE: no such file: {path}")
    if depth >= MAX_DEPTH:
        raise UserError(f"_BASE: {path.name} goes in a circle")
    base = _with_base(read_recipe(path), path.parent, depth + 1)
    merged: Spec = combine(base, content)
    return merged | {"imports": [*base["imports"], *content["imports"]]}


class _Translation:
    """`given` has the keys in VGen's names, and `ours` the others, which decide some of their meaning."""

    def __init__(self, given: Spec, ours: Spec) -> None:
        self.given, self.ours = given, ours
        if (kind := given.get("TASK_TYPE")) not in (None, TASK_TYPE):
            raise UserError(f"TASK_TYPE: only {TASK_TYPE} can be translated, got {kind!r}")
        for key in ("resolution", "vit_resolution"):  # the top level decides, if it has them
            sizes = (_at(given, f"{section}.{key}") for section in ("vid_dataset", "img_dataset"))
            given = ({key: size} if (size := next(filter(None, sizes), None)) else {}) | given
        self.keys = _checked(vgen.Keys, given, "", beside=[*OURS, "_BASE"])
        self._idle: list[str] = []
        self._ignore("ENABLE", "DATASET", "use_zero_infer")
        if not self.keys.use_ema:
            self._ignore("ema_decay")
        if _at(given, "Pretrain.fix_weight") and self._is_stock("Pretrain"):
            self._ignore("Pretrain.grad_scale")

    def config(self, name: str) -> Spec:
        keys = self.keys
        model, recomputes = self._model()
        slots = range(math.lcm(len(keys.frame_lens), len(keys.sample_fps)))  # the two lists cycle apart
        frame_lens = [keys.frame_lens[slot % len(keys.frame_lens)] for slot in slots]
        sharded = _at(self.ours, "parallel.strategy", "fsdp" if keys.use_fsdp else "ddp") != "ddp"
        config = {
            "run_dir": str(Path(keys.log_dir) / name),
            "data": {
                "frame_lens": frame_lens,
                "sample_fps": [keys.sample_fps[slot % len(keys.sample_fps)] for slot in slots],
                "batch_sizes": vgen.BATCH_SIZES | keys.batch_sizes,
                "val_fraction": 0,
                **self._data(_at(self.ours, "data.frame_lens", frame_lens)),
            },
            "model": model,
            "auto_encoder": self._auto_encoder(),
            "embedder": self._embedder(),
            "diffusion": self._diffusion(),
            "pretrain": None if keys.Pretrain is None else self._component("Pretrain", vgen.PRETRAIN),
            "preview": self._preview(),
            "task": {"type": "diffusion"},
            "optimizer": {"type": "AdamW"},
            "schedule": {"type": keys.decay_mode if keys.decay_mode in ("cosine", "linear") else "constant"},
            "ema": {"decay": keys.ema_decay if keys.use_ema else None},
            "train": {
                "precision": "fp16" if keys.use_fp16 else "fp32",
                "clip_value": FSDP_CLIP_VALUE if sharded else None,
                "activation_checkpointing": recomputes,
            },
            "parallel": {
                "strategy": "fsdp" if keys.use_fsdp else "ddp",
                "nproc": 1 if keys.debug else "auto",
            },
        }
        values = {ours: getattr(keys, theirs) for theirs, ours in RENAMED.items()}
        return override(plain(config), {key: value for key, value in values.items() if value is not None})

    def notices(self, config: Spec) -> list[str]:
        notices = [f"These keys have no effect in this run: {', '.join(self._idle)}"] if self._idle else []
        if "p_zero" not in self.given and _at(config, "task.p_zero") == self.keys.p_zero:
            notices.append("p_zero is not set, so VGen's default drops 90% of the captions; 0.1 is usual")
        return notices

    def _ignore(self, *paths: str) -> None:
        """Note those of these keys that the user gave."""
        self._idle += [path for path in paths if _at(self.given, path, ...) is not ...]

    def _is_stock(self, key: str) -> bool:
        """Whether the section has a type that VGen ships, and that no plugin stands in for."""
        registry, stock = SECTIONS[key]
        name = _at(self.given, f"{key}.type", stock[0])
        if not isinstance(name, str) or (name not in stock and name not in registry):
            advice = suggest(name, {*stock, *registry.names()})
            raise UserError(f"{key}.type: unknown type '{name}'. {advice} A plugin's file goes in 'imports'")
        return name in stock and (name not in registry or is_built_in(registry.target({"type": name})))

    def _component(self, key: str, defaults: Spec, translated: Iterable[str] = ()) -> Spec:
        """The section over those `defaults` that its type takes, and without its `translated` keys."""
        (registry, stock), is_stock = SECTIONS[key], self._is_stock(key)
        given = {"type": stock[0]} | {k: v for k, v in getattr(self.keys, key).items() if k not in translated}
        target = registry.target(given)
        if not is_stock and not takes_any_name(target):
            taken = () if is_built_in(target) else named_parameters(target)
            defaults = {name: value for name, value in defaults.items() if name in taken}
        spec = {"type": given["type"]} | defaults | given
        if registry is not DATASETS:  # their arguments are complete only once the buckets are known
            selector = SELECTORS[registry.key]
            registry.check(selector.spec(spec), key, selector.offered, [*translated, *selector.reserved])
        return spec

    def _model(self) -> tuple[Spec, bool]:
        """The model's spec, and whether the engine recomputes its activations."""
        wanted = self.keys.UNet.get("use_checkpoint", self.keys.use_checkpoint)
        if not isinstance(wanted, bool):
            raise UserError(f"UNet.use_checkpoint: should be true or false, got {wanted!r}")
        if not self._is_stock("UNet"):  # a VGen model does its own recomputing
            spec = self._component("UNet", vgen.UNET | {"use_checkpoint": wanted})
            return spec, wanted and _is_only_ours("UNet", spec["type"])
        self._ignore(*(f"UNet.{key}" for key in vgen.IDLE_UNET_KEYS))
        widths = SELECTORS["model"].offered  # these follow from the encoders
        defaults = {key: value for key, value in vgen.UNET.items() if key not in widths}
        return self._component("UNet", defaults, ["use_checkpoint", *vgen.IDLE_UNET_KEYS]), wanted

    def _embedder(self) -> Spec:
        if not self._is_stock("embedder"):
            return self._component("embedder", vgen.EMBEDDER)
        self._ignore("embedder.vit_resolution")  # the image tower has its own size
        return self._component("embedder", vgen.EMBEDDER, ["vit_resolution"])

    def _auto_encoder(self) -> Spec | None:
        keys, section = self.keys, self.keys.auto_encoder
        if section is None or not self._is_stock("auto_encoder"):
            self._ignore("scale_factor", "chunk_size", "decoder_bs")
            defaults = vgen.AUTO_ENCODER | {"ddconfig": vgen.DdConfig().model_dump(), "embed_dim": 4}
            return None if section is None else self._component("auto_encoder", defaults)
        shape = _checked(vgen.DdConfig, section.get("ddconfig", {}), "auto_encoder.ddconfig")
        if section.get("embed_dim", shape.z_channels) != shape.z_channels:
            raise UserError(f"auto_encoder.embed_dim: should equal ddconfig.z_channels, {shape.z_channels}")
        self._ignore(*(f"auto_encoder.ddconfig.{k}" for k in ("resolution", "dropout", "video_kernel_size")))
        arguments = {
            "latent_channels": shape.z_channels,
            "block_out_channels": [shape.ch * mult for mult in shape.ch_mult],
            "layers_per_block": shape.num_res_blocks,
            "scale_factor": keys.scale_factor,
            "chunk_size": keys.chunk_size,
            "decode_chunk_size": keys.decoder_bs,
        }
        return self._component("auto_encoder", vgen.AUTO_ENCODER | arguments, ["ddconfig", "embed_dim"])

    def _diffusion(self) -> Spec:
        keys = self.keys
        if not self._is_stock("Diffusion"):
            self._ignore("use_div_loss", "opti_timesteps", "ddim_timesteps")
            return self._component("Diffusion", vgen.Ddim().model_dump(exclude={"type"}, exclude_none=True))
        ddim = _checked(vgen.Ddim, keys.Diffusion, "Diffusion")
        unused = {"init_beta", "last_beta"} if ddim.schedule == "cosine" else {"cosine_s"}
        self._ignore(*(f"Diffusion.schedule_param.{key}" for key in sorted(unused)))
        if keys.use_div_loss and ddim.mean_type != "eps":
            self._ignore("use_div_loss")
        if keys.ddim_timesteps not in (None, ddim.ddim_timesteps):
            self._ignore("Diffusion.ddim_timesteps")
        return {
            "type": "GaussianDiffusion",
            **ddim.model_dump(exclude={"type", "schedule_param", "ddim_timesteps"}),
            **ddim.schedule_param.model_dump(exclude=unused),
            "opti_timesteps": keys.opti_timesteps,
            "use_div_loss": keys.use_div_loss and ddim.mean_type == "eps",
            "sample_steps": keys.ddim_timesteps or ddim.ddim_timesteps,
        }

    def _preview(self) -> Spec:
        if not self._is_stock("visual_train"):
            self._ignore("noise_strength")
            return self._component("visual_train", {})
        visual = _checked(vgen.Visual, self.keys.visual_train, "visual_train")
        if not visual.use_offset_noise:
            self._ignore("noise_strength")
        return {
            "type": "SideBySide",
            "guide_scale": visual.guide_scale,
            "noise_offset": self.keys.noise_strength if visual.use_offset_noise else 0.0,
            "inputs": visual.partial_keys or None,
        }

    def _data(self, frame_lens: Any) -> Spec:
        """The `dataset` and `path` for the slots that the run ends up with."""
        sections = [key for key in ("vid_dataset", "img_dataset") if getattr(self.keys, key) is not None]
        lists = {k: self._lists(k) for k in sections if self._is_stock(k)}
        if len(sections) == 2 and isinstance(frame_lens, list):
            unused = "img_dataset" if 1 not in frame_lens else "vid_dataset" if set(frame_lens) == {1} else ""
            self._ignore(unused)
            sections = [key for key in sections if key != unused]
        lists = {key: section for key, section in lists.items() if key in sections}

        # Only a plugin can have a use for the reference frames.
        task = _at(self.ours, "task.type")
        reads_references = not self._is_stock("visual_train") or (
            isinstance(task, str) and task in TASK and not is_built_in(TASK.target({"type": task}))
        )
        view = self.keys.model_dump(include={"vit_resolution", "vit_mean", "vit_std"})
        dataset: Spec = {"type": "MediaDataset"}
        if reads_references:
            first = _at(self.given, "vid_dataset.get_first_frame")
            dataset = {"type": "ReferenceDataset", "frame": "first" if first else "middle", **view}
        elif len(lists) == len(sections):
            self._ignore("vit_resolution", "vit_mean", "vit_std")
        for key, section in lists.items():
            self._ignore(f"{key}.max_words")  # VGen stores it and never reads it
            if not reads_references:
                self._ignore(f"{key}.get_first_frame")
            if not reads_references or section.vit_resolution != self.keys.vit_resolution:
                self._ignore(f"{key}.vit_resolution")
            if section.resolution != self.keys.resolution:
                self._ignore(f"{key}.resolution")

        if len(lists) < len(sections):
            parts = {k: dataset if k in lists else self._component(k, {"max_words": 1000}) for k in sections}
            dataset = {"type": "VGenDataset", "reference_frames": reads_references, **view}
            dataset |= {"video": parts.get("vid_dataset"), "image": parts.get("img_dataset")}
        pairs = (pair for s in lists.values() for pair in zip(s.data_list, s.data_dir_list, strict=True))
        return {"dataset": dataset, "path": [{"path": path, "root": root} for path, root in pairs] or None}

    def _lists(self, key: str) -> vgen.Lists:
        section = _checked(vgen.Lists, getattr(self.keys, key), key)
        if len(section.data_list) != len(section.data_dir_list):
            raise UserError(
                f"{key}.data_dir_list: should have a folder for each of the {len(section.data_list)} "
                f"entries of data_list, but has {len(section.data_dir_list)}"
            )
        return section


def _is_only_ours(key: str, name: Any) -> bool:
    """Whether this is a built-in type for that section which VGen lacks."""
    registry, stock = SECTIONS[key]
    known = isinstance(name, str) and name in registry
    return known and name not in stock and is_built_in(registry.target({"type": name}))


def _at(content: Any, path: str, default: Any = None) -> Any:
    for part in path.split("."):
        if not isinstance(content, dict) or part not in content:
            return default
        content = content[part]
    return content


def _checked(schema: type[S], content: Any, path: str, beside: Iterable[str] = ()) -> S:
    """`content` as that section, or an error under VGen's names. A misspelt key comes first."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first, section, names = problems[0], schema, [path] if path else []
    for part in map(str, first["loc"]):
        names.append(part)
        if part not in section.model_fields:
            valid = [*section.model_fields, *beside]
            raise UserError(f"{'.'.join(names)}: unknown key. {suggest(part, valid)}")
        inner = section.model_fields[part].annotation
        if get_args(inner) or not (isinstance(inner, type) and issubclass(inner, Section)):
            break
        section = inner  # type: ignore[assignment]
    if first["type"] == "missing" and isinstance(first["input"], dict):
        raise UserError(f"{'.'.join(names)}: is missing")
    depth = len(names) - bool(path)
    alike = [problem for problem in problems if problem["loc"][:depth] == first["loc"][:depth]]
    raise UserError(f"{'.'.join(names)}: {describe(alike, first['input'])}")
