# A regression on five numbers, for tests of the engine alone. It reads no files.
imports: [cluster_plugin.py]
device: cpu
data:
  dataset: {type: Points}
  frame_lens: [1, 4]
  sample_fps: [8, 8]
  batch_sizes: {1: 3, 4: 2}
  num_workers: 0
model: {type: AwkwardInBlocks}
task: {type: Regress}
optimizer: {type: AdamW, lr: 1e-2, eps: 1e-4, weight_decay: 0.1}
schedule: {type: linear, warmup_steps: 2}
ema: {decay: 0.8}
train: {steps: 6}
parallel: {timeout: 120}
log: {every: 1, report: false}
