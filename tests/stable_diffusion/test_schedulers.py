"""Gaussian diffusion against diffusers' schedulers."""

import re

import pytest
import torch
import yaml
from support.pretrained import BETAS

from cineloom import UserError
from cineloom.modules.diffusion.gaussian import GaussianDiffusion
from cineloom.modules.diffusion.schedulers import TrainedSchedule

DIFFUSIONS = [
    {"schedule": "linear_sd", "mean_type": "eps"},
    {"schedule": "linear", "mean_type": "x0", "num_timesteps": 200},
    {"schedule": "cosine", "mean_type": "v", "zero_terminal_snr": True},
    {"schedule": "quadratic", "mean_type": "v", "sampler": "ddpm"},
]


def denoise(x, t):
    return torch.tanh(x + t.view(-1, 1, 1, 1) / 300)


@pytest.mark.parametrize("steps", [1, 7, 16, 30, 50])
@pytest.mark.parametrize("arguments", DIFFUSIONS)
def test_the_saved_scheduler_samples_as_we_do(arguments, steps, tmp_path):
    diffusion = GaussianDiffusion(**arguments)
    scheduler = diffusion.to_diffusers()["scheduler"]
    scheduler.save_pretrained(tmp_path)
    scheduler = type(scheduler).from_pretrained(tmp_path)
    x = torch.randn(1, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    expected = diffusion.sample(denoise, x, steps=steps, generators=[torch.Generator().manual_seed(1)])
    scheduler.set_timesteps(steps)
    generator = torch.Generator().manual_seed(1)
    for t in scheduler.timesteps:
        x = scheduler.step(denoise(x, t), t, x, generator=generator).prev_sample
    torch.testing.assert_close(x, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("arguments", DIFFUSIONS)
def test_an_exported_schedule_accepts_only_its_own_diffusion(arguments):
    diffusion = GaussianDiffusion(**arguments)
    trained = TrainedSchedule("export", diffusion.to_diffusers()["scheduler"].config)
    trained.require(diffusion)
    with pytest.raises(UserError, match="another noise schedule"):
        trained.require(GaussianDiffusion("linear", init_beta=0.001, mean_type=diffusion.mean_type))


@pytest.mark.parametrize(
    "config",
    [
        BETAS,
        BETAS | {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
        {"beta_schedule": "linear", "beta_start": 1e-5, "beta_end": 0.03, "num_train_timesteps": 500},
        {"beta_schedule": "squaredcos_cap_v2", "beta_start": 1e-4, "prediction_type": "sample"},
    ],
)
def test_the_advised_overrides_give_the_schedulers_noise_levels(config):
    from diffusers import DDIMScheduler

    with pytest.raises(UserError) as refusal:
        TrainedSchedule("folder", config).require(GaussianDiffusion("quadratic"))
    advised = re.findall(r"diffusion\.(\w+)=([^ ,]+)", str(refusal.value))
    arguments = {key: float(v) if "e-" in v else yaml.safe_load(v) for key, v in advised}
    alpha_bar = torch.tensor(GaussianDiffusion(**arguments).alpha_bar).float()
    torch.testing.assert_close(alpha_bar, DDIMScheduler(**config).alphas_cumprod)


def test_rescaled_timesteps_have_no_scheduler():
    with pytest.raises(UserError, match="rescale_timesteps"):
        GaussianDiffusion(num_timesteps=100, rescale_timesteps=True).to_diffusers()
