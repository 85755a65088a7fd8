"""`init_from` an adapter file, and the snapshots that a run keeps."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import comfyui, families, jobs, runs
from support.adapters import STILL, assert_same_changes, export, finetune, merged_changes

import cineloom
from cineloom.engine.adapters.files import adapter_files
from cineloom.engine.adapters.matching import match_adapters
from cineloom.engine.distributed.mesh import Mesh
from cineloom.engine.distributed.world import World
from cineloom.engine.setup.continuing import settle_lora
from cineloom.engine.setup.plan import make_plan
from cineloom.tools.cli import main
from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError


def generic(name):
    return f"diffusion_model.{name}"


def kohya(name):
    return f"lora_unet_{name.replace('.', '_')}"


def saved(tensors, path, metadata=None):
    path.parent.mkdir(exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def settled(folder, overrides):
    """A run's plan, and its model, which has no weights."""
    cfg = load_config("finetune", families.scaled_down(folder / "no_run", folder, folder) | overrides)
    plan = make_plan(cfg, Mesh(1, 1, 1), World(torch.device("cpu")))
    with torch.device("meta"):
        model = cineloom.MODEL.build(cfg.model | {"in_dim": 4})
    return settle_lora(plan, model), model


def changes(model, file):
    adapters = match_adapters(model, adapter_files(file)).adapters
    return {f"{name[8:]}.weight": scale * up @ down for name, (down, up, scale) in adapters.items()}


def test_a_run_starts_from_kohyas_file_and_then_needs_it_no_more(published, clips, tmp_path):
    base, lora = published("hunyuan"), comfyui.random_lora("hunyuan", kohya, "(double|single)_blocks")
    lora |= comfyui.random_lora("hunyuan", kohya, "final_layer", rank=1, alpha=4.0)
    expected = comfyui.weight_changes("hunyuan", file := saved(lora, tmp_path / "theirs.safetensors"))
    saved(comfyui.renamed(lora, {"mlp_0": "mlp_fc1", "mlp_2": "mlp_fc2", r"_lin\.": "_linear."}), file)
    run = finetune(tmp_path / "run", clips, base, STILL | {"init_from": file})
    file.unlink()
    assert_same_changes(merged_changes(run, base)["transformer"], expected)
    assert (
        runs.latest(run).config["lora"].items() >= {"rank": 3, "alpha": 1.5, "init_from": str(file)}.items()
    )

    finetune(run, clips, base, STILL | {"init_from": file, "train.steps": 2})
    assert settled(base, {"run_dir": run})[0].training.recipe.lora.rank == 3  # without init_from too
    (file,) = export(run, tmp_path / "out", "comfyui").iterdir()
    assert_same_changes(comfyui.weight_changes("hunyuan", file), expected)
    with pytest.raises(UserError, match=r"lora\.rank: 3 -> 4"):
        finetune(run, clips, base, {"lora.rank": 4, "train.steps": 4})


@pytest.mark.parametrize(
    "lora", [{"rank": 5, "alpha": 2, "targets": ["attn1", "ffn"]}, None], ids=["wider", "null"]
)
def test_each_expert_starts_from_its_file_whatever_is_trained(lora, published, clips, tmp_path):
    files = [
        saved(
            comfyui.random_lora("wan22", generic, "self_attn", seed=n),
            tmp_path / "pair" / f"{name}.safetensors",
        )
        for n, name in enumerate(("slow-HIGH", "high_jump_low_noise"))
    ]
    overrides = STILL | {"init_from": tmp_path / "pair", "lora": lora}
    run = finetune(tmp_path / "run", clips, published("wan22"), overrides)
    for file, found in zip(files, merged_changes(run, published("wan22")).values(), strict=True):
        assert_same_changes(found, comfyui.weight_changes("wan22", file))


def test_the_forms_of_diffusers_and_peft_keep_their_alpha(published, tmp_path):
    _, model = settled(published("ltx"), {})
    lora = comfyui.random_lora("ltx", str, "to_[qk]", alpha=6.0)
    expected = changes(model, saved(lora, tmp_path / "plain.safetensors"))
    expected |= {name: 2 * change for name, change in expected.items() if "to_k" in name}
    lora = comfyui.renamed({k: t for k, t in lora.items() if "alpha" not in k}, {"_down": "_A", "_up": "_B"})
    settings = {"r": 3, "lora_alpha": 6, "alpha_pattern": {"to_k": 12}}

    metadata = {"lora_adapter_metadata": json.dumps(comfyui.renamed(settings, {"^": "transformer."}))}
    file = saved(comfyui.renamed(lora, {"^": "transformer."}), tmp_path / "diffusers.safetensors", metadata)
    assert_same_changes(changes(model, file), expected)
    file = saved(
        comfyui.renamed(lora, {"^": "base_model.model."}), tmp_path / "peft/adapter_model.safetensors"
    )
    file.with_name("adapter_config.json").write_text(json.dumps(settings))
    assert_same_changes(changes(model, file.parent), expected)


