import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import jobs, runs
from support.clips import paint, write_clip
from support.data import opened, verdicts, write_list, write_untidy

from cineloom import read_clip
from cineloom.modules.datasets.video.findings import findings_folder
from cineloom.utils.errors import Unusable

CLIPS = ["data.frame_lens=[4, 8]", "data.batch_sizes={4: 2, 8: 4}"]


def check(path, *arguments, **options):
    return jobs.run("check", path, "--cfg", runs.TINY, *arguments, **options)


def sheet_of(result):
    return Path(result.out.splitlines()[-1].removeprefix("Contact sheet: "))


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untidy")
    listing, bad = write_untidy(folder, good=5)
    write_clip(folder / "short.mp4", frames=2)
    write_clip(folder / "middling.mp4", frames=12, fps=24)
    Image.fromarray(paint(0)).save(folder / "still.png")
    shutil.copy(folder / "clip00.mp4", folder / "silent.mp4")
    with listing.open("a") as file:
        file.write("short.mp4|||007\nmiddling.mp4|||one\nmiddling.mp4|||two\nstill.png|||a\nsilent.mp4|||\n")
    return listing, bad | {"short.mp4": "too short", "still.png": "too short", "silent.mp4": "no caption"}


def test_json_has_a_line_for_each_sample_and_agrees_with_training(tmp_path, untidy):
    listing, bad = untidy
    found = verdicts(listing, *CLIPS, env={"XDG_CACHE_HOME": tmp_path})
    assert {name: v["reason"].partition(":")[0] for name, v in found.items() if not v["usable"]} == bad
    path = str(listing.with_name("middling.mp4"))
    assert found["middling.mp4"] == {"path": path, "captions": ["one", "two"], "usable": True, "reason": None}
    assert found["short.mp4"]["reason"].endswith("lasts 0.25 s, and 4 frames at 8 fps need more than 0.375 s")
    with opened(tmp_path, listing, *CLIPS) as (splits, batches):
        trained = {splits["train"].name(row) for g in range(16) for row in batches[g].rows}
    assert trained == {line["path"] for line in found.values() if line["usable"]}


def test_the_summary_counts_and_nothing_is_written_into_the_data(untidy):
    folder = untidy[0].parent
    before = sorted(folder.rglob("*"))
    result = check("list.txt", *CLIPS, "data.aspect_buckets=[[24, 16]]", cwd=folder)
    for expected in [
        "vgen layout, 14 rows",
        "6 usable, 8 unusable",
        "  2 too short\n",
        f"  1 empty\n    {folder}/empty.mp4\n",
        "4 frames at 8 fps, 16x16: 5 clips, 3 batches of 2",
        "4 frames at 8 fps, 24x16: 1 clips, 1 batches of 2",
        "8 frames at 8 fps, 24x16: 0 clips",
        "shortest 0.25 s, 10% 0.25 s, median 1 s, 90% 1 s, longest 1 s",
        "8 fps (6), 24 fps (1)",
        "16x16 (5), 64x48 (3)",
    ]:
        assert expected in result.out
    assert "14/14" in result.err and "would stop" not in result.out
    assert sheet_of(result).is_file() and sorted(folder.rglob("*")) == before


def test_a_cache_home_inside_the_data_is_left_alone_too(tmp_path, clips):
    data = shutil.copytree(clips, tmp_path / "data")
    result = check(".", "--workers=1", cwd=data, env={"XDG_CACHE_HOME": data / ".cache", "TMPDIR": tmp_path})
    assert len(list(data.rglob("*"))) == 24
    assert "findings are not kept" in result.err and sheet_of(result).is_file()


def test_the_sheet_shows_the_frames_that_training_reads(tmp_path):
    (tmp_path / "data").mkdir()
    clip = write_clip(tmp_path / "data" / "a.mp4", frames=8, fps=16, size=(256, 128))
    shape = "data={resolution: [96, 96], frame_lens: [4], sample_fps: [8]}"
    verdicts(clip, shape, "--sheet", tmp_path / "new" / "sheet.png")
    sheet = np.asarray(Image.open(tmp_path / "new" / "sheet.png"))
    shown = [sheet[:96, left : left + 96] for left in range(0, 400, 100)]
    assert np.array_equal(shown, read_clip(clip, 4, 8, size=(96, 96)))


