"""Settings that a resume changed are recorded, and marked on the curves."""

import html
import json
import re
import shutil

import pytest
from support import first_release, jobs, runs

from cineloom.engine.report import write_report

POINTS = runs.TINY.with_name("points.yaml")
TEXT = '</title></td><script>alert("a -> b")</script>'
PLUGIN = """
from cineloom import HOOK

@HOOK.register_class()
class Noted:
    def __init__(self, note=None, fails=False):
        self.fails = fails

    def before_train(self, training):
        if self.fails:
            raise RuntimeError("no update is made")
"""


def train(run, *overrides, **options):
    settings = [f"run_dir={run}", "checkpoint={every: 2, keep: 0}", *overrides]
    return jobs.run("train", "--cfg", POINTS, *settings, **options)


def with_hook(folder, **arguments):
    (folder / "noted.py").write_text(PLUGIN)
    plugins = [str(POINTS.with_name("cluster_plugin.py")), str(folder / "noted.py")]
    return f"imports={json.dumps(plugins)}", f"hooks={json.dumps([{'type': 'Noted', **arguments}])}"


def recorded(run):
    return [tuple(line.values()) for line in runs.json_lines(run / "changes.jsonl")]


def page_of(*folders):
    write_report(folders, out := folders[0] / "report.html")
    return out.read_text()


def listed(page):
    section = page.partition('<section id="changes">')[2].partition("</section>")[0]
    rows = re.findall(r'"row">(.*?)</th>\s*<td>(.*?)</td>\s*<td>(.*?)</td>', section)
    return [tuple(map(html.unescape, row)) for row in rows]


