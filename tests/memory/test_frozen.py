"""`train.frozen_dtype`, and weights that stream from their files."""

import json
import pickle
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import jobs, pages, runs
from support.wan import scaled_down

import cineloom
from cineloom.engine.memory.frozen import narrow
from cineloom.engine.memory.packing import packing
from cineloom.engine.setup.initialise import supply
from cineloom.engine.setup.placing import place
from cineloom.modules.families.wan.transformer import WanTransformer
from cineloom.modules.models.dit.video_dit import VideoDiT
from cineloom.tools.cli import main
from cineloom.utils.deferred import Deferred, loaded, write_safetensors
from cineloom.utils.errors import UserError
from cineloom.utils.weights import open_state

CPU = torch.device("cpu")
#: The relative error on normal values, and the bytes for each.
TYPES = {"bf16": (0.002, 2), "int8": (0.007, 1.07), "fp8": (0.03, 1.07), "nf4": (0.1, 0.57)}


def lora(run_dir, clips, wan, kind, **more):
    settings = {"train.frozen_dtype": kind, "lora.rank": 2, "optimizer.eps": 1e-4, "log.report": False}
    return scaled_down(run_dir, clips, wan) | settings | {"checkpoint.every": 2} | more


@pytest.fixture(scope="module")
def trained(tmp_path_factory, clips, wan):
    folder = tmp_path_factory.mktemp("frozen")
    for kind in ("fp32", "int8"):
        cineloom.train("wan_lora", lora(folder / kind, clips, wan, kind, **{"train.grad_accum": 2}))
    return folder


def stored(kind, weight):
    return loaded(packing(kind, weight.shape).deferred(weight, CPU))


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_has_its_size_and_its_error_at_any_scale(kind):
    weight = (
        torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
        * torch.logspace(-7, 3, 512)[:, None]
    )
    error, size = TYPES[kind]
    back = packing(kind, weight.shape).unpack(packed := stored(kind, weight), torch.float32)
    assert ((back - weight).norm(dim=1) / weight.norm(dim=1)).mean() == pytest.approx(error, rel=0.25)
    assert packed.nbytes / weight.numel() == pytest.approx(size, abs=0.01)


@pytest.mark.parametrize("kind", TYPES)
def test_zeros_stay_zeros_and_any_shape_is_taken(kind):
    weight = torch.zeros(7, 5, 3, 3)
    weight[-1, -1] = 2
    back = packing(kind, weight.shape).unpack(stored(kind, weight), torch.float32)
    torch.testing.assert_close(back, weight, rtol=0, atol=1e-4)  # on a CPU, 8-bit levels come from a table
    assert not back[:5].any()


def small_dit():
    torch.manual_seed(0)
    model = VideoDiT(in_dim=3, context_dim=8, dim=48, depth=2, num_heads=2).requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.1)
    return model


@pytest.mark.parametrize("kind", TYPES)
def test_a_narrow_network_computes_with_its_rounded_weights_and_saves_no_wide_copy(kind):
    narrow(model := small_dit(), kind, CPU)
    plain = small_dit()
    for name, layer in plain.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(model.get_submodule(name).weight)
    x, saved = torch.randn(1, 3, 1, 6, 6, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = model(x, torch.tensor([5]))
    expected = plain(x, torch.tensor([5]))
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, expected)))
    assert max(t.numel() for t in saved if t.dtype == torch.float32) < 48 * 48


def test_weights_stream_into_their_type_one_at_a_time():
    state, alive, most = small_dit().state_dict(), weakref.WeakSet(), []

    def read(name):
        alive.add(tensor := state[name].clone())
        most.append(len(alive))
        return tensor

    with torch.device("meta"):
        model = small_dit()
    supply(model, {n: Deferred(t.shape, t.dtype, lambda n=n: read(n)) for n, t in state.items()})
    narrow(model, "int8", CPU)
    assert not most
    place(model, CPU, 0, {})
    assert most == [1] * len(state)
    narrow(expected := small_dit(), "int8", CPU)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_the_streaming_writer_gives_what_safetensors_reads(tmp_path):
    state = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "strided": torch.randn(4, 5).t(),
        "half": torch.randn(3).bfloat16(),
        "count": torch.tensor(7),
        "empty": torch.zeros(0, 2),
        "größe": torch.tensor([True]),
    }
    write_safetensors(tmp_path / "a.safetensors", state)
    write_safetensors(tmp_path / "b.safetensors", open_state(tmp_path / "a.safetensors"))
    torch.testing.assert_close(load_file(tmp_path / "b.safetensors"), state, rtol=0, atol=0)


def test_under_bf16_a_base_is_bf16_by_default_and_that_changes_nothing(clips, wan, tmp_path):
    for kind in ("auto", "fp32"):
        cineloom.train("wan_lora", lora(tmp_path / kind, clips, wan, kind, **{"train.precision": "bf16"}))
    assert runs.latest(tmp_path / "auto").config["train"]["frozen_dtype"] == "bf16"
    runs.assert_same_state(tmp_path / "auto", tmp_path / "fp32")
    narrow_one, wide = (cineloom.load(tmp_path / kind) for kind in ("auto", "fp32"))
    assert (narrow_one.generate("a cat") == wide.generate("a cat")).all()
    copied = pickle.loads(pickle.dumps(narrow_one.model))
    assert torch.equal(copied.network.proj_out.weight, narrow_one.model.network.proj_out.weight)
    types = {name: p.dtype for name, p in narrow_one.model.named_parameters() if p.ndim == 2}
    assert {name for name in types if types[name] != torch.bfloat16} == {
        f"network.condition_embedder.time_embedder.linear_{n}.weight" for n in (1, 2)
    }


