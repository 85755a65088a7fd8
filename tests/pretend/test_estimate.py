"""The estimate knows that CUDA's autocast widens what the CPU's does not."""

import re

import pytest
from support import jobs, pretend, runs


def test_a_unets_norms_are_estimated_in_float32(clips, tmp_path):
    """By the CPU's autocast, the estimate would be far too low."""
    options = [
        "model={type: UNet3D, dim: 32, dim_mult: [1], num_res_blocks: 1, attn_scales: [], head_dim: 16}"
    ]
    options += ["train={steps: 2, precision: fp16, activation_checkpointing: full}"]
    options += ["data={frame_lens: [4], sample_fps: [8], batch_sizes: 4}", "log.report=false"]
    arguments = ["train", *runs.train_arguments(tmp_path, clips, "device=cuda", *options)]
    estimate = float(re.search(r"peak +([\d.]+) GB", jobs.run(*arguments, "--dry-run").out)[1]) * 1e9
    assert estimate == pytest.approx(pretend.run(*arguments).peak_bytes, rel=0.05)
