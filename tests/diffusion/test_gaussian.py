import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cineloom.modules.diffusion import GaussianDiffusion, guided
from cineloom.modules.diffusion.schedules import trailing_timesteps
from cineloom.utils.errors import UserError
from cineloom.utils.registry import DIFFUSION

SHAPE = (3, 2, 4, 4, 4)
TARGETS = [("eps", False), ("x0", False), ("x0", True), ("v", False), ("v", True)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def oracle(diffusion, mean, std=0.0):
    """The best possible denoiser for data that is normal with this mean and deviation."""

    def denoise(x, t):
        alpha_bar = torch.from_numpy(diffusion.alpha_bar)[t].view(-1, 1, 1, 1, 1)
        alpha, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        x0 = mean + alpha * std**2 / (alpha_bar * std**2 + sigma**2) * (x - alpha * mean)
        eps = (x - alpha * x0) / sigma
        return {"eps": eps, "x0": x0, "v": alpha * eps - sigma * x0}[diffusion.mean_type]

    return denoise


class Spy:
    """A denoiser that predicts zero and keeps its inputs."""

    def __init__(self):
        self.x, self.t = [], []

    def __call__(self, x, t):
        self.x.append(x)
        self.t.append(t)
        return torch.zeros_like(x)


def generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


@pytest.mark.parametrize("schedule", ["linear", "linear_sd", "quadratic", "cosine"])
@pytest.mark.parametrize("num_timesteps", [10, 1000])
def test_signal_falls_and_zero_terminal_snr_ends_it(schedule, num_timesteps):
    plain = GaussianDiffusion(schedule, num_timesteps).alpha_bar
    rescaled = GaussianDiffusion(schedule, num_timesteps, zero_terminal_snr=True).alpha_bar
    assert (np.diff([1, *plain, 0]) < 0).all()
    assert (np.diff(rescaled) < 0).all()
    assert rescaled[0] == pytest.approx(plain[0])
    assert rescaled[-1] == 0


@pytest.mark.parametrize(("schedule", "middle"), [("linear", 0.05), ("linear_sd", 0.04), ("quadratic", 0.04)])
def test_betas_run_between_the_given_ends(schedule, middle):
    alpha_bar = GaussianDiffusion(schedule, 3, init_beta=0.01, last_beta=0.09).alpha_bar
    np.testing.assert_allclose(alpha_bar, np.cumprod([0.99, 1 - middle, 0.91]))


@pytest.mark.parametrize(("mean_type", "zero_snr"), TARGETS)
def test_an_oracle_has_no_loss(mean_type, zero_snr):
    diffusion, x0 = GaussianDiffusion(mean_type=mean_type, zero_terminal_snr=zero_snr), torch.randn(SHAPE)
    loss = diffusion.loss(oracle(diffusion, x0), x0, t=torch.tensor([0, 500, 999]))
    torch.testing.assert_close(loss, torch.zeros(3))


@pytest.mark.parametrize(("loss_type", "expected"), [("mse", [1.0, 4.0, 9.0]), ("l1", [1.0, 2.0, 3.0])])
def test_loss_is_per_sample(loss_type, expected):
    x0 = torch.tensor([1.0, -2.0, 3.0]).view(3, 1, 1, 1, 1).expand(SHAPE)
    assert GaussianDiffusion(mean_type="x0", loss_type=loss_type).loss(Spy(), x0).tolist() == expected


def test_loss_is_float32_under_autocast():
    layer, x0 = torch.nn.Linear(4, 4), torch.randn(SHAPE).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert GaussianDiffusion().loss(lambda x, t: layer(x), x0).dtype == torch.float32


@pytest.mark.parametrize(("cap", "drawn"), [(None, 6), (4, 4)])
def test_training_draws_every_timestep_below_the_cap(cap, drawn):
    spy = Spy()
    GaussianDiffusion(num_timesteps=6, opti_timesteps=cap).loss(spy, torch.zeros(200, 1, 1, 1, 1))
    assert spy.t[0].unique().tolist() == list(range(drawn))


def test_offset_noise_is_one_draw_per_sample_channel_and_frame():
    spy = Spy()
    for strength in (0.0, 0.1):
        torch.manual_seed(0)
        diffusion = GaussianDiffusion(zero_terminal_snr=True, noise_strength=strength)
        diffusion.loss(spy, torch.zeros(8, 8, 8, 2, 2), t=torch.full((8,), 999))
    offset = (spy.x[1] - spy.x[0]).flatten(3)
    assert offset.std(dim=3).max() < 1e-6
    for axis in range(3):
        assert offset.var(dim=axis).mean().sqrt() == pytest.approx(0.1, rel=0.1)


def test_diversity_loss_penalises_still_clips_but_not_images():
    diffusion = GaussianDiffusion("linear", mean_type="eps", use_div_loss=True)
    for frames, expected in [(4, 0.001 / 0.0001), (1, 0.0)]:
        x0 = torch.ones(1, 2, frames, 4, 4)
        loss = diffusion.loss(oracle(diffusion, x0), x0, t=torch.tensor([10]))
        assert loss.item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("mean_type", "zero_snr"), TARGETS)