def test_kohyas_separate_projections_of_hunyuan15_are_read(published, tmp_path):
    down, up = torch.ones(2, 24), torch.ones(24, 2)
    key = "lora_unet_double_blocks_1_txt_attn_k"
    file = saved({f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}, tmp_path / "k.safetensors")
    plan, _ = settled(published("hunyuan15"), {"init_from": file})
    assert plan.training.recipe.lora.targets == ["network.transformer_blocks.1.attn.add_k_proj"]


ONE = "diffusion_model.blocks.0.self_attn.q"
PAIR = {"lora_down.weight": torch.ones(3, 24), "lora_up.weight": torch.ones(24, 3)}


@pytest.mark.parametrize(
    ("name", "further", "overrides", "message"),
    [
        ("high", {f"lora_te_fc1.{k}": t for k, t in PAIR.items()}, {}, "1 of its keys .*: lora_te_fc1"),
        ("high", {f"{ONE}.dora_scale": torch.ones(24)}, {}, "self_attn.q.dora_scale"),
        ("high", {f"{ONE}.lora_up.weight": torch.ones(9, 3)}, {}, r"q is for a weight of \[9, 24\]"),
        ("high", {f"{ONE}.lora_up.weight": torch.ones(24, 2)}, {}, "do not pair"),
        ("high", {f"{ONE}.alpha": torch.tensor(torch.nan)}, {}, "not finite"),
        ("high", {"blocks.7.alpha": torch.tensor(1)}, {}, "blocks.7 lacks its 'down' matrix"),
        ("high", {f"blocks.0.attn1.to_q.{k}": t for k, t in PAIR.items()}, {}, "so does another"),
        ("high", {}, {"lora.rank": 2}, "lora.rank: is 2, but .* has rank 3"),
        ("high", {}, {"lora.targets": "ffn"}, "lora.targets: leave out 8 layers"),
        ("high", {}, {"model.expert": "low"}, "is for high noise, which model.expert leaves untrained"),
        ("slow", {}, {}, "does not say which expert"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(name, further, overrides, message, published, tmp_path):
    file = saved(
        comfyui.random_lora("wan22", generic, "self_attn") | further, tmp_path / f"{name}.safetensors"
    )
    with pytest.raises(UserError, match=message):
        settled(published("wan22"), {"init_from": file} | overrides)


def test_a_dry_run_plans_for_the_files_rank_and_layers(published, tmp_path, capsys):
    file = saved(comfyui.random_lora("wan22", kohya, r"self_attn\.q"), tmp_path / "mine.safetensors")
    overrides = families.scaled_down(tmp_path / "run", tmp_path, published("wan22")) | {"model.expert": "low"}
    words = [f"{key}={value}" for key, value in overrides.items()]
    assert main(["train", "--cfg", "finetune", "--dry-run", f"init_from={file}", *words]) == 0
    out = capsys.readouterr().out
    assert f"trained by LoRA: {2 * 3 * 48}\n" in out
    assert "network_2.blocks.*.attn1.to_q" in out


def test_snapshots_of_sharded_experts_outlive_their_checkpoints(published, clips, tmp_path):
    base, run = published("wan22"), tmp_path / "run"
    overrides = {
        "lora.rank": 2,
        "lora.alpha": 6,
        "checkpoint.every": 1,
        "checkpoint.keep": 1,
        "ema.decay": 0.5,
    }
    sharded = families.scaled_down(run, clips, base) | overrides | {"parallel.strategy": "fsdp"}
    jobs.run("train", "--cfg", "finetune", *(f"{key}={value}" for key, value in sharded.items()), ranks=2)
    assert runs.saved_steps(run) == [2]
    exported = sorted(export(run, tmp_path / "out", "comfyui").iterdir())
    for file, expected in zip(sorted(run.glob("adapters/step_00000002/*")), exported, strict=True):
        torch.testing.assert_close(load_file(file), load_file(expected), atol=0, rtol=0)

    # As kills leave it: one while a snapshot was written, and one between a snapshot and its checkpoint.
    (run / "adapters/.0123456789ab.step_00000003").mkdir()
    shutil.copytree(run / "adapters/step_00000001", run / "adapters/step_00000003")
    finetune(run, clips, base, overrides | {"train.steps": 3})
    names = ["set_aside_1_step_00000003", *(f"step_0000000{step}" for step in (1, 2, 3))]
    assert sorted(path.name for path in (run / "adapters").iterdir()) == names

    plan, _ = settled(base, {"init_from": run / "adapters/step_00000003"})
    assert (plan.training.recipe.lora.rank, plan.training.recipe.lora.alpha) == (2, 6)
    stored = runs.latest(run).trained_weights()
    for layer, adapter in plan.origin.continued.adapters.items():
        assert torch.equal(adapter.up, stored.pop(f"{layer}.lora_B.default.weight"))
    assert not [name for name in stored if "lora_B" in name]
