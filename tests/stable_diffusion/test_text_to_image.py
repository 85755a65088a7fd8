"""The text-to-image recipes, from a Stable Diffusion folder and from scratch, and their exports."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import jobs, pretrained, runs

import cineloom
from cineloom import UserError
from cineloom.tools.cli import main
from cineloom.utils.config import load_config

PROMPTS = ["a red square", "two birds"]
TINY_UNET = {
    "type": "UNet2D",
    "block_out_channels": [8, 16],
    "layers_per_block": 1,
    "attention_levels": [0],
    "num_heads": 2,
    "norm_num_groups": 4,
}
FITTED = {
    "auto_encoder.pretrained": None,
    "auto_encoder.block_out_channels": [8, 8],
    "auto_encoder.layers_per_block": 1,
    "auto_encoder.norm_num_groups": 2,
    "auto_encoder.fit_steps": 20,  # or its pictures would still be nearly flat
    "auto_encoder.fit_lr": 0.01,
}


def settings(run_dir, images, folder):
    """`t2i` at 16x16, with all three networks from `folder`."""
    sources = {f"{key}.pretrained": str(folder) for key in ("model", "auto_encoder", "embedder")}
    data = {
        "data.path": str(images),
        "data.resolution": [16, 16],
        "data.batch_sizes": 2,
        "data.num_workers": 0,
    }
    return {"run_dir": str(run_dir), "device": "cpu", "train.epochs": 1} | sources | data


def train(run_dir, images, folder, overrides=None):
    return cineloom.train("t2i", settings(run_dir, images, folder) | (overrides or {}))


def export(run, out, format="diffusers", *overrides):
    assert main(["export", str(run), "--out", str(out), "--format", format, *overrides]) == 0
    return out


def assert_stock_pipeline_agrees(run, folder, steps, **options):
    from diffusers import DiffusionPipeline

    ours, stock = cineloom.load(run), DiffusionPipeline.from_pretrained(folder)
    assert type(stock).__name__ == "StableDiffusionPipeline"
    noise = ours.starting_noise(len(PROMPTS), seed=3)[:, :, 0]
    theirs = stock(PROMPTS, latents=noise, num_inference_steps=steps, output_type="np", **options).images
    assert theirs.std() > 0.05
    found = ours.generate(PROMPTS, seed=3, steps=steps, as_float=True, **options)
    np.testing.assert_allclose(found[:, 0], theirs, atol=1e-3, rtol=0)
    return theirs


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, images, stable_diffusion):
    overrides = {"train.epochs": 2, "checkpoint.every": [2, "epoch"], "checkpoint.keep": 0}
    return train(tmp_path_factory.mktemp("tuned"), images, stable_diffusion, overrides)


def test_the_full_recipe_has_the_reference_settings_and_stable_diffusions_size(capsys):
    cfg = load_config("t2i")
    assert (cfg.data.resolution, cfg.data.dataset.flip, cfg.diffusion.mean_type) == ([512, 512], True, "eps")
    assert cfg.auto_encoder.posterior.deterministic and cfg.optimizer.weight_decay == 0.01
    assert cfg.checkpoint.every == [1000, "epoch"]
    assert main(["train", "--cfg", "t2i", "--dry-run"]) == 0
    assert "parameters: 859520964" in capsys.readouterr().out


def test_checkpoints_come_at_an_interval_and_after_each_epoch(tuned):
    assert runs.saved_steps(tuned) == [2, 3, 4, 6]


def test_training_starts_from_the_folders_weights(tuned, stable_diffusion):
    from diffusers import UNet2DConditionModel

    before = UNet2DConditionModel.from_pretrained(stable_diffusion / "unet").state_dict()
    after = cineloom.load(tuned).model.network.state_dict()
    assert 0 < max((after[name] - before[name]).abs().max() for name in before) < 1e-3


def test_sample_and_the_stock_pipeline_agree(tuned, tmp_path):
    folder = export(tuned, tmp_path / "export")
    assert_stock_pipeline_agrees(tuned, folder, steps=7, guidance_rescale=0.7)
    expected = assert_stock_pipeline_agrees(tuned, folder, steps=5)
    prompts = [word for prompt in PROMPTS for word in ("--prompt", prompt)]
    assert main(["sample", str(tuned), *prompts, "--seed=3", "--steps=5", f"--out={tmp_path}/png"]) == 0
    written = np.stack([np.asarray(Image.open(path)) for path in sorted(tmp_path.glob("png/*.png"))])
    np.testing.assert_allclose(written / 255, expected, atol=1e-3 + 0.5 / 255, rtol=0)


def test_they_agree_with_a_fitted_autoencoder_and_zero_terminal_snr(images, stable_diffusion, tmp_path):
    diffusion = {
        "diffusion.schedule": "cosine",
        "diffusion.zero_terminal_snr": True,
        "diffusion.mean_type": "v",
    }
    scratch = {"model.pretrained": None} | {f"model.{key}": value for key, value in TINY_UNET.items()}
    run = train(tmp_path / "run", images, stable_diffusion, FITTED | diffusion | scratch)
    assert cineloom.load(run).task.auto_encoder.shift.abs().max() > 0.05
    assert_stock_pipeline_agrees(run, export(run, tmp_path / "export"), steps=6)


def test_a_run_outlives_the_folder_that_its_unet_came_from(tuned, images, stable_diffusion, tmp_path):
    folder = shutil.copytree(stable_diffusion, tmp_path / "folder")
    source = {"model.pretrained": str(folder)}
    run = train(tmp_path / "run", images, stable_diffusion, source)
    shutil.rmtree(folder)
    train(run, images, stable_diffusion, source | {"train.epochs": 2})
    runs.assert_same_state(run, tuned)
    assert np.array_equal(*(cineloom.load(r).generate("a", steps=2) for r in (run, tuned)))


def test_a_native_export_needs_no_folder_and_a_run_says_which_it_needs(images, stable_diffusion, tmp_path):
    folder = shutil.copytree(stable_diffusion, tmp_path / "folder")
    run = train(tmp_path / "run", images, folder)
    expected = cineloom.load(run).generate("a", steps=2)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no such folder: .*folder\. If it has moved, set auto_encoder\.pre"):
        cineloom.load(run)
    export(
        run, tmp_path / "export", "native", f"auto_encoder.pretrained={moved}", f"embedder.pretrained={moved}"
    )
    shutil.rmtree(moved)
    assert np.array_equal(cineloom.load(tmp_path / "export").generate("a", steps=2), expected)


def test_the_small_recipe_exports_the_parts_that_have_a_counterpart(images, tmp_path, capsys):
    from diffusers import UNet2DConditionModel

    overrides = {"run_dir": tmp_path / "run", "data.path": images, "data.batch_sizes": 2, "preview.every": 0}
    run = cineloom.train("t2i_small", overrides | {"auto_encoder.fit_steps": 1, "train.steps": 2})
    folder = export(run, tmp_path / "export")
    assert "embedder: HashEmbedder has no counterpart" in capsys.readouterr().err
    assert {path.name for path in folder.iterdir()} == {"unet", "vae", "scheduler"}
    exported = UNet2DConditionModel.from_pretrained(folder / "unet")
    torch.testing.assert_close(exported.state_dict(), cineloom.load(run).model.network.state_dict())


def test_two_sharded_ranks_that_recompute_equal_one_rank(images, stable_diffusion, tmp_path):
    common = {"optimizer": {"type": "SGD", "lr": 0.01}}
    one = train(tmp_path / "one", images, stable_diffusion, common | {"train.grad_accum": 2})
    sharded = {"parallel.strategy": "fsdp", "train.activation_checkpointing": "full"}
    two = settings(tmp_path / "two", images, stable_diffusion) | common | sharded
    jobs.run("train", "--cfg", "t2i", *(f"{key}={value}" for key, value in two.items()), ranks=2)
    runs.assert_same_state(one, tmp_path / "two", tolerance=1e-5)


def test_another_target_than_the_folders_is_refused_with_the_fix(images, tmp_path):
    folder = pretrained.write_stable_diffusion(tmp_path / "folder", prediction_type="v_prediction")
    with pytest.raises(UserError, match=r"Set diffusion\.mean_type=v, or model\.keep_schedule=false"):
        train(tmp_path / "run", images, folder)
    with pytest.raises(UserError, match=r"diffusion\.mean_type=v"):
        train(tmp_path / "run", images, folder, {"model.pretrained": folder / "unet"})
    assert runs.saved_steps(train(tmp_path / "run", images, folder, {"model.keep_schedule": False})) == [3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.frame_lens": [4]}, r"data\.frame_lens: UNet2D takes at most 1, got 4"),
        ({"data.resolution": [18, 16]}, "multiples of 4"),
        (FITTED | {"auto_encoder.latent_channels": 2}, "has in_channels 4, but the auto_encoder gives 2"),
    ],
)
def test_what_the_unet_cannot_take_is_refused(clips, stable_diffusion, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, clips, stable_diffusion, overrides)


def test_a_unet_that_wants_further_conditions_is_refused(tmp_path):
    folder = pretrained.write_stable_diffusion(tmp_path, num_class_embeds=3)
    with pytest.raises(UserError, match=r"further conditions \(num_class_embeds\)"):
        cineloom.MODEL.build({"type": "UNet2D", "pretrained": str(folder)})


def test_masked_text_is_ignored_and_blocks_run_in_their_order():
    model = cineloom.MODEL.build(TINY_UNET | {"context_dim": 6})
    x, t, y = torch.randn(2, 4, 1, 4, 4), torch.tensor([5, 900]), torch.randn(2, 5, 6)
    called = []
    for block in model.repeated_blocks():
        block.register_forward_hook(lambda block, inputs, output: called.append(block))
    masked = model(x, t, y, y_mask=torch.arange(5).expand(2, 5) < 3)
    assert called == model.repeated_blocks()
    torch.testing.assert_close(masked, model(x, t, y[:, :3]))