@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
@pytest.mark.parametrize("steps", [1, 7])
def test_sampling_an_oracle_gives_its_clip(mean_type, zero_snr, sampler, steps):
    diffusion = GaussianDiffusion("linear", mean_type=mean_type, zero_terminal_snr=zero_snr, sampler=sampler)
    x0 = torch.randn(SHAPE)
    sample = diffusion.sample(oracle(diffusion, x0), torch.randn(SHAPE), steps=steps)
    torch.testing.assert_close(sample, x0, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "arguments", [{}, {"eta": 0.5}, {"sampler": "ddpm"}, {"sampler": "ddpm", "var_type": "fixed_large"}]
)
def test_samplers_reproduce_a_normal_distribution(arguments):
    diffusion = GaussianDiffusion(zero_terminal_snr=True, sample_steps=200, **arguments)
    sample = diffusion.sample(oracle(diffusion, mean=2.0, std=0.5), torch.randn(1, 1, 1, 100, 100))
    assert sample.mean() == pytest.approx(2.0, abs=0.02)
    assert sample.std() == pytest.approx(0.5, abs=0.02)


def test_ddim_with_eta_one_is_ddpm_with_the_small_variance():
    noise = torch.randn(SHAPE)

    def sample(**arguments):
        diffusion = GaussianDiffusion(**arguments)
        return diffusion.sample(oracle(diffusion, 0.0, 1.0), noise, steps=9, generators=generators(1, 2, 3))

    torch.testing.assert_close(sample(eta=1.0), sample(sampler="ddpm"))
    assert sample(sampler="ddpm", var_type="fixed_large").std() > sample(sampler="ddpm").std()


def test_a_sample_depends_only_on_its_own_noise_and_generator():
    diffusion, noise = GaussianDiffusion(sampler="ddpm"), torch.randn(SHAPE)
    denoise, before = oracle(diffusion, 0.0, 1.0), torch.get_rng_state()
    together = diffusion.sample(denoise, noise, steps=5, generators=generators(1, 2, 3))
    alone = diffusion.sample(denoise, noise[2:], steps=5, generators=generators(3))
    torch.testing.assert_close(together[2:], alone)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_sampling_starts_at_the_last_timestep(sampler):
    spy = Spy()
    GaussianDiffusion(sampler=sampler, sample_steps=4).sample(spy, torch.randn(SHAPE))
    assert [t.tolist() for t in spy.t] == [[999] * 3, [749] * 3, [499] * 3, [249] * 3]


@given(st.integers(1, 1000), st.integers(0, 1000))
def test_timesteps_are_distinct_and_in_range(steps, spare):
    timesteps = trailing_timesteps(steps + spare, steps)
    assert len(timesteps) == steps
    assert timesteps[0] == steps + spare - 1
    assert (np.diff([*timesteps, -1]) < 0).all()


def test_clamp_bounds_the_sample():
    diffusion = GaussianDiffusion(clamp=1.0)
    assert diffusion.sample(oracle(diffusion, 0.0, 5.0), torch.randn(SHAPE), steps=5).abs().max() == 1


def test_a_process_built_on_meta_works_on_real_tensors():
    with torch.device("meta"):
        diffusion = DIFFUSION.build({"type": "GaussianDiffusion"})
    x0, given = torch.randn(SHAPE), {"t": torch.tensor([0, 1, 999]), "noise": torch.randn(SHAPE)}
    assert torch.equal(diffusion.loss(Spy(), x0, **given), GaussianDiffusion().loss(Spy(), x0, **given))


def test_only_the_schedule_and_target_are_fixed_on_resume():
    fixed = {
        "schedule",
        "num_timesteps",
        "cosine_s",
        "init_beta",
        "last_beta",
        "zero_terminal_snr",
        "mean_type",
        "rescale_timesteps",
    }
    assert set(GaussianDiffusion.adjustable) == inspect.signature(GaussianDiffusion).parameters.keys() - fixed


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ({"mean_type": "eps", "zero_terminal_snr": True}, "mean_type"),
        ({"use_div_loss": True}, "use_div_loss"),
        ({"opti_timesteps": 1001}, "opti_timesteps"),
        ({"sample_steps": 1001}, "sample_steps"),
        ({"last_beta": 0.02}, "last_beta"),
        ({"schedule": "linear", "last_beta": 1.0}, "last_beta"),
        ({"schedule": "linear", "last_beta": 0.99, "mean_type": "eps"}, "last_beta"),
        ({"schedule": "sigmoid"}, "schedule"),
    ],
)
def test_impossible_settings_name_their_key(arguments, key):
    with pytest.raises(UserError, match=rf"^diffusion\.{key}: "):
        DIFFUSION.build({"type": "GaussianDiffusion", **arguments})


@pytest.mark.parametrize("steps", [0, 1001])
def test_an_impossible_step_count_is_refused(steps):
    with pytest.raises(UserError, match="from 1 to"):
        GaussianDiffusion().sample(Spy(), torch.randn(SHAPE), steps=steps)


@pytest.mark.parametrize(("scale", "expected", "passes"), [(0, 0.0, 1), (1, 2.0, 0), (9, 18.0, 1)])
def test_guidance_extrapolates_and_skips_the_second_pass_at_scale_one(scale, expected, passes):
    unconditional = Spy()
    prediction = guided(lambda x, t: x + 1, unconditional, scale)(torch.ones(1), torch.zeros(1))
    assert prediction.item() == expected
    assert len(unconditional.x) == passes
