"""What `train_videolcm_t2v_entrance` does otherwise than `train_t2v_entrance`."""

from ..config.schema import Spec
from . import keys as vgen
from .file import VGenFile, at, checked

#: The entrance reads none of these, or overwrites them. The first line's are those of VGen's inference.
IDLE_KEYS = (
    *("test_model", "test_list_path", "vldm_cfg", "positive_prompt", "round", "scale", "target_fps"),
    *("max_frames", "batch_size", "guide_scale", "p_zero", "use_div_loss", "opti_timesteps"),
)
BETAS = {"init_beta": 0.00085, "last_beta": 0.012}
SOLVER_STEPS, HUBER_C, GUIDANCE = 50, 0.001, 9.0
EVAL_EVERY = 1000


def sections(file: VGenFile, keys: vgen.LcmKeys) -> Spec:
    """The config's `task`, `diffusion` and `eval`."""
    file.ignore(*IDLE_KEYS)
    if keys.video_compositions != ["text"]:  # the entrance gives its model the text alone
        file.ignore("video_compositions")
    if not keys.set_target_eval:  # a teacher never has dropout here
        file.ignore("set_target_eval")
    solver_steps = keys.ddim_timesteps or SOLVER_STEPS
    return {
        "task": {
            "type": "lcm",
            "teacher_guidance": _w(keys) + 1,  # LCM's w counts from the conditional prediction
            "teacher_sampler": "ddim",
            "teacher_steps": solver_steps,
            "solver_steps": solver_steps,
            "huber_c": HUBER_C,
            "guide_scale": 1.0,
        },
        "diffusion": _diffusion(file, keys),
        "eval": {"every": EVAL_EVERY, "metrics": ["diversity", "motion"], "metric_samples": "auto"},
    }


def notices(keys: vgen.LcmKeys, config: Spec) -> list[str]:
    found = ["The target network is the student itself, where VGen keeps an average of it at a decay of 0.95"]
    if at(config, "task.teacher_guidance") == _w(keys) + 1:
        found.append(
            f"task.teacher_guidance is {_w(keys) + 1:g}, which is LCM's w = {_w(keys):g}. "
            "As in VGen, set_fixed_guidance sets w"
        )
    return found


def _w(keys: vgen.LcmKeys) -> float:
    return keys.set_fixed_guidance or GUIDANCE


def _diffusion(file: VGenFile, keys: vgen.LcmKeys) -> Spec:
    """The entrance makes its process from top-level keys. What `Diffusion` says against that is idle."""
    sampling = {"sampler": "consistency", "sample_steps": keys.num_inference_steps}
    if not file.is_stock("Diffusion"):
        file.ignore("num_timesteps", "zero_terminal_snr", "prediction_type_a")
        return sampling | file.component("Diffusion", {})
    schedule = BETAS | {"num_timesteps": keys.num_timesteps, "zero_terminal_snr": keys.zero_terminal_snr}
    process = {"schedule": "linear_sd", "mean_type": "eps" if keys.prediction_type_a == "epsilon" else "v"}
    used = process | {"rescale_timesteps": False, "noise_strength": 0}
    given = checked(vgen.Ddim, keys.Diffusion, "Diffusion").model_dump(exclude={"type"})
    for path, section, meant in (
        ("Diffusion.schedule_param", given.pop("schedule_param"), schedule),
        ("Diffusion", given, used),
    ):
        file.ignore(*(f"{path}.{key}" for key, value in section.items() if value != meant.get(key)))
    return {"type": "GaussianDiffusion"} | process | schedule | sampling
