import pytest
import torch
from support import jobs, runs, vgen

import cineloom

NO_ENCODERS = ["embedder={type: HashEmbedder, dim: 16}", "auto_encoder=null", "UNet={in_dim: 3, out_dim: 3}"]
ONE_SGD_STEP = ["optimizer={type: SGD, lr: 1}", "num_steps=1", "viz_interval=0", "num_workers=0"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vgen.write_configs(tmp_path)
    vgen.write_data(tmp_path)
    return tmp_path


def train(*overrides, **options):
    return jobs.run("train", "--cfg", "configs/t2v_train.yaml", *overrides, **options)


def test_a_config_with_every_key_trains_on_two_ranks_and_the_spatial_weights_stay_frozen(folder):
    vgen.write_weights(folder / "models", source := vgen.unet())
    vgen.write_encoders(folder / "models")
    result = train("use_fsdp", "true", ranks=2)

    run = folder / "workspace/experiments/t2v_train"
    trained = runs.latest(run).weights("raw")
    for name, before in source.state_dict().items():
        assert torch.equal(trained[name], before) == vgen.is_spatial(name), name
    assert runs.saved_steps(run) == [2, 3]
    for text in (result.err, (run / "log.txt").read_text()):
        assert text.count("have no effect") == text.count("starts at step 0") == 1
    assert sorted(path.name for path in (run / "samples").iterdir()) == ["step_00000001", "step_00000003"]
    assert (run / "samples/step_00000003/0000.mp4").is_file()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_spatial_gradients_are_scaled_before_clipping_under_every_strategy(folder, strategy):
    vgen.write_weights(folder / "models", source := vgen.unet(in_dim=3))
    common = [*NO_ENCODERS, *ONE_SGD_STEP, "Pretrain.fix_weight=false"]
    whole = ["Pretrain.grad_scale=1", "train.grad_accum=4", "run_dir=whole"]
    cineloom.train("configs/t2v_train.yaml", [*common, *whole])
    scaled = ["Pretrain.grad_scale=0.25", "train.grad_accum=2", "train.clip_value=0.002", "run_dir=scaled"]
    train(*common, *scaled, f"parallel.strategy={strategy}", ranks=2)

    before, after = source.state_dict(), runs.latest(folder / "scaled").weights("raw")
    gradients = {name: before[name] - w for name, w in runs.latest(folder / "whole").weights("raw").items()}
    assert any(vgen.is_spatial(name) and g.abs().max() > 0.002 for name, g in gradients.items())
    for name, gradient in gradients.items():
        expected = (gradient * (0.25 if vgen.is_spatial(name) else 1)).clamp(-0.002, 0.002)
        torch.testing.assert_close(before[name] - after[name], expected, rtol=1e-3, atol=1e-6)


def test_a_resume_keeps_the_strategy_and_does_not_need_the_weights_file(folder):
    weights, _ = vgen.write_weights(folder / "models", vgen.unet(in_dim=3))
    common = [*NO_ENCODERS, "viz_interval=0", "num_workers=0", "decay_mode=none"]
    unbroken = cineloom.train("configs/t2v_train.yaml", [*common, "run_dir=unbroken"])
    cineloom.train("configs/t2v_train.yaml", [*common, "num_steps=1"])
    weights.unlink()
    runs.assert_same_state(cineloom.train("configs/t2v_train.yaml", common), unbroken)
    with pytest.raises(cineloom.UserError, match="resume_checkpoint: no such weights file"):
        cineloom.train("configs/t2v_train.yaml", [*common, "run_dir=fresh"])


def test_the_debug_flag_means_one_process(folder):
    assert "Slots, for 1 rank;" in train(*NO_ENCODERS, "parallel.nproc=2", "--debug", "--dry-run").out


def test_the_full_size_recipe_trains_scaled_down(folder):
    vgen.write_encoders(folder / "models")
    small = {
        "data": {"path": "data/videos", "resolution": [8, 8], "num_workers": 0, "batch_sizes": 1},
        "data.frame_lens": [1, 4],
        "data.sample_fps": [1, 8],
        "auto_encoder.pretrained": "models/sd.ckpt",
        "embedder": {"arch": vgen.CLIP, "pretrained": "models/open_clip_pytorch_model.bin"},
        "model": vgen.UNET | {"type": "UNet3D"},
        "preview": {"steps": 2, "count": 1},
        "train.steps": 2,
    }
    run = cineloom.train("t2v_1.4b", small)
    assert runs.saved_steps(run) == [2] and 0 < runs.losses(run)[-1] < 10
    assert cineloom.load(run).generate("a clip", steps=2).shape == (1, 4, 8, 8, 3)
