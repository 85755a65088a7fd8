"""What `finetune` reads from a pipeline's files, and what it refuses."""

import importlib
import re
from pathlib import Path

import pytest
from support import jobs

from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError

PARAMETERS = {
    "Wan 2.1 14B, picture": 16_395_083_584 - 40 * 5120,  # its files have a norm that nothing uses
    "Wan 2.2 5B": 4_999_787_712,
    "LTX-Video 2B": 1_923_385_472,
    "HunyuanVideo": 12_821_012_544,
    "HunyuanVideo 1.5": 8_326_608_160,
}


@pytest.fixture
def configs(monkeypatch, tmp_path):
    """Writes the configs of a published pipeline, with changes."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    sizes = importlib.import_module("peaks.families")

    def write(name, **changes):
        parts = sizes.PIPELINES[name]
        parts = parts | {k: parts.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
        return sizes.write_configs(tmp_path / str(len([*tmp_path.iterdir()])), parts)

    return write


def recipe(source, notify=pytest.fail, **overrides):
    return load_config("finetune", {"model.pretrained": source} | overrides, notify)


@pytest.mark.parametrize(
    ("name", "clips", "shift", "guidance"),
    [
        ("Wan 2.1 14B", ([832, 480], [81], [16]), 3, 5),
        ("Wan 2.2 A14B", ([832, 480], [81], [16]), 12, 5),
        ("Wan 2.2 A14B, picture", ([832, 480], [81], [16]), 5, 5),
        ("Wan 2.2 5B", ([1280, 704], [121], [24]), 3, 5),
        ("LTX-Video 2B", ([704, 512], [121], [25]), 7, 3),
        ("HunyuanVideo", ([960, 544], [129], [24]), 7, 6),
        ("HunyuanVideo 1.5", ([848, 480], [121], [24]), 7, 6),
    ],
)
def test_a_family_brings_its_settings(name, clips, shift, guidance, configs):
    cfg = recipe(source := configs(name))
    assert tuple(list(cfg.data[key]) for key in ("resolution", "frame_lens", "sample_fps")) == clips
    assert (cfg.diffusion.shift, cfg.task.guide_scale, cfg.embedder.dtype) == (shift, guidance, "bf16")
    assert cfg.auto_encoder.pretrained == cfg.embedder.pretrained == str(source)
    assert cfg.lora.rank == 32 and cfg.lora.targets and 1 in cfg.data.shorter_frame_lens


def test_the_users_keys_win(configs):
    own = {"lora": None, "data.frame_lens": [1, 9], "data.resolution": [64, 64], "diffusion.shift": 2}
    cfg = recipe(configs("Wan 2.2 A14B"), **own, **{"train.precision": "fp32", "embedder.max_length": 9})
    assert cfg.lora is None and list(cfg.data.sample_fps) == [16, 16] and not cfg.data.aspect_buckets
    assert (cfg.diffusion.shift, cfg.diffusion.sample_shift) == (2, 3)
    assert (cfg.embedder.dtype, cfg.embedder.max_length, cfg.embedder.clean_text) == ("fp32", 9, True)


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_dry_run_counts_the_published_parameters(name, configs):
    small = ["data={resolution: [64, 64], frame_lens: [1]}", "preview.every=0", "device=cuda"]
    out = jobs.run("train", "--cfg", "finetune", f"model.pretrained={configs(name)}", *small, "--dry-run").out
    adapters, total = map(int, re.search(r"trained by LoRA: (\d+)\nparameters: (\d+)", out).groups())
    assert total - adapters == PARAMETERS[name]
    assert "without" not in out.partition("Memory estimate")[2]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("Wan 2.1 14B", {"_class_name": "CogVideoXPipeline"}, "is a CogVideoXPipeline, and the supported"),
        ("Wan 2.1 14B", {"controlnet": {}}, "has a controlnet, which fine-tuning would leave out"),
        ("Wan 2.1 14B", {"image_encoder": {}}, "has a image_encoder"),
        ("Wan 2.2 A14B", {"transformer": [None, None]}, "lacks transformer/config.json"),
        ("Wan 2.2 A14B", {"boundary_ratio": None}, "needs both transformer_2 and boundary_ratio"),
        ("Wan 2.2 A14B", {"transformer_2": {"num_layers": 1}}, "should have the architecture"),
        ("Wan 2.1 14B, picture", {"transformer": {"pos_embed_seq_len": 514}}, "FLF2V"),
        ("HunyuanVideo", {"transformer": {"image_condition_type": "token_replace"}}, "image-to-video"),
        ("HunyuanVideo 1.5", {"transformer": {"use_meanflow": True}}, "mean flow"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, changes, message, configs):
    source = f"model.pretrained={configs(name, **changes)}"
    assert message in jobs.run("train", "--cfg", "finetune", source, "--dry-run", expect=2).err


def test_what_is_no_pipeline_is_refused(tmp_path):
    (file := tmp_path / "wan.safetensors").touch()
    for source, message in {
        None: "give the folder",
        tmp_path: "no model_index.json",
        file: "model.file",
    }.items():
        with pytest.raises(UserError, match=message):
            recipe(source)
    (tmp_path / "model_index.json").write_text("{")
    with pytest.raises(UserError, match="cannot read"):
        recipe(tmp_path)


def test_a_scheduler_that_is_not_followed_is_named(configs):
    notices = []
    recipe(configs("LTX-Video 2B", scheduler={"stochastic_sampling": True}), notices.append)
    recipe(configs("Wan 2.1 14B", scheduler={"_class_name": "DEISMultistepScheduler"}), notices.append)
    cfg = recipe(configs("Wan 2.1 14B", scheduler={"shift_terminal": 0.1}), notices.append)
    assert "shift_terminal" in notices[2] and cfg.diffusion.last_sigma is None
    assert "stochastic_sampling" in notices[0] and "DEISMultistepScheduler" in notices[1]


def test_a_swapped_scheduler_gives_its_own_shift(configs):
    euler = {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 8}
    assert recipe(configs("Wan 2.1 14B", scheduler=euler)).diffusion.shift == 8


def test_another_model_is_another_run(configs):
    assert recipe(configs("Wan 2.1 14B")).run_dir != recipe(configs("Wan 2.1 1.3B")).run_dir
