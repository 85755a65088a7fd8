# The model, the hook and the metric of the manual.
base: tiny.yaml
imports: [manual/components_0.py, manual/components_2.py, manual/evaluation_0.py]
model: {type: TinyNet, width: 64}
hooks: [WeightNorm]
optimizer: {lr: 1e-3}
train: {steps: 4}
eval: {every: 4, metrics: [contrast]}
