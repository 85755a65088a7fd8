"""Adapters go out to ComfyUI and to diffusers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import comfyui, runs
from support.adapters import assert_same_changes, export, finetune, merged_changes
from support.families import call_stock, open_stock

import cineloom
from cineloom.engine.adapters.matching import match_adapters
from cineloom.engine.adapters.writing import write_named
from cineloom.engine.setup.lora import DOWN, UP, adaptable_layers
from cineloom.tools.cli import main
from cineloom.utils.config import Config, load_config

FAMILIES = ["wan22", "ltx", "hunyuan", "hunyuan15"]
ENDINGS = {"wan22": ["_high_noise", "_low_noise"]}


@pytest.mark.parametrize("variant", FAMILIES)
def test_comfyui_changes_the_weights_as_merging_does(variant, adapted, published, tmp_path):
    run = adapted(variant)
    files = sorted(export(run, tmp_path, "comfyui").iterdir())
    assert [f.name for f in files] == [f"{run.name}{end}.safetensors" for end in ENDINGS.get(variant, [""])]
    for file, expected in zip(files, merged_changes(run, published(variant)).values(), strict=True):
        assert_same_changes(comfyui.weight_changes(variant, file), expected)


def test_diffusers_reads_wans_comfyui_file_too(adapted, tmp_path):
    from diffusers import WanPipeline

    file = min(export(adapted("wan22"), tmp_path, "comfyui").iterdir())
    theirs = WanPipeline.lora_state_dict(load_file(file))
    for name, change in comfyui.weight_changes("wan22", file).items():
        if change.any():
            down, up = (theirs[f"transformer.{name[:-7]}.lora_{side}.weight"] for side in "AB")
            torch.testing.assert_close(up @ down, change)


@pytest.mark.parametrize("share", [1, 0.5], ids=["all", "some"])
@pytest.mark.parametrize("variant", ["wan21_picture", "ltx", "hunyuan", "hunyuan15"])
def test_any_layers_go_to_comfyui_and_come_back(variant, share, published, tmp_path):
    cfg = load_config("finetune", {"model.pretrained": published(variant), "lora.alpha": 6})
    model = cineloom.MODEL.build(cfg.model | {"in_dim": 4, "context_dim": comfyui.TEXT_DIM})
    torch.manual_seed(0)
    trained, expected = {}, {name: torch.zeros_like(t) for name, t in model.network.state_dict().items()}
    for layer in (layer for layer in adaptable_layers(model) if torch.rand(()) < share):
        shape = model.get_submodule(layer).weight.shape
        down, up = torch.randn(2, *shape[1:]), torch.randn(shape[0], 2, *[1] * (len(shape) - 2))
        trained |= {layer + DOWN: down / 9, layer + UP: up / 9}
        expected[f"{layer[8:]}.weight"] = (up.flatten(1) @ down.flatten(1)).view(shape) / 27
    write_named(tmp_path, "some", model, trained, cfg, 0)
    assert_same_changes(comfyui.weight_changes(variant, tmp_path / "some.safetensors"), expected)

    adapters = match_adapters(model, [tmp_path / "some.safetensors"]).adapters
    assert {adapter.scale for adapter in adapters.values()} == {3}
    back = {name + end: t for name, own in adapters.items() for end, t in ((DOWN, own.down), (UP, own.up))}
    torch.testing.assert_close(back, {name: t.flatten(1) for name, t in trained.items()})


def test_one_expert_resumes_and_its_file_names_its_base_and_needs_none(published, clips, tmp_path):
    base = shutil.copytree(published("wan22"), tmp_path / "base")
    overrides = {"model.expert": "low", "lora": {"rank": 2, "alpha": 6}, "train.steps": 1}
    finetune(tmp_path / "run", clips, base, overrides)
    finetune(tmp_path / "run", clips, base, overrides | {"train.steps": 2})
    shutil.rmtree(base)
    (file,) = export(tmp_path / "run", tmp_path / "out", "comfyui", "lora.alpha=3").iterdir()
    assert file.name == "run_low_noise.safetensors"
    with safe_open(file, "pt") as opened:
        assert opened.metadata().items() >= {"base_model": str(base), "alpha": "3.0", "expert": "low"}.items()
        assert opened.get_tensor("diffusion_model.blocks.0.ffn.0.alpha") == 3


def test_the_trigger_word_is_in_the_metadata(adapted, tmp_path):
    ours = cineloom.load(adapted("ltx"))
    cfg = Config(ours.cfg, data={"caption_prefix": "ohwx"})
    write_named(tmp_path, "some", ours.model, ours.adapters, cfg, 0)
    with safe_open(tmp_path / "some.safetensors", "pt") as opened:
        assert opened.metadata()["trigger_word"] == opened.metadata()["modelspec.trigger_phrase"] == "ohwx"


@pytest.mark.parametrize(
    ("lora", "message"), [("null", "holds a whole model"), ("{}", "VideoDiT are not known")]
)
def test_comfyui_is_refused_without_adapters_or_names(lora, message, clips, tmp_path, capsys):
    cineloom.train(runs.TINY, [f"run_dir={tmp_path}", f"data.path={clips}", "train.steps=1", f"lora={lora}"])
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "out"), "--format", "comfyui"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("variant", FAMILIES)
def test_diffusers_adapters_change_the_stock_pipeline_as_merging_does(variant, adapted, published, tmp_path):
    ours, stock = cineloom.load(adapted(variant)), open_stock(variant, published(variant))
    noise, expected = ours.starting_noise(1), ours.generate("a red cat", as_float=True)
    export(adapted(variant), tmp_path, "diffusers")
    assert np.abs(call_stock(stock, "a red cat", noise) - expected).max() > 2e-3
    if variant == "wan22":
        for expert in ("high", "low"):
            name = f"pytorch_lora_weights_{expert}_noise.safetensors"
            stock.load_lora_weights(
                tmp_path, expert, weight_name=name, load_into_transformer_2=expert == "low"
            )
    elif variant == "hunyuan15":
        stock.transformer.load_lora_adapter(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    else:
        stock.load_lora_weights(tmp_path)
    np.testing.assert_allclose(call_stock(stock, "a red cat", noise), expected, atol=1e-4, rtol=0)
