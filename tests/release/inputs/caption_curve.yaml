base: recipes/caption.yaml
train: {steps: 20}
log: {every: 1}
eval: {every: 0}
checkpoint: {best: null}
device: cpu
