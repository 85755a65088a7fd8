TASK_TYPE: train_t2v_entrance
imports: [vgen_style.py]
run_dir: runs/vgen_style
device: cpu
frame_lens: [1, 4]
sample_fps: [8]
batch_sizes: {"1": 2, "4": 1}
resolution: [16, 8]
vit_resolution: [6, 6]
vid_dataset: {type: FadingClips, count: 5}
embedder: {type: HashEmbedder, dim: 16}
auto_encoder: null
UNet: {type: KeywordNet, in_dim: 3, gain: 2}
Pretrain: {type: scale_gradients, factor: 0.25}
lr: 1e-2
warmup_steps: 1
p_zero: 0.1
num_steps: 4
num_workers: 0
log_interval: 1
viz_interval: 0
use_fp16: false
