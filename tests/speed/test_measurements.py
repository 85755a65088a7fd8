"""The speed metrics, the trace, and what an update may not do."""

import json

import pytest
import torch
from support import runs
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from cineloom import MODEL
from cineloom.engine.data.loader import MicroBatch
from cineloom.engine.profiling.flops import FlopTally
from cineloom.utils.interfaces.data import Bucket

SLOW_DATA = """
import time
from cineloom import DATASETS
from cineloom.modules.datasets.video.media import MediaDataset

@DATASETS.register_class()
class Slow(MediaDataset):
    def load(self, row, bucket, rng):
        time.sleep(0.2)
        return super().load(row, bucket, rng)
"""

WATCH_READS = """
import json, torch
from cineloom import HOOK

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}

@HOOK.register_class()
class Reads(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            self.seen.append(function.__name__)
        return function(*args, **kwargs or {})

    def after_step(self, training):
        if training.step == 2:
            self.seen = []
            self.__enter__()
        elif training.step == 4:
            self.__exit__(None, None, None)
            print(json.dumps(self.seen))
"""

MODELS = [
    {"type": "VideoDiT", "dim": 24, "depth": 2, "num_heads": 2},
    {"type": "UNet3D", "dim": 32, "dim_mult": [1, 2], "num_res_blocks": 1, "head_dim": 8},
]


@pytest.mark.parametrize("spec", MODELS, ids=lambda spec: spec["type"])
@pytest.mark.parametrize("frames", [1, 4])
def test_the_flop_count_agrees_with_torchs_own(spec, frames):
    model = MODEL.build(spec | {"context_dim": 16})
    inputs = torch.randn(2, 4, frames, 8, 8), torch.ones(2), torch.randn(2, 5, 16)
    tally = FlopTally()
    for _ in range(2):  # the second is remembered
        with tally.of(MicroBatch(0, Bucket(frames, 8, 8, 8), [0, 1], inputs, [], 0)):
            model(*inputs)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*inputs).sum().backward()
    assert tally.take() == pytest.approx(2 * counter.get_total_flops(), rel=0.01)
    assert tally.take() == 0


def test_the_metrics_tell_a_starved_run_and_each_ranks_work(clips, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_DATA)
    slow = [f"imports=[{tmp_path / 'slow.py'}]", "data.dataset.type=Slow"]
    runs.train(tmp_path / "two", clips, "train.steps=2", *slow, ranks=2)
    runs.train(tmp_path / "one", clips, "train.steps=2", "train.grad_accum=2")
    two, one = (runs.json_lines(tmp_path / name / "metrics.jsonl")[-1] for name in ("two", "one"))
    assert two["data_wait"] * two["step_s"] >= 0.5  # the ranks sleep for three samples and for two
    assert 0 < one["data_wait"] < 1
    assert 2 * two["tflop_per_s"] * two["step_s"] == pytest.approx(one["tflop_per_s"] * one["step_s"])
    assert 0.1 < two["peak_memory_gb"] < 10


@pytest.mark.parametrize("model", [[], runs.UNET], ids=["transformer", "unet"])
def test_an_update_reads_values_back_from_the_device_once(model, clips, tmp_path):
    (tmp_path / "reads.py").write_text(WATCH_READS)
    watched = [f"imports=[{tmp_path / 'reads.py'}]", "hooks=[{type: Reads}]", "train.grad_accum=2"]
    result = runs.train(tmp_path / "run", clips, *watched, "train.precision=fp16", "train.steps=4", *model)
    assert json.loads(result.out) == ["tolist"] * 2


def test_profile_writes_a_trace_for_each_slots_rank_and_changes_nothing(clips, tmp_path):
    result = runs.train(tmp_path / "traced", clips, "profile={after: 1, steps: 2}", ranks=3)
    runs.train(tmp_path / "plain", clips, ranks=3)
    runs.assert_same_state(tmp_path / "traced", tmp_path / "plain")
    folder = tmp_path / "traced/profile"
    assert sorted(path.stem for path in folder.glob("*.json")) == [f"step_00000003_rank{r}" for r in (0, 1)]
    events = json.loads((folder / "step_00000003_rank1.json").read_text())["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 2
    assert "aten::addmm" in (folder / "step_00000003_rank1.txt").read_text()
    assert "ERROR" not in result.err


def test_a_run_shorter_than_the_warm_up_is_still_traced(clips, tmp_path):
    runs.train(tmp_path, clips, "profile=true", "train.steps=2")
    assert (tmp_path / "profile/step_00000002_rank0.json").is_file()
