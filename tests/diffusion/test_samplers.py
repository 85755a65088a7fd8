import pytest
import torch

from cineloom import SAMPLER, UserError
from cineloom.modules.diffusion import FlowMatching, GaussianDiffusion
from cineloom.utils.errors import NoCounterpart

SHAPE = (3, 2, 2, 4, 4)
PROCESSES = {
    "v": lambda **arguments: GaussianDiffusion(zero_terminal_snr=True, **arguments),
    "eps": lambda **arguments: GaussianDiffusion("linear_sd", mean_type="eps", **arguments),
    "flow": lambda **arguments: FlowMatching(shift=2, **arguments),
}


@pytest.fixture(params=PROCESSES)
def make(request):
    torch.manual_seed(0)
    return PROCESSES[request.param]


@pytest.fixture
def register(monkeypatch):
    return lambda function: monkeypatch.setitem(SAMPLER._targets, "mine", function)


def oracle(process, mean, std=0.0):
    """The best possible denoiser for data that is normal with this mean and deviation."""

    def denoise(x, t):
        alpha, sigma = process.scales(t, x)
        x0 = mean + alpha * std**2 / (alpha**2 * std**2 + sigma**2) * (x - alpha * mean)
        eps = (x - alpha * x0) / sigma
        return {"eps": eps, "v": alpha * eps - sigma * x0, None: eps - x0}[process.mean_type]

    return denoise


@pytest.mark.parametrize(
    "sampler", ["euler", {"type": "ddim", "eta": 0.5}, "ddpm", {"type": "ddpm", "var_type": "fixed_large"}]
)
def test_every_sampler_reproduces_a_normal_distribution_with_every_process(make, sampler):
    process = make(sampler=sampler, sample_steps=400)
    sample = process.sample(oracle(process, 0.3, 0.5), torch.randn(1, 1, 1, 100, 100))
    assert sample.mean() == pytest.approx(0.3, abs=0.03)
    assert sample.std() == pytest.approx(0.5, abs=0.02)


def test_an_oracles_estimate_undoes_the_noising(make):
    process, x0, noise, t = make(), torch.randn(SHAPE), torch.randn(SHAPE), torch.tensor([50, 500, 900])
    estimate = process.estimate(oracle(process, x0), process.add_noise(x0, t, noise), t)
    torch.testing.assert_close(estimate, (x0, noise), atol=1e-4, rtol=0)


def test_a_loss_given_the_timesteps_and_noise_that_it_would_draw_is_the_same_and_draws_nothing(make):
    process, x0, seen = make(), torch.randn(SHAPE), []

    def denoise(x, t):
        seen.append((x, t))
        return x.sin()

    torch.manual_seed(1)
    drawn = process.loss(denoise, x0)
    torch.manual_seed(1)
    t, noise, state = process.draw_timesteps(x0), process.draw_noise(x0), torch.get_rng_state()
    torch.testing.assert_close(process.loss(denoise, x0, t=t, noise=noise), drawn)
    torch.testing.assert_close(seen[1], (process.add_noise(x0, t, noise), t))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("sampler", ["euler", "ddpm"])
def test_gradients_flow_through_every_step_only_when_asked_for(make, sampler):
    process, noise = make(sampler=sampler), torch.randn(SHAPE)

    def sample(mean, **options):
        generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
        return process.sample(
            oracle(process, mean, 1.0), noise, steps=4, generators=generators, **options
        ).mean()

    mean = torch.tensor(0.5, requires_grad=True)
    assert not sample(mean).requires_grad
    sample(mean, with_grad=True).backward()
    torch.testing.assert_close(mean.grad, sample(1.0) - sample(0.0), atol=1e-4, rtol=0)  # it is linear in it


def test_the_short_keys_are_the_samplers_arguments(caplog):
    assert GaussianDiffusion(eta=0.5).sampler == {"type": "ddim", "eta": 0.5}
    assert GaussianDiffusion(sampler="ddpm", var_type="fixed_large").sampler["var_type"] == "fixed_large"
    assert not caplog.messages


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ({"sampler": "ddpm", "eta": 1}, "eta"),
        ({"sampler": {"type": "ddim", "eta": 0.5}, "eta": 1}, "eta"),
        ({"var_type": "fixed_large"}, "var_type"),
    ],
)
def test_a_short_key_that_has_no_effect_is_warned_of(arguments, key, caplog):
    assert GaussianDiffusion(**arguments).sampler.get(key) != arguments[key]
    assert f"diffusion.{key} has no effect" in caplog.text


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (lambda x: None, "mine should return a tensor"),
        (lambda estimate, x, levels: estimate(x, levels[-1]), "last level, which is clean"),
    ],
)
def test_a_samplers_mistake_is_named(make, register, sampler, message):
    register(sampler)
    with pytest.raises(UserError, match=message):
        make(sampler="mine").sample(lambda x, t: x, torch.randn(SHAPE))


@pytest.mark.parametrize(
    "process",
    [
        GaussianDiffusion(sampler="mine"),
        FlowMatching(sampler="mine"),
        FlowMatching(sampler="ddpm"),
        FlowMatching(sampler={"type": "ddim", "eta": 1}),
    ],
)
def test_a_sampler_that_diffusers_lacks_is_not_exported_as_another(process):
    with pytest.raises(NoCounterpart, match=r"diffusion\.sampler"):
        process.to_diffusers()
