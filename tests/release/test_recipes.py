"""A run keeps the bundled recipes that it began with, whether the first release began it or this one."""

import json
import re
import shutil
from pathlib import Path

import pytest
from support import cluster, first_release, jobs, runs
from support.first_release import RECORDED, assert_same_curves, trains_on_stored_clips

from cineloom import UserError
from cineloom.engine.checkpoint.changes import config_changes
from cineloom.engine.checkpoint.stored import Checkpoint
from cineloom.engine.run_folder import write_config
from cineloom.tools.cli import main
from cineloom.utils.config import bundled, kept, load_config, load_run_config, merge
from cineloom.utils.config.parse import format_yaml, read_yaml

RESOLVED = dict(map(json.loads, (first_release.FOLDER / "resolved.jsonl").read_text().splitlines()))
KEEPS, TAKES = "keeps the recipe that it began with", "takes the recipe as it was"
UPGRADE = {
    "tiny": {
        "model": {"dim": 24, "mlp_ratio": 2},
        "diffusion": {"type": "FlowMatching"},
        "optimizer": {"type": "SGD", "lr": 0.1},
        "schedule": {"warmup_ratio": 0.5},
        "train": {"steps": 2, "clip_value": 1},
    },
    "fit": {"auto_encoder": {"block_out_channels": [4, 8], "fit_steps": 2, "fit_lr": 0.01}},
}


@pytest.mark.parametrize("name", RESOLVED)
def test_the_same_command_gives_a_released_run_the_config_that_it_had(tmp_path, monkeypatch, name):
    """It fails if a recipe is gone or has another run folder, or a default or a released copy changes."""
    monkeypatch.chdir(tmp_path)
    released = json.loads(json.dumps(RESOLVED[name]).replace("/tmp/cineloom-fixtures", str(tmp_path)))
    (run_dir := Path(released["run_dir"])).mkdir(parents=True)
    write_config(released, run_dir)
    for config in (load_run_config(name), load_config(bundled.RECIPES / f"first_release/{name}.yaml")):
        assert (config.run_dir, config.init_from) == (released["run_dir"], released["init_from"])
        changes = config_changes(Checkpoint(run_dir).config, config)
        assert [str(change) for change in changes if change.new != "auto"] == []  # the plan settles those


@pytest.fixture
def edit(work, monkeypatch):
    """Makes the release's `tiny` and `fit` the bundled recipes, and gives a function that changes them."""
    folder = work / "configs"
    (folder / "first_release").mkdir(parents=True)
    for name in UPGRADE:
        shutil.copy(shutil.move(work / f"{name}.yaml", folder), folder / "first_release")
    for module in (bundled, kept, merge):
        monkeypatch.setattr(module, "RECIPES", folder)
    monkeypatch.chdir(work)

    def change(**changes):
        for name, change in changes.items():
            path = folder / f"{name}.yaml"
            path.write_text(format_yaml(merge.merge(read_yaml(path), change)))

    return change


@pytest.fixture
def upgraded(work, edit):
    """The release's stopped runs, under changed recipes. `ddp.yaml` is the user's own, and extends `fit`."""
    edit(**UPGRADE)
    (work / "stopped").rename(work / "runs")
    return work


@pytest.fixture
def train(capsys):
    def run(cfg, *overrides, expect=0):
        code = main(["train", "--cfg", cfg, "log.report=false", *overrides])
        printed = capsys.readouterr()
        assert code == expect, printed.err
        return printed.out + printed.err

    return run


def load(cfg, *overrides):
    notices = []
    return load_run_config(cfg, overrides, notices.append), "\n".join(notices)


@trains_on_stored_clips
@pytest.mark.parametrize(("cfg", "name"), [("fit", "fit"), ("ddp.yaml", "ddp")])
def test_a_released_run_ends_like_the_releases_unbroken_one(upgraded, train, cfg, name):
    """`fit` was stopped in its autoencoder's fit."""
    said = train(cfg)
    assert said.count(KEEPS) == 1 and "Resuming from step 4" in said
    assert re.findall(r"Changed since then: (?:optimizer|schedule|model|ema|train\.steps).*", said) == []
    assert_same_curves(upgraded / "runs" / name, RECORDED["stopped"][name]["curves"])
    assert runs.latest(upgraded / "runs" / name).config["ema"] == {"decay": 0.8, "warmup": False}
    said = train(cfg)
    assert "Nothing to train" in said and "no effect" not in said


