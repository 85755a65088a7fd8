"""Runs whose state shows every gradient, for comparing two ways to compute them.

A new denoiser's gates and last layer are zero. All that lies behind them then changes no output and gets
no gradient, so two short runs from new weights agree whatever their blocks compute.
"""

from pathlib import Path

import pytest
import torch
from support import runs

# Momentum is the sum of the gradients themselves. Adam would hide one of the wrong scale.
SGD = "optimizer={type: SGD, lr: 0.5, momentum: 0.9}"
PORTABLE = [f"imports=[{Path(__file__).with_name('portable_plugin.py')}]", "task.type=Portable"]


def shaken_start(folder, clips, *overrides):
    """The overrides, with one more that starts the tiny recipe from weights of which none is zero."""
    runs.train(folder / "new", clips, *overrides, "train.steps=1", "optimizer={type: SGD}", "ema.decay=null")
    weights, noise = runs.latest(folder / "new").weights("raw"), torch.Generator().manual_seed(0)
    start = {name: w + 0.05 * torch.randn(w.shape, generator=noise) for name, w in weights.items()}
    torch.save(start, folder / "start.pt")
    return [*overrides, f"init_from={folder / 'start.pt'}"]


def momenta(run_dir):
    return {key: tensor for key, tensor in runs.tensors(run_dir).items() if key.startswith("optimizer/")}


def assert_same(run_dir, reference, tolerance):
    """Two runs of `SGD` have equal losses and gradients. Each tensor's error counts against its own size."""
    assert runs.losses(run_dir) == pytest.approx(runs.losses(reference), rel=tolerance)
    found, expected = momenta(run_dir), momenta(reference)
    assert found.keys() == expected.keys() and all(momentum.any() for momentum in expected.values())
    # A gradient that cancels, like that of a bias before a norm, is rounding noise of the others' size.
    least = 0.1 * torch.stack([momentum.norm() for momentum in expected.values()]).median()
    errors = {key: ((found[key] - m).norm() / max(m.norm(), least)).item() for key, m in expected.items()}
    assert not {key: error for key, error in errors.items() if not error < tolerance}


def assert_precisions_follow_the_cpu(folder, clips, model, *device):
    """On the CPU or with the overrides `device`, each precision computes what the CPU's float32 does."""
    common = [*shaken_start(folder, clips, *model), *PORTABLE, SGD, "train.steps=2", "model.dropout=0"]
    reference = folder / ("reference" if device else "fp32")
    if device:
        runs.train(reference, clips, *common)
    for precision, tolerance in {"fp32": 1e-3, "fp16": 0.05, "bf16": 0.3}.items():
        options = [*device, "train.tf32=false", f"train.precision={precision}"]
        runs.train(folder / precision, clips, *common, *options)
        assert_same(folder / precision, reference, tolerance)
        assert runs.losses(folder / precision) == pytest.approx(runs.losses(reference), rel=0.05)
        assert precision == "fp32" or runs.losses(folder / precision) != runs.losses(folder / "fp32")
