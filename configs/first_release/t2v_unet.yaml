# The default recipe with a small 3D UNet in place of the transformer.
base: t2v.yaml

model:
  type: UNet3D
  dim: 32
  dim_mult: [1, 2]
  num_res_blocks: 1
  attn_scales: [0.5]
  head_dim: 16
  num_heads: 2
  dropout: 0
