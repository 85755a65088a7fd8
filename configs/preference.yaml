# Learns from preferences. Give init_from=RUN or model.pretrained=PIPELINE, and then either data.path, a
# listing of caption, chosen and rejected, or task.reward. What is not set here comes from that run or pipeline.

model: {type: auto}

task: {type: preference}

optimizer: {type: AdamW, lr: 0.15x, betas: [0.9, 0.95], weight_decay: 0}  # of the rate that the run had
schedule: {type: cosine, warmup_steps: 10}
ema: {decay: 0.95}

train: {steps: 120, clip_norm: 1}
checkpoint: {every: 60}
preview: {every: 60}
eval: {every: 60, metrics: [diversity, motion], metric_samples: auto}
