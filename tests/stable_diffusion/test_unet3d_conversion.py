"""The 3D UNet to and from UNet3DConditionModel, and the recipe that starts from ModelScope's."""

import shutil

import numpy as np
import pytest
import torch
from support import pretrained, runs

import cineloom
from cineloom import UserError
from cineloom.modules.models.unet3d.unet import UNet3D
from cineloom.tools.cli import main

SMALL = {"dim": 32, "dim_mult": [1, 2], "num_res_blocks": 1, "attn_scales": [1], "head_dim": 8}


def small(**arguments):
    return UNet3D(**SMALL | {"context_dim": pretrained.TEXT_DIM} | arguments).eval()


def assert_same_outputs(ours, theirs):
    x, t, y = torch.randn(2, 4, 3, 8, 4), torch.tensor([3, 800]), torch.randn(2, 5, pretrained.TEXT_DIM)
    with torch.no_grad():
        expected = theirs(x, t, y).sample
        assert expected.std() > 0.1
        torch.testing.assert_close(ours(x, t, y), expected, atol=1e-4, rtol=0)


def train(run_dir, clips, folder, overrides=None):
    """`t2v_modelscope` on 4 frames of 16x16."""
    sources = {f"{key}.pretrained": folder for key in ("model", "auto_encoder", "embedder")}
    data = {"data.path": clips, "data.resolution": [16, 16], "data.frame_lens": [4], "data.num_workers": 0}
    short = {"train.steps": 1, "train.precision": "fp32", "preview.every": 0, "device": "cpu"}
    if "model" in (overrides or {}):
        del sources["model.pretrained"]
    return cineloom.train("t2v_modelscope", {"run_dir": run_dir} | sources | data | short | (overrides or {}))


@pytest.fixture(scope="module")
def modelscope(tmp_path_factory):
    return pretrained.write_modelscope(tmp_path_factory.mktemp("modelscope"))


@pytest.mark.parametrize("place", ["", "unet", "unet/diffusion_pytorch_model.safetensors"])
def test_load_weights_takes_a_pipeline_a_folder_or_a_file(modelscope, place):
    cineloom.load_weights(model := small(), modelscope / place)
    assert_same_outputs(model, pretrained.unet3d())


def test_shards_are_joined_and_other_copies_of_the_weights_ignored(tmp_path):
    theirs = pretrained.unet3d()
    theirs.save_pretrained(tmp_path, max_shard_size="2MB")
    pretrained.shaken(pretrained.unet3d()).save_pretrained(tmp_path, variant="non_ema")
    cineloom.load_weights(model := small(), tmp_path)
    assert_same_outputs(model, theirs)


def test_a_deeper_model_converts_there_and_back():
    arguments = {"dim_mult": [1, 1, 2], "num_res_blocks": 2, "attn_scales": [0.5, 0.25], "out_dim": 3}
    ours = pretrained.shaken(small(**arguments))
    theirs = ours.to_diffusers()["unet"]
    assert_same_outputs(ours, theirs)
    torch.testing.assert_close(ours.rename_foreign(theirs.state_dict()), dict(ours.state_dict()))


def test_the_full_size_is_diffusers_default_model():
    from diffusers import UNet3DConditionModel

    with torch.device("meta"):
        ours, theirs = UNet3D(), UNet3DConditionModel()
    shapes = [{k: t.shape for k, t in m.state_dict().items()} for m in (ours.to_diffusers()["unet"], theirs)]
    assert shapes[0] == shapes[1] and len(shapes[0]) == 1480


@pytest.mark.parametrize(
    "setting",
    [{"use_fps_condition": True}, {"temporal_attention": False}, {"num_heads": 4}, {"dim_mult": [2, 2]}],
)
def test_what_diffusers_cannot_express_is_refused_by_name(setting):
    with pytest.raises(UserError, match=rf"model\.{next(iter(setting))}"):
        small(**setting).to_diffusers()


def test_weights_for_other_heads_are_refused_though_their_shapes_fit(modelscope):
    with pytest.raises(UserError, match=r"model\.head_dim: is 16, but these weights from diffusers need 8"):
        cineloom.load_weights(small(head_dim=16, num_heads=4), modelscope)


def test_a_setting_that_unet3d_lacks_is_refused_by_name(tmp_path):
    pretrained.unet3d(norm_num_groups=8).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="UNet3D cannot have norm_num_groups 8"):
        cineloom.MODEL.build({"type": "ModelScopeUNet", "pretrained": str(tmp_path)})


@pytest.mark.parametrize("key", ["init_from", "pretrain"])
def test_a_run_starts_from_a_diffusers_folder(modelscope, clips, tmp_path, key):
    start = modelscope if key == "init_from" else {"type": "load_matching", "resume_checkpoint": modelscope}
    overrides = {"model": {"type": "UNet3D", **SMALL}, key: start, "optimizer.lr": 0}
    assert_same_outputs(
        cineloom.load(train(tmp_path, clips, modelscope, overrides)).model, pretrained.unet3d()
    )


def test_the_recipe_trains_resumes_and_exports_to_the_stock_pipeline(modelscope, clips, tmp_path):
    from diffusers import DiffusionPipeline

    unet = {"model.pretrained": shutil.copytree(modelscope, tmp_path / "copy")}
    run = train(tmp_path / "run", clips, modelscope, unet)
    shutil.rmtree(tmp_path / "copy")
    train(run, clips, modelscope, unet | {"train.steps": 2})
    assert runs.saved_steps(run) == [1, 2]
    assert main(["export", str(run), "--format=diffusers", f"--out={tmp_path}/export"]) == 0

    ours, stock = cineloom.load(run), DiffusionPipeline.from_pretrained(tmp_path / "export")
    before, after = pretrained.unet3d().state_dict(), stock.unet.state_dict()
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-4
    theirs = stock("a cat", latents=ours.starting_noise(1), num_frames=4, num_inference_steps=3).frames
    np.testing.assert_allclose(ours.generate("a cat", steps=3, as_float=True), theirs, atol=1e-3, rtol=0)


def test_the_recipe_keeps_the_folders_noise_schedule(modelscope, clips, tmp_path):
    with pytest.raises(UserError, match=r"diffusion\.schedule=linear_sd"):
        train(tmp_path, clips, modelscope, {"diffusion.schedule": "cosine"})
