imports: [subclasses.py]
device: cpu
data: {dataset: {type: SubDataset}, batch_sizes: 4, num_workers: 0}
task: {type: SubTask}
hooks: [SubHook]
optimizer: {type: SGD, lr: 0.1}
train: {steps: 4}
log: {every: 1}
