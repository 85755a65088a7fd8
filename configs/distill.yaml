# Teaches a trained model to sample in a few steps, each of them one pass. Give init_from=RUN, or
# model.pretrained=PIPELINE with data.path. The model, the encoders and the data are those of RUN.

model: {type: auto}
task: {type: dmd, critic_optimizer: {lr: 0.3x}} # a rate such as 0.3x is a multiple of RUN's
diffusion: {sampler: consistency, sample_steps: 2}

optimizer: {type: AdamW, lr: 0.1x, betas: [0, 0.99], weight_decay: 0}
schedule: {type: constant, warmup_steps: 50}
ema: {decay: 0.95}

train: {steps: 1500, clip_norm: 1}
eval: {every: 500, metrics: [diversity, motion], metric_samples: auto}
checkpoint: {every: 500}
preview: {every: 500}
