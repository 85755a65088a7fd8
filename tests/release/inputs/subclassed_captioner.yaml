imports: [subclasses.py]
device: cpu
data:
  dataset: {type: CaptionDataset}
  path: clips
  val_fraction: 0.25
  resolution: [16, 16]
  batch_sizes: 4
  num_workers: 0
  cache: auto
embedder: {type: SubPictureEmbedder}
model: {type: SubCaptioner}
task: {type: captioning}
optimizer: {type: SGD, lr: 0.5}
train: {steps: 4}
eval: {every: 4}
log: {every: 1}