def test_overrides_apply_with_the_usual_notices_and_refusals(upgraded, train):
    assert "train.steps: 8 -> 5" in train("ddp.yaml", "train.steps=5")
    assert "to step 8 in fp32, from " in train("ddp.yaml", "--dry-run")
    assert "model.depth: 2 -> 3" in train("ddp.yaml", "model.depth=3", expect=2)
    assert "model.dim: 12 -> 24" in train("ddp.yaml", "recipes=current", expect=2)
    assert KEEPS in train("ddp.yaml", "optimizer.momentum=0.9", expect=2)


def test_every_way_to_name_the_recipe_or_the_run_finds_the_released_one(upgraded):
    shutil.copytree("configs", "checkout")
    (shutil.copytree("runs/fsdp", Path("no_config"), symlinks=True) / "config.yaml").unlink()
    shutil.rmtree(shutil.copytree("runs/fsdp", Path("no_checkpoint"), symlinks=True) / "checkpoints")
    commands = [
        ["configs/fit.yaml"],
        ["checkout/fit.yaml"],
        [{"base": "tiny"}, "run_dir=runs/fsdp"],
        ["tiny", "run_dir=no_config"],
        ["tiny", "run_dir=no_checkpoint"],
        ["tiny", "resume=runs/fsdp"],
        ["tiny", "resume=runs/fsdp/checkpoints/step_00000004"],
        ["tiny", "checkpoint.mirror=runs/fsdp"],
        ["fit", "run_dir=new", f"checkpoint.mirror=file://{upgraded}/runs/fit"],
    ]
    for command in commands:
        config, notice = load(*command)
        assert (config.model.dim, config.model.mlp_ratio, config.optimizer.type) == (12, 4, "AdamW"), command
        assert KEEPS in notice and "\n" not in notice
    config, notice = load("fit", "run_dir=new")
    assert (config.model.dim, notice) == (24, "")
    assert load("fit", "run_dir=new", "recipes=first_release")[0].model.dim == 12


def test_a_run_at_a_url_brings_its_recipe(upgraded, s3):
    url = f"{s3.bucket()}/run"
    assert load("tiny", f"checkpoint.mirror={url}")[0].model.dim == 24
    s3.fs.put("runs/fsdp/config.yaml", f"{url}/config.yaml")
    for key, words in (("checkpoint.mirror", KEEPS), ("init_from", TAKES)):
        config, notice = load("tiny", f"{key}={url}")
        assert config.model.dim == 12 and words in notice


@pytest.mark.parametrize("value", ["second_release", "3", "false", "[tiny]", "{tiny: 1}"])
def test_a_wrong_choice_of_recipes_is_refused(upgraded, value):
    with pytest.raises(UserError, match=r"^recipes"):
        load("fit", f"recipes={value}")


def test_a_start_from_the_stored_config_does_not_make_a_run_forget_its_recipe(upgraded, train):
    train("runs/ddp/config.yaml", "run_dir=runs/ddp", "data.path=clips", "train.steps=5")
    config, notice = load("ddp.yaml")
    assert (config.model.dim, config.train.steps) == (12, 8) and KEEPS in notice


def test_edits_that_a_released_run_began_with_still_count(upgraded, edit):
    stored = read_yaml(upgraded / "runs/fsdp/config.yaml")
    stored["model"]["depth"], stored["data"]["path"] = 5, str(upgraded / "mine")
    write_config(stored, upgraded / "runs/fsdp")
    edit(tiny={"model": {"depth": 5}, "data": {"path": "mine"}})
    config, _ = load("tiny", "run_dir=runs/fsdp")
    assert (config.model.dim, config.model.depth, config.data.path) == (12, 5, str(upgraded / "mine"))


def test_a_run_of_today_keeps_its_recipe_through_later_changes(upgraded, edit, train):
    options = ["tiny", "schedule.type=constant"]
    train(*options, "run_dir=unbroken", "train.steps=3")
    train(*options)
    edit(tiny={"model": {"depth": 1}, "optimizer": {"lr": 0.5}})
    said = train(*options, "train.steps=3")
    assert KEEPS in said and "differs in model.depth, optimizer.lr:" in said
    runs.assert_same_state(upgraded / "runs/tiny", upgraded / "unbroken")

    edit(tiny={"model": {"depth": 2}})
    assert "optimizer.lr: 0.1 -> 0.5" in train(*options, "train.steps=4", "recipes=current")
    config, notice = load(*options)
    assert (config.optimizer.lr, notice) == (0.5, "")


