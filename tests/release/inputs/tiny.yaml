# What the other recipes here start from: diffusion on 16x16 pixels, with an image slot and a video slot.
device: cpu
data:
  path: clips
  val_fraction: 0.25
  resolution: [16, 16]
  frame_lens: [1, 4]
  sample_fps: [8, 8]
  batch_sizes: {1: 3, 4: 2}
  num_workers: 0
embedder: {type: HashEmbedder, dim: 8, max_words: 4}
model: {type: VideoDiT, dim: 12, depth: 2, num_heads: 1, patch_size: [1, 2, 2], dropout: 0}
diffusion: {type: GaussianDiffusion, schedule: linear, zero_terminal_snr: true, mean_type: v, sample_steps: 3}
task: {type: diffusion, p_zero: 0.2, guide_scale: 2}
# With the usual eps, Adam turns the rounding noise of a zero gradient into a full step.
optimizer: {type: AdamW, lr: 2e-2, eps: 1e-3, weight_decay: 0.01}
schedule: {type: cosine, warmup_steps: 2}
ema: {decay: 0.8}
train: {steps: 8, clip_norm: 0.5}
parallel: {timeout: 120}
log: {every: 1}
