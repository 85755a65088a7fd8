import shutil

import numpy as np
import pytest
import torch
from support import pretrained, runs
from support.wan import LATENTS_MEAN, LATENTS_STD, scaled_down, write_wan

import cineloom
from cineloom.modules.families.wan.autoencoder import AutoencoderKLWan
from cineloom.modules.families.wan.transformer import WanTransformer
from cineloom.tools.cli import main
from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError
from cineloom.utils.seeding import derive_seed

HUB_NAME = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
PROMPT = "a  cat &amp; a dog\n"
LORA = {"lora": {"rank": 2, "alpha": 6, "targets": ["attn1", "attn2", "ffn"]}}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return write_wan(tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, clips, wan):
    run_dir = tmp_path_factory.mktemp("run")
    cineloom.train("wan_lora", scaled_down(run_dir, clips, wan) | LORA)
    return run_dir


def export(run, out, format):
    assert main(["export", str(run), "--out", str(out), "--format", format]) == 0
    return out


def ours(run):
    return cineloom.load(run).generate(PROMPT, seed=3, as_float=True)


def stock(pipeline):
    generator = torch.Generator().manual_seed(derive_seed(3, "prompt", 0))
    return pipeline(
        PROMPT, width=32, height=16, num_frames=5, num_inference_steps=3, generator=generator
    ).frames


def test_the_stock_pipeline_agrees_on_a_lora_export_merged_or_as_adapters(lora_run, wan, tmp_path):
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    out, expected = export(lora_run, tmp_path / "out", "diffusers"), ours(lora_run)
    np.testing.assert_allclose(stock(WanPipeline.from_pretrained(out)), expected, atol=1e-4, rtol=0)

    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(out, subfolder="scheduler")
    base = WanPipeline.from_pretrained(wan, scheduler=scheduler)
    assert np.abs(stock(base) - expected).max() > 0.02
    base.load_lora_weights(out)
    np.testing.assert_allclose(stock(base), expected, atol=1e-4, rtol=0)


def test_the_stock_pipeline_agrees_on_a_full_fine_tune(clips, wan, tmp_path):
    from diffusers import WanPipeline

    cineloom.train("wan_lora", scaled_down(tmp_path / "run", clips, wan) | {"lora": None})
    out = export(tmp_path / "run", tmp_path / "out", "diffusers")
    assert not list(out.glob("*lora*"))
    expected = ours(tmp_path / "run")
    np.testing.assert_allclose(stock(WanPipeline.from_pretrained(out)), expected, atol=1e-4, rtol=0)


def test_a_moved_base_takes_one_override_and_a_native_export_needs_none(clips, wan, tmp_path):
    run, copy = tmp_path / "run", shutil.copytree(wan, tmp_path / "copy")
    as_shipped = {"train.precision": "bf16", "embedder.dtype": "bf16", "preview.every": 4}
    cineloom.train("wan_lora", scaled_down(run, clips, copy) | as_shipped)
    assert list((run / "samples").rglob("*.mp4"))
    expected, out = cineloom.load(run).generate(PROMPT), export(run, tmp_path / "out", "native")
    shutil.rmtree(copy)
    with pytest.raises(UserError, match="pretrained: no such folder"):
        cineloom.load(run)
    assert (cineloom.load(run, overrides={"model.pretrained": wan}).generate(PROMPT) == expected).all()
    assert (cineloom.load(out).generate(PROMPT) == expected).all()


def test_another_pretrained_base_is_refused(lora_run, tmp_path):
    other = write_wan(tmp_path, ffn_dim=16)
    with pytest.raises(UserError, match=r"model\.pretrained: the weights from .* are not the base"):
        cineloom.load(lora_run, overrides={"model.pretrained": other / "transformer"})


def test_two_sharded_ranks_equal_one_rank(clips, wan, tmp_path):
    cineloom.train(
        "wan_lora", scaled_down(tmp_path / "one", clips, wan) | {"train.grad_accum": 2, "optimizer.eps": 1e-4}
    )
    overrides = scaled_down(tmp_path / "two", clips, wan) | {
        "parallel.strategy": "fsdp",
        "optimizer.eps": 1e-4,
    }
    runs.jobs.run("train", "--cfg", "wan_lora", *(f"{k}={v}" for k, v in overrides.items()), ranks=2)
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", tolerance=1e-4)


