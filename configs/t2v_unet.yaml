# The default recipe with a small 3D UNet in place of the transformer.
base: t2v.yaml

data: {batch_sizes: {1: 32, 8: 16}}

auto_encoder: {latent_channels: 8, widths: [32, 32]}  # 4x4 latents, for the UNet to halve

model:
  type: UNet3D
  dim: 32
  dim_mult: [1, 2]
  num_res_blocks: 1
  attn_scales: [0.5]
  head_dim: 16
  num_heads: 2
  dropout: 0

diffusion: {shift: 4}  # direction is decided at high noise

optimizer: {matrix_lr_factor: 3}

train: {steps: 2400}
preview: {every: 1200}
