base: tiny.yaml
diffusion: {type: FlowMatching, sample_steps: 3}
parallel: {strategy: fsdp}
