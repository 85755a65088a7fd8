import re
from pathlib import Path

import pytest
from support import vgen

from cineloom import UserError
from cineloom.utils.config import load_config

BARE = {"TASK_TYPE": "train_t2v_entrance"}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return vgen.write_configs(tmp_path)


def notices_of(source, overrides=()):
    notices = []
    load_config(source, overrides, notices.append)
    return notices


def test_every_key_arrives(config):
    cfg, here = load_config(config), Path.cwd()
    expected = {
        "data": {
            "frame_lens": [1, 4],
            "sample_fps": [8, 8],
            "batch_sizes": {"1": 2, "4": 1, "8": 4, "16": 4, "32": 2},
            "resolution": [16, 8],
            "num_workers": 1,
            "prefetch_factor": 3,
            "val_fraction": 0,
        },
        "model": {"dim": 32, "dim_mult": [1], "use_fps_condition": True, "head_dim": 8},
        "auto_encoder": {
            "block_out_channels": [32, 32],
            "layers_per_block": 1,
            "scale_factor": 0.18215,
            "chunk_size": 2,
            "decode_chunk_size": 3,
            "pretrained": "models/sd.ckpt",
        },
        "embedder": {"type": "FrozenOpenCLIPTextVisualEmbedder", "arch": "models/clip.json"},
        "diffusion": {
            "schedule": "linear_sd",
            "num_timesteps": 100,
            "last_beta": 0.012,
            "mean_type": "eps",
            "rescale_timesteps": True,
            "use_div_loss": True,
            "opti_timesteps": 90,
            "sample_steps": 2,
        },
        "pretrain": {"fix_weight": True, "resume_checkpoint": str(here / "models/non_ema_00267000.pth")},
        "preview": {"every": 5, "guide_scale": 7, "noise_offset": 0.1, "inputs": [["y", "fps"], ["y"]]},
        "task": {"p_zero": 0.1, "negative_prompt": "blurry, static", "guide_scale": 3},
        "optimizer": {"lr": 1e-3, "weight_decay": 0.01},
        "schedule": {"type": "linear", "warmup_steps": 1},
        "train": {"steps": 3, "precision": "fp32", "activation_checkpointing": "full"},
        "ema": {"decay": 0.9},
        "checkpoint": {"every": 2},
        "log": {"every": 1},
    }
    assert {name: {key: cfg[name][key] for key in keys} for name, keys in expected.items()} == expected
    assert cfg.run_dir == str(here / "workspace/experiments/t2v_train")
    assert [(source.path, source.root) for source in cfg.data.path] == [
        (str(here / "data/vid_list.txt"), str(here / "data/videos")),
        (str(here / "data/img_list.txt"), str(here / "data/images")),
    ]


def test_keys_left_out_take_vgens_defaults_and_else_those_of_the_full_size_recipe():
    cfg, recipe = load_config(BARE), load_config("t2v_1.4b")
    assert (cfg.seed, cfg.optimizer.lr, cfg.train.steps, cfg.task.p_zero) == (8888, 5e-5, 600_000, 0.9)
    assert (cfg.data.frame_lens, cfg.data.sample_fps) == ([32, 32, 32, 1], [4] * 4)
    assert cfg.data.batch_sizes == {"1": 256, "4": 4, "8": 4, "16": 4, "32": 2}
    assert cfg.auto_encoder == recipe.auto_encoder | {
        "pretrained": "models/v2-1_512-ema-pruned.ckpt",
        "chunk_size": 16,
    }
    assert cfg.embedder == recipe.embedder | {"pretrained": "models/open_clip_pytorch_model.bin"}
    assert cfg.task == recipe.task | {"p_zero": 0.9}
    assert cfg.diffusion | {"sample_steps": 50} == recipe.diffusion
    assert cfg.train | {"steps": 0} == recipe.train | {"steps": 0}
    assert cfg.model | {"type": "UNet3D", "y_dim": None, "context_dim": 1024} == recipe.model
    assert (cfg.schedule, cfg.ema, cfg.pretrain) == (recipe.schedule, recipe.ema, None)
    assert load_config(BARE | {"Pretrain": {}}).pretrain.grad_scale == 0.2


