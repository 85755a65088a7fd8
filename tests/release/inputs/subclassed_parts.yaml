base: tiny.yaml
imports: [subclasses.py]
auto_encoder: {type: SubAutoEncoder, fit_steps: 2, fit_batch_size: 2}
embedder: {type: SubEmbedder}
diffusion: {type: SubDiffusion}
conditions: [SubCondition]
hooks: [SubHook]
train: {steps: 4}
eval: {every: 4, metrics: [SubMetric]}
preview: {type: SubVisual, every: 4}
