base: tiny.yaml
model: {dropout: 0.3}
train: {steps: 4}