def test_frame_lens_and_sample_fps_cycle_independently():
    data = load_config(BARE | {"frame_lens": [1, 16], "sample_fps": [4, 8, 16]}).data
    assert (data.frame_lens, data.sample_fps) == ([1, 16] * 3, [4, 8, 16] * 2)


def test_sections_merge_one_level_deep_but_an_override_changes_one_value():
    given = load_config(BARE | {"Diffusion": {"schedule_param": {"num_timesteps": 100}}}).diffusion
    overridden = load_config(BARE, ["Diffusion.schedule_param.num_timesteps", "100"]).diffusion
    assert (given.num_timesteps, given.zero_terminal_snr, given.mean_type) == (100, False, "v")
    assert (overridden.num_timesteps, overridden.zero_terminal_snr) == (100, True)


@pytest.mark.parametrize(
    ("overrides", "strategy", "clip"),
    [
        ([], "ddp", None),
        (["use_fsdp", "True"], "fsdp", 0.05),
        (["parallel.strategy=hsdp"], "hsdp", 0.05),
        (["use_fsdp=true", "train.clip_value=off"], "fsdp", None),
    ],
)
def test_it_clips_by_value_only_when_sharded(overrides, strategy, clip):
    cfg = load_config(BARE, overrides)
    assert (cfg.parallel.strategy, cfg.train.clip_value, cfg.train.clip_norm) == (strategy, clip, None)


def test_overrides_work_in_both_dialects(config):
    overrides = ["lr", "1e-4", "UNet.dim", "64", "train.epochs=2", "parallel.nproc=2", "run_dir=elsewhere"]
    cfg = load_config(config, [*overrides, "embedder={type: HashEmbedder, dim: 16}", "pretrain=null"])
    assert (cfg.optimizer.lr, cfg.model.dim, cfg.parallel.nproc, cfg.pretrain) == (1e-4, 64, 2, None)
    assert (cfg.train.steps, cfg.train.epochs, Path(cfg.run_dir).name) == (None, 2, "elsewhere")
    assert "pretrained" not in cfg.embedder


def test_our_keys_in_the_file_beat_vgens_and_an_override_beats_both():
    mixed = BARE | {"num_steps": 1, "train": {"steps": 2}}
    assert load_config(mixed).train.steps == 2
    assert load_config(mixed, ["num_steps", "3"]).train.steps == 3


def test_values_are_read_as_people_type_them():
    cfg = load_config(BARE | {"lr": "0.00003", "data": {"cache": "AUTO"}, "resume": "None"})
    assert (cfg.optimizer.lr, cfg.data.cache, cfg.resume) == (3e-5, "auto", "none")


def test_a_pasted_no_break_space_is_named(config):
    config.write_text("TASK_TYPE: train_t2v_entrance\nlr:\xa01e-4\nseed: 1\n", encoding="utf-8")
    with pytest.raises(UserError, match="Line 2 has a no-break space"):
        load_config(config)


def test_a_data_sets_resolution_counts_where_the_top_level_has_none():
    videos = {"data_list": ["a.txt"], "data_dir_list": ["a"], "resolution": [64, 32]}
    assert load_config(BARE | {"vid_dataset": videos}).data.resolution == [64, 32]


def test_debug_means_one_process():
    assert [load_config(BARE | {"debug": debug}).parallel.nproc for debug in (True, False)] == [1, "auto"]


def test_a_base_is_found_from_the_file_that_names_it(config):
    (deep := config.parent / "deep").mkdir()
    (deep / "mine.yaml").write_text(
        "_BASE: ../t2v_train.yaml\nDiffusion: {schedule_param: {last_beta: 0.02}}"
    )
    cfg = load_config(deep / "mine.yaml")
    assert (cfg.model.dim, cfg.diffusion.num_timesteps, cfg.diffusion.last_beta) == (32, 100, 0.02)
    (config.parent / "base.yaml").write_text("_BASE: ./t2v_train.yaml")
    with pytest.raises(UserError, match="goes in a circle"):
        load_config(config)


