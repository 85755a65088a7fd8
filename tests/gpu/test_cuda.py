"""What only a GPU can show. `benchmarks/gpu.py` runs these."""

import pytest
import torch
from support import gradients, jobs, runs, wan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

CUDA = ["device=cuda", "parallel.nproc=1"]
MODELS = pytest.mark.parametrize("model", [[], runs.UNET], ids=["transformer", "unet"])

COUNT_WAITS = """
import warnings, torch
from cineloom import HOOK

@HOOK.register_class()
class Waits:
    def after_step(self, training):
        if training.step == 2:
            self.catching = warnings.catch_warnings(record=True)
            self.seen = self.catching.__enter__()
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
        elif training.step == 4:
            torch.cuda.set_sync_debug_mode("default")
            self.catching.__exit__(None, None, None)
            print(sum("called a synchronizing" in str(warning.message) for warning in self.seen))
"""


@MODELS
def test_every_precision_follows_the_cpus_float32(model, clips, tmp_path):
    gradients.assert_precisions_follow_the_cpu(tmp_path, clips, model, *CUDA)


def test_an_update_waits_for_the_device_once(clips, tmp_path):
    (tmp_path / "waits.py").write_text(COUNT_WAITS)
    watched = [f"imports=[{tmp_path / 'waits.py'}]", "hooks=[{type: Waits}]", "data.num_workers=2"]
    result = runs.train(
        tmp_path / "run", clips, *CUDA, *watched, "train.precision=bf16", "conditions=[edges, motion]"
    )
    assert result.out == "2\n"


def test_a_deterministic_run_resumes_bit_for_bit_and_samples(clips, tmp_path):
    common = [*CUDA, *runs.UNET, "train.deterministic=true", "train.precision=bf16"]
    runs.train(tmp_path / "whole", clips, *common)
    for steps in (3, 6):
        runs.train(tmp_path / "parts", clips, *common, f"train.steps={steps}")
    runs.assert_same_state(tmp_path / "whole", tmp_path / "parts")
    jobs.run("sample", tmp_path / "whole", "--prompt", "a clip", "--out", tmp_path / "out", "device=cuda")
    assert (tmp_path / "out/0000.mp4").is_file()


def adapt_wan(run_dir, clips, *overrides):
    if not (folder := run_dir.with_name("wan")).exists():
        wan.write_wan(folder, num_layers=4, attention_head_dim=64, ffn_dim=512)
    settings = wan.scaled_down(run_dir, clips, folder) | {"device": "cuda", "parallel.nproc": 1}
    settings |= {"train.precision": "bf16", "train.deterministic": True, "optimizer.lr": 0.003}
    jobs.run("train", "--cfg", "wan_lora", *(f"{key}={value}" for key, value in settings.items()), *overrides)
    return run_dir


def test_offloading_over_real_streams_changes_no_bit(clips, tmp_path):
    plain = adapt_wan(tmp_path / "plain", clips, "train.activation_checkpointing=full")
    away = ["train.offload_blocks=all", "train.offload_activations=true", "train.offload_encoders=true"]
    runs.assert_same_state(adapt_wan(tmp_path / "away", clips, *away), plain)


@pytest.mark.parametrize("saving", ["train.frozen_dtype=nf4", "optimizer.type=AdamW8bit"])
def test_the_kernels_of_a_lossy_saving_stay_near_the_exact_run(saving, clips, tmp_path):
    exact, lossy = adapt_wan(tmp_path / "exact", clips), adapt_wan(tmp_path / "lossy", clips, saving)
    assert runs.losses(exact) != runs.losses(lossy) == pytest.approx(runs.losses(exact), rel=0.05)


def test_compiled_blocks_give_the_eager_run(clips, tmp_path):
    common = [*gradients.shaken_start(tmp_path, clips), gradients.SGD, *CUDA, "train.tf32=false"]
    for compiled in (False, True):
        runs.train(tmp_path / str(compiled), clips, *common, f"train.compile={compiled}")
    runs.assert_same_state(tmp_path / "False", tmp_path / "True", 1e-3)
    gradients.assert_same(tmp_path / "True", tmp_path / "False", 1e-2)


def test_measured_batch_sizes_fit(clips, tmp_path):
    runs.train(tmp_path, clips, *CUDA, "data.batch_sizes=auto", "data.max_batch_size=64")
    assert max(runs.latest(tmp_path).info["batch_sizes"].values()) > 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs two GPUs")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_gpus_equal_one_with_accumulation(strategy, clips, tmp_path):
    common = [*gradients.shaken_start(tmp_path, clips), gradients.SGD, "train.tf32=false"]
    runs.train(tmp_path / "one", clips, *common, *CUDA, "train.grad_accum=2")
    runs.train(tmp_path / "two", clips, *common, "device=cuda", f"parallel.strategy={strategy}", ranks=2)
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", 1e-3)
    gradients.assert_same(tmp_path / "two", tmp_path / "one", 1e-2)
