# Teaches GPT-2 to caption, through new cross-attention to a frozen ViT. Give data.path.
base: caption_blip

data:
  resolution: [224, 224]
  cache: auto

embedder: {type: ViTEmbedder, pretrained: google/vit-base-patch16-224}

model: {type: ViTGPT2Captioner, pretrained: openai-community/gpt2}

optimizer:
  lr: 1e-4
  lr_factors: {crossattention: 3}
