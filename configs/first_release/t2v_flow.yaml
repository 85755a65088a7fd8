# The default recipe, with flow matching in place of Gaussian diffusion.
base: t2v

diffusion:
  type: FlowMatching
  timesteps: logit_normal
  shift: 3
  sample_steps: 25
