"""Translates a config in VGen's dialect into ours. Keys of ours may stand beside VGen's, and win."""

import math
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.merge import Overrides, combine, merge, override, plain, read_recipe
from ..config.parse import MAX_DEPTH
from ..config.schema import Spec
from ..errors import UserError
from ..plugins import load_plugins
from . import keys as vgen
from . import video_lcm
from .components import auto_encoder_spec, data_keys, diffusion_spec, embedder_spec, model_spec, preview_spec
from .file import OURS, SECTIONS, VGenFile, at, is_only_ours
from .task_types import VIDEO_LCM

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
FSDP_CLIP_VALUE = 0.05


def is_vgen(content: Mapping[str, Any]) -> bool:
    return "TASK_TYPE" in content or "_BASE" in content


def translate(
    content: Spec, folder: Path, name: str, overrides: Overrides, repeats: list[str]
) -> tuple[Spec, list[str]]:
    """Our config for the file `name` in `folder`, and what its user should be told.

    `repeats` tells of the keys that the file has twice, and gains those of its `_BASE`.
    """
    content, layer = _with_base(content, folder, repeats), override({}, overrides)
    load_plugins(imports := list(dict.fromkeys([*content["imports"], *layer["imports"]])))
    for key in layer.keys() & SECTIONS.keys():
        if isinstance(layer[key], dict) and is_only_ours(key, layer[key].get("type")):
            content.pop(key, None)  # as anywhere, a new type drops the old one's arguments
    if isinstance(at(layer, "Diffusion.schedule_param"), dict):  # an override changes one value, not all
        default = vgen.Ddim().schedule_param.model_dump(exclude_unset=True)
        if at(content, "Diffusion.schedule_param") is None:
            content = combine(content, {"Diffusion": {"schedule_param": default}})

    ours = {key: value for key, value in content.items() if key in OURS}
    renamed = _renamed(layer.get("TASK_TYPE", content.get("TASK_TYPE")))
    ours = combine(ours, override({}, {renamed[key]: layer[key] for key in layer.keys() & renamed.keys()}))
    late = {key: value for key, value in layer.items() if key in OURS}
    theirs = {key: value for key, value in combine(content, layer).items() if key not in OURS}
    file = VGenFile(theirs, merge(ours, late))
    config = merge(merge(_config(file, name), ours), late) | {"imports": imports}
    return config, [*(f"{repeat}, and the last value counts" for repeat in repeats), *_notices(file, config)]


def in_vgen_names(message: str) -> str:
    """A message about the translated config, with the names that its keys have in the file."""
    names = {ours: theirs for theirs, ours in RENAMED.items()}
    names |= {f"data.{key}": key for key in ("frame_lens", "sample_fps", "batch_sizes")}
    return re.sub(r"\b[a-z]+\.[a-z_]+\b", lambda match: names.get(match[0], match[0]), message)


def _renamed(task_type: Any) -> dict[str, str]:
    idle = video_lcm.IDLE_KEYS if task_type == VIDEO_LCM else ()
    return {theirs: ours for theirs, ours in RENAMED.items() if theirs not in idle}


def _with_base(content: Spec, folder: Path, repeats: list[str], depth: int = 0) -> Spec:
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
    base = _with_base(read_recipe(path, repeats=repeats), path.parent, repeats, depth + 1)
    merged: Spec = combine(base, content)
    return merged | {"imports": [*base["imports"], *content["imports"]]}


def _config(file: VGenFile, name: str) -> Spec:
    keys = file.keys
    model, recomputes = model_spec(file)
    slots = range(math.lcm(len(keys.frame_lens), len(keys.sample_fps)))  # the two lists cycle apart
    frame_lens = [keys.frame_lens[slot % len(keys.frame_lens)] for slot in slots]
    sharded = at(file.ours, "parallel.strategy", "fsdp" if keys.use_fsdp else "ddp") != "ddp"
    config = {
        "run_dir": posixpath.join(keys.log_dir, name),
        "data": {
            "frame_lens": frame_lens,
            "sample_fps": [keys.sample_fps[slot % len(keys.sample_fps)] for slot in slots],
            "batch_sizes": vgen.BATCH_SIZES | keys.batch_sizes,
            "val_fraction": 0,
            **data_keys(file, at(file.ours, "data.frame_lens", frame_lens)),
        },
        "model": model,
        "auto_encoder": auto_encoder_spec(file),
        "embedder": embedder_spec(file),
        **_of_task(file),
        "pretrain": None if keys.Pretrain is None else file.component("Pretrain", vgen.PRETRAIN),
        "preview": preview_spec(file),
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
    values = {ours: dict(keys)[theirs] for theirs, ours in _renamed(keys.TASK_TYPE).items()}
    return override(plain(config), {key: value for key, value in values.items() if value is not None})


def _of_task(file: VGenFile) -> Spec:
    if isinstance(file.keys, vgen.LcmKeys):
        return video_lcm.sections(file, file.keys)
    return {"task": {"type": "diffusion"}, "diffusion": diffusion_spec(file)}


def _notices(file: VGenFile, config: Spec) -> list[str]:
    notices = [f"These keys have no effect in this run: {', '.join(file.idle)}"] if file.idle else []
    if isinstance(file.keys, vgen.LcmKeys):
        notices += video_lcm.notices(file.keys, config)
    elif "p_zero" not in file.given and at(config, "task.p_zero") == file.keys.p_zero:
        notices.append("p_zero is not set, so VGen's default drops 90% of the captions; 0.1 is usual")
    return notices
