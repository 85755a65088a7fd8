# Fine-tunes GIT to caption your pictures. Give data.path.
base: caption_blip

data:
  dataset: {crop: center}
  resolution: [224, 224]

model: {type: GitCaptioner, pretrained: microsoft/git-base}

optimizer: {lr: 2e-5}
