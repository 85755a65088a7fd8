import pytest
import torch

from cineloom.modules.diffusion import FlowMatching
from cineloom.utils.errors import UserError


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def oracle(mean, std=0.0):
    """The best possible denoiser for data that is normal with this mean and deviation."""

    def denoise(x, t):
        sigma = t.view(-1, 1, 1, 1, 1).double() / 1000
        x0 = mean + (1 - sigma) * std**2 / ((1 - sigma) ** 2 * std**2 + sigma**2) * (x - (1 - sigma) * mean)
        return (x - x0) / sigma

    return denoise


def drawn_levels(flow):
    seen = []
    flow.loss(lambda x, t: seen.append(t) or x, torch.zeros(50_000, 1, 1, 1, 1))
    return seen[0].double() / 1000


@pytest.mark.parametrize("shift", [1, 3])
def test_the_true_velocity_has_no_loss_and_a_wrong_one_has(shift):
    flow, x0 = FlowMatching(shift=shift), torch.full((64, 2, 3, 4, 4), 0.7)
    assert flow.loss(oracle(0.7), x0).max() < 1e-8
    off_by_two = flow.loss(lambda x, t: oracle(0.7)(x, t) + 2, x0)
    torch.testing.assert_close(off_by_two, torch.full((64,), 4.0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("shift", [1, 3])
def test_sampling_with_the_oracle_gives_the_distribution_of_the_data(shift):
    samples = FlowMatching(shift=shift).sample(oracle(0.5, 2.0), torch.randn(8, 4, 4, 16, 16), steps=200)
    assert samples.mean() == pytest.approx(0.5, abs=0.04)
    assert samples.std() == pytest.approx(2.0, rel=0.03)


def test_one_step_reaches_the_data():
    sample = FlowMatching(shift=5).sample(oracle(0.7), torch.randn(2, 1, 1, 2, 2), steps=1)
    torch.testing.assert_close(sample, torch.full_like(sample, 0.7))


def test_logit_normal_levels_have_their_mean_and_deviation_and_a_shift_moves_the_mean():
    logits = drawn_levels(FlowMatching(logit_mean=-0.5, logit_std=0.7, shift=torch.e)).logit()
    assert logits.mean() == pytest.approx(0.5, abs=0.02)
    assert logits.std() == pytest.approx(0.7, abs=0.02)


def test_uniform_levels_cover_the_range_evenly():
    quantiles = torch.linspace(0, 1, 11).double()
    levels = drawn_levels(FlowMatching(timesteps="uniform"))
    torch.testing.assert_close(levels.quantile(quantiles), quantiles, atol=0.01, rtol=0)


@pytest.mark.parametrize("shift", [0.5, 1, 3, 8])
@pytest.mark.parametrize("steps", [1, 2, 7, 50])
def test_sampling_equals_the_euler_scheduler_of_diffusers(shift, steps):
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler, flow = FlowMatchEulerDiscreteScheduler(shift=shift), FlowMatching(shift=shift)
    scheduler.set_timesteps(steps)
    torch.testing.assert_close(flow.sigmas(steps), scheduler.sigmas, atol=0, rtol=1e-6)

    def denoise(x, t):
        return x.sin() * t.view(-1, 1, 1, 1, 1) / 1000

    x = noise = torch.randn(2, 3, 1, 4, 4)
    for t in scheduler.timesteps:
        x = scheduler.step(denoise(x, t.expand(2)), t, x).prev_sample
    torch.testing.assert_close(flow.sample(denoise, noise, steps=steps), x)


def test_zero_steps_are_refused():
    with pytest.raises(UserError, match="steps: should be 1 or more"):
        FlowMatching().sample(oracle(0), torch.zeros(1, 1, 1, 1, 1), steps=0)
