# Fine-tunes Wan 2.1 text-to-video (1.3B) with LoRA. Give data.path; for a downloaded copy, also
# model.pretrained=FOLDER, which the encoders follow.

data:
  resolution: [832, 480]
  frame_lens: [33] # 4k+1; Wan itself makes up to 81
  sample_fps: [16]
  batch_sizes: 1
  cache: auto # the captions' embeddings, so that UMT5 can leave the GPU

model:
  type: WanTransformer
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

auto_encoder:
  type: AutoencoderKLWan
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

embedder:
  type: T5Embedder
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  dim: 4096
  max_length: 512
  clean_text: true
  dtype: bf16

diffusion: {type: FlowMatching, timesteps: logit_normal, shift: 3, sample_steps: 50}
task: {type: diffusion, p_zero: 0.1, guide_scale: 5}

lora: {rank: 32}

optimizer: {type: AdamW, lr: 1e-4, weight_decay: 0.01}
schedule: {type: constant, warmup_steps: 100}

train:
  steps: 2000
  precision: bf16
  clip_norm: 1
  activation_checkpointing: full
checkpoint: {every: 250}
preview: {every: 500}
