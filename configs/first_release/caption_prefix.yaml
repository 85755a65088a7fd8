# A frozen ViT as the prefix of a character decoder. Train char_lm first, and give data.path.
base: caption_blip

init_from: runs/char_lm

data:
  resolution: [224, 224]
  cache: auto

embedder: {type: ViTEmbedder, pretrained: google/vit-base-patch16-224}

model: {type: PrefixCaptioner, hidden_dim: 1536, dim: 384, depth: 8, num_heads: 8, max_length: 256}

task: {max_tokens: 100}

optimizer:
  lr: 1e-4
  lr_factors: {decoder: 0.5} # 0 trains the projection alone
