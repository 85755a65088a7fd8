"""The KL autoencoder: pretrained, or fitted once through the loop."""

import shutil

import numpy as np
import pytest
import torch
from support import jobs, runs

import cineloom
from cineloom.modules.pixels import to_pixels

SMALL = {"type": "AutoencoderKL", "block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2}


def train(run_dir, data, **overrides):
    """In this process, which imports diffusers only once."""
    settings = {"run_dir": run_dir, "data.path": data, "model.patch_size": [1, 2, 2], "train.steps": 2}
    return cineloom.train(runs.TINY, settings | overrides)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, clips):
    return train(
        tmp_path_factory.mktemp("fitted"), clips, auto_encoder=SMALL | {"fit_steps": 40, "fit_lr": 0.01}
    )


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A pipeline folder as diffusers writes it."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    network = AutoencoderKL(
        **blocks, block_out_channels=[4, 8], norm_num_groups=2, latent_channels=3, scaling_factor=0.5
    )
    folder = tmp_path_factory.mktemp("published")
    network.save_pretrained(folder / "vae")
    return folder, network.eval()


def encoder_of(run):
    return cineloom.load(run).task.auto_encoder


def test_the_fit_is_a_run_of_its_own_whose_loss_falls(fitted):
    losses = runs.losses(fitted / "auto_encoder")
    assert runs.saved_steps(fitted / "auto_encoder") == [40]
    assert np.mean(losses[-6:]) < 0.7 * np.mean(losses[:6])


def test_the_measured_scale_gives_latents_of_unit_variance(fitted, clips):
    frames = np.stack([cineloom.read_clip(path, 8, 8) for path in sorted(clips.glob("*.mp4"))])
    encoder = encoder_of(fitted)
    latents = encoder.sample_latents(encoder.encode(to_pixels(torch.from_numpy(frames))))
    assert latents.shape == (12, 4, 8, 8, 8)
    assert latents.std().item() == pytest.approx(1, abs=0.1) and abs(latents.mean().item()) < 0.1


def test_a_resume_uses_its_checkpoints_autoencoder_even_on_other_data(fitted, tmp_path):
    run = shutil.copytree(fitted, tmp_path / "run")
    shutil.rmtree(run / "auto_encoder")
    other = runs.write_clips(tmp_path / "other", 3, seed=5)
    train(run, other, auto_encoder=SMALL | {"fit_steps": 40}, **{"train.steps": 3})
    assert not (run / "auto_encoder").exists()
    assert runs.latest(run).info["frozen"] == runs.latest(fitted).info["frozen"]


def test_a_finished_fit_is_reused_and_never_replaced_by_another(fitted, clips, tmp_path):
    shutil.copytree(fitted / "auto_encoder", tmp_path / "auto_encoder")
    with pytest.raises(cineloom.UserError, match=r"holds another autoencoder .*latent_channels: 4 -> 2"):
        train(tmp_path, clips, auto_encoder=SMALL | {"fit_steps": 1, "latent_channels": 2})
    train(tmp_path, clips, auto_encoder=SMALL | {"fit_steps": 1})
    assert runs.latest(tmp_path).info["frozen"] == runs.latest(fitted).info["frozen"]


def test_a_fitted_autoencoder_passes_on_by_init_from_and_as_a_file(fitted, clips, tmp_path):
    train(tmp_path / "a", clips, auto_encoder=SMALL | {"fit_steps": 5}, init_from=fitted)
    train(
        tmp_path / "b",
        clips,
        auto_encoder=SMALL | {"pretrained": fitted / "auto_encoder/weights.safetensors"},
    )
    for run in (tmp_path / "a", tmp_path / "b"):
        assert not (run / "auto_encoder").exists()
        assert runs.latest(run).info["frozen"] == runs.latest(fitted).info["frozen"]
    jobs.run("export", tmp_path / "b", "--out", tmp_path / "export")
    assert np.array_equal(*(cineloom.load(tmp_path / name).generate("a") for name in ("b", "export")))


def test_pretrained_weights_encode_and_decode_as_diffusers_does(published):
    folder, network = published
    mean = {"type": "DiagonalGaussian", "deterministic": True}
    ours = cineloom.AUTO_ENCODER.build(
        {"type": "AutoencoderKL", "pretrained": str(folder), "posterior": mean, "chunk_size": 2}
    )
    clip = torch.randn(1, 3, 5, 8, 12)
    with torch.no_grad():
        latents = ours.sample_latents(ours.encode(clip))
        expected = network.encode(clip[0].transpose(0, 1)).latent_dist.mean
        torch.testing.assert_close(latents[0].transpose(0, 1), 0.5 * expected, rtol=0, atol=1e-4)
        torch.testing.assert_close(
            ours.decode(latents)[0].transpose(0, 1), network.decode(expected).sample, rtol=0, atol=1e-4
        )


def test_an_export_does_not_need_the_pretrained_folder(published, clips, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "published")
    run = train(
        tmp_path / "run", clips, auto_encoder={"type": "AutoencoderKL", "pretrained": folder, "fit_steps": 9}
    )
    assert not (run / "auto_encoder").exists() and not (runs.latest(run).folder / "frozen").exists()
    expected = cineloom.load(run).generate("a")
    jobs.run("export", run, "--out", tmp_path / "export")
    shutil.rmtree(folder)
    assert np.array_equal(cineloom.load(tmp_path / "export").generate("a"), expected)
    with pytest.raises(cineloom.UserError, match=r"auto_encoder\.pretrained: .*published"):
        cineloom.load(run)


def test_a_posterior_can_be_a_plugin():
    @cineloom.DISTRIBUTION.register_class()
    class UpperHalf:
        def __init__(self, parameters):
            self.sample = lambda: parameters[:, 4:]

    encoder = cineloom.AUTO_ENCODER.build(SMALL | {"posterior": {"type": "UpperHalf"}})
    encoded = torch.randn(1, 8, 1, 2, 2)
    assert torch.equal(encoder.sample_latents(encoded), encoded[:, 4:])
