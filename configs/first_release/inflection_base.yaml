# Morphological reinflection with the feature-invariant transformer, at full size. Give data.path.

data:
  dataset: {type: InflectionDataset, max_length: 100}
  batch_sizes: 400

model:
  type: InflectionTransformer
  dim: 256
  num_heads: 4
  hidden_dim: 1024
  encoder_layers: 4
  decoder_layers: 4
  dropout: 0.1

task: {type: inflection, label_smoothing: 0.1, max_length: 100}

optimizer: {type: AdamW, lr: 1e-3, weight_decay: 0.01}
schedule: {type: cosine, warmup_steps: 4000}

train: {steps: 10000, grad_accum: 2, clip_norm: 1, precision: bf16}
eval: {every: 500, max_samples: all}
checkpoint: {every: 1000, best: val_accuracy, best_mode: max}