def test_the_dry_run_counts_the_published_model_offline(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("it downloads"))
    assert main(["train", "--cfg", "wan_lora", "--dry-run", "device=cuda"]) == 0
    out, adapters = capsys.readouterr().out, 30 * 8 * 2 * 32 * 1536
    assert f"trained by LoRA: {adapters}\nparameters: {1_418_996_800 + adapters}\n" in out
    assert "without activations" not in out


def test_the_encoders_follow_the_model_only_to_a_whole_pipeline(wan):
    def sources(overrides):
        cfg = load_config("wan_lora", overrides)
        return [cfg[key].pretrained for key in ("auto_encoder", "embedder")]

    assert sources({"model.pretrained": wan}) == [str(wan), str(wan)]
    assert sources({"model.pretrained": "some/other"}) == ["some/other", "some/other"]
    assert sources({"model.pretrained": wan, "embedder.pretrained": "my/t5"}) == [str(wan), "my/t5"]
    assert sources({"model.pretrained": wan / "transformer"}) == [HUB_NAME, HUB_NAME]
    assert sources({"model.pretrained": None}) == [HUB_NAME, HUB_NAME]


@torch.no_grad()
def test_latents_are_causal_and_normalised_by_channel(wan):
    auto_encoder = AutoencoderKLWan(str(wan), {"type": "DiagonalGaussian", "deterministic": True})
    pixels = torch.rand(2, 3, 9, 16, 32, generator=torch.Generator().manual_seed(0)) * 2 - 1
    latents = auto_encoder.sample_latents(auto_encoder.encode(pixels))
    assert latents.shape == (2, 4, 3, 2, 4)
    early = auto_encoder.sample_latents(auto_encoder.encode(pixels[:, :, :5]))
    torch.testing.assert_close(early, latents[:, :, :2])

    raw = auto_encoder.network.encode(pixels).latent_dist.mode()
    mean, std = (torch.tensor(values).view(4, 1, 1, 1) for values in (LATENTS_MEAN, LATENTS_STD))
    torch.testing.assert_close(latents, (raw - mean) / std)
    torch.testing.assert_close(
        auto_encoder.decode(latents), auto_encoder.network.decode(raw).sample, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.frame_lens": [1, 8]}, r"data\.frame_lens: the autoencoder takes 4k\+1 frames"),
        ({"data.resolution": [24, 16]}, r"data\.resolution: .* multiples of 16"),
    ],
)
def test_shapes_that_wan_cannot_take_are_refused(clips, wan, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        cineloom.train("wan_lora", scaled_down(tmp_path, clips, wan) | overrides)


def test_other_models_are_refused_by_what_they_are(tmp_path):
    with pytest.raises(UserError, match="image-to-video"):
        WanTransformer(4, 16, str(write_wan(tmp_path / "i2v", image_dim=8, added_kv_proj_dim=24)))
    pretrained.vae().save_pretrained(tmp_path / "sd")
    with pytest.raises(UserError, match="AutoencoderKLWan, not AutoencoderKL"):
        AutoencoderKLWan(str(tmp_path / "sd"))


def test_pretrained_weights_are_not_trained_on_another_target_by_mistake(clips, wan, tmp_path):
    with pytest.raises(UserError, match="trained with FlowMatching"):
        cineloom.train(
            "wan_lora", scaled_down(tmp_path, clips, wan) | {"diffusion.type": "GaussianDiffusion"}
        )


def test_an_export_says_how_the_stock_pipeline_treats_texts_otherwise(lora_run, tmp_path, capsys):
    texts = ["embedder.max_length=32", "embedder.clean_text=false"]
    assert main(["export", str(lora_run), "--out", str(tmp_path), "--format", "diffusers", *texts]) == 0
    warnings = capsys.readouterr().err
    assert "max_sequence_length=32" in warnings
    assert "cleans its prompts" in warnings
