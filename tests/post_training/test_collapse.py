"""`diversity` and `motion` against a teacher's, for a plugin's task."""

import json

import pytest
import torch
from support import jobs, runs

from cineloom import METRIC, Dataset
from cineloom.engine.distributed.mesh import Mesh
from cineloom.engine.evaluation.rows import ScoredRows
from cineloom.engine.evaluation.scores import Score, beside_teacher
from cineloom.engine.setup.plan import Stage
from cineloom.utils.config import load_config

PLUGIN = """
import copy
from cineloom import HOOK, TASK, DiffusionTask, Frozen

@TASK.register_class()
class Pupil(DiffusionTask):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.teacher, self.has_collapsed = copy.deepcopy(self.model), False

    def named_networks(self):
        return {"teacher": Frozen(self.teacher)}

    def generate(self, model, prompts, seeds, **options):
        return super().generate(model, prompts, [0] * len(seeds) if self.has_collapsed else seeds, **options)

    def generate_as_teacher(self, prompts, seeds, **options):
        print("taught", len(prompts))
        return super().generate(self.teacher, prompts, seeds, **options)

@HOOK.register_class()
class Collapse:
    def after_step(self, training):
        training.task.has_collapsed = training.step >= 2

    before_train = after_step
"""
NAMES = ["val_diversity", "val_diversity_teacher", "val_motion", "val_motion_teacher"]


def square(left, top):
    clip = -torch.ones(1, 3, 4, 32, 32)
    clip[..., top : top + 8, left : left + 8] = 1
    return clip


def diversity(one, other):
    return METRIC.build({"type": "diversity"}).measure(one, other).item()


def test_diversity_is_the_distance_between_two_seeds_clips():
    assert diversity(square(0, 0), square(0, 0)) == 0
    assert diversity(torch.ones(1, 3, 1, 5, 7), -torch.ones(1, 3, 1, 5, 7)) == pytest.approx(1)
    assert diversity(square(0, 0), square(16, 8)) == pytest.approx((8 / 64) ** 0.5)  # 8 of 64 cells differ
    assert diversity(square(0, 0), square(1, 0)) < 0.2 * diversity(square(0, 0), square(16, 8))


def test_faint_noise_is_no_diversity():
    noise = 0.05 * torch.randn(2, 1, 3, 4, 32, 32, generator=torch.Generator().manual_seed(0))
    assert diversity(*(square(0, 0) + noise)) < 0.01 * diversity(square(0, 0), square(16, 8))


@pytest.mark.parametrize(
    ("name", "value", "teacher", "warns"),
    [
        ("motion", 0.49, 1, True),
        ("motion", 0.51, 1, False),
        ("diversity", 0, 0.2, True),
        ("diversity", 0, 0, False),
        ("diversity", float("nan"), 1, False),
        ("psnr", 1, 30, False),
    ],
)
def test_under_half_of_the_teachers_value_is_a_collapse(name, value, teacher, warns):
    ours, theirs = ({name: Score(each, "", 1, "", "")} for each in (value, teacher))
    both = beside_teacher(ours, theirs, {name: METRIC.build({"type": name})})
    assert bool(both[name].warning) == warns
    assert both[f"{name}_teacher"] == theirs[name]


@pytest.mark.parametrize(
    ("frames", "size", "count"), [(8, [32, 32], 32), (16, [448, 256], 4), (81, [832, 480], 2)]
)
def test_the_automatic_count_falls_with_the_size_of_a_clip(frames, size, count):
    class Rows:
        def __len__(self):
            return 100

        def load(self, row, bucket, rng):
            return row

    data = {"frame_lens": [frames], "sample_fps": [8], "batch_sizes": 1, "resolution": size}
    stage = Stage.of(load_config(runs.TINY, {"data": data, "eval.metric_samples": "auto"}), Mesh())
    plan = ScoredRows(Dataset.adapt(Rows()), stage, torch.device("cpu")).plan(2, may_repeat=True)
    assert sum(len(batch.draws) for batch in plan) == count


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    """Four clips, none of which is held out."""
    folder = tmp_path_factory.mktemp("collapse")
    (folder / "pupil.py").write_text(PLUGIN)
    overrides = [
        f"imports=[{folder / 'pupil.py'}]",
        "task={type: Pupil, guide_scale: 2}",
        "data.val_fraction=0",
        "ema.warmup=false",  # so that the first evaluation is of nearly the teacher's weights
    ]
    overrides += ["eval={every: 1, metrics: [diversity, motion], metric_samples: auto}"]
    return runs.write_clips(folder / "clips", 4), *overrides, "hooks=[{type: Collapse}]"


