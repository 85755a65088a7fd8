"""`model.type: auto`: what a recipe leaves open comes from the pipeline or the run that it starts from."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...utils.arguments import named_parameters
from ...utils.config.merge import RECIPES, merge, read_recipe
from ...utils.errors import UserError
from ...utils.plugins import load_plugins
from ...utils.registry import DEFAULTS, DIFFUSION, TASK
from ..diffusion.gaussian import DEFAULT_SAMPLE_STEPS
from ..pretrained.defaults import pipeline_defaults
from ..tasks.diffusion import DiffusionTask
from .base import PostTraining
from .inheritance import TASK_KEYS, inherited_recipe, run_defaults, section

LORA_RATE, FULL_RATE = 1e-4, 1e-5  # the usual ones for a published model, under Adam
SAMPLER_KEYS = {"eta": "ddim", "var_type": "ddpm"}  # keys of `diffusion` that stand for a sampler's own
SPACING_KEYS = ("sample_shift", "even_steps", "last_sigma", "clamp")


@DEFAULTS.register_function()
def auto(recipe: Any, earlier: Any, notify: Any) -> dict[str, Any]:
    """The whole recipe. `earlier` is the config of the run that it resumes, or is empty."""
    model, start = {k: v for k, v in recipe["model"].items() if k != "type"}, recipe.get("init_from")
    recipe = recipe | {"model": model}
    if start is not None and not model.get("pretrained"):
        if type(start) not in (str, int) or not str(start).strip() or "\0" in str(start):
            raise UserError(f"init_from: should be a path or a URL, got {start!r}")
        if not Path(str(start), "model_index.json").expanduser().is_file():
            source = inherited_recipe(str(start), earlier)
            if _as_spec(source["diffusion"].get("sampler"))["type"] == "consistency":
                notify(
                    f"init_from: {start} is distilled, and the losses take it for a plain denoiser, which "
                    "may undo that. Start from its teacher, and distil last"
                )
            return _from_run(recipe, source)
        recipe |= {"model": model | {"pretrained": str(start)}, "init_from": None}
    return _from_pipeline(recipe, earlier, notify)


def _from_run(recipe: dict[str, Any], source: dict[str, Any]) -> dict[str, Any]:
    recipe = recipe | {"imports": list(dict.fromkeys([*source["imports"], *recipe["imports"]]))}
    defaults = run_defaults(source, recipe) | {"inherited": source}
    # Adapters take about ten times the rate of whole weights.
    rate, had_lora = source["lr"], source["lora"] is not None
    with_lora = rate if rate and had_lora else max(rate or 0, LORA_RATE)
    without = rate / 10 if rate and had_lora else rate or FULL_RATE
    return _whole(defaults, recipe, with_lora, without)


def _from_pipeline(
    recipe: dict[str, Any], earlier: Mapping[str, Any], notify: Callable[[str], object]
) -> dict[str, Any]:
    common: dict[str, Any] = {}
    if _post_training_task(recipe):  # its recipe leaves these open, for a run to decide
        if recipe["model"].get("pretrained") is None:
            raise UserError(
                "init_from: give the run to start from, as init_from=RUN, or a pipeline as model.pretrained"
            )
        usual = read_recipe(RECIPES / "finetune.yaml")
        common = {key: usual[key] for key in ("data", "lora")}
        common["train"] = {"precision": usual["train"]["precision"]}
    defaults = merge(pipeline_defaults(merge(common, recipe), earlier, notify), common)
    return _whole(defaults, recipe, LORA_RATE, FULL_RATE)


def _whole(defaults: dict[str, Any], recipe: dict[str, Any], lora_rate: float, rate: float) -> dict[str, Any]:
    """`defaults` are how the source trained and sampled. The rates are its own, with LoRA and without."""
    if task := _post_training_task(recipe):
        defaults = task.adjusted_defaults(_as_teacher(defaults, task, recipe), recipe)
    whole = merge(defaults, recipe)
    rate = rate if whole.get("lora") is None else lora_rate
    return whole | {key: _with_rates(whole[key], rate) for key in ("optimizer", "task") if key in whole}


def _post_training_task(recipe: Mapping[str, Any]) -> type[PostTraining] | None:
    load_plugins(recipe["imports"])
    task = TASK.target({"type": "diffusion"} | section(recipe, "task"))
    return task if isinstance(task, type) and issubclass(task, PostTraining) else None


def _as_teacher(defaults: dict[str, Any], task: type, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults of a task that learns from the source."""
    taken, usual = named_parameters(task, inherited=True), named_parameters(DiffusionTask)
    theirs = {key: defaults["task"].get(key, usual[key].default) for key in TASK_KEYS}
    diffusion, teachers = _sampling(defaults["diffusion"], section(recipe, "diffusion"))
    # A task with a default of its own, such as a student's guidance of 1, knows better than the source.
    own = {key: p.default for key, p in taken.items() if key in theirs and p.default is not p.empty}
    own = {key: value for key, value in own.items() if value != usual[key].default}
    offered = theirs | own | teachers | {"teacher_guidance": theirs["guide_scale"]}
    return defaults | {"task": {k: v for k, v in offered.items() if k in taken}, "diffusion": diffusion}


def _sampling(source: dict[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults of `diffusion`, and the keys of `task` that keep the teacher's way of sampling."""
    own = {name: p.default for name, p in named_parameters(DIFFUSION.target(source)).items()} | source
    if not {"sampler", "sample_steps"} <= own.keys():  # a plugin, which samples in one way
        return source, {}
    sampler = _as_spec(own["sampler"])
    sampler = {
        k: own[k] for k, kind in SAMPLER_KEYS.items() if k in own and sampler["type"] == kind
    } | sampler
    spacing = {key: own[key] for key in SPACING_KEYS if key in own and given.get(key, own[key]) != own[key]}
    if "shift" in given and not own.get("sample_shift") and isinstance(own.get("shift"), int | float):
        spacing["sample_shift"] = own["shift"]
    teachers = {
        "teacher_sampler": sampler,
        "teacher_steps": own["sample_steps"] or min(DEFAULT_SAMPLE_STEPS, own["num_timesteps"]),
        "teacher_sampling": spacing or None,
    }
    students = _as_spec(given.get("sampler", sampler)).get("type", sampler["type"])
    return {key: v for key, v in source.items() if SAMPLER_KEYS.get(key, students) == students}, teachers


def _as_spec(sampler: Any) -> dict[str, Any]:
    return dict(sampler) if isinstance(sampler, dict) else {"type": sampler}


def _with_rates(value: Any, rate: float) -> Any:
    """Each `lr` such as `0.1x` becomes that multiple of `rate`."""
    if not isinstance(value, dict):
        return value
    found = {key: _with_rates(item, rate) for key, item in value.items()}
    if multiple := re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?x", str(value.get("lr"))):
        found["lr"] = float(f"{float(multiple[1]) * rate:.6g}")
    return found
