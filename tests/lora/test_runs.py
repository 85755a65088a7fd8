import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import pretrained, runs

import cineloom
from cineloom.engine.setup.lora import DOWN, UP
from cineloom.tools.cli import main
from cineloom.utils.errors import UserError
from cineloom.utils.seeding import derive_seed

LORA = ["lora={rank: 2, alpha: 4, dropout: 0.1}", "optimizer.lr=0.03"]

NORMED = """
from torch import nn
from cineloom import MODEL

@MODEL.register_class()
class LoraNormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv3d(3, 3, 3, padding=1), nn.BatchNorm3d(3)

    def forward(self, x, t, y):
        return self.norm(self.conv(x))
"""


def train(run_dir, clips, *overrides):
    cineloom.train(runs.TINY, [f"run_dir={run_dir}", f"data.path={clips}", *overrides])
    return run_dir


@pytest.fixture(scope="module")
def base(tmp_path_factory, clips):
    """A weights file of the tiny model, in which no layer is zero."""
    folder = tmp_path_factory.mktemp("base")
    model = cineloom.load(train(folder / "run", clips, "train.steps=1")).model
    torch.manual_seed(0)
    for _ in range(9):
        pretrained.shaken(model)
    save_file(model.state_dict(), folder / "base.safetensors")
    return folder / "base.safetensors"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, clips, base):
    options = [f"init_from={base}", "train.grad_accum=2", "checkpoint.every=3", "preview.every=6"]
    return train(tmp_path_factory.mktemp("run"), clips, *LORA, *options)


def test_a_checkpoint_holds_only_adapters_with_their_average_and_moments(unbroken):
    tensors = runs.tensors(unbroken)
    assert all(key.split("/")[1].endswith((DOWN, UP)) for key in tensors)
    assert {key.partition("/")[0] for key in tensors} == {"model", "ema", "optimizer"}
    assert all(tensor.any() for key, tensor in tensors.items() if key.endswith(UP))
    assert list((unbroken / "samples").rglob("*.mp4"))


@pytest.mark.parametrize(("kind", "prefix"), [("ema", "ema"), ("raw", "model")])
def test_a_loaded_model_is_the_base_plus_the_adapters(unbroken, base, kind, prefix):
    expected, tensors = load_file(base), runs.tensors(unbroken)
    for name in expected:
        if (layer := f"{prefix}/{name.removesuffix('.weight')}") + UP in tensors:
            expected[name] += 2 * tensors[layer + UP] @ tensors[layer + DOWN]
    torch.testing.assert_close(cineloom.load(unbroken, weights=kind).model.state_dict(), expected)


def test_alpha_sets_the_strength_at_sampling(unbroken, base):
    before = load_file(base)
    once, twice = (cineloom.load(unbroken, overrides=f"lora.alpha={a}").model.state_dict() for a in (4, 8))
    torch.testing.assert_close(twice, {name: 2 * once[name] - before[name] for name in before})


def test_a_resume_is_exact_and_finds_the_base_by_itself(unbroken, clips, tmp_path):
    train(tmp_path, clips, *LORA, f"resume={unbroken}/checkpoints/step_00000003")
    runs.assert_same_state(tmp_path, unbroken)
    assert (cineloom.load(tmp_path).generate("clip") == cineloom.load(unbroken).generate("clip")).all()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_that_recompute_and_a_resume_on_one_equal_one_rank(
    unbroken, clips, base, tmp_path, strategy
):
    options = [f"parallel.strategy={strategy}", "train.activation_checkpointing=full", "preview.every=3"]
    runs.train(tmp_path, clips, *LORA, f"init_from={base}", "train.steps=3", *options, ranks=2)
    train(tmp_path, clips, *LORA)
    runs.assert_same_state(tmp_path, unbroken, tolerance=1e-4)


def test_ranks_train_adapters_that_image_batches_never_reach(clips, tmp_path):
    model = cineloom.load(train(tmp_path / "base", clips, *runs.UNET, "train.steps=1")).model
    save_file(pretrained.shaken(model).state_dict(), file := tmp_path / "base.safetensors")
    options = [
        *runs.UNET,
        "lora={rank: 2, targets: [input_blocks.0.*.to_q]}",
        f"init_from={file}",
        "train.steps=2",
    ]
    runs.train(tmp_path / "two", clips, *options, ranks=2)
    train(tmp_path / "one", clips, *options, "train.grad_accum=2")
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", tolerance=1e-5)
    assert all(tensor.any() for key, tensor in runs.tensors(tmp_path / "two").items() if key.endswith(UP))


def test_a_base_from_a_pretrain_strategy_is_rebuilt(unbroken, clips, base, tmp_path):
    options = [*LORA, "train.grad_accum=2"]
    train(
        tmp_path,
        clips,
        *options,
        f"pretrain={{type: load_matching, resume_checkpoint: {base}}}",
        "train.steps=3",
    )
    train(tmp_path, clips, *options)
    runs.assert_same_state(tmp_path, unbroken)
    assert (cineloom.load(tmp_path).generate("clip") == cineloom.load(unbroken).generate("clip")).all()


