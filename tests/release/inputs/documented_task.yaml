imports: [manual/components_1.py, plain_torch.py]
device: cpu
data: {dataset: {type: TorchPairs}, batch_sizes: 4, num_workers: 0}
model: {type: OneLayer}
task: {type: Regression}
optimizer: {type: SGD, lr: 0.1}
train: {steps: 4}
log: {every: 1}
