# Captioning at small size, for two CPU cores and no download.
# Without data.path it trains on a sample set of coloured shapes.

data:
  dataset: {type: CaptionDataset, sample_set: placed_shapes}
  resolution: [64, 64]
  batch_sizes: 32
  num_workers: 0

model: {type: PrefixCaptioner, hidden_dim: 256, dim: 96, depth: 3, num_heads: 4, dropout: 0}

task: {type: captioning, beams: 4, max_tokens: 100}

optimizer: {type: AdamW, lr: 2e-3, betas: [0.9, 0.99], weight_decay: 0.01}
schedule: {type: cosine, warmup_ratio: 0.05}

train: {steps: 1500, clip_norm: 1}
eval: {every: 500, max_samples: all}
checkpoint: {every: 500, best: val_cider, best_mode: max}
