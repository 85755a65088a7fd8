"""What `distill` and `preference` take from the run or the pipeline that they start from."""

import shutil

import pytest
import torch
from support import first_release, runs

import cineloom
from cineloom import UserError
from cineloom.engine.checkpoint.locate import open_stored
from cineloom.engine.checkpoint.stored import file_digest
from cineloom.tools.cli import main
from cineloom.tools.pipeline import Pipeline
from cineloom.utils.config import load_config

BRIEF = {"device": "cpu", "train.steps": 2, "eval": None, "preview": None, "log.report": False}
BRIEF |= {"task.type": "lcm", "optimizer.lr": 0.03, "schedule": {"type": "constant", "warmup_steps": 0}}


def distill(run_dir, source, **more):
    return cineloom.train("distill", BRIEF | {"run_dir": run_dir, "init_from": source} | more)


def edit_config(run, old, new):
    checkpoint = runs.latest(run)
    config = checkpoint.folder / "config.yaml"
    config.write_text(config.read_text().replace(old, new))
    checkpoint.seal(checkpoint.folder, checkpoint.digests | {config.name: file_digest(config)})


def assert_teacher_is(student, source, tolerance=0.0):
    task = Pipeline(open_stored(student), None, [], with_twins=True).task
    original = cineloom.load(source)
    expected = original.task.generate(original.model, ["clip"], [3], as_float=True)
    found = task.generate_as_teacher(["clip"], [3], as_float=True)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert expected.std() > 0.01


@pytest.mark.parametrize("task", ["dmd", "lcm"])
def test_a_student_has_its_own_sampling_and_the_rest_of_its_source(source_run, task):
    cfg = load_config("distill", {"init_from": source_run, "task.type": task, "optimizer.lr": "0.5x"})
    theirs = runs.latest(source_run).config
    assert all(cfg[key] == theirs[key] for key in ("model", "embedder", "data"))
    assert cfg.run_dir.endswith("runs/distill-source") and cfg.lora is None and cfg.optimizer.lr == 0.015
    assert (cfg.diffusion.sampler, cfg.diffusion.eta, cfg.task.guide_scale) == ("consistency", 0, 1)
    assert (cfg.task.teacher_guidance, cfg.task.teacher_steps, cfg.task.negative_prompt) == (2, 3, "dull")
    assert cfg.task.teacher_sampler == {"type": "ddim", "eta": 1}


def test_preference_samples_as_its_source_and_new_data_replaces_the_old(source_run, tmp_path):
    overrides = {"init_from": runs.latest(source_run).folder, "data.path": tmp_path, "data.frame_lens": [5]}
    cfg = load_config("preference", overrides)
    assert (cfg.diffusion.eta, cfg.diffusion.sample_steps, cfg.task.guide_scale) == (1, 3, 2)
    assert (cfg.data.path, cfg.data.sample_fps, cfg.data.batch_sizes["5"]) == (str(tmp_path), [8], 2)
    assert "preference-source-step_00000004" in cfg.run_dir


def test_rates_are_relative_to_the_sources(source_run, pipeline_folder):
    def rates(**more):
        relative = {"optimizer.lr": "2x", "task": {"type": "dmd", "critic_optimizer": {"lr": ".1x"}}}
        cfg = load_config("distill", relative | more)
        return cfg.optimizer.lr, cfg.task.critic_optimizer.lr

    assert rates(init_from=source_run) == (0.06, 0.003)
    assert rates(init_from=pipeline_folder("wan21")) == (2e-4, 1e-5)
    assert rates(init_from=pipeline_folder("wan21"), lora=None) == (2e-5, 1e-6)


@pytest.mark.parametrize(("optimizer", "rate"), [("Muon", 0.01), ("SGD", 5e-6)])
def test_a_source_gives_its_rate_if_that_is_on_adams_scale(clips, tmp_path, optimizer, rate):
    settings = {"run_dir": tmp_path, "data.path": clips, "optimizer": {"type": optimizer, "lr": 0.02}}
    source = cineloom.train(runs.TINY, settings | {"train.steps": 1, "log.report": False})
    assert load_config("distill", {"init_from": source, "optimizer.lr": "0.5x"}).optimizer.lr == rate


