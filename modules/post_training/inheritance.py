"""What a new run takes from the run that `init_from` names. Its config keeps that, as `inherited`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...utils.arguments import named_parameters
from ...utils.config.source import SOURCE
from ...utils.errors import UserError
from ...utils.plugins import load_plugins
from ...utils.registry import DATASETS, MODEL, TASK
from ...utils.storage.urls import is_url
from ..tasks.diffusion import DiffusionTask

#: Those of `task` that say how a model was trained and is sampled.
TASK_KEYS = (
    *("negative_prompt", "guide_scale", "guidance_rescale"),
    *("p_zero", "p_drop_all", "p_keep_all", "p_first_frame"),
)
COMPONENTS = ("model", "auto_encoder", "embedder", "diffusion", "conditions")
ADAPTER_KEYS = ("rank", "alpha", "targets")
ADAM_SCALED = ("Adam", "Muon")  # how the names of the optimizers start whose rates are on Adam's scale
PATHS = ("path", "val_path", "test_path")


def section(recipe: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Of a recipe that has not been validated yet."""
    return found if isinstance(found := recipe.get(key), dict) else {}


def inherited_recipe(place: str, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """A run that has begun keeps what it began with, whatever has become of its source."""
    place = place.rstrip("/") if is_url(place) else os.path.normpath(Path(place).expanduser().absolute())
    if not (kept := section(earlier, "inherited")):
        return _read(place)
    before = kept["from"]
    is_moved = is_url(before) != is_url(place) or not (is_url(before) or Path(before).exists())
    if not (is_moved or Path(before).resolve() == Path(place).resolve()):
        raise UserError(
            f"init_from: {earlier['run_dir']} holds a run that started from {before}. "
            f"To start from {place}, choose another run_dir"
        )
    load_plugins(kept["imports"])
    return kept


def _read(place: str) -> dict[str, Any]:
    config, network_config = SOURCE.build({"type": "stored"}, place=place)
    load_plugins(config["imports"])
    task, model = TASK.target(config["task"]), config["model"]
    if not (isinstance(task, type) and issubclass(task, DiffusionTask)):
        raise UserError(
            f"init_from: {place} is a run of the task '{config['task']['type']}', not of diffusion"
        )
    found = {"from": place, "imports": config["imports"]} | {key: config[key] for key in COMPONENTS}
    if (
        model.get("pretrained")
        and network_config
        and "network_config" in named_parameters(MODEL.target(model))
    ):
        found["model"] = model | {"network_config": network_config}  # so the pipeline is not needed
    if auto_encoder := config["auto_encoder"]:
        found["auto_encoder"] = {k: v for k, v in auto_encoder.items() if not k.startswith("fit_")}
    data, lora, optimizer = config["data"], config["lora"], config["optimizer"]
    if data["dataset"]["type"] == "PromptDataset":  # which has no clips, and which few tasks can use
        without = {key: value for key, value in data.items() if key not in ("dataset", *PATHS)}
        data = section(config, "inherited").get("data", without)
    return found | {
        "task": {key: config["task"][key] for key in TASK_KEYS if key in config["task"]},
        "data": data,
        "precision": config["train"]["precision"],
        "lora": lora and {k: v for k, v in lora.items() if k in (*ADAPTER_KEYS, "snapshots")},
        "lr": optimizer.get("lr") if optimizer["type"].startswith(ADAM_SCALED) else None,
    }


def run_defaults(source: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that `inherited_recipe` gives to this recipe."""
    defaults = {key: source[key] for key in COMPONENTS} | {
        "task": source["task"] | ({} if "type" in section(recipe, "task") else {"type": "diffusion"}),
        "data": _data(source["data"], section(recipe, "data")),
        "train": {"precision": source["precision"]},
    }
    if source["lora"]:
        unset = [key for key in ADAPTER_KEYS if section(recipe, "lora").get(key) is None]
        defaults["lora"] = source["lora"] | {"inherited": unset}
    return defaults


def _data(source: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The source's `data`, without what would contradict the recipe's."""
    data = dict(source)
    if given.get("path") is not None:
        data = {key: value for key, value in data.items() if key not in PATHS}
        if "dataset" in data:
            data["dataset"] = {key: v for key, v in data["dataset"].items() if key != "sample_set"}
    if "resolution" in given:
        data["aspect_buckets"] = []
    if "dataset" in data and "type" in (own := section(given, "dataset")):
        taken = named_parameters(DATASETS.target(own)) if own["type"] != data["dataset"]["type"] else None
        if taken is not None:
            data["dataset"] = {k: v for k, v in data["dataset"].items() if k in taken} | {"type": own["type"]}
    lengths = given.get("frame_lens")
    if isinstance(lengths, list) and all(type(frames) is int for frames in lengths):
        # Each slot is like the source's of the nearest length.
        slots = list(zip(data["frame_lens"], data["sample_fps"], strict=True))
        nearest = {n: min(slots, key=lambda slot, n=n: abs(slot[0] - n)) for n in lengths}  # type: ignore[misc]
        data["sample_fps"] = [nearest[frames][1] for frames in lengths]
        if isinstance(sizes := data["batch_sizes"], dict):
            data["batch_sizes"] = {str(n): sizes[str(frames)] for n, (frames, _) in nearest.items()}
    return data
