# The whole latent pipeline at small size, for two CPU cores and no download.
# Without data.path it trains on a sample set of moving shapes.

data:
  dataset: {type: MediaDataset, sample_set: moving_shapes}
  resolution: [32, 32]
  frame_lens: [1, 8]
  sample_fps: [8, 8]
  batch_sizes: {1: 32, 8: 16}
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
  fit_steps: 700
  fit_lr: 3e-3

embedder: {type: HashEmbedder, dim: 64, max_words: 23}

model:
  type: VideoDiT
  dim: 96
  depth: 4
  num_heads: 4
  patch_size: [1, 2, 2]

diffusion:
  type: GaussianDiffusion
  schedule: linear
  zero_terminal_snr: true
  mean_type: v
  sample_steps: 25
  eta: 1  # fresh noise at each step lets so small a model mend a frame in which it lost the shape

task: {type: diffusion, p_zero: 0.1, guide_scale: 2.5}  # more guidance shifts the colours

optimizer: {type: AdamW, lr: 1.4e-3, betas: [0.9, 0.95]}  # at a higher rate, some seeds learn motion late
schedule: {type: constant, warmup_steps: 100}
ema: {decay: 0.995}

train: {steps: 3000, clip_norm: 1}
checkpoint: {every: 1000}
preview: {every: 1500}
