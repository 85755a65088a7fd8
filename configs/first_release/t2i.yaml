# Latent text-to-image at Stable Diffusion 1's size, on a folder of images. It runs on a CPU, slowly.
# The UNet starts from scratch; model.pretrained starts it from a diffusers folder or a hub name.

data:
  dataset: {type: MediaDataset, crop: center, flip: true}  # crop: center, random or stretch
  resolution: [512, 512]
  frame_lens: [1]
  batch_sizes: 1

auto_encoder:
  type: AutoencoderKL
  pretrained: stable-diffusion-v1-5/stable-diffusion-v1-5
  posterior: {type: DiagonalGaussian, deterministic: true}

embedder: {type: CLIPEmbedder, pretrained: stable-diffusion-v1-5/stable-diffusion-v1-5, dim: 768}
model: {type: UNet2D}

diffusion: {type: GaussianDiffusion, schedule: linear_sd, mean_type: eps}
task: {type: diffusion, p_zero: 0.1, guide_scale: 7.5}

optimizer: {type: AdamW, lr: 1e-5, weight_decay: 0.01}
schedule: {type: constant}

train: {epochs: 100, clip_norm: 1, precision: fp32}
checkpoint: {every: [1000, epoch]}
