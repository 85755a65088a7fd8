"""The diffusion maths against values recorded from VGen."""

import numpy as np
import pytest
import torch

from cineloom.modules.diffusion import GaussianDiffusion
from cineloom.modules.diffusion.samplers import ddim

SCHEDULES = ["cosine", "cosine_zero_snr", "linear", "linear_sd", "linear_sd_zero_snr"]
CASES = [(s, m) for s in SCHEDULES for m in ("eps", "x0", "v") if m != "eps" or "zero" not in s]


@pytest.fixture(scope="module")
def recorded(outside_data):
    with np.load(outside_data / "vgen" / "diffusion.npz") as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def build(name, **arguments):
    schedule = name.removesuffix("_zero_snr")
    return GaussianDiffusion(schedule, zero_terminal_snr=schedule != name, **arguments)


def denoise(x, t):
    return 0.5 * x.tanh() + t.view(-1, 1, 1, 1, 1) / 2000


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_matches(recorded, schedule):
    np.testing.assert_allclose(build(schedule).alpha_bar, recorded[f"{schedule}/alphas_cumprod"], rtol=1e-9)


@pytest.mark.parametrize(("schedule", "mean_type"), CASES)
def test_loss_matches(recorded, schedule, mean_type):
    diffusion = build(schedule, mean_type=mean_type)
    loss = diffusion.loss(denoise, recorded["x0"], t=recorded["t"], noise=recorded["noise"])
    assert_close(loss, recorded[f"{schedule}/{mean_type}/loss"])


@pytest.mark.parametrize("schedule", ["cosine", "linear", "linear_sd"])
def test_diversity_loss_matches(recorded, schedule):
    diffusion = build(schedule, mean_type="eps", use_div_loss=True)
    loss = diffusion.loss(denoise, recorded["x0"], t=recorded["t"], noise=recorded["noise"])
    assert_close(loss, recorded[f"{schedule}/eps/loss_with_div"])


@pytest.mark.parametrize(("schedule", "mean_type"), CASES)
def test_ddim_step_matches(recorded, schedule, mean_type):
    diffusion = build(schedule, mean_type=mean_type)
    estimate = diffusion.estimator(denoise)
    stepped = ddim(estimate, recorded["noise"], diffusion.levels([701, 681]), torch.randn_like, eta=0)
    assert_close(stepped, recorded[f"{schedule}/{mean_type}/ddim_from_701_to_681"])
