# The whole latent pipeline at small size, for two CPU cores and no download.
# Without data.path it trains on a sample set of moving shapes.

data:
  dataset: {type: MediaDataset, sample_set: moving_shapes}
  resolution: [32, 32]
  frame_lens: [1, 8]
  sample_fps: [8, 8]
  slot_repeats: {8: 7}  # more updates on single frames slow the learning of clips
  batch_sizes: {1: 64, 8: 32}
  num_workers: 0
  cache: auto

auto_encoder:
  type: PatchAutoEncoder
  latent_channels: 12
  widths: [32, 32, 48]  # a frame becomes 2x2 latents, and so one token
  fit_steps: 1200
  fit_batch_size: 32
  fit_lr: 8e-3
  fit_optimizer: {type: Muon, momentum: 0.85, weight_decay: 0.1}  # at a momentum of 0.95, outlines are lost
  fit_edge_weight: 2

embedder: {type: HashEmbedder, dim: 64, max_words: 23}

model:
  type: VideoDiT
  dim: 96
  depth: 3
  num_heads: 4
  mlp_ratio: 2
  patch_size: [1, 2, 2]
  position_base: 10
  pad: true

diffusion:
  type: FlowMatching
  timesteps: logit_normal
  shift: 2.5
  sampler: ddim
  eta: 1  # fresh noise at each step lets so small a model mend a frame
  sample_steps: 25

task: {type: diffusion, p_zero: 0.1, guide_scale: 1.3}  # more guidance pushes the colours too far

optimizer:
  type: Muon
  lr: 3e-3  # at the matrices' rate, the embeddings never tell left from right
  matrix_lr_factor: 6.5
  betas: [0.9, 0.95]
  weight_decay: 0.1
  momentum: 0.9
  iterations: 3
schedule: {type: linear, warmup_steps: 50}
ema: {decay: 0.98}

train: {steps: 1200, clip_norm: 1}
checkpoint: {every: 400}
preview: {every: 600}
