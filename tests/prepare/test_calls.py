"""Second calls, edits, captions, kills and ranks."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from support import chat_models, cluster, jobs, pretend, runs
from support.footage import FPS, boxed, flat, rewrite, rows, scene, spans, write

from cineloom import read_clip
from cineloom.modules.models.captioners.video_language import VideoCaptioner
from cineloom.tools.prepare import scan
from cineloom.utils.errors import Unreadable


@pytest.fixture(scope="module")
def reel(tmp_path_factory):
    frames = scene(1) + boxed(scene(2, 60), 16, 0) + flat(0, 30) + scene(3) + scene(4, 20)
    return write(tmp_path_factory.mktemp("reel") / "a.mp4", frames)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat_models.write("smolvlm", tmp_path_factory.mktemp("model"))


@pytest.fixture
def raw(tmp_path, reel):
    (tmp_path / "raw").mkdir()
    shutil.copy(reel, tmp_path / "raw")
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def decoded(monkeypatch):
    """The times of the frames that were decoded for a scan."""
    times, real = [], scan.frames_from

    def watched(*arguments):
        for time, frame in real(*arguments):
            times.append(time)
            yield time, frame

    monkeypatch.setattr(scan, "frames_from", watched)
    return times


@pytest.fixture
def captioned(monkeypatch):
    """The starts of the shots that a model was shown."""
    starts, real = [], VideoCaptioner.captions

    def watched(self, files):
        return real(self, (starts.append(file.excerpt.start) or file for file in files))

    monkeypatch.setattr(VideoCaptioner, "captions", watched)
    return starts


def test_a_prepared_folder_trains_and_raw_is_untouched(prepare, raw, out, model, tmp_path):
    before = cluster.contents(raw)
    assert "Review:" in prepare(captioner=model)
    assert cluster.contents(raw) == before
    listed = rows(out)
    assert [row["captioned_by"] for row in listed] == [str(model)] * 3 and all(r["caption"] for r in listed)
    assert listed[1]["caption"] in (out / "review.html").read_text()
    checked = jobs.run("check", out, "--json", decoders=False)
    assert "warning" not in checked.err
    assert [
        (row["start"], row["end"], row["usable"]) for row in map(json.loads, checked.out.splitlines())
    ] == [(row["start"], row["end"], True) for row in listed]
    runs.train(tmp_path / "run", out, "train.steps=2")
    assert not (tmp_path / "run/rejected.jsonl").exists()


def test_each_frame_is_decoded_once_whatever_the_thresholds(prepare, raw, out, decoded, monkeypatch):
    monkeypatch.setattr(scan, "STRETCH_SECONDS", 2)
    prepare()
    assert len(set(decoded)) == 190 and len(decoded) == 190 + 3  # the frame that ends each stretch
    decoded.clear()
    prepare("--min-seconds", 0.5, "--black-level", 0, "--frozen-level", 0, "--cut-threshold", 1000)
    assert spans(out) == [(0, 100, None), (100, 130, "black"), (130, 190, None)] and not decoded
    write(raw / "new/b.mp4", scene(9))
    assert "2 videos, of which 1 were decoded now" in prepare()
    assert len(decoded) == 40 and len(rows(out)) == 4
    write(raw / "new/b.mp4", scene(8) + scene(9))
    prepare()
    assert len(rows(out)) == 5


def test_a_stretch_that_timed_out_is_tried_again(prepare, raw, out, monkeypatch):
    def hanging(*arguments):
        raise Unreadable("timed out")

    with monkeypatch.context() as patch:
        patch.setattr("cineloom.tools.prepare.library.scan", hanging)
        prepare()
    assert spans(out) == [(0, 190, "unreadable")]
    prepare()
    assert len(rows(out)) == 3


def test_only_new_shots_and_new_prompts_are_captioned(prepare, raw, out, model, captioned):
    prepare(captioner=model)
    first = rows(out)
    prepare("--min-seconds", 0.5, captioner=model)
    assert captioned == [0, 1.6, 5.2, 6.8]
    prepare()
    assert rows(out) == first
    assert "3 captions were made with another model or prompt" in prepare("--prompt", "what", captioner=model)
    prepare(captioner=model)
    assert rows(out) == first and len(captioned) == 7


def test_edits_outlast_captioners_thresholds_and_a_move(prepare, raw, out, model, captioned, tmp_path):
    prepare(captioner=model)
    first, second, _ = rows(out)
    short = rows(out, "dropped")[-1]
    mine = second | {"caption": "<b>caf\u00e9</b> \u2028 mine", "rating": 5}
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in (short, mine, first))
    (out / "metadata.jsonl").write_bytes(text.encode("utf-16"))  # as Notepad may
    captioned.clear()
    prepare("--prompt", "what", captioner=model)
    assert captioned == [0, 6.8] and rows(out)[1] == mine | {"captioned_by": "user"}
    assert spans(out)[3:] == [(130, 170, "removed"), (170, 190, None)]
    edited = rows(out)

    assert "on no kept shot now" in prepare("--min-seconds", 3)
    prepare("--max-seconds", 2)
    assert [row["caption"] for row in rows(out)[1:3]] == [mine["caption"]] * 2
    moved = raw.rename(tmp_path / "moved")
    assert "of which 0 were decoded" in prepare(raw=moved)
    assert rows(out) == [row | {"path": str(moved / "a.mp4")} for row in edited]


def test_a_new_copy_does_not_push_out_or_bring_back_a_shot(prepare, raw, out):
    prepare()
    rewrite(out, rows(out)[1:])
    write(raw / "0.mp4", [np.repeat(np.repeat(frame, 2, 0), 2, 1) for frame in scene(1) + scene(3)])
    prepare()
    assert [(Path(row["path"]).name, row["start"]) for row in rows(out)] == [("a.mp4", 1.6), ("a.mp4", 5.2)]


@pytest.mark.parametrize("renames", range(1, 7))
def test_an_interrupted_write_makes_no_edits_and_loses_none(prepare, raw, out, monkeypatch, renames):
    prepare()
    rewrite(out, [row | {"caption": "mine"} for row in rows(out)])
    real, done = Path.replace, []

    def failing(self, target):
        done.append(target)
        if sum(Path(name).suffix == ".jsonl" for name in done) == renames:
            raise KeyboardInterrupt
        return real(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        prepare("--min-seconds", 2, expect=130)
    prepare()
    assert [row["caption"] for row in rows(out)] == ["mine"] * 3


@pytest.mark.parametrize("line", ['{"path": "a.mp4", "start": 0, "end": 1', '{"file_name": "a.mp4"}'])
def test_a_listing_that_cannot_be_understood_is_left_alone(prepare, raw, out, line):
    out.mkdir()
    (out / "metadata.jsonl").write_text(f"\n{line}\n")
    assert "metadata.jsonl, line 2" in prepare(expect=2)
    assert (out / "metadata.jsonl").read_text() == f"\n{line}\n"


def test_a_caption_file_is_used_for_a_video_of_one_shot(prepare, raw, out):
    write(raw / "b.mp4", scene(7))
    for name in ("a.txt", "b.txt", "notes.pdf", "c.jpg"):
        (raw / name).write_text(f"about {name}\n")
    printed = prepare()
    assert [(row["caption"], row["captioned_by"]) for row in rows(out)][2:] == [
        ("", None),
        ("about b.txt", "sidecar"),
    ]
    assert "several shots: 1" in printed and "1 .jpg, 1 .pdf" in printed and "without a caption: 3" in printed


def test_exported_clips_follow_the_listing(prepare, raw, out):
    prepare()
    rewrite(out, [row | {"caption": f"shot {number}"} for number, row in enumerate(rows(out))])
    prepare("--export")
    first, second, third = sorted((out / "clips").glob("*.mp4"))
    assert second.with_suffix(".txt").read_text() == "shot 1\n"
    wanted = np.array(boxed(scene(2, 60), 16, 0), float)[:, :, 16:-16]
    assert np.abs(read_clip(second, 60, FPS) - wanted).mean(axis=(1, 2, 3)).max() < 6
    second.with_suffix(".txt").write_text("better")
    rewrite(out, [row | {"caption": "new"} for row in rows(out)[1:]])
    assert "were edited there" in prepare("--export")
    assert {path.name: path.read_text() for path in (out / "clips").glob("*.txt")} == {
        f"{second.stem}.txt": "better",
        f"{third.stem}.txt": "new\n",
    }
    assert not first.exists()


@pytest.mark.parametrize(
    ("options", "places", "message"),
    [
        ((), {"out": "raw/out"}, "nothing is written into RAW"),
        ((), {"raw": "nowhere"}, "does not exist"),
        ((), {"raw": "empty"}, "no videos"),
        (("--min-seconds", -1), {}, "--min-seconds: should be 0 or more"),
        (("--max-seconds", 1.5), {}, "twice --min-seconds"),
        (("--min-motion", "nan"), {}, "--min-motion"),
        (("--workers", 0), {}, "--workers"),
        (("--prompt", "what"), {}, "--captioner is none"),
        ((), {"captioner": "empty"}, "--captioner"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(prepare, raw, tmp_path, options, places, message):
    (tmp_path / "empty").mkdir()
    assert message in prepare(*options, expect=2, **{key: tmp_path / name for key, name in places.items()})
    assert not list(tmp_path.rglob("out"))


def test_two_calls_cannot_share_a_folder(prepare, raw, out):
    (out / ".prepare").mkdir(parents=True)
    with FileLock(out / ".prepare/lock"):
        assert "another cineloom prepare" in prepare(expect=2)


def test_it_continues_after_a_stop_and_a_kill_on_two_ranks_as_if_unbroken(prepare, raw, out, model, tmp_path):
    for number in range(4):
        write(raw / f"{number}.mp4", scene(10 + number, 50))
    prepare(out=tmp_path / "unbroken", captioner=model)
    command = "prepare", raw, "--out", out, "--captioner", model, "--workers", 1
    for number, pattern in ((signal.SIGTERM, "[!.]*.parquet"), (signal.SIGKILL, "captions/*.jsonl")):
        job = jobs.start(*command)
        job.wait_until(lambda: any(path.stat().st_size for path in out.rglob(pattern)), 0.002)  # noqa: B023
        family = job.family()
        os.kill(job.pids[0], number)
        assert job.wait().code == (1 if number == signal.SIGTERM else -number)
        cluster.assert_all_end(family)
    assert not all(row["caption"] for row in rows(out))
    jobs.run(*command, ranks=2)
    assert [rows(out, name) for name in ("metadata", "dropped")] == [
        rows(tmp_path / "unbroken", name) for name in ("metadata", "dropped")
    ]
    made = [path.read_text().count("\n") for path in sorted(out.glob(".prepare/captions/*"))]
    assert sum(made) == 7 and len(made) == 3


def test_ranks_share_the_scan_and_need_a_common_folder(prepare, raw, out, tmp_path):
    write(raw / "b.mp4", scene(7))
    prepare(out=tmp_path / "alone")
    shared = jobs.run("prepare", raw, "--out", out, "--captioner", "none", ranks=2)
    assert "scan: 100%" in shared.err and "1/1" in shared.err and rows(out) == rows(tmp_path / "alone")
    apart = jobs.run(raw, tmp_path, ranks=2, main=_in_a_folder_of_its_own, expect=2)
    assert "do not all see" in apart.err


def _in_a_folder_of_its_own(arguments):
    from cineloom.tools.cli import main

    raw, folder = arguments
    return main(["prepare", raw, "--out", f"{folder}/{os.environ['RANK']}", "--captioner", "none"])


def test_captions_are_made_on_a_card(raw, out, model):
    result = pretend.run("prepare", raw, "--out", out, "--captioner", model)
    assert result.peak_bytes > 0 and all(row["captioned_by"] for row in rows(out))


def test_every_kind_of_edit_is_kept(prepare, raw, out, model):
    prepare(captioner=model)
    first, second, third = rows(out)
    halves = [first | {"crop": [x, 0, 64, 72], "caption": f"at {x}"} for x in (0, 64)]
    del second["crop"]
    rewrite(out, [*halves, second | {"tag": 1}, third | {"end": 6.5, "path": "../raw/a.mp4"}])
    for _ in range(2):
        prepare("--max-seconds", 2)
        left, right, *parts, trimmed = rows(out)
        assert [left, right] == [half | {"captioned_by": "user"} for half in halves]
        assert [(part["tag"], "crop" in part) for part in parts] == [(1, False)] * 2
        assert trimmed == third | {"end": 6.5}
    rewrite(out, [])
    prepare()
    assert not rows(out)


def test_videos_that_leave_the_listing_are_named_and_a_captioned_copy_stays(prepare, raw, out, tmp_path):
    prepare()
    for name in ("a.mp4", "b.mp4"):
        write(tmp_path / "other" / name, scene(7))
    (tmp_path / "other/b.txt").write_text("mine")
    assert f"Give all folders in each call: 1, such as {raw / 'a.mp4'}" in prepare(raw=tmp_path / "other")
    assert [row["caption"] for row in rows(out)] == ["mine"]
