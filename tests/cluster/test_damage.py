"""Damage to a run folder is noticed, and the message says the way on."""

import shutil

import pytest
from support import cluster, jobs, runs

from cineloom import load
from cineloom.utils.errors import UserError
from cineloom.utils.weights import read_state


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_damaged_best_checkpoint_names_a_whole_one(tmp_path):
    scores = "hooks=[{type: Scores, scores: [3, 1, 2, 2, 2, 2]}]"
    cluster.train(tmp_path, scores, "eval.every=1", "checkpoint={best: val_score, every: 3}")
    flip_last_byte(tmp_path / "checkpoints/step_00000002/__0_0.distcp")
    with pytest.raises(UserError, match="best checkpoint") as refusal:
        load(tmp_path)
    assert f"whole one is {(whole := tmp_path / 'checkpoints/step_00000006')}:" in str(refusal.value)
    assert load(whole).stored.folder == whole


def test_an_emptied_config_is_refused_with_the_way_on(tmp_path):
    cluster.train(tmp_path, "train.steps=2")
    (config := tmp_path / "config.yaml").write_text("")
    copy = tmp_path / "checkpoints/step_00000002/config.yaml"
    for result in (cluster.train(tmp_path, expect=2), jobs.run("train", "--cfg", config, expect=2)):
        assert str(copy) in result.err
    shutil.copy(copy, config)
    assert "Resuming from step 2" in jobs.run("train", "--cfg", config, "train.steps=3").err


def test_flipped_bytes_in_the_fitted_autoencoder_are_noticed_and_mended(tmp_path, clips):
    options = [cluster.PLUGIN, "auto_encoder={type: Patches, fit_steps: 2}", "train.steps=1"]
    runs.train(tmp_path, clips, *options)
    expected, fitted = runs.tensors(tmp_path), tmp_path / "auto_encoder/weights.safetensors"
    sound = fitted.read_bytes()
    shutil.rmtree(tmp_path / "checkpoints")
    flip_last_byte(fitted)
    with pytest.raises(UserError, match="do not match its checksum"):
        read_state(fitted)
    assert "It is made again" in runs.train(tmp_path, clips, *options).err
    assert fitted.read_bytes() == sound
    assert all(tensor.equal(expected[name]) for name, tensor in runs.tensors(tmp_path).items())
