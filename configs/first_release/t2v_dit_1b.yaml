# A transformer of a billion parameters on pixels, with a text encoder that trains along.
# data.path: for example, a JSON file of {id: {"caption": ...}} beside <id>.mp4.

data:
  resolution: [256, 256]
  frame_lens: [16]
  sample_fps: [8]
  batch_sizes: {16: 2}
  num_workers: 4

embedder: {type: Tokenizer, pretrained: openai-community/gpt2, max_length: 256}

model:
  type: VideoDiT
  dim: 1536
  depth: 17
  num_heads: 12
  patch_size: [2, 16, 16]
  context_dim: 768
  text_depth: 6

diffusion:
  type: GaussianDiffusion
  schedule: linear
  num_timesteps: 1000
  mean_type: eps
  sampler: ddpm
  sample_steps: 1000
  clamp: 1

task: {type: diffusion, p_zero: 0.1, guide_scale: 3}

optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0.01}
schedule: {type: cosine, final_factor: 0.1}

train:
  epochs: 100
  grad_accum: 8
  clip_norm: 1
  precision: bf16
  activation_checkpointing: full

eval: {every: epoch}
checkpoint: {every: epoch, best: val_loss}
