# Fine-tunes Wan 2.1 text-to-video (14B) with LoRA, on its full 81 frames. It fits a card of 16 GB.
base: wan_lora

data: {frame_lens: [81]}

model:
  pretrained: Wan-AI/Wan2.1-T2V-14B-Diffusers
  # For --dry-run, which downloads nothing.
  depth: 40
  num_heads: 40
  ffn_dim: 13824
