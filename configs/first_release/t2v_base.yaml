# A latent transformer of about 150M parameters, from scratch, for one to eight GPUs.
# An update has one micro-batch per rank; set train.grad_accum to 8 / ranks for the same run on fewer.

data:
  resolution: [256, 256]
  frame_lens: [1, 16, 16, 16]
  sample_fps: [8, 8, 8, 8]
  batch_sizes: {1: 64, 16: 4}
  num_workers: 4
  cache: auto

auto_encoder: {type: AutoencoderKL, pretrained: stabilityai/sd-vae-ft-mse}
embedder: {type: T5Embedder, pretrained: google/flan-t5-base, dim: 768, max_length: 128}

model:
  type: VideoDiT
  dim: 768
  depth: 11
  num_heads: 12
  patch_size: [1, 2, 2]

diffusion: {type: GaussianDiffusion, schedule: linear, zero_terminal_snr: true, mean_type: v}
task: {type: diffusion, p_zero: 0.1, guide_scale: 6}

optimizer: {type: AdamW, lr: 2e-4, betas: [0.9, 0.99]}
schedule: {type: constant, warmup_steps: 1000}
ema: {decay: 0.9995}

train: {steps: 200000, clip_norm: 1, precision: bf16}
checkpoint: {every: 2000}
log: {every: 50}
eval: {every: 2000}
preview: {every: 2000}