def test_a_pipeline_gives_what_it_gives_to_finetune(pipeline_folder):
    overrides = {"model.pretrained": pipeline_folder("ltx")}
    tuned, cfg = load_config("finetune", overrides), load_config("distill", overrides)
    assert all(cfg[key] == tuned[key] for key in ("model", "auto_encoder", "embedder", "data", "lora"))
    assert (cfg.task.teacher_guidance, cfg.task.teacher_steps) == (tuned.task.guide_scale, 50)
    changed = load_config("distill", overrides | {"diffusion.last_sigma": 0.5})
    assert changed.task.teacher_sampling == {"last_sigma": 0.1} and changed.diffusion.last_sigma == 0.5
    assert load_config("distill", {"init_from": pipeline_folder("modelscope")}).diffusion.mean_type == "eps"


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_resume_needs_its_source_no_more(source_run, tmp_path, lora, caplog):
    source = shutil.copytree(source_run, tmp_path / "source")
    whole = distill(tmp_path / "whole", source, lora=lora)
    mirror = {"checkpoint.mirror": tmp_path / "mirror"}
    distill(tmp_path / "parts", source, lora=lora, **mirror | {"train.steps": 1})
    with pytest.raises(UserError, match="holds a run that started from"):
        distill(tmp_path / "parts", source_run, lora=lora)
    shutil.rmtree(source)
    runs.assert_same_state(distill(tmp_path / "elsewhere", source, lora=lora, **mirror), whole)
    runs.assert_same_state(distill(tmp_path / "parts", source, lora=lora), whole)
    assert_teacher_is(whole, source_run)
    assert "no effect" not in caplog.text


def test_a_lora_run_is_continued_or_merged_and_is_the_teacher(source_run, clips, tmp_path):
    settings = {"run_dir": tmp_path / "adapted", "data.path": clips, "init_from": source_run}
    settings |= {"lora": {"rank": 2, "alpha": 6}, "conditions": ["edges"], "optimizer.lr": 0.1}
    source = cineloom.train(runs.TINY, settings | {"train.steps": 2, "log.report": False})
    merged, whole = distill(tmp_path / "merged", source, lora=None), distill(tmp_path / "whole", source)
    assert_teacher_is(merged, source, 1e-4)
    assert_teacher_is(whole, source, 1e-4)
    assert runs.latest(whole).info["lora_base"] == runs.latest(source).info["lora_base"]
    assert (runs.latest(whole).config["lora"]["rank"], runs.latest(merged).config["lora"]) == (2, None)
    distill(tmp_path / "parts", source, **{"train.steps": 1})
    shutil.rmtree(source)
    runs.assert_same_state(distill(tmp_path / "parts", source), whole)


def test_an_export_at_a_url_is_a_source(source_run, tmp_path):
    assert main(["export", str(source_run), "--out", str(tmp_path / "out")]) == 0
    assert_teacher_is(distill(tmp_path / "student", (tmp_path / "out").as_uri(), lora={}), source_run)


@pytest.mark.parametrize("name", ["stopped/ddp", "stopped/lora"])
def test_a_run_of_the_first_release_is_a_source_and_its_encoders_are_kept(tmp_path, monkeypatch, name):
    monkeypatch.chdir(first_release.unpack(tmp_path))
    data = {"data.path": runs.write_clips(tmp_path / "new", 4), "train.steps": 1}
    if base := open_stored(name).config["init_from"]:
        with pytest.raises(UserError, match="give its new place to `cineloom export"):
            distill(tmp_path / "student", name, **data)
        edit_config(tmp_path / name, base, str(tmp_path / "exports/ddp"))
    student = distill(tmp_path / "student", name, **data)
    assert not (student / "auto_encoder").exists()
    assert runs.latest(student).info["frozen"] == open_stored(name).info["frozen"]
    assert_teacher_is(student, name, 1e-4)


def test_a_student_as_a_source_gets_a_warning(source_run, tmp_path):
    student, notices = shutil.copytree(source_run, tmp_path / "student"), []
    edit_config(student, "sampler: ddim", "sampler: consistency")
    for source in (source_run, student):
        load_config("preference", {"init_from": source}, notices.append)
    assert len(notices) == 1 and f"{student} is distilled" in notices[0]


def test_an_unsuitable_source_is_refused_by_name(source_run, tmp_path):
    (tmp_path / "weights.safetensors").touch()
    other = shutil.copytree(source_run, tmp_path / "other")
    edit_config(other, "type: diffusion", "type: auto_encoder")
    for overrides, message in [
        ({"init_from": other}, "is a run of the task 'auto_encoder'"),
        ({}, "init_from: give the run to start from"),
        ({"init_from": tmp_path / "absent"}, "init_from: .*absent does not exist"),
        ({"init_from": tmp_path / "weights.safetensors"}, "does not say which model"),
        ({"init_from": ["a"]}, "should be a path or a URL"),
        ({"init_from": source_run, "task.teacher_step": 2}, "Did you mean 'teacher_steps'"),
        ({"init_from": source_run, "task.p_keep_all": 2}, "task.p_keep_all: should be less"),
        ({"init_from": source_run, "task.teacher_sampler": "eulr"}, "task.teacher_sampler.type: unknown"),
    ]:
        with pytest.raises(UserError, match=message):
            cineloom.train("distill", overrides | {"run_dir": tmp_path / "run"})