def test_a_base_from_the_seed_is_rebuilt_and_another_seed_is_refused(clips, tmp_path):
    lora = "lora={rank: 2, targets: ['*']}"
    train(tmp_path / "whole", clips, lora)
    train(tmp_path / "parts", clips, lora, "train.steps=3")
    with pytest.raises(UserError, match="seed: the weights from seed 1 are not the base"):
        train(tmp_path / "parts", clips, lora, "seed=1")
    runs.assert_same_state(train(tmp_path / "parts", clips, lora), tmp_path / "whole")
    assert cineloom.load(tmp_path / "parts").model.out.weight.any()


def test_a_changed_or_missing_base_is_refused_and_an_export_needs_none(clips, base, tmp_path):
    copy = shutil.copy(base, tmp_path / "copy.safetensors")
    run = train(tmp_path / "run", clips, *LORA, f"init_from={copy}", "train.steps=2")
    expected = cineloom.load(run).generate("clip")
    assert main(["export", str(run), "--out", str(tmp_path / "out")]) == 0
    with pytest.raises(UserError, match="holds only LoRA adapters"):
        train(tmp_path / "next", clips, f"init_from={run}")

    state = load_file(base)
    state["out.bias"][0] += 1e-3
    save_file(state, copy)
    for attempt in (lambda: cineloom.load(run), lambda: train(run, clips, *LORA)):
        with pytest.raises(UserError, match=r"init_from: the weights from .*copy.* are not the base"):
            attempt()
    copy.unlink()
    with pytest.raises(UserError, match="init_from: the adapters' base is no longer at"):
        cineloom.load(run)
    assert (cineloom.load(run, overrides=f"init_from={base}").generate("clip") == expected).all()
    assert (cineloom.load(tmp_path / "out").generate("clip") == expected).all()
    assert runs.saved_steps(train(tmp_path / "next", clips, *LORA, f"init_from={tmp_path / 'out'}")) == [6]


@pytest.mark.parametrize("change", ["lora.rank=3", "lora.alpha=1", "lora.targets=[out]", "lora=null"])
def test_a_changed_lora_section_cannot_be_resumed(unbroken, clips, change):
    with pytest.raises(UserError, match=r"cannot continue with these changes:\s+lora"):
        train(unbroken, clips, *LORA, change)


def test_a_wrong_target_is_refused_before_the_autoencoder_is_fitted(clips, tmp_path):
    with pytest.raises(UserError, match=r"lora\.targets: 'nowhere' matches no layer"):
        cineloom.train("t2v", [f"run_dir={tmp_path}", f"data.path={clips}", "lora.targets=nowhere"])
    assert not (tmp_path / "auto_encoder").exists()


def test_a_plugin_keeps_its_running_statistics_through_a_resume_and_a_load(clips, tmp_path):
    (plugin := tmp_path / "normed.py").write_text(NORMED)
    options = [f"imports=[{plugin}]", "model={type: LoraNormed}", "lora.rank=1"]
    whole = train(tmp_path / "whole", clips, *options)
    train(tmp_path / "parts", clips, *options, "train.steps=3")
    runs.assert_same_state(train(tmp_path / "parts", clips, *options), whole)
    assert cineloom.load(whole).model.norm.num_batches_tracked == 6


def test_text_to_image_adapters_load_in_the_stock_pipeline(clips, tmp_path):
    from diffusers import StableDiffusionPipeline

    folder, out = pretrained.write_stable_diffusion(tmp_path / "sd"), tmp_path / "out"
    data = {"path": clips, "resolution": [16, 16], "num_workers": 0}
    overrides = {"run_dir": tmp_path / "run", "model.pretrained": folder, "data": data, "optimizer.lr": 0.03}
    overrides |= {"train": {"steps": 3, "precision": "fp32"}, "schedule.warmup_steps": 0, "preview.every": 0}
    overrides |= {
        "ema.decay": None,
        "lora": {"rank": 2, "alpha": 6, "targets": ["attn2", "conv1", "proj_in"]},
    }
    cineloom.train("t2i", overrides)
    assert main(["export", str(tmp_path / "run"), "--out", str(out), "--format", "diffusers"]) == 0

    def image(pipeline):
        generator = torch.Generator().manual_seed(derive_seed(0, "prompt", 0))
        options = {"num_inference_steps": 4, "guidance_scale": 3, "output_type": "np"}
        return pipeline("a cat", 16, 16, generator=generator, **options).images

    merged = StableDiffusionPipeline.from_pretrained(out)
    expected, base = (
        image(merged),
        StableDiffusionPipeline.from_pretrained(folder, scheduler=merged.scheduler),
    )
    ours = cineloom.load(tmp_path / "run").generate("a cat", steps=4, guidance=3, as_float=True)[:, 0]
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)
    assert np.abs(image(base) - expected).max() > 0.02
    base.load_lora_weights(out)
    np.testing.assert_allclose(image(base), expected, atol=1e-4, rtol=0)
