base: fit.yaml
data: {cache: auto}
eval: {every: 2}
checkpoint: {best: val_loss, keep: 1}
