"""Recomputing and compiling change the time and the memory of a run, and not its result."""

import json
import re

import pytest
import torch
from support import gradients, jobs, runs

from cineloom import MODEL
from cineloom.engine.distributed.blocks import wrap_blocks
from cineloom.engine.profiling.trials import added_memory

COUNTING = """
import json, torch, torch._inductor.config
from cineloom import HOOK

# Scalar kernels come from the same graphs, and need no probing for vector instructions.
torch._inductor.config.cpp.vec_isa_ok = False

@HOOK.register_class()
class Graphs:
    def after_train(self, training):
        counters = torch._dynamo.utils.counters
        found = {"graphs": counters["stats"]["unique_graphs"], "breaks": list(counters["graph_break"])}
        print(json.dumps(found))
"""


@pytest.mark.parametrize("model", [[], [*runs.UNET, "model.num_heads=8"]], ids=["transformer", "unet"])
def test_selective_checkpointing_gives_the_same_run(model, clips, tmp_path):
    common = [*gradients.shaken_start(tmp_path, clips, *model), gradients.SGD, "train.steps=2"]
    for mode in ("none", "selective"):
        runs.train(tmp_path / mode, clips, *common, f"train.activation_checkpointing={mode}")
    runs.assert_same_state(tmp_path / "none", tmp_path / "selective", 1e-6)
    gradients.assert_same(tmp_path / "selective", tmp_path / "none", 1e-5)


def test_selective_checkpointing_works_on_shards(clips, tmp_path):
    common = [*gradients.shaken_start(tmp_path, clips), gradients.SGD, "train.steps=2"]
    runs.train(tmp_path / "one", clips, *common, "train.grad_accum=2")
    sharded = ["parallel.strategy=fsdp", "train.activation_checkpointing=selective"]
    runs.train(tmp_path / "two", clips, *common, *sharded, ranks=2)
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", 1e-4)
    gradients.assert_same(tmp_path / "two", tmp_path / "one", 1e-4)


def passes_memory(mode):
    model = MODEL.build({"type": "VideoDiT", "dim": 64, "depth": 8, "num_heads": 2, "context_dim": 16})
    wrap_blocks(model, mode)
    x = torch.randn(8, 4, 4, 16, 16)
    return added_memory(lambda: model(x, torch.ones(8)).sum().backward(), torch.device("cpu"))


def test_each_mode_holds_fewer_bytes_than_the_one_before():
    none, selective, full = map(passes_memory, ("none", "selective", "full"))
    assert full < 0.7 * selective
    assert selective < 0.7 * none


def test_the_dry_run_ranks_the_modes_likewise():
    def estimate(mode):
        arguments = ["--cfg", "t2v", "--dry-run", "data.batch_sizes=512", "model.depth=8"]
        arguments += ["recipes=first_release"]  # on it, activations and not encoding make the peak
        plan = jobs.run("train", *arguments, f"train.activation_checkpointing={mode}").out
        return float(re.search(r"activations +([\d.]+) GB", plan)[1])

    assert estimate("full") < estimate("selective") < estimate("none")


def test_a_compiled_run_has_one_graph_per_bucket_equals_an_eager_one_and_resumes_exactly(clips, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    common = [*gradients.shaken_start(tmp_path, clips), gradients.SGD]
    compiled = [*common, "train.compile=true", f"imports=[{tmp_path}/counting.py]", "hooks=[{type: Graphs}]"]
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor", "TORCHINDUCTOR_DEBUG_COMPILE": 1}  # -O0
    result = runs.train(tmp_path / "compiled", clips, *compiled, "checkpoint.every=3", env=env)
    assert json.loads(result.out) == {"graphs": 2, "breaks": []}

    runs.train(tmp_path / "eager", clips, *common)
    runs.assert_same_state(tmp_path / "eager", tmp_path / "compiled", 1e-4)
    gradients.assert_same(tmp_path / "compiled", tmp_path / "eager", 1e-3)
    one, other = (runs.json_lines(tmp_path / name / "metrics.jsonl")[-1] for name in ("eager", "compiled"))
    assert one["tflop_per_s"] * one["step_s"] == pytest.approx(other["tflop_per_s"] * other["step_s"])

    middle = tmp_path / "compiled/checkpoints/step_00000003"
    runs.train(tmp_path / "resumed", clips, *compiled, f"resume={middle}", env=env)
    runs.assert_same_state(tmp_path / "compiled", tmp_path / "resumed")


def test_compiling_without_a_compiler_is_refused_at_the_start(clips, tmp_path):
    result = runs.train(tmp_path / "run", clips, "train.compile=true", env={"CXX": "no-such-c++"}, expect=2)
    assert "train.compile: needs the C++ compiler no-such-c++" in result.err
