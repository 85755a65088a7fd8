base: fit.yaml
init_from: exports/ddp
seed: 1
train: {steps: 2}
