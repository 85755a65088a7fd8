"""Small random models, written by the real libraries in their real formats."""

import json
import re
import string

import torch

TEXT_DIM = 16
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def t5(kind="t5", dim=TEXT_DIM):
    """A `t5` or `umt5` encoder, and a tokenizer of single characters."""
    import transformers

    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_letters, *string.digits, *",.&"]
    tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    config = getattr(transformers, f"{kind.upper()}Config")(
        vocab_size=len(pieces), d_model=dim, d_kv=4, d_ff=32, num_layers=2, num_heads=2
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{kind.upper()}EncoderModel")(config).eval(), tokenizer


def write_t5(folder, kind="t5", dim=TEXT_DIM, pipeline=False):
    """A transformers folder, or the two text parts of a pipeline folder."""
    encoder, tokenizer = t5(kind, dim)
    encoder.save_pretrained(folder / "text_encoder" if pipeline else folder)
    tokenizer.save_pretrained(folder / "tokenizer" if pipeline else folder)
    return folder


def clip(dim=TEXT_DIM):
    """CLIP's text tower, and a tokenizer of single characters."""
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = string.ascii_lowercase + string.digits
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer(vocab={t: i for i, t in enumerate(tokens)}, merges=[], model_max_length=77)
    config = CLIPTextConfig(
        vocab_size=len(tokens),
        hidden_size=dim,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    return CLIPTextModel(config).eval(), tokenizer


VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def write_clip(folder):
    """Both towers, with their tokenizer and their preprocessor."""
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

    text, tokenizer = clip()
    vision = VISION | {"image_size": 16, "patch_size": 4}
    model = CLIPModel(CLIPConfig(text_config=text.config.to_dict(), vision_config=vision, projection_dim=12))
    for part in (model, tokenizer, CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)):
        part.save_pretrained(folder)
    return folder


def write_depth_model(folder):
    from transformers import (
        DepthAnythingConfig,
        DepthAnythingForDepthEstimation,
        Dinov2Config,
        DPTImageProcessor,
    )

    backbone = Dinov2Config(**VISION, image_size=28, out_indices=[1, 2], reshape_hidden_states=False)
    sizes = {"reassemble_hidden_size": 16, "fusion_hidden_size": 8, "head_hidden_size": 8}
    config = DepthAnythingConfig(
        backbone_config=backbone, neck_hidden_sizes=[8, 8], reassemble_factors=[2, 1], **sizes
    )
    torch.manual_seed(0)
    model = shaken(DepthAnythingForDepthEstimation(config))
    model.head.conv3.bias.data.fill_(1)  # or its last ReLU might leave nothing
    model.save_pretrained(folder)
    DPTImageProcessor(size={"height": 28, "width": 28}).save_pretrained(folder)
    return folder


def write_dino(folder):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    shaken(Dinov2Model(Dinov2Config(**VISION, image_size=28))).save_pretrained(folder)
    return folder


def vae(channels=(32, 32), layers=1, **options):
    """Stable Diffusion's autoencoder, shrinking each side twice. LDM's always has 32 norm groups."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    return AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * len(channels),
        up_block_types=["UpDecoderBlock2D"] * len(channels),
        block_out_channels=channels,
        layers_per_block=layers,
        **options,
    ).eval()


def write_stable_diffusion(folder, prediction_type="epsilon", **unet_options):
    """A pipeline for images whose sides are multiples of 4."""
    from diffusers import PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel

    text_encoder, tokenizer = clip()
    architecture = {
        "sample_size": 8,
        "block_out_channels": (8, 16),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": TEXT_DIM,
    }
    StableDiffusionPipeline(
        vae=vae(),
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        unet=UNet2DConditionModel(**architecture | unet_options),
        scheduler=PNDMScheduler(
            **BETAS, prediction_type=prediction_type, skip_prk_steps=True, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def unet3d(**options):
    from diffusers import UNet3DConditionModel

    architecture = {
        "block_out_channels": (32, 64),
        "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
        "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
        "layers_per_block": 1,
        "attention_head_dim": 8,
        "cross_attention_dim": TEXT_DIM,
    }
    torch.manual_seed(0)
    return shaken(UNet3DConditionModel(**architecture | options))


def write_modelscope(folder, **unet_options):
    """A pipeline in the layout of ModelScope's text-to-video model."""
    from diffusers import DDIMScheduler, TextToVideoSDPipeline

    scheduler = DDIMScheduler(**BETAS, clip_sample=False, set_alpha_to_one=False, steps_offset=1)
    TextToVideoSDPipeline(vae(), *clip(), unet3d(**unet_options), scheduler).save_pretrained(folder)
    return folder


def shaken(model):
    """No tensor is left at zero or one, where a wrong name would go unnoticed."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return model.eval()


def ldm_state(network, prefix="first_stage_model."):
    """The tensors of diffusers' autoencoder as a Stable Diffusion checkpoint has them."""
    top = len(network.config.block_out_channels) - 1
    renames = [
        (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
        (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
        (r"up_blocks\.(\d)\.resnets", lambda m: f"up.{top - int(m[1])}.block"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"up.{top - int(m[1])}.upsample"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"to_([qkv])", r"\1"),
        (r"to_out\.0", "proj_out"),
        ("group_norm", "norm"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
    ]
    state = {}
    for name, tensor in network.state_dict().items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        state[prefix + name] = tensor[:, :, None, None] if tensor.ndim == 2 else tensor
    return state


def write_ldm_checkpoint(path, network=None):
    """A whole model's `.ckpt`: the autoencoder lies among other tensors."""
    others = {"betas": torch.ones(3), "model.diffusion_model.out.2.bias": torch.zeros(4)}
    torch.save({"state_dict": ldm_state(network or vae()) | others, "global_step": 7}, path)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
