"""`model.file`: the denoiser as ComfyUI's users have it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import comfyui, families, runs
from support.adapters import STILL, export, finetune

import cineloom
from cineloom.tools.cli import main
from cineloom.utils.deferred import Deferred, loaded
from cineloom.utils.errors import UserError
from cineloom.utils.weights import deferring_weights

FP8 = torch.float8_e4m3fn
TYPES = {"wan": "WanTransformer", "ltx": "LTXTransformer", "hunyuan": "HunyuanVideoTransformer"}


def built(variant, folder, **files):
    kind = "HunyuanVideo15Transformer" if "15" in variant else TYPES[variant.partition("2")[0]]
    widths = {"in_dim": 4, "context_dim": comfyui.TEXT_DIM}
    files = {key: str(file) for key, file in files.items()}
    return cineloom.MODEL.build({"type": kind, "pretrained": str(folder), **widths, **files})


def streamed(variant, folder, tensors, file):
    save_file(tensors, file)
    with deferring_weights():
        weights = built(variant, folder, file=file).published_weights()
    assert all(isinstance(tensor, Deferred) for tensor in weights.values())
    return {name.removeprefix("network."): loaded(tensor) for name, tensor in weights.items()}


@pytest.mark.parametrize(
    ("variant", "rules", "dtype"),
    [
        ("wan21_picture", {}, torch.float16),
        ("ltx", {"^": "model.diffusion_model."}, torch.bfloat16),
        ("hunyuan", {"^": "model.model.", "_norm.weight": "_norm.scale"}, torch.bfloat16),
        ("hunyuan", comfyui.TENCENT, torch.float32),
        ("hunyuan15", comfyui.TENCENT, torch.float16),
        ("hunyuan", None, torch.float32),
    ],
)
def test_a_file_is_read_as_diffusers_converts_it(variant, rules, dtype, published, tmp_path):
    state = {name: tensor.to(dtype) for name, tensor in comfyui.random_state(variant).items()}
    expected = {name: tensor.clone() for name, tensor in comfyui.to_diffusers(variant, state).items()}
    tensors = (expected if rules is None else comfyui.renamed(state, rules)) | {"vae.a": torch.ones(1)}
    found = streamed(variant, published(variant), tensors, tmp_path / "one.safetensors")
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("scale", [None, "scale_weight", "weight_scale"])
def test_fp8_is_widened_and_scaled(scale, published, tmp_path):
    state = comfyui.random_state("hunyuan")
    tensors = state | {"scaled_fp8": torch.zeros(2, dtype=FP8)}
    for name in [name for name, tensor in state.items() if tensor.ndim == 2]:
        tensors[name] = state[name].to(FP8)
        state[name] = tensors[name].float() * 0.3 if scale else tensors[name].bfloat16()
        for key in (scale, "scale_input") if scale else ():
            tensors[name.removesuffix("weight") + key] = torch.tensor(0.3)
    found = streamed("hunyuan", published("hunyuan"), tensors, tmp_path / "one.safetensors")
    torch.testing.assert_close(found, comfyui.to_diffusers("hunyuan", state))


def test_a_model_that_is_built_at_once_has_the_files_weights(published, tmp_path):
    save_file(state := comfyui.random_state("ltx"), file := tmp_path / "one.safetensors")
    found = built("ltx", published("ltx"), file=file).network.state_dict()
    torch.testing.assert_close(dict(found), comfyui.to_diffusers("ltx", state))


def test_files_replace_both_experts_and_may_move(published, clips, tmp_path, monkeypatch, capsys):
    base = shutil.copytree(
        published("wan22"), tmp_path / "base", ignore=shutil.ignore_patterns("diffusion_*")
    )
    shutil.copytree(published("wan22") / "vae", base / "vae", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        save_file(comfyui.random_state("wan22", seed), f"{name}.safetensors")
    files = {"model.file_high": "a.safetensors", "model.file_low": "b.safetensors"}
    words = [f"{key}={value}" for key, value in (families.scaled_down("run", clips, base) | files).items()]
    assert main(["train", "--cfg", "finetune", "--dry-run", *words]) == 0
    assert f"from model.file_high and model.file_low {tmp_path}/a.safetensors" in capsys.readouterr().out

    run = finetune("run", clips, base, STILL | files)
    assert runs.latest(run).config["model"]["file_low"] == str(tmp_path / "b.safetensors")
    files["model.file_low"] = shutil.move("b.safetensors", "c.safetensors")
    with pytest.raises(UserError, match=r"no such file\. If it has moved, set model\.file_low"):
        cineloom.load(run)
    with pytest.raises(UserError, match=r"model\.file_low: the weights from .* are not the base"):
        cineloom.load(run, overrides="model.file_low=a.safetensors")
    finetune("run", clips, base, STILL | files | {"train.steps": 2})
    out = export(run, tmp_path / "out", "native")
    expected = comfyui.to_diffusers("wan22", load_file("c.safetensors"))
    (tmp_path / "c.safetensors").rename("gone")
    torch.testing.assert_close(dict(cineloom.load(out).model.network_2.state_dict()), expected)


@pytest.mark.parametrize(
    ("variant", "key", "name", "further", "message"),
    [
        ("wan21", "file", "q4.GGUF", {}, "GGUF files are not read"),
        ("wan21", "file", "a.safetensors", {"vace.weight": torch.ones(1)}, "1 unexpected: vace.weight"),
        (
            "wan21",
            "file",
            "a.safetensors",
            {"head.head.bias": torch.ones(1)},
            r"bias is \[1\] but should be \[16\]",
        ),
        (
            "wan21",
            "file",
            "a.safetensors",
            {"head.head.weight": torch.ones(16, 24).char()},
            "quantised as int8",
        ),
        ("wan21", "file", "a.safetensors", {"head.head.weight_scale": torch.ones(2, 2)}, "scales for blocks"),
        ("wan21_picture", "file", "a.safetensors", {}, "18 missing: condition_embedder.image_embedder"),
        ("wan21", "file_low", "a.safetensors", {}, "has one transformer. Give model.file"),
        ("wan22", "file", "a.safetensors", {}, "Give model.file_high and model.file_low"),
    ],
)
def test_a_file_that_does_not_fit_says_what_differs(
    variant, key, name, further, message, published, tmp_path
):
    save_file(comfyui.random_state("wan21") | further, tmp_path / name)
    with pytest.raises(UserError, match=message), deferring_weights():
        built(variant, published(variant), **{key: tmp_path / name})
