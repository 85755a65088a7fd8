"""The small recipes' autoencoder, and the loss and the optimizer of a fit."""

import numpy as np
import pytest
import torch
from support import jobs, runs

import cineloom
from cineloom import AUTO_ENCODER, UserError
from cineloom.modules.tasks.auto_encoder import AutoEncoderTask

SMALL = {"type": "PatchAutoEncoder", "latent_channels": 3, "patch_size": 2, "widths": [8, 8]}
FIT = {"fit_steps": 30, "fit_lr": 0.01, "fit_optimizer": {"type": "Muon"}, "fit_edge_weight": 1}


def train(run_dir, clips, auto_encoder):
    settings = {"run_dir": run_dir, "data.path": clips, "model.patch_size": [1, 2, 2], "train.steps": 2}
    return cineloom.train(runs.TINY, settings | {"auto_encoder": auto_encoder})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, clips):
    return train(tmp_path_factory.mktemp("fitted"), clips, SMALL | FIT)


@pytest.mark.parametrize(("widths", "shrinks"), [([8], 2), ([8, 4, 12], 8)])
def test_each_frame_is_encoded_alone_and_comes_back_at_its_size(widths, shrinks):
    network, pixels = AUTO_ENCODER.build(SMALL | {"widths": widths}), torch.randn(2, 3, 3, 8, 24)
    encoded = network.encode(pixels)
    latents = network.sample_latents(encoded)
    assert network.spatial_compression == shrinks and latents.shape == (2, 3, 3, 8 // shrinks, 24 // shrinks)
    assert network.decode(latents).shape == pixels.shape
    torch.testing.assert_close(network.encode(pixels[1:, :, 2:]), encoded[1:, :, 2:])


def test_the_fit_takes_its_own_optimizer_and_loss_and_learns(fitted):
    config, losses = runs.latest(fitted / "auto_encoder").config, runs.losses(fitted / "auto_encoder")
    assert (config["optimizer"]["type"], config["optimizer"]["lr"]) == ("Muon", 0.01)
    assert config["task"]["edge_weight"] == 1
    assert np.mean(losses[-5:]) < 0.7 * np.mean(losses[:5])


def test_a_fitted_one_passes_on_as_a_file_and_in_an_export(fitted, clips, tmp_path):
    weights = fitted / "auto_encoder/weights.safetensors"
    run = train(tmp_path / "run", clips, SMALL | {"pretrained": weights})
    assert runs.latest(run).info["frozen"] == runs.latest(fitted).info["frozen"]
    jobs.run("export", run, "--out", tmp_path / "export")
    assert np.array_equal(*(cineloom.load(path).generate("a") for path in (run, tmp_path / "export")))
    with pytest.raises(UserError, match=r"auto_encoder\.pretrained"):
        train(tmp_path / "wider", clips, SMALL | {"pretrained": weights, "widths": [8, 16]})


def test_the_edge_term_counts_a_step_in_the_error_and_not_an_offset():
    batch = {"video": torch.zeros(1, 1, 4, 5, 3, dtype=torch.uint8)}
    plain, edged = (AutoEncoderTask(AUTO_ENCODER.build(SMALL), [], 0, weight) for weight in (0, 3))
    step = (torch.arange(5) > 1).float()  # it lies between one of four pairs of columns
    for error, extra in ((torch.ones(5), 0), (step, 3 / 4)):
        losses = [task.loss(lambda x, e=error: (x + e, 0), batch).item() for task in (plain, edged)]
        assert losses[1] - losses[0] == pytest.approx(extra)
