base: tiny.yaml
imports: [manual/conditions_0.py]
conditions: [brightness]
train: {steps: 4}
