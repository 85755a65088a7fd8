# Teaches a trained model to sample in a few steps, each of them one pass. Give init_from=RUN, or
# model.pretrained=PIPELINE with data.path. The model, the encoders and the data come from there. The rates
# depend on the task and on the teacher; --dry-run shows them, and any key overrides them.

model: {type: auto}
task: {type: dmd} # or lcm
diffusion: {sampler: consistency, sample_steps: 2}

optimizer: {type: AdamW, betas: [0, 0.99], weight_decay: 0}
schedule: {type: cosine, warmup_steps: 50}
ema: {decay: 0.97}

train: {steps: 1500, clip_norm: 1}
eval: {every: 500, metrics: [diversity, motion], metric_samples: auto}
checkpoint: {every: 500}
preview: {every: 500}
