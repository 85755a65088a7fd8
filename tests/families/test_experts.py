"""Wan 2.2's two experts."""

import re

import pytest
import torch
from support import jobs, pretend, runs, wan
from support.families import arguments

import cineloom
from cineloom.engine.checkpoint.stored import checkpoint_folder
from cineloom.modules.families.wan.transformer import WanTransformer
from cineloom.tools.cli import main

BRIEF = {"embedder.max_length": 8, "train.steps": 6, "lora.rank": 2, "optimizer.eps": 1e-3}


def calls_of(command, monkeypatch):
    """For each call in training, the expert that worked and the timesteps."""
    calls, forward = [], WanTransformer.forward

    def watched(self, x, t, y, expert=None):
        hooks = [
            e.module.register_forward_hook(lambda *_, i=i: calls.append((i, t)))
            for i, e in enumerate(self.timestep_experts())
        ]
        out = forward(self, x, t, y, expert=expert)
        for hook in hooks:
            hook.remove()
        return out

    monkeypatch.setattr(WanTransformer, "forward", watched)
    assert main(["train", *command]) == 0
    return calls


@pytest.mark.parametrize(("expert", "trained"), [("both", {0, 1}), ("high", {0}), ("low", {1})])
def test_each_is_trained_on_its_own_timesteps(expert, trained, published, clips, tmp_path, monkeypatch):
    more = BRIEF | {"model.expert": expert, "data.batch_sizes": 8}
    calls = calls_of(arguments(tmp_path, clips, published("wan22"), **more), monkeypatch)
    assert sorted(index for index, _ in calls) == sorted([*trained] * (6 // len(trained)))
    assert all(((t >= 875) == (index == 0)).all() for index, t in calls)
    adapted = {name.partition(".")[0] for name in cineloom.load(tmp_path).adapters}
    assert adapted == {("network", "network_2")[index] for index in trained}


def test_full_fine_tuning_of_one_leaves_the_other_as_it_was(published, clips, tmp_path):
    from diffusers import WanPipeline

    more = {"model.expert": "low", "lora": "null", "embedder.max_length": 8}
    jobs.run("train", *arguments(tmp_path / "run", clips, published("wan22"), **more))
    jobs.run("export", tmp_path / "run", "--format", "diffusers", "--out", tmp_path / "out")
    before, after = (WanPipeline.from_pretrained(f) for f in (published("wan22"), tmp_path / "out"))
    torch.testing.assert_close(
        after.transformer.state_dict(), before.transformer.state_dict(), rtol=0, atol=0
    )
    assert not torch.equal(after.transformer_2.proj_out.weight, before.transformer_2.proj_out.weight)


def test_the_older_recipe_keeps_both_too(published, clips, tmp_path):
    cineloom.train("wan_lora", wan.scaled_down(tmp_path / "run", clips, published("wan22")))
    jobs.run("export", tmp_path / "run", "--format", "diffusers", "--out", tmp_path / "out")
    assert (tmp_path / "out/transformer_2/config.json").is_file()


def test_adapters_that_were_trained_on_the_first_alone_keep_that_base(published):
    """The first release read no second transformer, and stored a config without the pipeline's facts."""
    model = WanTransformer(4, 16, str(published("wan22")), base_config={"num_layers": 2})
    assert list(model.networks) == ["transformer"] and not model.timestep_experts()


def test_a_run_resumes_exactly_and_also_on_other_ranks(published, clips, tmp_path):
    def train(name, ranks=None, **more):
        more = BRIEF | {"checkpoint": "{every: 3, keep: 0}", "ema.decay": 0.9} | more
        options = {"ranks": ranks} if ranks else {}
        jobs.run("train", *arguments(tmp_path / name, clips, published("wan22"), **more), **options)

    train("whole", **{"train.grad_accum": 2})
    start = checkpoint_folder(tmp_path / "whole", 3)  # within a round
    train("resumed", resume=start)
    runs.assert_same_state(tmp_path / "resumed", tmp_path / "whole")
    for strategy in ("ddp", "fsdp"):
        train(strategy, 2, resume=start, **{"parallel.strategy": strategy})
        runs.assert_same_state(tmp_path / strategy, tmp_path / "whole", tolerance=1e-5)


def test_only_one_is_on_the_card_at_a_time_as_estimated(clips, tmp_path):
    from diffusers import WanPipeline

    heavy = {"num_layers": 6, "ffn_dim": 4096}
    pair = {"transformer": wan.transformer(**heavy), "transformer_2": wan.transformer(1, **heavy)}
    WanPipeline(**wan.parts(), **pair, boundary_ratio=0.875).save_pretrained(tmp_path / "source")
    one = sum(p.nbytes for p in pair["transformer"].blocks.parameters())
    peaks = {}
    for blocks in ("auto", 0):
        more = BRIEF | {
            "device": "cuda",
            "train.steps": 2,
            "train.offload_blocks": blocks,
            "lora.targets": "attn1",
        }
        more |= {"preview": "{every: 2, steps: 3, guide_scale: 1}", "train.activation_checkpointing": "full"}
        command = arguments(tmp_path / str(blocks), clips, tmp_path / "source", **more)
        estimate = float(re.search(r"peak +([\d.]+) GB", jobs.run("train", *command, "--dry-run").out)[1])
        peaks[blocks] = pretend.run("train", *command).peak_bytes
        assert estimate * 1e9 == pytest.approx(peaks[blocks], rel=0.1)
    assert peaks[0] - peaks["auto"] > 0.8 * one
    runs.assert_same_state(tmp_path / "auto", tmp_path / "0")
