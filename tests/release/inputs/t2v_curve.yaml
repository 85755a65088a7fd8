base: recipes/t2v.yaml
auto_encoder: {fit_steps: 8}
train: {steps: 20}
log: {every: 1}
preview: {every: 0}
device: cpu