@trains_on_stored_clips
def test_a_new_run_from_a_released_export_gets_the_recipe_of_those_weights(upgraded, train):
    assert TAKES in train("from_export.yaml")
    assert_same_curves(upgraded / "runs/from_export", RECORDED["repeated"]["from_export"]["curves"])
    assert runs.latest(upgraded / "runs/from_export").config["ema"]["warmup"] is True
    assert load("from_export.yaml")[0].model.dim == 12


@pytest.mark.parametrize(
    "weights",
    [
        "init_from=runs/ddp",
        "init_from=exports/ddp/model.safetensors",
        "auto_encoder.pretrained=runs/ddp/auto_encoder/weights.safetensors",
        "auto_encoder.pretrained=exports/ddp/frozen/auto_encoder.safetensors",
    ],
)
def test_weights_bring_their_recipe_only_if_todays_describes_others(work, edit, weights):
    (work / "stopped").rename(work / "runs")
    edit(tiny={"optimizer": {"lr": 0.5}}, fit={"auto_encoder": {"fit_steps": 2}})
    config, notice = load("fit", "run_dir=new", weights)
    assert (config.optimizer.lr, notice) == (0.5, "")
    edit(**UPGRADE)
    config, notice = load("fit", "run_dir=new", weights)
    assert (config.auto_encoder.block_out_channels, config.model.dim) == ([4, 4], 12) and TAKES in notice


def test_a_machine_without_the_run_takes_the_recipe_from_rank_0(tmp_path):
    points = read_yaml(cluster.HERE / "points.yaml") | {"imports": []}
    common = ["train", "--cfg", "t2v", cluster.PLUGIN, "device=cpu"]
    jobs.run(*common, f"run_dir={tmp_path}/0", "train.steps=2", f"recipes={json.dumps({'t2v': points})}")
    port, machines = jobs.free_port(), []
    for rank in range(2):
        env = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        places = [f"run_dir={tmp_path}/{rank}", f"checkpoint.mirror={tmp_path}/mirror"]
        machines.append(jobs.start(*common, *places, env=env, decoders=False))
    results = [machine.wait() for machine in machines]
    assert [result.code for result in results] == [0, 0], [result.err for result in results]
    assert KEEPS in results[0].err and "Finished at step 6" in results[0].err


@pytest.mark.parametrize("setting", ["diffusion.mean_type=x0", "auto_encoder.layers_per_block=2"])
def test_settings_that_fit_only_the_released_recipe_get_it(tmp_path, setting):
    config, notice = load("t2v", f"run_dir={tmp_path}", setting)
    assert (config.diffusion.type, config.model.depth) == ("GaussianDiffusion", 4)
    assert "as the first release had it" in notice and setting.split("=")[0] in notice
    with pytest.raises(UserError, match=setting.split("=")[0]):
        load("t2v", f"run_dir={tmp_path}", setting, "recipes=current")


def test_settings_that_fit_neither_recipe_get_todays_error(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'shift'"):
        load("t2v", f"run_dir={tmp_path}", "diffusion.shif=2")


@pytest.mark.parametrize("setting", ["data.sample_fps=[4, 4]", "diffusion.eta=0", "optimizer.lr=1e-3"])
def test_the_releases_usual_overrides_work_on_todays_recipe(tmp_path, setting):
    config, notice = load("t2v", f"run_dir={tmp_path}", setting)
    assert (config.diffusion.type, notice) == ("FlowMatching", "")


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("t2v", key) for key in ("optimizer", "auto_encoder", "diffusion", "schedule")),
        ("inflection", "optimizer"),
    ],
)
def test_naming_a_released_type_keeps_the_arguments_that_the_recipe_had_for_it(name, key):
    released, today = load_config(name, ["recipes=first_release"]), load_config(name)
    config = load_config(name, [f"{key}.type={released[key]['type']}"])
    assert config[key] == released[key] != today[key] and config.model == today.model


def test_sizes_that_fit_only_the_released_recipe_name_the_remedy(tmp_path, train, clips):
    settings = ["t2v", f"run_dir={tmp_path}", f"data.path={clips}", "model.in_dim=8"]
    assert "gives 12. Settings for version 0.1.0's recipe need" in train(*settings, expect=2)
    assert "0.1.0" not in train(*settings, "model.in_dim=7", "recipes=first_release", expect=2)


def test_check_takes_the_recipe_of_the_run_on_its_data(tmp_path, monkeypatch, clips):
    monkeypatch.chdir(tmp_path)
    for run, is_kept in (("t2v", False), (f"t2v-{clips.name}", True)):
        (folder := tmp_path / "runs" / run).mkdir(parents=True)
        write_config(load_config("t2v", ["recipes=first_release"]), folder)
        assert (KEEPS in jobs.run("check", clips).err) == is_kept
