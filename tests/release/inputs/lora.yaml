base: fit.yaml
init_from: exports/ddp
lora: {rank: 2}
