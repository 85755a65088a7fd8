# The default recipe with conditions: any subset of them steers a sample, with or without text.
base: t2v

conditions:
  - {type: first_frame, p_drop: 0.6}
  - {type: masked_video, p_drop: 0.65}
  - {type: edges, p_drop: 0.75}
  - {type: motion, p_drop: 0.6}

task: {p_zero: 0.2, p_drop_all: 0.4, p_keep_all: 0.05}

train: {steps: 4000}
preview: {every: 2000}
checkpoint: {every: 1000}
