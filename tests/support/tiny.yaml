# Diffusion on 16x16 pixels, with image and video slots. An update takes milliseconds.
device: cpu
data:
  resolution: [16, 16]
  frame_lens: [1, 4]
  sample_fps: [8, 8]
  batch_sizes: {1: 3, 4: 2}
  num_workers: 0
embedder: {type: HashEmbedder, dim: 16, max_words: 4}
model: {type: VideoDiT, dim: 24, depth: 2, num_heads: 2, patch_size: [1, 4, 4], dropout: 0.1}
diffusion: {type: GaussianDiffusion, sample_steps: 2}
task: {type: diffusion, p_zero: 0.2, guide_scale: 2}
# With the usual eps, Adam turns the rounding noise of a zero gradient into a full step.
optimizer: {type: AdamW, lr: 3e-3, eps: 1e-4, weight_decay: 0.01}
schedule: {type: constant, warmup_steps: 3}
ema: {decay: 0.8}
train: {steps: 6, clip_norm: 0.5}
parallel: {timeout: 120}
log: {every: 1}
