"""Equal samples say nothing of the loss. Here the stock pipeline must give what a run was fitted to."""

import numpy as np
import pytest
import torch
from support import jobs
from support.families import EITHER, FPS, FRAMES, SIDE, VARIANTS, call_stock, open_stock, scaled_down

import cineloom
from cineloom.modules.diffusion.flow import FlowMatching
from cineloom.modules.families.wan.autoencoder import AutoencoderKLWan
from cineloom.utils.media.read import read_clip
from cineloom.utils.media.write import write_video

COLOURS = {"red": (230, 30, 30), "blue": (20, 60, 220)}
FIT = {
    "lora": None,
    "data.batch_sizes": 2,
    "data.shorter_frame_lens": [],
    "auto_encoder.posterior": {"type": "DiagonalGaussian", "deterministic": True},
    "task.p_zero": 0,
    "optimizer": {"lr": 0.01, "weight_decay": 0},
    "schedule": {"type": "linear", "warmup_steps": 5},
    "train.steps": 200,
    "log.every": 0,
}
NEAR = 0.25  # of the distance between the two clips' latents


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat")
    for name, colour in COLOURS.items():
        write_video(folder / f"{name}.mp4", np.full((FRAMES, SIDE, SIDE, 3), colour, np.uint8), FPS)
        (folder / f"{name}.txt").write_text(name)
    return folder


@torch.no_grad()
def stock_latents(vae, clip):
    """As the stock pipelines' denoisers have them."""
    raw = vae.encode(torch.from_numpy(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mode()
    if "Hunyuan" in type(vae).__name__:
        return raw * vae.config.scaling_factor
    owner = vae if "LTX" in type(vae).__name__ else vae.config
    mean, std = (torch.as_tensor(v).view(-1, 1, 1, 1) for v in (owner.latents_mean, owner.latents_std))
    return (raw - mean) / std


@torch.no_grad()
def seeing_colours(variant):
    """A random encoder gives about the same latents for all clips. This one maps each pixel by itself."""
    torch.manual_seed(0)
    pipeline = VARIANTS[variant]()
    for name, layer in pipeline.vae.named_modules():
        if name.startswith(("encoder", "quant_conv")) and isinstance(
            layer, torch.nn.Conv2d | torch.nn.Conv3d
        ):
            taps = [-1, *(side // 2 for side in layer.kernel_size[-2:])][-len(layer.kernel_size) :]
            tap = layer.weight.zero_()[..., *taps]
            if "time_conv" in name:  # Wan's first frame goes past this one
                tap.copy_(torch.eye(len(tap))), layer.bias.zero_()
            else:
                tap.normal_(std=(20 if "downsampler.resample" in name else 2) / layer.in_channels**0.5)
    if "hunyuan15" in variant:
        pipeline.vae.register_to_config(scaling_factor=0.08)
    return pipeline


def miss(variant, flat, folder):
    """How far the stock pipeline ends from a caption's latents at worst, relative to the other caption's."""
    seeing_colours(variant).save_pretrained(source := folder / "source")
    own = {} if "wan21_picture" in variant else {"embedder.max_length": 24}
    if variant == "hunyuan":  # its random Llama hardly tells the captions apart
        own |= {"train.steps": 300, "data.batch_sizes": 4}
    if "hunyuan15" in variant:  # nearly all of its weights, and without an effect here
        own["optimizer.lr_factors"] = {"context_embedder_2": 0}
    if variant.startswith("wan22"):  # two experts, or two ways to start, share the updates
        own |= {"train.steps": 300, "data.batch_sizes": 8}
    cineloom.train("finetune", scaled_down(folder / "run", flat, source) | FIT | own)
    jobs.run("export", folder / "run", "--format", "diffusers", "--out", folder / "out")
    clips = {name: read_clip(flat / f"{name}.mp4", FRAMES, FPS, 0, (SIDE, SIDE)) for name in COLOURS}
    options = {"guidance": 1, "output_type": "latent", "num_inference_steps": 6}
    options |= {"max_sequence_length": 24} if "embedder.max_length" in own and "15" not in variant else {}
    misses = []
    for has_picture in [False, True] if variant in EITHER else ["picture" in variant]:
        stock = open_stock(variant, folder / "out", has_picture)
        wanted = {name: stock_latents(stock.vae, clip) for name, clip in clips.items()}
        for name, latents in wanted.items():
            noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(1))
            made = call_stock(stock, name, noise, clips[name][0] if has_picture else None, **options)
            misses.append((made - latents).norm() / (wanted["red"] - wanted["blue"]).norm())
    return float(max(misses))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_stock_pipeline_gives_each_captions_latents(variant, flat, tmp_path, monkeypatch):
    monkeypatch.setattr("cineloom.modules.families.hunyuan.v15.encoders.GLYPH_LENGTH", 1)  # all padding here
    assert miss(variant, flat, tmp_path) < NEAR


def reversed_target(self, denoise, x0, levels, noise=None, loss_at=FlowMatching.loss_at):
    return loss_at(self, lambda x, t: -denoise(x, t), x0, levels, noise)


@pytest.mark.parametrize(
    "fault",
    [(FlowMatching, "loss_at", reversed_target), (AutoencoderKLWan, "normalised", lambda self, raw: raw)],
    ids=["sign", "normalisation"],
)
def test_it_does_not_after_training_with_a_fault(fault, flat, tmp_path, monkeypatch):
    monkeypatch.setattr(*fault)
    assert miss("wan21", flat, tmp_path) > 2 * NEAR
