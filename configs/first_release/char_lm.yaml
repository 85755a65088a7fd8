# The character language model that caption_prefix starts from. Give any text file as data.path.

run_dir: runs/char_lm # where caption_prefix looks for it

data:
  dataset: {type: TextDataset, length: 256}
  batch_sizes: 64
  num_workers: 0

model: {type: CharacterLM, dim: 384, depth: 8, num_heads: 8, max_length: 256}

task: {type: language_model}

optimizer: {type: AdamW, lr: 6e-4, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {type: cosine, warmup_ratio: 0.03}

train: {steps: 5000, clip_norm: 1}
eval: {every: 250}
checkpoint: {every: 1000, best: val_loss}
