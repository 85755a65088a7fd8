# Reinflection at small size, for two CPU cores. Without data.path it trains on a made-up language.

data:
  dataset: {type: InflectionDataset, sample_set: made_up_language, stem_swap: 0.2}
  batch_sizes: 64
  num_workers: 0

model:
  type: InflectionTransformer
  dim: 96
  num_heads: 4
  hidden_dim: 256
  encoder_layers: 2
  decoder_layers: 2
  dropout: 0.15
  copy: true

task: {type: inflection, label_smoothing: 0.1, beams: 4, analogy: 2}

optimizer: {type: Muon, lr: 5e-3, betas: [0.9, 0.98], weight_decay: 0.2, iterations: 3}
schedule: {type: cosine, warmup_ratio: 0.05}
ema: {decay: 0.995}

train: {steps: 5000, clip_norm: 1}
eval: {every: 1000, max_samples: all}
checkpoint: {every: 1000, best: val_accuracy, best_mode: max}
