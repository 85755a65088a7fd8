"""A small random pipeline of each open video model, written by diffusers, and how to call the stock one."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from support import pretrained, wan

SIDE, FRAMES, FPS, STEPS = 32, 5, 8, 4
VISION = pretrained.VISION | {"image_size": 16, "patch_size": 8}
WORDS = ["<pad>", "<unk>", "a", "red", "blue", "cat", "sign", "the", "video", '"', "."]


def word_tokenizer(**options):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", **options)


LANGUAGE = {
    "vocab_size": len(WORDS),
    "hidden_size": pretrained.TEXT_DIM,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
}


def wan_pipeline(picture=False, clip=False, experts=False, five_b=False):
    import diffusers
    import transformers

    parts, channels = wan.parts(), 12 if picture else 4
    options = {"image_dim": 16, "added_kv_proj_dim": 24} if clip else {}
    parts["transformer"] = wan.transformer(in_channels=channels, **options)
    if clip:
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(
            transformers.CLIPVisionConfig(**VISION)
        )
        parts["image_processor"] = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    if experts:
        parts["transformer_2"] = wan.transformer(seed=1, in_channels=channels)
        parts["boundary_ratio"] = 0.9 if picture else 0.875
    if five_b:
        patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        parts |= {"vae": wan.auto_encoder(is_residual=True, **patches), "expand_timesteps": True}
    return (diffusers.WanImageToVideoPipeline if picture else diffusers.WanPipeline)(**parts)


def ltx_pipeline():
    import diffusers

    text_encoder, tokenizer = pretrained.t5()
    widths, layers, halvings = (8, 8, 8, 8), (1, 1, 1, 1, 1), (True, True, False, False)
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=widths,
        decoder_block_out_channels=widths,
        layers_per_block=layers,
        decoder_layers_per_block=layers,
        spatio_temporal_scaling=halvings,
        decoder_spatio_temporal_scaling=halvings,
        timestep_conditioning=True,
    )
    vae.latents_mean, vae.latents_std = torch.tensor(wan.LATENTS_MEAN), torch.tensor(wan.LATENTS_STD)
    vae.encoder.conv_out.conv.bias.data[-1] = -40  # as in the published one, the posterior is a point
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=12,
        cross_attention_dim=24,
        num_layers=2,
        caption_channels=pretrained.TEXT_DIM,
    )
    shifts = {"base_image_seq_len": 2, "base_shift": 0.95, "max_image_seq_len": 32, "max_shift": 2.05}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, shift_terminal=0.1, **shifts
    )
    return diffusers.LTXPipeline(scheduler, vae, text_encoder, tokenizer, transformer)


HUNYUAN = {
    "out_channels": 4,
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "num_refiner_layers": 1,
    "mlp_ratio": 2,
    "text_embed_dim": pretrained.TEXT_DIM,
    "rope_axes_dim": (4, 4, 4),
}


def hunyuan_pipeline():
    import diffusers
    from transformers import LlamaConfig, LlamaModel

    text_encoder_2, tokenizer_2 = pretrained.clip(8)
    return diffusers.HunyuanVideoPipeline(
        text_encoder=LlamaModel(LlamaConfig(**LANGUAGE)),
        tokenizer=word_tokenizer(),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            in_channels=4, num_layers=1, num_single_layers=1, pooled_projection_dim=8, **HUNYUAN
        ),
        vae=diffusers.AutoencoderKLHunyuanVideo(
            latent_channels=4, block_out_channels=(8, 8, 8, 8), layers_per_block=1, norm_num_groups=2
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7),
        text_encoder_2=text_encoder_2,
        tokenizer_2=tokenizer_2,
    )


def hunyuan15_pipeline(picture=False):
    import diffusers
    import transformers

    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 10000.0}
    glyphs = transformers.T5Config(vocab_size=384, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    chat = "{% for m in messages %}<| {{ m.role }} |> " + "the " * 13 + "{{ m.content }} . {% endfor %}"
    parts = {
        "text_encoder": transformers.Qwen2_5_VLTextModel(
            transformers.Qwen2_5_VLTextConfig(**LANGUAGE, rope_parameters=rope)
        ),
        "tokenizer": word_tokenizer(chat_template=chat),
        "text_encoder_2": transformers.T5EncoderModel(glyphs),
        "tokenizer_2": transformers.ByT5Tokenizer(),
        "transformer": diffusers.HunyuanVideo15Transformer3DModel(
            in_channels=9,
            num_layers=2,
            text_embed_2_dim=8,
            image_embed_dim=16,
            target_size=SIDE,
            task_type="i2v" if picture else "t2v",
            **HUNYUAN,
        ),
        "vae": diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4, block_out_channels=(8, 8, 8, 8, 8), layers_per_block=1, scaling_factor=1.7
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=5),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=4),
    }
    if not picture:
        return diffusers.HunyuanVideo15Pipeline(**parts)
    return diffusers.HunyuanVideo15ImageToVideoPipeline(
        **parts,
        image_encoder=transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)),
        feature_extractor=transformers.SiglipImageProcessor(size={"height": 16, "width": 16}),
    )


VARIANTS = {
    "wan21": wan_pipeline,
    "wan21_picture": partial(wan_pipeline, picture=True, clip=True),
    "wan22": partial(wan_pipeline, experts=True),
    "wan22_picture": partial(wan_pipeline, picture=True, experts=True),
    "wan22_5b": partial(wan_pipeline, five_b=True),
    "ltx": ltx_pipeline,
    "hunyuan": hunyuan_pipeline,
    "hunyuan15": hunyuan15_pipeline,
    "hunyuan15_picture": partial(hunyuan15_pipeline, picture=True),
}
#: Those that work both ways, with their stock pipeline for pictures.
EITHER = {"wan22_5b": "WanImageToVideoPipeline", "ltx": "LTXImageToVideoPipeline"}


def write(variant, folder):
    torch.manual_seed(0)
    VARIANTS[variant]().save_pretrained(folder)
    return folder


def scaled_down(run_dir, clips, folder):
    """Overrides of `finetune`."""
    return {
        "run_dir": run_dir,
        "device": "cpu",
        "model.pretrained": folder,
        "data.path": clips,
        "data.resolution": [SIDE, SIDE],
        "data.frame_lens": [FRAMES],
        "data.sample_fps": [FPS],
        "data.num_workers": 0,
        "diffusion.sample_steps": STEPS,
        "optimizer.lr": 0.03,
        "schedule.warmup_steps": 0,
        "train.steps": 2,
        "train.precision": "fp32",
        "preview.every": 0,
        "log.report": False,
    }


def arguments(*where, **more):
    """Those of the command `train`."""
    return ["--cfg", "finetune", *(f"{key}={value}" for key, value in (scaled_down(*where) | more).items())]


def open_stock(variant, folder, from_picture=False):
    import diffusers

    name = EITHER.get(variant) if from_picture else None
    pipeline = getattr(diffusers, name or "DiffusionPipeline").from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def call_stock(pipeline, prompt, noise, picture=None, guidance=None, **options):
    """Its clip `[1, frames, height, width, 3]`, or its latents shaped like `noise`."""
    name = type(pipeline).__name__
    options = {"num_frames": FRAMES, "num_inference_steps": STEPS, "output_type": "np"} | options
    if name != "HunyuanVideo15ImageToVideoPipeline":
        options |= {"width": SIDE, "height": SIDE}
    if picture is not None:
        options["image"] = Image.fromarray(picture)
    if guidance is not None and "15" in name:
        pipeline.guider = pipeline.guider.new(guidance_scale=guidance)
    elif guidance is not None:
        options["guidance_scale"] = guidance
    if not name.startswith("LTX"):
        return pipeline(prompt=prompt, latents=noise, **options).frames
    if picture is not None:  # given latents, it takes their first frame for the picture's
        pixels = pipeline.video_processor.preprocess(options["image"])
        shape = {"num_channels_latents": 4, "height": SIDE, "width": SIDE, "num_frames": 1}
        first = pipeline.prepare_latents(pixels, **shape)[0].transpose(1, 2).view(noise[:, :, :1].shape)
        noise = torch.cat([first, noise[:, :, 1:]], dim=2)
    out = pipeline(prompt=prompt, latents=pipeline._pack_latents(noise), frame_rate=FPS, **options).frames
    return out if isinstance(out, np.ndarray) else out.transpose(1, 2).reshape(noise.shape)
