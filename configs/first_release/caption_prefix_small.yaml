# caption_prefix, narrowed for two CPU cores. Train char_lm_small first, and give data.path.
base: caption_prefix

init_from: runs/char_lm_small

data: {batch_sizes: 32, num_workers: 0}

model: {grid: 2, dim: 192, depth: 4, num_heads: 4}

optimizer: {lr: 2e-3, betas: [0.9, 0.99], weight_decay: 0.1}

train: {epochs: 24, grad_accum: 1, activation_checkpointing: none}
eval: {every: 300}
checkpoint: {every: 300}
