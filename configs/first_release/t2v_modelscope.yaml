# Fine-tunes ModelScope's text-to-video model: the 1.4B UNet, with the encoders and the noise schedule
# that it was trained with. For a local copy, set model.pretrained to its folder.

data:
  resolution: [256, 256]
  frame_lens: [16]
  sample_fps: [8]
  batch_sizes: 2
  num_workers: 4
  cache: auto

auto_encoder: {type: AutoencoderKL, pretrained: ali-vilab/text-to-video-ms-1.7b}
embedder: {type: CLIPEmbedder, pretrained: ali-vilab/text-to-video-ms-1.7b, dim: 1024}
model: {type: ModelScopeUNet, pretrained: ali-vilab/text-to-video-ms-1.7b}

diffusion: {type: GaussianDiffusion, schedule: linear_sd, mean_type: eps}
task: {type: diffusion, p_zero: 0.1, guide_scale: 9}

optimizer: {type: AdamW, lr: 1e-5, weight_decay: 0.01}
schedule: {type: constant, warmup_steps: 100}
ema: {decay: 0.999}

train: {steps: 10000, clip_norm: 1, precision: bf16, activation_checkpointing: full}
checkpoint: {every: 1000}
preview: {every: 1000}
