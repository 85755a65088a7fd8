"""A small working folder as a VGen user has it: a config with every key, lists, and weights."""

import json

import numpy as np
import torch
from PIL import Image
from support import runs

from cineloom import MODEL

UNET = {
    "type": "UNetSD_T2VBase",
    "context_dim": 16,
    "dim": 32,
    "dim_mult": [1],
    "num_heads": 2,
    "head_dim": 8,
    "num_res_blocks": 1,
    "attn_scales": [1.0],
    "use_fps_condition": True,
}
CLIP = {
    "embed_dim": 12,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1},
    "text_cfg": {"width": 16, "heads": 2, "layers": 2},
}

BASE = """\
TASK_TYPE: train_t2v_entrance
ENABLE: true
DATASET: webvid10m
UNet: {'type': 'UNetSD_T2VBase', 'dim': 32, 'dim_mult': [1, 2]}
num_steps: 100
"""

EVERY_KEY = """\
_BASE: ./base.yaml
debug: False
frame_lens: [1, 4]
sample_fps: [8]
batch_sizes: {"1": 2, "4": 1}
resolution: [16, 8]
vit_resolution: [16, 16]
mean: [0.5, 0.5, 0.5]
std: [0.5, 0.5, 0.5]
vit_mean: [0.48, 0.46, 0.41]
vit_std: [0.27, 0.26, 0.28]
num_workers: 1
prefetch_factor: 3
vid_dataset: {
    'type': 'VideoDataset',
    'data_list': ['data/vid_list.txt', ],
    'data_dir_list': ['data/videos/', ],
    'resolution': [16, 8], 'vit_resolution': [16, 16],
    'get_first_frame': True,
    'max_words': 1000,
}
img_dataset: {
    'type': 'ImageDataset',
    'data_list': ['data/img_list.txt'],
    'data_dir_list': ['data/images'],
    'resolution': [16, 8], 'vit_resolution': [16, 16],
    'max_words': 1000
}
embedder: {
    'type': 'FrozenOpenCLIPTextVisualEmbedder',
    'arch': 'models/clip.json',
    'layer': 'penultimate',
    'vit_resolution': [16, 16],
    'pretrained': 'models/open_clip_pytorch_model.bin'
}
auto_encoder: {
    'type': 'AutoencoderKL',
    'ddconfig': {
        'double_z': True, 'z_channels': 4, 'resolution': 256, 'in_channels': 3, 'out_ch': 3, 'ch': 32,
        'ch_mult': [1, 1], 'num_res_blocks': 1, 'attn_resolutions': [], 'dropout': 0.0,
        'video_kernel_size': [3, 1, 1]
    },
    'embed_dim': 4,
    'pretrained': 'models/sd.ckpt'
}
UNet: {
    'in_dim': 4, 'out_dim': 4, 'y_dim': 16, 'context_dim': 16, 'dim_mult': [1], 'num_res_blocks': 1,
    'attn_scales': [1.0], 'num_heads': 2, 'head_dim': 8, 'dropout': 0.1, 'temporal_attention': True,
    'use_fps_condition': True, 'use_checkpoint': True,
    'upper_len': 128, 'default_fps': 8, 'misc_dropout': 0.4, 'temporal_attn_times': 1, 'use_sim_mask': False
}
Diffusion: {
    'type': 'DiffusionDDIM',
    'schedule': 'linear_sd', # or cosine
    'schedule_param': {
        'num_timesteps': 100, 'cosine_s': 0.008, 'init_beta': 0.00085, 'last_beta': 0.012,
        'zero_terminal_snr': False,
    },
    'mean_type': 'eps',
    'loss_type': 'mse',
    'var_type': 'fixed_small',
    'noise_strength': 0.1,
    'rescale_timesteps': True,
    'ddim_timesteps': 2
}
Pretrain: {
    'type': pretrain_specific_strategies,
    'fix_weight': True,
    'grad_scale': 0.5,
    'resume_checkpoint': 'models/non_ema_00267000.pth',
    'sd_keys_path': 'models/spatial_keys.json',
}
visual_train: {
    'type': 'VisualTrainTextImageToVideo',
    'partial_keys': [['y', 'fps'], ['y']],
    'use_offset_noise': True,
    'guide_scale': 7.0,
}
noise_strength: 0.1
scale_factor: 0.18215
chunk_size: 2
decoder_bs: 3
lr: 1e-3
weight_decay: 0.01
warmup_steps: 1
decay_mode: linear
num_steps: 3
use_ema: true
ema_decay: 0.9
use_fp16: false
use_fsdp: false
use_div_loss: true
opti_timesteps: 90
p_zero: 0.1
negative_prompt: 'blurry, static'
guide_scale: 3.0
ddim_timesteps: 2
use_zero_infer: True
viz_interval: 5        # 200
save_ckp_interval: 2
log_interval: 1
log_dir: "workspace/experiments"
seed: 8888
"""


def unet(seed=0, **changes):
    """A small UNet in which no tensor is zero, so that every gradient flows."""
    torch.manual_seed(seed)
    model = MODEL.build(UNET | changes)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return model


def vgen_state(model):
    return model.rename_to_vgen(model.state_dict())


def is_spatial(name):
    """Whether a tensor of ours is in the key file: here, those of the residual blocks' 2D convolutions."""
    return ".first." in name or ".second." in name


def write_weights(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": vgen_state(model), "step": 267000}, folder / "non_ema_00267000.pth")
    spatial = model.rename_to_vgen({name: None for name in model.state_dict() if is_spatial(name)})
    (folder / "spatial_keys.json").write_text(json.dumps(list(spatial)))
    return folder / "non_ema_00267000.pth", folder / "spatial_keys.json"


def write_ema_set(folder, model, ranks):
    items = list(vgen_state(model).items())
    files = [folder / f"ema_00001000_rank{rank:04d}.pth" for rank in range(ranks)]
    for rank, file in enumerate(files):
        torch.save({"state_dict": dict(items[rank::ranks]), "step": 1000}, file)
    return files


def write_configs(folder):
    (folder / "configs").mkdir()
    (folder / "configs/base.yaml").write_text(BASE)
    (folder / "configs/t2v_train.yaml").write_text(EVERY_KEY)
    return folder / "configs/t2v_train.yaml"


def write_data(folder):
    videos = sorted(runs.write_clips(folder / "data/videos", 3).glob("*.mp4"))
    (folder / "data/vid_list.txt").write_text("".join(f"{v.name}|||a clip, {v.stem}\n" for v in videos))
    (folder / "data/images").mkdir()
    for number in range(3):
        Image.fromarray(np.full((16, 16, 3), 90 * number, np.uint8)).save(
            folder / f"data/images/{number}.png"
        )
    (folder / "data/img_list.txt").write_text("".join(f"{n}.png|||picture {n}\n" for n in range(3)))


def write_encoders(folder):
    import open_clip
    from support import pretrained

    folder.mkdir(exist_ok=True)
    (folder / "clip.json").write_text(json.dumps(CLIP))
    torch.save(open_clip.CLIP(**CLIP).state_dict(), folder / "open_clip_pytorch_model.bin")
    pretrained.write_ldm_checkpoint(folder / "sd.ckpt")