def test_wans_time_embedder_computes_in_float32_under_autocast():
    embedder = WanTransformer(4, 8, depth=1, num_heads=1, head_dim=12, ffn_dim=8).float32_parts()[0]
    expected = embedder(x := torch.randn(2, 256))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(embedder(x), expected, rtol=0, atol=0)


def test_a_quantised_run_stays_near_and_resumes_exactly_in_its_own_type(trained, clips, wan, tmp_path):
    losses = [runs.losses(trained / kind) for kind in ("fp32", "int8")]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.01)
    start = {"resume": trained / "int8/checkpoints/step_00000002"}
    cineloom.train("wan_lora", lora(tmp_path, clips, wan, "auto", **start))
    runs.assert_same_state(tmp_path, trained / "int8")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_quantised_base_is_the_same_on_two_ranks(strategy, trained, clips, wan, tmp_path):
    more = {"parallel.strategy": strategy, "preview.every": 4, "preview.count": 1}
    overrides = lora(tmp_path, clips, wan, "int8", **more)
    jobs.run("train", "--cfg", "wan_lora", *(f"{k}={v}" for k, v in overrides.items()), ranks=2)
    runs.assert_same_state(tmp_path, trained / "int8", tolerance=1e-4)


def test_sampling_keeps_the_base_quantised_and_an_export_merges_into_the_original(trained, wan, tmp_path):
    pipeline = cineloom.load(trained / "int8")
    assert sum(p.dtype == torch.uint8 for p in pipeline.model.parameters()) == 4 * 10
    wide = cineloom.load(trained / "int8", overrides={"train.frozen_dtype": "fp32"})
    ours, exact = (each.generate("a cat", as_float=True) for each in (pipeline, wide))
    assert 0 < np.abs(ours - exact).max() < 0.02

    assert main(["export", str(trained / "int8"), "--out", str(tmp_path)]) == 0
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), wide.model.state_dict())
    assert (cineloom.load(tmp_path).generate("a cat", as_float=True) == exact).all()


def test_a_base_in_bf16_shards_is_exported_in_bf16_shards(clips, wan, tmp_path, monkeypatch):
    from diffusers import WanTransformer3DModel

    base = WanTransformer3DModel.from_pretrained(wan / "transformer", torch_dtype=torch.bfloat16)
    base.save_pretrained(tmp_path / "base", max_shard_size="30KB")
    sources = {
        "model.pretrained": tmp_path / "base",
        "auto_encoder.pretrained": wan,
        "embedder.pretrained": wan,
    }
    cineloom.train("wan_lora", lora(tmp_path / "run", clips, wan, "nf4", **sources))
    monkeypatch.setattr("cineloom.tools.exports.diffusers.SHARD_BYTES", 30_000)
    assert (
        main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out"), "--format", "diffusers"]) == 0
    )
    [index] = (tmp_path / "out/transformer").glob("*.index.json")
    assert json.loads(index.read_text())["metadata"]["total_size"] == sum(
        t.nbytes for t in base.state_dict().values()
    )
    exported = WanTransformer3DModel.from_pretrained(tmp_path / "out/transformer")
    expected = cineloom.load(tmp_path / "run", overrides={"train.frozen_dtype": "fp32"}).model.network
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=2**-8, atol=0)

    min((tmp_path / "base").glob("*.safetensors")).unlink()
    with pytest.raises(UserError, match=r"model\.pretrained: .*00001-of-.*no such weights file"):
        cineloom.load(tmp_path / "run")


def test_a_frozen_teacher_is_quantised_in_checkpoints_and_its_student_is_not(clips, tmp_path):
    page = pages.write_examples(tmp_path, "tasks.md")
    common = [
        f"imports=[{page / 'distilled.py'}]",
        "task={type: Distilled, guide_scale: 1}",
        "checkpoint.every=3",
    ]
    runs.train(tmp_path / "whole", clips, *common, "train.frozen_dtype=int8")
    packed = {
        key for key, tensor in runs.latest(tmp_path / "whole").tensors.items() if tensor.dtype == torch.uint8
    }
    assert packed
    assert all(key.startswith("networks/teacher/") for key in packed)

    start = f"resume={tmp_path}/whole/checkpoints/step_00000003"
    runs.train(tmp_path / "resumed", clips, *common, start)
    runs.assert_same_state(tmp_path / "resumed", tmp_path / "whole")
    refused = runs.train(tmp_path / "other", clips, *common, start, "train.frozen_dtype=bf16", expect=2)
    assert "holds the network 'teacher' as int8" in refused.err
    jobs.run("sample", tmp_path / "whole", "--prompt", "a", "--out", tmp_path / "clips")


def test_a_type_without_a_frozen_network_is_not_ignored_in_silence(clips, tmp_path):
    result = runs.train(tmp_path, clips, "train.steps=1", "train.frozen_dtype=int8")
    assert "train.frozen_dtype has no effect, since no network is frozen" in result.err
