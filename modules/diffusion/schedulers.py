"""Gaussian diffusion in the terms of diffusers' schedulers, and back."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import NoCounterpart, UserError
from ...utils.interfaces.components import Diffusion
from ..pretrained.hub import Published, library_class, sibling_config
from .schedules import Table, alpha_bars, quadratic_betas, with_zero_terminal_snr

log = logging.getLogger(__name__)

PREDICTION_TYPES = {"eps": "epsilon", "x0": "sample", "v": "v_prediction"}
SCHEDULES = {"scaled_linear": "linear_sd", "linear": "linear", "squaredcos_cap_v2": "cosine"}
#: What `to_scheduler` gives, and all that the pipelines of UNets can drive.
SCHEDULER_CLASSES = ("DDPMScheduler", "DDIMScheduler", "DPMSolverMultistepScheduler", "LCMScheduler")
LAST_BETA = 1 - 2**-24  # the largest float32 below 1; solvers take the logarithm of what is left


def to_scheduler(alpha_bar: Table, mean_type: str, sampler: Mapping[str, Any]) -> Any:
    """The scheduler that samples as this `SAMPLER` spec does."""
    settings = _beta_settings(alpha_bar) | {
        "num_train_timesteps": len(alpha_bar),
        "prediction_type": PREDICTION_TYPES[mean_type],
        "timestep_spacing": "trailing",
        "steps_offset": 1,  # trailing spacing ignores it, and the stock pipelines insist on it
    }
    if sampler["type"] == "ddpm":
        name, settings = "DDPMScheduler", settings | {"variance_type": sampler.get("var_type", "fixed_small")}
    elif sampler["type"] == "consistency":  # It has no boundary condition at timesteps above 0.
        name = "LCMScheduler"
        settings |= {"original_inference_steps": len(alpha_bar), "timestep_scaling": 1e6}
    elif sampler["type"] not in ("ddim", "euler"):
        raise NoCounterpart(f"diffusion.sampler: {sampler['type']} has no counterpart in diffusers")
    elif sampler.get("eta"):
        name = "DDIMScheduler"
        log.warning("diffusers keeps eta in no config: pass eta=%s to the pipeline", sampler["eta"])
    else:
        # At first order this solver is DDIM (Lu et al. 2022). DDIMScheduler itself assumes a whole
        # stride, and so leaves the schedule unless the steps divide the timesteps.
        name, settings = "DPMSolverMultistepScheduler", settings | {"solver_order": 1}
    scheduler = library_class("diffusers", name)(**settings)
    scheduler.register_to_config(clip_sample=False)  # also for a scheduler that is made from this one
    return scheduler


def _beta_settings(alpha_bar: Table) -> dict[str, Any]:
    betas = np.minimum(1 - alpha_bar / np.append(1.0, alpha_bar[:-1]), LAST_BETA)
    first, last = round(float(betas[0]), 12), round(float(betas[-1]), 12)
    named = {
        "scaled_linear": quadratic_betas(len(betas), first, last),
        "linear": np.linspace(first, last, len(betas)),
    }
    for name, table in named.items():
        if np.allclose(table, betas, rtol=1e-7, atol=0):
            return {"beta_schedule": name, "beta_start": first, "beta_end": last}
    return {"trained_betas": betas.tolist()}


class TrainedSchedule(NamedTuple):
    """The noise schedule and the target that a published denoiser was trained with."""

    source: str
    scheduler: Mapping[str, Any]  # its pipeline's scheduler config

    @staticmethod
    def of(model: Published | None) -> "TrainedSchedule | None":
        config = model and sibling_config(model, "scheduler", "scheduler_config.json")
        return TrainedSchedule(model.name, config) if model and config and "beta_schedule" in config else None

    def require(self, diffusion: Diffusion) -> None:
        """Refuse a diffusion that would ask these weights for something else, and give the right settings."""
        wanted = self.arguments()
        alpha_bar = np.asarray(diffusion.alpha_bar)
        fixes = {}
        if diffusion.mean_type != wanted["mean_type"]:
            fixes["mean_type"] = wanted["mean_type"]
        theirs = self._alpha_bar(wanted)
        if alpha_bar.shape != theirs.shape or not np.allclose(alpha_bar, theirs, rtol=0, atol=1e-5):
            fixes |= wanted
        if not fixes:
            return
        if len(fixes) > 1 and self.scheduler.get("trained_betas"):
            advice = "Set diffusion to the schedule and the target of its scheduler"
        else:
            fixes = fixes if len(alpha_bar) else {"type": "GaussianDiffusion"} | fixes
            spelt = {key: "null" if value is None else str(value) for key, value in fixes.items()}
            advice = "Set " + " ".join(f"diffusion.{key}={value}" for key, value in spelt.items())
        raise UserError(
            f"diffusion: {self.source} was trained with another noise schedule or target. {advice}, "
            "or model.keep_schedule=false to retrain it for this one"
        )

    def arguments(self) -> dict[str, Any]:
        """GaussianDiffusion's. A config omits what diffusers did not have yet when it was written."""
        config, targets = self.scheduler, {theirs: ours for ours, theirs in PREDICTION_TYPES.items()}
        kind, target = config["beta_schedule"], config.get("prediction_type", "epsilon")
        if kind not in SCHEDULES or target not in targets:
            raise UserError(
                f"diffusion: {self.source} predicts {target} on a {kind} schedule, which GaussianDiffusion "
                "cannot do. Set model.keep_schedule=false to train it with the recipe's diffusion"
            )
        has_betas = SCHEDULES[kind] != "cosine"
        return {
            "mean_type": targets[target],
            "schedule": SCHEDULES[kind],
            "num_timesteps": config.get("num_train_timesteps", 1000),
            "init_beta": config.get("beta_start") if has_betas else None,
            "last_beta": config.get("beta_end") if has_betas else None,
            "zero_terminal_snr": config.get("rescale_betas_zero_snr", False),
        }

    def _alpha_bar(self, arguments: Mapping[str, Any]) -> Table:
        if betas := self.scheduler.get("trained_betas"):
            table = np.cumprod(1 - np.array(betas), dtype=np.float64)
        else:
            schedule, length = arguments["schedule"], arguments["num_timesteps"]
            table = alpha_bars(schedule, length, 0.008, arguments["init_beta"], arguments["last_beta"])
        return with_zero_terminal_snr(table) if arguments["zero_terminal_snr"] else table