def test_one_notice_lists_the_keys_without_effect(config):
    (notice,) = notices_of(config)
    listed = set(notice.partition(": ")[2].split(", "))
    assert {"ENABLE", "DATASET", "use_zero_infer", "UNet.upper_len", "UNet.use_sim_mask"} < listed
    assert {"vid_dataset.max_words", "Diffusion.schedule_param.cosine_s"} < listed
    assert not listed & {"use_div_loss", "noise_strength", "vid_dataset.resolution", "img_dataset"}
    (notice,) = notices_of(config, ["Diffusion.mean_type=v", "frame_lens=[4]", "resolution=[8, 8]"])
    assert {"use_div_loss", "img_dataset", "vid_dataset.resolution"} < set(notice.split(", "))


def test_vgens_p_zero_comes_with_a_warning():
    (notice,) = notices_of(BARE)
    assert "90% of the captions" in notice
    assert notices_of(BARE, ["p_zero", "0.9"]) == notices_of(BARE, ["task.p_zero=0.1"]) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_step=3", "num_step: unknown key. Did you mean 'num_steps'?"),
        ("UNet.use_checkpont=true", "UNet.use_checkpont: UNetSD_T2VBase has no such argument. Did you mean"),
        ("UNet.dim=wide", "UNet.dim: should be a valid integer"),
        ("UNet.type=UNetSD_I2VGen", "UNet.type: unknown type 'UNetSD_I2VGen'"),
        ("Pretrain.fix_weights=true", "Did you mean 'fix_weight'?"),
        ("Diffusion.schedule_param.cosine=1", "Diffusion.schedule_param.cosine: unknown key. Did you mean"),
        ("Diffusion.var_type=learned", "Diffusion.var_type: should be 'fixed_small' or 'fixed_large'"),
        ("vid_dataset.data_dir=x", "vid_dataset.data_dir: unknown key. Did you mean 'data_dir_list'?"),
        ("vid_dataset.data_dir_list=[a, b]", "vid_dataset.data_dir_list: should have a folder for each"),
        ("visual_train.partial_keys=[[y, depth]]", "visual_train.partial_keys: should be 'y' or 'fps'"),
        ("auto_encoder.ddconfig.attn_resolutions=[32]", "auto_encoder.ddconfig.attn_resolutions: "),
        ("auto_encoder.embed_dim=8", "auto_encoder.embed_dim: should equal"),
        ("mean=[0.4, 0.4, 0.4]", "mean: should be [0.5, 0.5, 0.5]"),
        ("decay_mode=step", "decay_mode: should be"),
        ("frame_lens=[12]", "batch_sizes has no entry for the 12 in frame_lens"),
        ("num_inference_steps=4", "num_inference_steps: unknown key"),
        ("train.step=3", "train.step: unknown key. Did you mean 'steps'?"),
    ],
)
def test_a_mistake_is_named_as_the_user_wrote_it(config, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(config, [override])


def test_a_repeated_key_takes_its_last_value_in_vgens_files_only(tmp_path):
    (tmp_path / "base.yaml").write_text("seed: 1\nseed: 2\n")
    (file := tmp_path / "twice.yaml").write_text(
        "TASK_TYPE: train_t2v_entrance\n_BASE: ./base.yaml\nlr: 0.1\nlr: 0.2\n"
        "UNet: {'dim': 32}\nUNet: {'dropout': 0.2, 'dropout': 0.3}\n"
    )
    cfg = load_config(file)
    assert (cfg.seed, cfg.optimizer.lr, cfg.model.dropout, cfg.model.dim) == (2, 0.2, 0.3, 320)
    assert f"{file}, line 4: 'lr' is given twice, and the last value counts" in notices_of(file)

    file.write_text("TASK_TYPE: train_dreamvideo_entrance\nseed: 1\nseed: 2\n")
    with pytest.raises(UserError, match="DreamVideo is not translated"):
        load_config(file)
    file.write_text("base: [t2v, base.yaml]\n")
    with pytest.raises(UserError, match=r"base\.yaml, line 2: 'seed' is given twice"):
        load_config(file)
