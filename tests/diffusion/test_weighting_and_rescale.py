import numpy as np
import pytest
import torch
from support.runs import TINY

import cineloom
from cineloom.modules.diffusion import GaussianDiffusion, guided


def weights(**arguments):
    """Each timestep's weight, as the ratio of the loss with Min-SNR to that without."""
    x0, noise = torch.randn(2, 1000, 1, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    weighted, plain = (
        GaussianDiffusion(min_snr_gamma=gamma, **arguments).loss(
            lambda x, t: torch.ones_like(x), x0, t=torch.arange(1000), noise=noise
        )
        for gamma in (5, None)
    )
    return (weighted / plain).numpy()


@pytest.mark.parametrize("schedule", ["linear_sd", "cosine"])
@pytest.mark.parametrize("mean_type", ["eps", "x0", "v"])
def test_min_snr_gives_each_target_the_weights_of_the_paper(schedule, mean_type):
    alpha_bar = GaussianDiffusion(schedule).alpha_bar
    snr = alpha_bar / (1 - alpha_bar)
    expected = np.minimum(snr, 5) / {"eps": snr, "x0": 1, "v": snr + 1}[mean_type]
    np.testing.assert_allclose(weights(schedule=schedule, mean_type=mean_type), expected, rtol=1e-5)


@pytest.mark.parametrize("mean_type", ["x0", "v"])
def test_min_snr_still_trains_the_timestep_of_zero_snr(mean_type):
    found = weights(mean_type=mean_type, zero_terminal_snr=True)
    assert np.isfinite(found).all() and (found > 0).all()
    assert found[-1] == 1


@pytest.mark.parametrize("rescale", [0.3, 1.0])
def test_guidance_rescale_equals_that_of_diffusers(rescale):
    from diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion import rescale_noise_cfg

    wanted, baseline = torch.randn(2, 3, 2, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    wanted[1] *= 10
    result = guided(lambda x, t: wanted, lambda x, t: baseline, 7, rescale)(None, None)
    torch.testing.assert_close(result, rescale_noise_cfg(baseline + 7 * (wanted - baseline), wanted, rescale))


def test_guidance_rescale_leaves_a_prediction_of_zeros_finite():
    zeros = torch.zeros(2, 1, 1, 2, 2)
    assert guided(lambda x, t: x, lambda x, t: x, 7, 0.7)(zeros, None).equal(zeros)


def test_guidance_rescale_comes_from_the_task_or_from_the_call(tmp_path, clips):
    flow = {"diffusion": {"type": "FlowMatching", "sample_steps": 2}, "optimizer.lr": 0.05}
    cineloom.train(TINY, flow | {"run_dir": tmp_path, "data.path": clips, "task.guide_scale": 30})
    plain, configured = cineloom.load(tmp_path), cineloom.load(tmp_path, overrides="task.guidance_rescale=1")
    assert (configured.generate("clip") != plain.generate("clip")).any()
    assert (configured.generate("clip") == plain.generate("clip", guidance_rescale=1)).all()
    assert (configured.generate("clip", guidance_rescale=0) == plain.generate("clip")).all()
    with pytest.raises(cineloom.UserError, match="guidance_rescale: should be from 0 to 1"):
        plain.generate("clip", guidance_rescale=1.5)
