# Fine-tunes an open video model with LoRA; lora=null trains all of it. Give model.pretrained and data.path.
# The pipeline's own files decide its encoders, the clips' size, length and rate, its sampler and shift, and
# the layers to adapt. --dry-run shows them, and any key overrides them.

model: {type: auto}

data:
  batch_sizes: 1
  dataset: {type: MediaDataset, window_stride: auto} # windows start a second apart, so the cache warms
  cache: auto # latents and text, so that no encoder is needed once it is full

lora: {snapshots: true} # at rank 32, or that of the adapter file in init_from

optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0.01}
schedule: {type: constant, warmup_steps: 100}

train:
  steps: 2000
  precision: bf16
  clip_norm: 1
checkpoint: {every: 250}
preview: {every: 500, count: 1}
