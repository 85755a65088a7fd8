# Latent text-to-image at small size, for two CPU cores and no download.
# Without data.path it trains on single frames of a sample set of moving shapes.

data:
  dataset: {type: MediaDataset, sample_set: moving_shapes}
  resolution: [32, 32]
  frame_lens: [1]
  batch_sizes: 32
  num_workers: 0
  cache: auto

auto_encoder:
  type: AutoencoderKL
  latent_channels: 8
  block_out_channels: [16, 32, 32, 32]
  layers_per_block: 1
  norm_num_groups: 4
  mid_block_attention: false
  chunk_size: 32
  posterior: {type: DiagonalGaussian, deterministic: true}
  fit_steps: 1200
  fit_lr: 3e-3

embedder: {type: HashEmbedder, dim: 64, max_words: 23}

model:
  type: UNet2D
  block_out_channels: [64, 64]
  layers_per_block: 1
  attention_levels: [0]
  num_heads: 8
  norm_num_groups: 8

diffusion:
  type: GaussianDiffusion
  schedule: linear
  zero_terminal_snr: true
  mean_type: v
  sample_steps: 25

task: {type: diffusion, p_zero: 0.1, guide_scale: 2}

optimizer: {type: AdamW, lr: 1.5e-3, betas: [0.9, 0.99], weight_decay: 0.01}
schedule: {type: constant, warmup_steps: 50}
ema: {decay: 0.99}

train: {steps: 3000, clip_norm: 1}
checkpoint: {every: 1000}
preview: {every: 1000}
