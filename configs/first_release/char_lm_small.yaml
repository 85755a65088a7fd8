# char_lm, narrowed for two CPU cores. caption_prefix_small starts from it.
base: char_lm

run_dir: runs/char_lm_small

data:
  dataset: {length: 128}
  batch_sizes: 16

model: {dim: 192, depth: 4, num_heads: 4, dropout: 0}

optimizer: {lr: 3e-3}

train: {steps: 800}
