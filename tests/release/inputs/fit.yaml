base: tiny.yaml
auto_encoder:
  type: AutoencoderKL
  block_out_channels: [4, 4]
  layers_per_block: 1
  norm_num_groups: 2
  mid_block_attention: false
  chunk_size: 4
  fit_steps: 8
  fit_batch_size: 2
