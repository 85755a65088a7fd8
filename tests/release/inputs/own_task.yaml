imports: [own_task.py]
device: cpu
data:
  dataset: {type: Words}
  batch_sizes: 4
  num_workers: 0
  cache: auto
model: {type: Speller}
task: {type: Spelling}
pretrain: {type: halve_output}
hooks: [Tally]
optimizer: {type: AdamW, lr: 2e-2, eps: 1e-3}
ema: {decay: 0.8}
train: {steps: 8, grad_accum: 2, activation_checkpointing: full}
eval: {every: 4, metrics: [Spread]}
preview: {type: Swatch, every: 8}
checkpoint: {best: val_loss_doubled, keep: 1}
log: {every: 1}
