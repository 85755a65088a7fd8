# VGen's latent text-to-video model at full size. Give it data.path; a source of images feeds the
# one-frame slot. On a multiple of eight GPUs each rank keeps one slot, and on fewer the slots rotate.

data:
  resolution: [448, 256]
  frame_lens: [1, 16, 16, 16, 16, 32, 32, 32]
  sample_fps: [1, 8, 16, 16, 16, 8, 16, 16]
  batch_sizes: {1: 32, 4: 8, 8: 4, 16: 4, 32: 2}
  num_workers: 6

auto_encoder:
  type: AutoencoderKL
  pretrained: stabilityai/sd-vae-ft-mse  # or a diffusers folder, or a Stable Diffusion .ckpt
  scale_factor: 0.18215
  chunk_size: 4

embedder:
  type: FrozenOpenCLIPEmbedder  # FrozenOpenCLIPTextVisualEmbedder also loads the image tower
  arch: ViT-H-14
  pretrained: laion2b_s32b_b79k
  layer: penultimate

model:
  type: UNet3D
  dim: 320
  dim_mult: [1, 2, 4, 4]
  num_res_blocks: 2
  attn_scales: [1, 0.5, 0.25]
  head_dim: 64
  num_heads: 8
  context_dim: 1024
  dropout: 0.1

diffusion:
  type: GaussianDiffusion
  schedule: cosine
  num_timesteps: 1000
  cosine_s: 0.008
  zero_terminal_snr: true
  mean_type: v
  loss_type: mse
  noise_strength: 0.1
  sampler: ddim
  sample_steps: 50

task:
  type: diffusion
  p_zero: 0.1
  guide_scale: 9
  negative_prompt: >-
    Distorted, discontinuous, Ugly, blurry, low resolution, motionless, static, disfigured,
    disconnected limbs, Ugly faces, incomplete arms

pretrain:
  type: load_matching
  resume_checkpoint: null  # weights to start from, such as VGen's non_ema_00267000.pth
  sd_keys_path: null       # a JSON list of the spatial parameters, for fix_weight or grad_scale

optimizer: {type: AdamW, lr: 3e-5, weight_decay: 0}
schedule: {type: cosine, warmup_steps: 10}
ema: {decay: 0.9999}

train: {steps: 1_000_000, precision: fp16, activation_checkpointing: full}
checkpoint: {every: 1000}
preview: {type: SideBySide, every: 1000}