def written_run(folder, steps, changes=None, **curves):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text("seed: 0\n")
    lines = [{"step": step, "loss": 1 / step} | (curves if step == 1 else {}) for step in range(1, steps + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if changes:
        lines = [{"step": step, "key": "seed", "old": 0, "new": step} for step in changes]
        (folder / "changes.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


BOTH = [(2, "optimizer.lr", 0.01, 0.02), (2, "train.steps", 2, 4), (4, "train.steps", 4, 6)]


@pytest.fixture(scope="module")
def changed_twice(tmp_path_factory):
    run = tmp_path_factory.mktemp("changed") / "run"
    train(run, "train.steps=2", "train.grad_accum=2")
    train(run, "train.steps=4", "optimizer.lr=0.02")
    train(run, "optimizer.lr=0.02", "log.report=true")
    return run


@pytest.fixture
def run(changed_twice, tmp_path):
    return shutil.copytree(changed_twice, tmp_path / "run")


def test_each_change_is_listed_and_marked_at_its_step_on_every_curve(changed_twice):
    assert sorted(recorded(changed_twice)) == sorted([*BOTH, (4, "log.report", False, True)])
    page = (changed_twice / "report.html").read_text()
    assert ("optimizer.lr", "0.01", "0.02") in listed(page) and len(listed(page)) == 4
    charts = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert len(charts) > 3
    for chart in charts:
        dots = re.findall(r'<circle cx="(.*?)"', chart)
        assert re.findall(r'class="mark" d="M(\S+)', chart) == [dots[1], dots[3]]


def test_going_back_on_other_ranks_drops_the_later_marks_and_adds_none(run):
    before = [line for line in recorded(run) if line[0] == 2]
    back = [f"resume={run / 'checkpoints/step_00000004'}", "optimizer.lr=0.02", "train.steps=5"]
    train(run, *back, ranks=2)  # each rank takes one of the two micro-batches
    assert recorded(run) == [*before, (4, "train.steps", 4, 5)]


def test_another_size_of_update_and_other_data_are_changes(run):
    train(run, "optimizer.lr=0.02", "train={steps: 7, grad_accum: 3}", "data.dataset.rows=30")
    assert {
        (6, "train.grad_accum", 2, 3),
        (6, "micro-batches per update", 2, 3),
        (6, "data listing", "40 rows", "30 rows"),
    } <= set(recorded(run))


def test_a_start_that_dies_before_an_update_has_changed_nothing(run, tmp_path):
    before = recorded(run)
    died = train(run, "train.steps=8", *with_hook(tmp_path, fails=True), expect=1)
    assert "no update is made" in died.err and "Changed since then" in died.err
    assert recorded(run) == before


def test_the_mirror_keeps_the_record_and_values_stay_text_without_secrets(run, tmp_path):
    before, mirror = recorded(run), f"checkpoint.mirror={tmp_path / 'mirror'}"
    hook = with_hook(tmp_path, note=[TEXT, "x://me:hunter22@place/a", "x://place/b?token=hunter22"])
    train(run, mirror, *hook, "train.steps=7")
    shutil.rmtree(run)
    train(run, mirror, *hook, "train.steps=8")
    assert recorded(run)[: len(before)] == before and recorded(run)[-1] == (7, "train.steps", 7, 8)
    page = page_of(run)
    (shown,) = (json.loads(new) for key, _, new in listed(page) if key == "hooks")
    assert shown[0]["note"] == [TEXT, "x://***@place/a", "x://place/b?***"]
    assert "<script" not in page and "hunter22" not in page + (run / "changes.jsonl").read_text()


def test_a_run_without_the_record_gets_it_from_its_log(run):
    before, page = recorded(run), page_of(run)
    (run / "changes.jsonl").unlink()
    assert listed(page_of(run)) == listed(page)
    train(run, "optimizer.lr=0.02", "log.report=true", "train.steps=7")
    assert recorded(run) == [*before, (6, "train.steps", 6, 7)]


def test_of_the_first_releases_log_only_the_starts_that_led_to_the_curves_count(tmp_path):
    training = "Training VideoDiT (11,504 parameters) to step 8, on 2 x cpu, with 2 micro-batches per update"

    def start(step, change):
        return [f"Resuming from step {step}: runs/a/checkpoints", f"Changed since then: {change}", training]

    messages = [
        *start(1, "of.the.fit: 1 -> 2"),
        training,
        *start(2, 'task.negative_prompt: "a -> b" -> "c: d"'),
        *start(3, "train.grad_accum: 1 -> 2"),  # on half the ranks
        *start(6, "abandoned: 1 -> 2"),
        *start(4, 'cut.short: 1 -> "a')[:2],
        *start(4, "optimizer.lr: 0.02 -> 1e-05"),
        *start(8, "died: 1 -> 2"),
    ]
    (tmp_path / "log.txt").write_text("".join(f"2026-01-01 03:00:16 INFO {text}\n" for text in messages))
    assert listed(page_of(written_run(tmp_path, 8))) == [
        ("task.negative_prompt", '"a -> b"', '"c: d"'),
        ("optimizer.lr", "0.02", "1e-05"),
    ]


def test_keys_that_the_first_release_lacked_are_no_change(tmp_path):
    work = first_release.unpack(tmp_path)
    run = shutil.copytree(work / "stopped/fsdp", work / "runs/fsdp", symlinks=True)
    assert "Resuming from step 4" in jobs.run("train", "--cfg", "fsdp.yaml", cwd=work).err
    assert [line[:2] for line in recorded(run)] == [(4, "data.path")]  # the clips lie elsewhere now


def test_close_marks_share_a_label_and_a_chart_has_only_those_of_its_runs(tmp_path):
    page = page_of(
        written_run(tmp_path / "a", 100, [10, 12, 90], early=1), written_run(tmp_path / "b", 60, [50])
    )
    loss, early = re.findall("<svg.*?</svg>", page, re.DOTALL)
    assert re.findall(r'<text class="mark".*?>(.*?)<', loss) == ["1-2", "3", "4"]
    assert re.findall(r'<text class="mark".*?>(.*?)<', early) == ["1-2", "4"]
    assert max(map(float, re.findall(r'class="mark" d="M(\S+)', early))) == 344  # its axis reaches them
