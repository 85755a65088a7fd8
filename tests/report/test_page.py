"""The report, as a browser shows it."""

import json
import os
import shutil

import pytest
from support import jobs, runs

CAPTION = '</h3><script>document.title="run"</script><img src=x onerror=alert(1)> & "quotes" \u732b'
FILE = "<b onmouseover=alert(1)>bad&amp;.mp4"

WATCHER = """
from cineloom import HOOK

@HOOK.register_class()
class Watcher:
    def after_step(self, training):
        if training.step == 3:
            print((training.run_dir / "report.html").read_text().count("<video"))
"""


def train(run_dir, clips, *overrides):
    """Unlike `runs.train`, this leaves the report on, as it is by default."""
    return jobs.run("train", "--cfg", runs.TINY, f"run_dir={run_dir}", f"data.path={clips}", *overrides)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reported")
    clips = runs.write_clips(folder / "clips", 4)
    (clips / FILE).write_text("no video")
    (clips / FILE).with_suffix(".txt").write_text("broken")
    common = [f"preview={json.dumps({'every': 3, 'count': 0, 'prompts': [CAPTION]})}", "eval.every=3"]
    common += [f"data.val_path={runs.write_clips(folder / 'val', 2)}", "eval.metrics=[motion]"]
    train(folder / "<i>a/run", clips, *common)
    train(folder / "b/run", clips, *common, "optimizer.lr=0.01", "train.steps=3")
    return folder / "<i>a/run", folder / "b/run"


def test_two_runs_side_by_side_in_chromium(two_runs, browser, tmp_path):
    assert jobs.run("report", *two_runs, cwd=tmp_path).out == f"{tmp_path / 'report.html'}\n"
    page, requests, complaints = browser.new_page(viewport={"width": 420, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((tmp_path / "report.html").as_uri())

    assert page.title() == "<i>a/run, b/run"
    assert page.locator("#samples h3").all_text_contents() == [CAPTION]
    assert page.locator("#rejected tbody th").first.text_content().endswith(FILE)
    assert page.locator("script, b, i, img").count() == 0

    assert page.locator("#samples figcaption").all_text_contents() == [f"step {n}" for n in (1, 3, 6, 1, 3)]
    for video in page.locator("video").all():
        video.scroll_into_view_if_needed()
        played = "video => video.play().then(() => video.videoWidth)"
        assert video.evaluate(played) == 96

    loss = page.locator("#curves figure").first
    assert loss.locator("figcaption").text_content() == "loss"
    assert loss.locator("polyline").evaluate_all("lines => lines.map(l => l.points.length)") == [6, 3]
    assert "samples_per_s" in page.locator("#throughput figcaption").all_text_contents()
    assert "Lucas-Kanade" in page.locator("#metrics").text_content()
    assert set(page.locator("#config tbody th").all_text_contents()) == {
        "run_dir",
        "optimizer.lr",
        "train.steps",
    }
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
    assert set(requests) <= {"file", "data"}
    assert requests.count("file") == 1
    assert not complaints


def test_training_refreshes_the_page(clips, tmp_path):
    (tmp_path / "watcher.py").write_text(WATCHER)
    watched = [
        f"imports=[{tmp_path / 'watcher.py'}]",
        "hooks=[{type: Watcher}]",
        "preview={every: 6, count: 1}",
    ]
    assert train(tmp_path / "run", clips, *watched).out == "1\n"
    assert (tmp_path / "run/report.html").read_text().count("<video") == 2
    train(tmp_path / "off", clips, "log.report=false", "train.steps=1")
    assert not (tmp_path / "off/report.html").exists()


@pytest.fixture
def copied(two_runs, tmp_path):
    return shutil.copytree(two_runs[1], tmp_path / os.fsdecode(b"caf\xe9"))


def test_a_line_being_written_odd_values_and_odd_names_are_no_obstacle(copied, tmp_path):
    with (copied / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": null, "huge": 1e308, "flat": 0, "text": "x"}\n')
        file.write('{"step": 5, "loss": NaN, "huge": -1e308, "flat": 0, "tiny": 5e-324}\n{"step": 6, "lo')
    before = (copied / "metrics.jsonl").read_bytes()
    jobs.run("report", copied / "checkpoints/step_00000003", "--out", tmp_path / "new/page.html")
    page = (tmp_path / "new/page.html").read_text()
    assert "<h1>caf\\udce9</h1>" in page
    assert "nan" not in page.partition("<video")[0].lower()
    assert (copied / "metrics.jsonl").read_bytes() == before


def test_previews_beyond_the_curves_belong_to_an_abandoned_branch(copied):
    shutil.copytree(copied / "samples/step_00000003", copied / "samples/step_00000009")
    jobs.run("report", copied, "--out", copied.parent / "page.html")
    assert (copied.parent / "page.html").read_text().count("<video") == 2


def test_mistakes_exit_2_and_replace_nothing(copied, tmp_path):
    assert "no such run folder" in jobs.run("report", tmp_path / "absent", expect=2).err
    assert "is no run folder" in jobs.run("report", tmp_path, expect=2).err
    (tmp_path / "notes.html").write_text("mine")
    assert "is no report" in jobs.run("report", copied, "--out", tmp_path / "notes.html", expect=2).err
    assert (tmp_path / "notes.html").read_text() == "mine"
    (copied / "metrics.jsonl").write_text('{"step": 1}\n[2]\n')
    assert "metrics.jsonl, line 2" in jobs.run("report", copied, expect=2).err
