"""The multistep samplers, shifts by size, timesteps within a span, and weighted losses."""

import pytest
import torch

from cineloom.modules.diffusion import FlowMatching, GaussianDiffusion
from cineloom.modules.tasks.diffusion.weights import loss_weights

NOISE = torch.randn(2, 3, 2, 4, 4, generator=torch.Generator().manual_seed(0))


def bent(x, t):
    return torch.sin(x) * (0.5 + t.view(-1, 1, 1, 1, 1) / 1000)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("sampler", ["unipc", "dpm_solver"])
def test_a_flow_samples_as_its_exported_scheduler_does(sampler, order):
    flow = FlowMatching(shift=9, sample_shift=3, sampler={"type": sampler, "order": order})
    x, scheduler = NOISE, flow.to_diffusers()["scheduler"]
    scheduler.set_timesteps(7)
    for t in scheduler.timesteps:
        x = scheduler.step(bent(x, t.expand(2)), t, x).prev_sample
    assert scheduler.config.flow_shift == 3
    torch.testing.assert_close(flow.sample(bent, NOISE, steps=7), x, atol=1e-5, rtol=0)


@pytest.mark.parametrize("sampler", ["unipc", "dpm_solver"])
def test_on_gaussian_diffusion_they_come_nearer_to_the_exact_sample_than_euler(sampler):
    def miss(kind):
        process = GaussianDiffusion(mean_type="x0", sampler=kind)

        def best(x, t):  # for data of deviation 2, which the exact path scales the noise to
            alpha, sigma = process.scales(t.long(), x)
            return 4 * alpha * x / (4 * alpha**2 + sigma**2)

        return (process.sample(best, NOISE, steps=12) - 2 * NOISE).abs().max()

    assert miss(sampler) < miss("euler") / 2


def test_a_shift_by_size_is_geometric_between_its_points():
    drawn = []
    for flow in (FlowMatching(shift=((16, 2.0), (48, 8.0))), FlowMatching(shift=4)):
        torch.manual_seed(0)
        drawn.append(flow.draw_timesteps(NOISE))
    torch.testing.assert_close(*drawn)


@pytest.mark.parametrize("timesteps", ["logit_normal", "uniform"])
@pytest.mark.parametrize(("low", "high"), [(0, 875), (875, 1000)])
def test_timesteps_within_a_span_are_distributed_as_those_that_fall_there(timesteps, low, high):
    flow, x0 = FlowMatching(timesteps, 0.3, 1.4, shift=12), torch.empty(40_000, 1, 1, 1, 1)
    torch.manual_seed(0)
    free, within = flow.draw_timesteps(x0), flow.draw_between(x0, low, high)
    assert low <= within.min() and within.max() <= high
    shares = torch.tensor([0.1, 0.5, 0.9])
    expected = free[(free >= low) & (free <= high)].quantile(shares)
    torch.testing.assert_close(within.quantile(shares), expected, rtol=0.03, atol=0)


@pytest.mark.parametrize("process", [FlowMatching(), GaussianDiffusion()])
def test_a_weighted_loss_is_the_mean_over_what_counts(process):
    weights, t = torch.zeros(2, 1, 2, 4, 4), torch.tensor([500, 500])
    weights[0, :, 1] = 0.5
    loss = process.loss(bent, NOISE, t=t, noise=NOISE.flip(0), weights=weights)
    part = process.loss(bent, NOISE[:, :, 1:], t=t, noise=NOISE.flip(0)[:, :, 1:])
    torch.testing.assert_close(loss, part * torch.tensor([1, 0]))


def test_a_latent_weighs_as_much_as_its_pixels():
    mask = torch.zeros(1, 5, 4, 4, dtype=torch.uint8)
    mask[0, 0], mask[0, 1:3, :2, :2] = 255, 255
    latents = torch.empty(1, 3, 2, 2, 2)
    assert loss_weights(mask, latents, False).flatten().tolist() == [1, 1, 1, 1, 0.5, 0, 0, 0]
    assert loss_weights(mask[:, :1], latents, True).flatten().tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert loss_weights(None, latents, False) is None
