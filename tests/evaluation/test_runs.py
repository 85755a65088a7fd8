"""Evaluation within a run, and through `evaluate`."""

import json

import pytest
from support import jobs, pretrained, runs

BANDS = [f"val_loss_t{low}_{low + 250}" for low in range(0, 1000, 250)]
BUCKETS = ["val_loss_1f_8fps_16x16", "val_loss_4f_8fps_16x16"]
LATENT = (
    "auto_encoder={type: AutoencoderKL, block_out_channels: [8, 8], norm_num_groups: 4, layers_per_block: 1}"
)

PLUGIN = """
from pathlib import Path
from cineloom import EMBEDDER, HOOK, METRIC

@HOOK.register_class()
class Remove:
    def __init__(self, path):
        self.path = Path(path)

    def after_step(self, training):
        self.path.unlink(missing_ok=True)

@METRIC.register_class()
class Words:
    def measure(self, captions):
        return [len(caption.split()) for caption in captions]

@METRIC.register_class()
class Misspelt:
    def measure(self, generate):
        return generate

@EMBEDDER.register_class()
class Colours:
    takes_pictures = True

    def __call__(self, pictures):
        return pictures.flatten(1, 2) / 255
"""


def held_out(run):
    return {name: value for name, value in runs.metrics(run)[-1].items() if name.startswith("val_")}


@pytest.fixture(scope="module")
def evaluated(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    (folder / "mine.py").write_text(PLUGIN)
    metrics = f"{{type: frechet, pretrained: {pretrained.write_dino(folder / 'dino')}}}, motion, psnr, Words"
    metrics += ", {type: frechet, name: colours, embedder: {type: Colours}}"
    overrides = [f"imports=[{folder / 'mine.py'}]", f"eval={{every: 1, metrics: [{metrics}]}}", LATENT]
    overrides += [f"data.val_path={runs.write_clips(folder / 'val', 5, seed=1)}", "train.steps=2"]
    overrides += ["data.aspect_buckets=[[32, 8]]", "checkpoint.best=val_frechet", "data.cache=auto"]
    (folder / "val/broken.mp4").write_text("no video")
    (folder / "val/broken.txt").write_text("broken")
    runs.write_clips(folder / "val", 2, size=(32, 8), prefix="wide")
    runs.train(folder / "run", clips, *overrides, "train.grad_accum=3")
    return folder / "run", overrides


def test_the_loss_is_split_by_band_and_by_bucket(clips, tmp_path):
    overrides = [f"data.val_path={clips}", "eval.every=1", "train.steps=2", "optimizer.lr=0"]
    runs.train(tmp_path, clips, *overrides, "diffusion.mean_type=v")
    found = held_out(tmp_path)
    assert found.keys() == {"val_loss", *BANDS, *BUCKETS}
    assert found["val_loss"] == pytest.approx(sum(found[name] for name in BUCKETS) / 2)
    # The model predicts zeros. The target is the noise at the first timestep, and the paler clip at the last.
    assert [found[name] for name in BANDS] == sorted((found[name] for name in BANDS), reverse=True)
    assert found[BANDS[0]] == pytest.approx(1, abs=0.1)
    assert {name: runs.metrics(tmp_path)[0][name] for name in found} == found  # the noise is fixed


def test_flow_matching_has_bands_too(clips, tmp_path):
    flow = "diffusion={type: FlowMatching}"
    runs.train(tmp_path, clips, f"data.val_path={clips}", "eval.every=1", "train.steps=1", flow)
    assert set(BANDS) < held_out(tmp_path).keys()


def test_every_figure_is_the_same_on_three_sharded_ranks(evaluated, clips, tmp_path):
    run, overrides = evaluated
    runs.train(tmp_path, clips, *overrides, "parallel.strategy=fsdp", ranks=3)
    assert held_out(tmp_path) == pytest.approx(held_out(run), rel=2e-3)
    assert held_out(run).keys() > {"val_frechet", "val_colours", "val_motion", "val_psnr", *BANDS, *BUCKETS}
    assert held_out(run)["val_Words"] == 3


def test_each_result_records_how_it_was_measured(evaluated):
    run, _ = evaluated
    lines = runs.json_lines(run / "scores.jsonl")
    assert [line["step"] for line in lines] == [1] * 5 + [2] * 5
    frechet = lines[5]
    assert (frechet["name"], frechet["samples"]) == ("val_frechet", 7)
    assert frechet["value"] == held_out(run)["val_frechet"]
    assert frechet["extractor"].endswith("dino")
    assert "28x28" in frechet["preprocessing"]
    assert frechet["clips"] == "4 frames at 8 fps, 16x16; 4 frames at 8 fps, 32x8"
    assert "fvd" not in (run / "scores.jsonl").read_text().lower()


def test_evaluate_repeats_the_runs_figures(evaluated):
    run, _ = evaluated
    found = json.loads(jobs.run("evaluate", run / "checkpoints/step_00000002").out)
    assert found.pop("details")["val_psnr"]["samples"] == 7
    assert found == pytest.approx(held_out(run), rel=1e-3)
    fewer = json.loads(jobs.run("evaluate", run, "eval.metric_samples=1").out)
    assert fewer["details"]["val_psnr"]["samples"] == 1
    assert "val_frechet" not in fewer


def test_a_held_out_file_that_goes_missing_is_named_and_left_out(evaluated, clips, tmp_path):
    held = runs.write_clips(tmp_path / "val", 3)
    overrides = [
        evaluated[1][0],
        f"data.val_path={held}",
        "eval={every: 1, metrics: [Words]}",
        "train.steps=2",
    ]
    result = runs.train(
        tmp_path / "run", clips, *overrides, f"hooks=[{{type: Remove, path: {held}/clip01.mp4}}]"
    )
    assert "clip01.mp4: missing" in result.err
    assert [line["samples"] for line in runs.json_lines(tmp_path / "run/scores.jsonl")] == [3, 2]


def test_evaluating_does_not_change_the_run(evaluated, clips, tmp_path):
    run, overrides = evaluated
    runs.train(tmp_path, clips, *overrides, "train.grad_accum=3", "eval.every=0", "checkpoint.best=null")
    runs.assert_same_state(run, tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.metrics=[fvd]"], "eval.metrics[0].type: unknown METRIC type 'fvd'"),
        (["eval.metrics=[psnr]"], "this model trains on pixels"),
        (["eval.metrics=[motion]", "data.frame_lens=[1,1]"], "needs clips of 2 frames"),
        (["eval.metrics=[Misspelt]"], "Did you mean 'generated'?"),
        (["eval.metrics=[{type: frechet, name: FVD, embedder: {type: Colours}}]"], "this is not FVD"),
        (["eval.metrics=[motion]", "checkpoint.best=val_moton"], "Did you mean 'val_motion'?"),
        (["checkpoint.best=val_loss_t0_25"], "Did you mean 'val_loss_t0_250'?"),
        ([LATENT, "eval.metrics=[psnr]", "checkpoint.best=val_psnr"], "set checkpoint.best_mode=max"),
    ],
)
def test_a_mistake_exits_2_before_training(overrides, message, evaluated, clips, tmp_path):
    common = [evaluated[1][0], f"data.val_path={clips}", "eval.every=1"]
    assert message in runs.train(tmp_path, clips, *common, *overrides, expect=2).err
    assert not (tmp_path / "metrics.jsonl").exists()
