# The default recipe for real footage at 64x64, on two CPU cores. Give data.path.
base: t2v

data:
  dataset: {sample_set: null}
  resolution: [64, 64]
  batch_sizes: {1: 32, 8: 16}

auto_encoder: {widths: [32, 48, 64], fit_steps: 2000, fit_batch_size: 16, fit_lr: 6e-3}

model: {dim: 128, depth: 4}

optimizer: {lr: 2e-3, matrix_lr_factor: 5}
ema: {decay: 0.99}

train: {steps: 3000}
checkpoint: {every: 1000}
preview: {every: 1000}
