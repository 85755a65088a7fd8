"""Short runs of `finetune`, and what they change."""

import torch
from safetensors.torch import load_file
from support import families

import cineloom.modules  # registers the components, for tests that only load a config
from cineloom.tools.cli import main

STILL = {"optimizer.lr": 1e-30, "train.steps": 1}  # its checkpoint has what it started from
QUICK = {"train.activation_checkpointing": "none", "data.cache": False}


def finetune(run_dir, clips, folder, overrides):
    return cineloom.train("finetune", families.scaled_down(run_dir, clips, folder) | QUICK | overrides)


def export(run, out, format, *overrides):
    assert main(["export", str(run), "--out", str(out), "--format", format, *overrides]) == 0
    return out


def merged_changes(run, folder):
    """For each of the pipeline's transformers, how sampling's weights differ from those in `folder`."""
    changes = {}
    for name, network in cineloom.load(run).model.networks.items():
        base = load_file(folder / name / "diffusion_pytorch_model.safetensors")
        changes[name] = {key: weight - base[key] for key, weight in network.state_dict().items()}
    return changes


def assert_same_changes(found, expected):
    assert max(change.abs().max() for change in expected.values()) > 1e-2
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
