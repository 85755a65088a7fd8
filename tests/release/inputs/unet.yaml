base: tiny.yaml
data: {resolution: [8, 8]}
model: {type: UNet3D, dim: 32, dim_mult: [1, 2], num_res_blocks: 1, attn_scales: [1], num_heads: 2, head_dim: 8}
optimizer: {lr: 3e-3}
train: {steps: 4}
