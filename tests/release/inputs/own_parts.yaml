base: tiny.yaml
imports: [own_parts.py]
data: {cache: auto}
model: {type: Mixer}
auto_encoder: {type: Folding, fit_steps: 2, fit_batch_size: 2}
embedder: {type: LetterCodes}
diffusion: {type: StraightPath}
conditions: [{type: Tint, p_drop: 0.2}, {type: LatentMean, p_drop: 0.2}, {type: Change, p_drop: 0.2}]
train: {steps: 4}
eval: {every: 4, metrics: [Errors]}
preview: {every: 4, count: 1}