def test_damage_inside_frames_is_reported_but_changes_no_run(tmp_path):
    (tmp_path / "data").mkdir()
    options = {"options": {"g": "4", "bf": "0"}, "container_options": {"movflags": "+faststart"}}
    path = write_clip(tmp_path / "data" / "a.mp4", frames=32, **options)
    path.write_bytes(path.read_bytes()[:-60] + bytes(range(60)))

    def outcomes():
        with opened(tmp_path, path) as (splits, batches):
            for seed in range(10):
                try:
                    yield splits["train"].load(0, batches.dataset.buckets[1], np.random.default_rng(seed))[
                        "fps"
                    ]
                except Unusable as error:
                    yield error.kind

    before = list(outcomes())
    assert verdicts(path)["a.mp4"]["reason"].startswith("damaged")
    assert list(outcomes()) == before and 8 in before


def test_findings_that_are_stale_or_garbled_are_not_used(tmp_path, clips, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    listing = write_list(tmp_path / "data" / "list.txt", ["a.mp4"])
    listing.with_name("a.mp4").touch()
    assert not verdicts(listing)["a.mp4"]["usable"]
    shutil.copy(clips / "clip00.mp4", listing.with_name("a.mp4"))
    (table,) = findings_folder().iterdir()
    for content in (table.read_bytes(), b"garbled"):
        table.write_bytes(content)
        with opened(tmp_path, listing) as (_, batches):
            assert batches[0].rows == [0, 0, 0]


def test_path_may_be_a_list_of_sources_with_keys(tmp_path, clips):
    (tmp_path / "list.csv").write_text("path,short,long\nclip00.mp4,a,a cat\n")
    source = {"path": str(tmp_path / "list.csv"), "root": str(clips), "caption_column": "long"}
    found = verdicts(json.dumps([source, str(clips / "clip01.mp4")]))
    assert [(v["captions"], v["usable"]) for v in found.values()] == [(["a cat"], 1), (["clip number 1"], 1)]
    assert verdicts(tmp_path / "list.csv", f"data.path={json.dumps(source)}")["clip00.mp4"]["usable"]


def test_names_cannot_steer_the_terminal_and_a_set_with_nothing_usable_is_no_error(tmp_path):
    result = check(write_list(tmp_path / "list.txt", ["a\x1b[2J\u202e.mp4"]))
    assert r"a\x1b[2J\u202e.mp4" in result.out and "\x1b" not in result.out + result.err
    assert "Training would stop" in result.out and "Contact sheet" not in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "does not exist"),
        ([".", "--workers=0"], "--workers"),
        ([".", "--sheet=sheet.png"], "is in the data folder"),
        ([".", "--sheet=../sheet.txt"], ".png"),
        (["{path: ., wieght: 2}"], "Did you mean 'weight'"),
    ],
)
def test_mistakes_exit_2(clips, arguments, message):
    assert message in check(*arguments, cwd=clips, expect=2).err


def test_usable_rows_that_may_train_badly_are_counted(tmp_path):
    write_clip(tmp_path / "GOPR0000.mp4", [np.zeros((48, 64, 3), np.uint8)] * 8)
    write_clip(tmp_path / "GOPR0001.mp4", [paint(3)] * 8)
    shutil.copy(write_clip(tmp_path / "a.mp4", 8), tmp_path / "b.mp4")
    write_clip(tmp_path / "slow.mp4", 9, Fraction(8000, 1001))
    write_clip(tmp_path / "small.mp4", 8, size=(32, 12))
    for name, caption in {
        "a": "one two three four",
        "b": "one two three four five",
        "slow": "x",
        "small": "y",
    }.items():
        (tmp_path / f"{name}.txt").write_text(caption)
    out = check(tmp_path, "--workers=1").out.replace(f"{tmp_path}/", "")
    for expected in [
        "6 usable, 0 unusable",
        "black: 1, such as GOPR0000.mp4",
        "frozen: 1, such as GOPR0001.mp4",
        "an earlier row: 1, such as b.mp4 (as a.mp4)",
        "only the file's name: 2,",
        "data.sample_fps: 1, such as slow.mp4 (7.992 fps at 8)",
        "upscaled: 1, such as small.mp4 (32x12 to 16x16)",
        "never sees: 1 of 6, such as that of b.mp4",
        "`cineloom prepare",
    ]:
        assert expected in out
