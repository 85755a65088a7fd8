"""A small random Wan pipeline, written by diffusers, and the overrides that scale the recipe down to it."""

import torch
from support import pretrained

LATENTS_MEAN, LATENTS_STD = [0.5, -0.3, 0.1, 1.0], [2.0, 0.5, 1.5, 3.0]


def auto_encoder(**options):
    from diffusers import AutoencoderKLWan

    return AutoencoderKLWan(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 2, 2],
        num_res_blocks=1,
        latents_mean=LATENTS_MEAN,
        latents_std=LATENTS_STD,
        **options,
    )


def transformer(seed=0, **options):
    from diffusers import WanTransformer3DModel

    architecture = {
        "num_attention_heads": 2,
        "attention_head_dim": 12,
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": pretrained.TEXT_DIM,
        "freq_dim": 32,
        "ffn_dim": 32,
        "num_layers": 2,
    }
    torch.manual_seed(seed)
    return WanTransformer3DModel(**architecture | options)


def parts():
    """All but the transformer."""
    from diffusers import UniPCMultistepScheduler

    text_encoder, tokenizer = pretrained.t5("umt5")
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return {
        "tokenizer": tokenizer,
        "text_encoder": text_encoder,
        "vae": auto_encoder(),
        "scheduler": scheduler,
    }


def write_wan(folder, **transformer_options):
    from diffusers import WanPipeline

    WanPipeline(**parts(), transformer=transformer(**transformer_options)).save_pretrained(folder)
    return folder


def scaled_down(run_dir, clips, folder):
    return {
        "run_dir": run_dir,
        "device": "cpu",
        "model.pretrained": folder,
        "embedder.dtype": "fp32",
        "data.path": clips,
        "data.resolution": [32, 16],
        "data.frame_lens": [1, 5],
        "data.sample_fps": [8, 8],
        "data.num_workers": 0,
        "diffusion.sample_steps": 3,
        "optimizer.lr": 0.03,
        "schedule.warmup_steps": 0,
        "train.steps": 4,
        "train.precision": "fp32",
        "preview.every": 0,
    }