@pytest.fixture(scope="module")
def collapsed(setting, tmp_path_factory):
    """A run that is resumed after step 2 and collapses at step 3, and what both jobs printed."""
    run = tmp_path_factory.mktemp("collapsed") / "<b>run"
    common = [*setting, "train.grad_accum=2", "log.report=true"]
    return run, *(runs.train(run, *common, f"train.steps={steps}") for steps in (2, 3))


def test_without_validation_rows_both_are_logged_beside_the_teachers(collapsed):
    run, first, second = collapsed
    lines = runs.metrics(run)
    assert [[name for name in line if name.startswith("val_")] for line in lines] == [NAMES] * 3
    assert lines[0]["val_diversity"] == pytest.approx(lines[0]["val_diversity_teacher"], rel=0.05)
    assert lines[2]["val_diversity"] == 0 < lines[2]["val_diversity_teacher"]
    assert "warning" not in first.err
    assert second.err.count("warning: diversity has fallen to 0% of the teacher's") == 1
    assert "diversity has fallen" in (run / "log.txt").read_text()
    score = runs.json_lines(run / "scores.jsonl")[0]
    assert (score["samples"], score["clips"]) == (32, "4 frames at 8 fps, 16x16, for training captions")


def test_the_teacher_is_sampled_once_and_not_again_after_a_resume(collapsed):
    run, first, second = collapsed
    assert (first.out, second.out) == ("taught 32\n" * 2, "")  # for each of two seeds
    assert (
        len({(line["val_diversity_teacher"], line["val_motion_teacher"]) for line in runs.metrics(run)}) == 1
    )


def test_sharded_ranks_give_the_same_figures(setting, collapsed, tmp_path):
    runs.train(tmp_path, *setting, "train.steps=2", "parallel.strategy=fsdp", ranks=2)
    ours, expected = (runs.metrics(run)[1] for run in (tmp_path, collapsed[0]))
    assert [ours[name] for name in NAMES] == pytest.approx([expected[name] for name in NAMES], rel=2e-3)


def test_evaluate_reuses_the_teachers_values_only_for_the_same_clips(collapsed):
    run, logged = collapsed[0], runs.metrics(collapsed[0])[-1]
    assert json.loads(jobs.run("evaluate", run).out)["val_motion_teacher"] == logged["val_motion_teacher"]
    *taught, printed = jobs.run("evaluate", run, "eval.metric_samples=3").out.splitlines()
    assert taught == ["taught 3"] * 2
    assert list(json.loads(printed)["details"]) == NAMES


def test_a_picture_model_has_diversity_alone_and_uses_held_out_captions(setting, tmp_path):
    held_out = f"data.val_path={runs.write_clips(tmp_path / 'val', 1, prefix='other')}"
    result = runs.train(tmp_path / "run", *setting, held_out, "data.frame_lens=[1, 1]", "train.steps=1")
    assert "motion is not measured" in result.err
    scores = runs.json_lines(tmp_path / "run/scores.jsonl")
    assert [(s["name"], s["samples"], s["clips"]) for s in scores] == [
        (name, 32, "1 frame at 8 fps, 16x16") for name in NAMES[:2]
    ]


def test_the_report_warns_and_draws_the_teachers_level_in_chromium(collapsed, browser):
    page = browser.new_page(viewport={"width": 420, "height": 800})
    page.goto((collapsed[0] / "report.html").as_uri())
    assert "at step 3: diversity has fallen to 0%" in page.get_by_role("alert").inner_text()
    charts = page.locator("#curves figure", has=page.locator(".teacher"))
    assert [text.split()[0] for text in charts.locator("figcaption").all_inner_texts()] == NAMES[::2]
    level = charts.first.locator(".teacher").evaluate("path => path.getBBox().y")
    heights = charts.first.locator("circle").evaluate_all("dots => dots.map(dot => dot.cy.baseVal.value)")
    assert heights[0] == pytest.approx(level, abs=3) and heights[2] > level + 100
    assert set(NAMES) < set(page.locator("#summary tbody th").all_inner_texts())
    assert page.locator("b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
