import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import jobs, runs

import cineloom
from cineloom.engine.profiling.speed import MEASURED
from cineloom.utils.media.read import probe
from cineloom.utils.media.types import MediaFile


@pytest.fixture(scope="module")
def run(tmp_path_factory, clips):
    run_dir = tmp_path_factory.mktemp("run")
    previews = "preview={every: 4, count: 2, prompts: ['<b>fixed</b> prompt']}"
    runs.train(run_dir, clips, previews, "optimizer.lr=0.03", f"data.val_path={clips}", "eval.every=6")
    return run_dir


def test_a_run_folder_has_its_records(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    lines = runs.json_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert lines[0].keys() == {"step", "loss", "lr", "grad_norm", *MEASURED}
    curve = EventAccumulator(str(run)).Reload().Scalars("loss")
    assert [point.value for point in curve] == pytest.approx([line["loss"] for line in lines])
    assert "read as sidecars" in (run / "log.txt").read_text()
    assert cineloom.load(run).cfg.optimizer.lr == 0.03


def test_previews_come_at_the_first_step_at_intervals_and_at_the_end(run):
    assert sorted(path.name for path in (run / "samples").iterdir()) == [
        f"step_0000000{n}" for n in (1, 4, 6)
    ]
    last = run / "samples/step_00000006"
    clips = ["0000.mp4", "0001.mp4", "0002.mp4"]
    assert sorted(path.name for path in last.iterdir()) == [*clips, "captions.json", "sheet.png"]
    assert list(json.loads((last / "captions.json").read_text())) == clips
    alone, beside = (probe(MediaFile(str(last / name))) for name in ("0000.mp4", "0001.mp4"))
    assert beside.width == 3 * alone.width and beside.duration == pytest.approx(0.5)


def test_a_redirected_progress_bar_is_not_redrawn_for_each_result(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("a clip\n" * 20)
    result = jobs.run("sample", run, "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out")
    assert len(result.out.splitlines()) == 20
    assert 0 < result.err.count("/20") < 20


def test_sample_writes_one_clip_per_prompt_in_order(run, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("clip number 1\r\n\r\ncafé\r\nclip number 1\r\n".encode("utf-16"))
    result = jobs.run(
        "sample", run, "--prompts", tmp_path / "prompts.txt", "--out", tmp_path / "out", "--seed", 3
    )
    paths = [tmp_path / f"out/000{index}.mp4" for index in range(3)]
    assert result.out.split() == [str(path) for path in paths]

    expected = cineloom.load(run).generate(["clip number 1", "café", "clip number 1"], seed=3)
    assert expected.shape == (3, 4, 16, 16, 3) and expected.dtype == np.uint8
    written = np.stack([cineloom.read_clip(path, 4, 8) for path in paths]).astype(float)
    distances = np.abs(written[:, None] - expected[None]).mean(axis=(2, 3, 4, 5))
    assert distances.argmin(axis=1).tolist() == [0, 1, 2]


def test_sample_takes_a_shape_and_writes_one_frame_as_a_picture(run, tmp_path):
    jobs.run("sample", run, "--prompt", "a", "--out", tmp_path, "--frames", 6, "--size", "24x8", "--fps", 12)
    assert probe(MediaFile(str(tmp_path / "0000.mp4"))) == pytest.approx((24, 8, 0.5, 12))
    jobs.run("sample", run, "--prompt", "a", "--out", tmp_path, "--frames", 1)
    assert np.array_equal(
        cineloom.read_clip(tmp_path / "0000.png", 1, 1), cineloom.load(run).generate("a", frames=1)[0]
    )


@pytest.mark.parametrize(
    "option", [{"seed": 1}, {"steps": 3}, {"guidance": 30}, {"negative_prompt": "clip number"}]
)
def test_each_sampling_option_changes_the_clip(run, option):
    pipeline = cineloom.load(run)
    assert np.array_equal(pipeline.generate("clip number 1"), pipeline.generate("clip number 1"))
    assert not np.array_equal(
        pipeline.generate("clip number 1"), pipeline.generate("clip number 1", **option)
    )


def test_loading_leaves_the_callers_generators_alone(run):
    np.random.seed(5)
    torch.manual_seed(5)
    expected = np.random.rand(), torch.rand(()).item()
    np.random.seed(5)
    torch.manual_seed(5)
    cineloom.load(run).generate("a")
    assert (np.random.rand(), torch.rand(()).item()) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "18x16"], "size: 18x16 does not fit"),
        (["--frames", "0"], "frames: should be above 0"),
        (["--steps", "5000"], "sampling steps: should be from 1"),
        (["model.dept=3"], "Did you mean 'depth'?"),
    ],
)
def test_sample_refuses_what_cannot_work(run, tmp_path, arguments, message):
    assert message in jobs.run("sample", run, "--prompt", "a", "--out", tmp_path, *arguments, expect=2).err


def test_what_is_not_a_run_is_refused_by_name(tmp_path):
    for path, message in [(tmp_path, "is not a run folder"), (tmp_path / "nowhere", "does not exist")]:
        with pytest.raises(cineloom.UserError, match=message):
            cineloom.load(path)


def test_an_export_samples_like_its_run_from_anywhere(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    jobs.run("export", copy, "--out", tmp_path / "export")
    shutil.rmtree(copy)
    moved = (tmp_path / "export").rename(tmp_path / "moved")
    assert np.array_equal(cineloom.load(moved).generate("clip"), cineloom.load(run).generate("clip"))
    torch.testing.assert_close(
        load_file(moved / "model.safetensors"), runs.latest(run).weights("ema"), rtol=0, atol=0
    )
    assert "Nothing is overwritten" in jobs.run("export", run, "--out", moved, expect=2).err


def test_raw_weights_export_and_load_into_a_model(run, tmp_path):
    jobs.run("export", run, "--out", tmp_path, "--weights", "raw")
    model = cineloom.MODEL.build(cineloom.load(run).cfg.model, in_dim=3, context_dim=16)
    for path, kind in [(tmp_path, "raw"), (run, "ema"), (tmp_path / "model.safetensors", "raw")]:
        cineloom.load_weights(model, path)
        torch.testing.assert_close(dict(model.state_dict()), runs.latest(run).weights(kind), rtol=0, atol=0)
    with pytest.raises(cineloom.UserError, match="has no 'ema' weights"):
        cineloom.load(tmp_path, weights="ema")


def test_init_from_starts_at_step_zero_with_the_weights(run, clips, tmp_path):
    runs.train(tmp_path, clips, f"init_from={run}", "optimizer.lr=0", "train.steps=1")
    assert runs.saved_steps(tmp_path) == [1]
    torch.testing.assert_close(
        runs.latest(tmp_path).weights("raw"), runs.latest(run).weights("ema"), rtol=0, atol=0
    )


def test_evaluate_repeats_the_runs_own_figure(run):
    logged = {name: value for name, value in runs.metrics(run)[-1].items() if name.startswith("val_")}
    assert json.loads(jobs.run("evaluate", run).out) == logged


def test_the_python_api_trains_a_mapping(clips, tmp_path):
    recipe = {"base": str(runs.TINY), "data": {"path": clips}}
    assert cineloom.train(recipe, {"run_dir": tmp_path, "train.steps": 2}) == tmp_path
    assert runs.saved_steps(tmp_path) == [2]
