# Fine-tunes BLIP to caption your pictures. Give data.path.

data:
  dataset: {type: CaptionDataset, crop: stretch}
  resolution: [384, 384]
  batch_sizes: 8

model: {type: BlipCaptioner, pretrained: Salesforce/blip-image-captioning-base}

task: {type: captioning, beams: 4, max_tokens: 32}

optimizer: {type: AdamW, lr: 1e-5, weight_decay: 0.01}
schedule: {type: cosine, warmup_ratio: 0.03}

train: {epochs: 10, grad_accum: 4, clip_norm: 1, activation_checkpointing: full}
eval: {every: epoch, max_samples: all}
checkpoint: {every: epoch, keep: 1, best: val_cider, best_mode: max}
