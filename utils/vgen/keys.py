"""The keys of VGen's training configs, with the values that they have when left out."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ..config.schema import Amount, Count, Every, FilePath, Positive, Section, Share, Size, Spec

NEGATIVE_PROMPT = (
    "Distorted, discontinuous, Ugly, blurry, low resolution, motionless, static, disfigured, "
    "disconnected limbs, Ugly faces, incomplete arms"
)
BATCH_SIZES = {"1": 256, "4": 4, "8": 4, "16": 4, "32": 2}

# These sections' keys are a component's arguments, so its registry checks them.
UNET = {
    "in_dim": 4,
    "out_dim": 4,
    "y_dim": 1024,
    "context_dim": 1024,
    "dim": 320,
    "dim_mult": [1, 2, 4, 4],
    "num_res_blocks": 2,
    "attn_scales": [1.0, 0.5, 0.25],
    "head_dim": 64,
    "num_heads": 8,
    "dropout": 0.1,
    "temporal_attention": True,
    "use_fps_condition": False,
}
IDLE_UNET_KEYS = ("upper_len", "default_fps", "misc_dropout", "temporal_attn_times", "use_sim_mask")
LCM_UNET, LCM_CONCAT_DIM = "UNetSD_VideoLCM", 8
IDLE_LCM_UNET_KEYS = ("config", "num_tokens")
EMBEDDER = {"layer": "penultimate", "pretrained": "models/open_clip_pytorch_model.bin"}
AUTO_ENCODER = {"pretrained": "models/v2-1_512-ema-pruned.ckpt"}
PRETRAIN = {"fix_weight": False, "grad_scale": 0.2}


def _is_half(values: tuple[float, ...]) -> tuple[float, ...]:
    if set(values) != {0.5}:
        raise ValueError("should be [0.5, 0.5, 0.5], since the autoencoder takes pixels in [-1, 1]")
    return values


_listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Halves = Annotated[tuple[float, float, float], AfterValidator(_is_half)]
Resolution = Annotated[tuple[Size, Size], BeforeValidator(lambda v: [v, v] if isinstance(v, int) else v)]
Paths = Annotated[list[FilePath], _listed]


class Keys(Section):
    """The top level. `Diffusion`, `UNet` and the other sections are checked once their type is known."""

    TASK_TYPE: str
    ENABLE: Any = None
    DATASET: Any = None
    use_zero_infer: Any = None
    debug: bool = False
    seed: Count = 8888
    log_dir: FilePath = "workspace/temp_dir"
    log_interval: Every = 100
    viz_interval: Every = 1000
    save_ckp_interval: Every = 1000

    frame_lens: Annotated[list[Size], Field(min_length=1), _listed] = Field(default=[32, 32, 32, 1])
    sample_fps: Annotated[list[Positive], Field(min_length=1), _listed] = Field(default=[4.0])
    batch_sizes: dict[str, Size] = Field(default={})
    resolution: Resolution = (448, 256)
    mean: Halves = (0.5, 0.5, 0.5)
    std: Halves = (0.5, 0.5, 0.5)
    vit_resolution: Resolution = (224, 224)
    vit_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    vit_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)
    num_workers: Count = 8
    prefetch_factor: Size | None = None

    scale_factor: Positive = 0.18215
    chunk_size: Size = 16
    decoder_bs: Size | None = None

    lr: Amount = 5e-5
    weight_decay: Amount = 0.0
    warmup_steps: Count = 10
    decay_mode: Literal["cosine", "linear", "none", "None"] | None = "cosine"
    num_steps: Size = 600_000
    use_ema: bool = True
    ema_decay: Annotated[Share, Field(lt=1)] = 0.9999
    use_fp16: bool = True
    use_fsdp: bool = False
    use_checkpoint: bool = True

    use_div_loss: bool = False
    opti_timesteps: Size | None = None
    p_zero: Share = 0.9
    negative_prompt: str = NEGATIVE_PROMPT
    guide_scale: Amount = 9.0
    ddim_timesteps: Size | None = None
    noise_strength: Amount = 0.1

    vid_dataset: Spec | None = None
    img_dataset: Spec | None = None
    embedder: Spec = Field(default={})
    auto_encoder: Spec | None = Field(default={})
    UNet: Spec = Field(default={})
    Diffusion: Spec = Field(default={})
    Pretrain: Spec | None = None
    visual_train: Spec = Field(default={})


class LcmKeys(Keys):
    """The top level for `train_videolcm_t2v_entrance`."""

    num_timesteps: Size = 1000
    zero_terminal_snr: bool = False
    prediction_type_a: Literal["v_prediction", "epsilon"] = "v_prediction"
    num_inference_steps: Size = 4
    set_fixed_guidance: Amount | Literal[False] | None = None
    set_target_eval: bool = False
    video_compositions: list[str] = Field(default=["text"])

    # VGen's file has these, and its training has no use for them.
    test_model: Any = None
    test_list_path: Any = None
    vldm_cfg: Any = None
    positive_prompt: Any = None
    round: Any = None
    scale: Any = None
    target_fps: Any = None
    max_frames: Any = None
    batch_size: Any = None


class Lists(Section):
    """`VideoDataset` and `ImageDataset`."""

    type: str = ""
    data_list: Paths
    data_dir_list: Paths
    get_first_frame: bool = False
    max_words: Size | None = None
    resolution: Resolution | None = None
    vit_resolution: Resolution | None = None


class DdConfig(Section):
    double_z: Literal[True] = True
    z_channels: Size = 4
    resolution: Size = 256
    in_channels: Literal[3] = 3
    out_ch: Literal[3] = 3
    ch: Size = 128
    ch_mult: Annotated[list[Size], Field(min_length=1)] = Field(default=[1, 2, 4, 4])
    num_res_blocks: Size = 2
    attn_resolutions: Annotated[list[Size], Field(max_length=0)] = Field(default=[])
    dropout: Share = 0.0
    video_kernel_size: list[Size] = Field(default=[3, 1, 1])


class ScheduleParam(Section):
    num_timesteps: Size = 1000
    cosine_s: Amount = 0.008
    init_beta: Positive | None = None
    last_beta: Positive | None = None
    zero_terminal_snr: bool = False  # in a `schedule_param` that is given, and so replaces the default whole


class Ddim(Section):
    type: str = "DiffusionDDIM"
    schedule: Literal["cosine", "linear", "linear_sd", "quadratic"] = "cosine"
    schedule_param: ScheduleParam = ScheduleParam(zero_terminal_snr=True)
    mean_type: Literal["eps", "x0", "v"] = "v"
    loss_type: Literal["mse", "l1"] = "mse"
    var_type: Literal["fixed_small", "fixed_large"] = "fixed_small"
    noise_strength: Amount = 0.1
    rescale_timesteps: bool = False
    ddim_timesteps: Size | None = None


class Visual(Section):
    type: str = "VisualTrainTextImageToVideo"
    guide_scale: Amount = 9.0
    partial_keys: list[list[Literal["y", "fps"]]] = Field(default=[])
    use_offset_noise: bool | None = None
