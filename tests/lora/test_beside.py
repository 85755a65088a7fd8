"""LoRA together with conditions, and adapter files for models without original names."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from support import families, pretrained, runs
from support.adapters import export, finetune

import cineloom
from cineloom.engine.setup.lora import DOWN, UP
from cineloom.tools.cli import main

LORA = ["lora={rank: 2, alpha: 4, snapshots: true}", "optimizer.lr=0.03", "train.steps=2", "log.report=false"]
EDGES = "conditions=[{type: edges, p_drop: 0.5}]"
PICTURE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


def train(run_dir, clips, *overrides):
    return cineloom.train(runs.TINY, [f"run_dir={run_dir}", f"data.path={clips}", *LORA, *overrides])


def assert_follows_its_condition(run, out):
    ours, given = cineloom.load(run), {"conditions": {"edges": PICTURE}, "as_float": True, "steps": 2}
    expected = ours.generate("clip", **given)
    assert np.abs(ours.generate("clip", as_float=True, steps=2) - expected).max() > 1e-3
    np.testing.assert_array_equal(
        cineloom.load(export(run, out, "native")).generate("clip", **given), expected
    )


def test_the_encoders_of_conditions_are_trained_beside_the_adapters(clips, tmp_path, capsys):
    network = cineloom.load(train(tmp_path / "base", clips, "lora=null", "train.steps=1")).model
    save_file(pretrained.shaken(network).state_dict(), base := tmp_path / "base.safetensors")
    options = [EDGES, f"init_from={base}", "data.batch_sizes=1"]  # some ranks then get no condition
    whole = train(tmp_path / "whole", clips, *options, "checkpoint.every=1", "train.grad_accum=2")
    stored = runs.latest(whole).trained_weights("raw")
    assert {name.split(".")[0] for name in stored if not name.endswith((DOWN, UP))} == {"conditions"}
    assert not [name for name in stored if name.startswith("conditions") and "lora" in name]
    resumed = train(tmp_path / "resumed", clips, *options, f"resume={whole}/checkpoints/step_00000001")
    runs.assert_same_state(resumed, whole)
    runs.train(tmp_path / "sharded", clips, *LORA, *options, "parallel.strategy=fsdp", ranks=2)
    runs.assert_same_state(tmp_path / "sharded", whole, tolerance=1e-4)
    assert_follows_its_condition(whole, tmp_path / "native")
    assert main(["export", str(whole), "--out", str(tmp_path / "out"), "--format", "comfyui"]) == 2
    assert "has no place for the model's conditions" in capsys.readouterr().err

    snapshot = f"lora.init_from={whole}/adapters/step_00000002"
    again = train(tmp_path / "again", clips, *options, snapshot, "optimizer.lr=1e-30", "seed=1")
    assert runs.latest(again).info["lora_base"] == runs.latest(whole).info["lora_base"]
    torch.testing.assert_close(*(cineloom.load(run).model.state_dict() for run in (again, whole)))


def test_a_unet_keeps_its_encoders_beside_its_adapters(clips, tmp_path):
    run = train(tmp_path, clips, *runs.UNET, EDGES, "lora.targets=middle_block.*.to_q", "train.steps=1")
    stored = runs.latest(run).trained_weights("raw")
    assert {name.split(".")[0] for name in stored if not name.endswith((DOWN, UP))} == {"conditions"}


def test_a_familys_encoders_stay_float32_beside_a_narrow_base(clips, tmp_path):
    base = families.write("ltx", tmp_path / "base")
    overrides = {"conditions": [{"type": "edges", "p_drop": 0}], "train.frozen_dtype": "bf16", "lora.rank": 2}
    run = finetune(tmp_path / "run", clips, base, overrides)
    stored = runs.latest(run).trained_weights()
    assert {tensor.dtype for tensor in stored.values()} == {torch.float32}
    assert stored["conditions.edges.out.weight"].any()
    exported = load_file(export(run, tmp_path / "out", "native") / "model.safetensors")
    assert torch.equal(exported["conditions.edges.out.weight"], stored["conditions.edges.out.weight"])


def test_stable_diffusion_continues_its_own_export(clips, tmp_path):
    data = {"path": clips, "resolution": [16, 16], "num_workers": 0}
    common = {"model.pretrained": pretrained.write_stable_diffusion(tmp_path / "sd"), "data": data}
    common |= {"train": {"steps": 1, "precision": "fp32"}, "schedule.warmup_steps": 0, "preview.every": 0}
    common |= {"ema.decay": None, "log.report": False}
    lora = {"rank": 2, "alpha": 6, "targets": ["mid_block.*.attn2", "conv_in"]}
    first = cineloom.train(
        "t2i", common | {"run_dir": tmp_path / "first", "lora": lora, "optimizer.lr": 0.03}
    )
    file = export(first, tmp_path / "out", "diffusers") / "pytorch_lora_weights.safetensors"
    overrides = {"run_dir": tmp_path / "second", "lora": {}, "init_from": file, "optimizer.lr": 1e-30}
    second = cineloom.train("t2i", common | overrides)
    torch.testing.assert_close(*(cineloom.load(run).model.state_dict() for run in (second, first)))
