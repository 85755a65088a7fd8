"""What `prepare` finds in footage whose every frame is known."""

import cv2
import numpy as np
import pytest
from support.footage import FPS, HEIGHT, WIDTH, blend, boxed, flat, rows, scene, spans, write

from cineloom import read_clip
from cineloom.tools.prepare import scan
from cineloom.utils.media.types import Box, Excerpt, MediaFile


@pytest.fixture
def found(prepare, tmp_path):
    def run(frames, *options, name="a.mp4", fps=FPS, **encoding):
        write(tmp_path / "raw" / name, frames, fps, **encoding)
        prepare(*options)
        return spans(tmp_path / "out", fps)

    return run


def test_cuts_are_exact_and_junk_has_its_reason(found):
    still, short = [scene(3)[0]] * 45, scene(4, 9)
    frames = scene(1) + flat(0, 30) + scene(2) + still + short + scene(5, 1) + flat(200, 30) + scene(6)
    assert found(frames) == [
        (0, 40, None),
        (40, 70, "black"),
        (70, 110, None),
        (110, 155, "frozen"),
        (155, 164, "too short"),
        (164, 165, "too short"),
        (165, 195, "blank"),
        (195, 235, None),
    ]


@pytest.mark.parametrize(
    ("name", "codec", "fps"),
    [("a.mp4", "libx264", 30), ("a.mkv", "libx264", 24), ("a.avi", "mpeg4", 25), ("a.ts", "libx264", 60)],
)
def test_a_span_reads_back_as_its_own_frames_across_stretches(found, tmp_path, monkeypatch, name, codec, fps):
    monkeypatch.setattr(scan, "STRETCH_SECONDS", 1)
    shots = [scene(seed, 61 + seed) for seed in range(3)]
    frames = [frame for shot in shots for frame in shot]
    assert found(frames, name=name, fps=fps, codec=codec) == [
        (0, 61, None),
        (61, 123, None),
        (123, 186, None),
    ]
    assert len(list(tmp_path.glob("out/.prepare/**/*.parquet"))) > 2
    for row, shot in zip(rows(tmp_path / "out"), shots, strict=True):
        file = MediaFile(row["path"], excerpt=Excerpt(row["start"], row["end"], Box(*row["crop"])))
        errors = np.abs(read_clip(file, len(shot), fps) - np.array(shot, float)).mean(axis=(1, 2, 3))
        assert errors.max() < 6


@pytest.mark.parametrize("light", [(255,), (255, 255, 255), (120, 60, 30), (50, 110, 170, 110, 50)])
def test_a_flash_is_no_cut(found, light):
    frames = scene(1, 70, pace=2)
    for at, added in enumerate(light, 30):
        frames[at] = cv2.add(frames[at], flat(added, 1)[0])
    assert found(frames) == [(0, 70, None)]


def test_a_flash_at_a_cut_belongs_to_neither_shot(found):
    assert [span for span in found(scene(1) + flat(255, 2) + scene(2)) if not span[2]] == [
        (0, 40, None),
        (42, 82, None),
    ]


def test_fast_motion_and_repeated_frames_are_no_cuts(found):
    assert found([frame for frame in scene(1, 30, pace=6) for _ in range(4)]) == [(0, 120, None)]


@pytest.mark.parametrize("through", [0, 255, None])
@pytest.mark.parametrize("length", [6, 20])
def test_a_fade_is_left_out_from_its_first_frame_to_its_last(found, through, length):
    old, new = scene(1, 40 + length), scene(2, 40 + length)
    if through is None:
        fade = blend(old[40:], new[:length])
    else:
        fade = blend(old[40:], flat(through, length)) + blend(flat(through, length), new[:length])
    before, (first, end, reason), after = found(old[:40] + fade + new[length:])
    assert (before[2], reason, after[2]) == (None, "fade", None)
    assert (first, end) == pytest.approx((40, 40 + len(fade)), abs=2)


def test_a_dead_stretch_is_cut_out_of_a_shot(found):
    frames = scene(1, 80, pace=2)
    before, frozen, after = found(frames[:40] + [frames[39]] * 60 + frames[40:])
    assert (before[2], after[2]) == (None, None)
    assert frozen == (pytest.approx(40, abs=1), 100, "frozen")


def test_a_frame_that_stays_on_screen_is_frozen(found):
    times = [*range(40), *range(140, 180)]
    assert found(scene(1, 80), times=times) == [(0, 39, None), (39, 140, "frozen"), (140, 180, None)]


def test_a_grainy_still_is_frozen_and_a_dark_scene_is_not_black(found, tmp_path):
    rng, picture = np.random.default_rng(0), scene(1)[0]
    grainy = [(picture + rng.normal(0, 8, picture.shape)).clip(0, 255).astype(np.uint8) for _ in range(40)]
    night = [cv2.circle(flat(3, 1)[0], (40 + at, 30), 9, (150, 150, 120), -1) for at in range(40)]
    assert found(grainy + night) == [(0, 40, "frozen"), (40, 80, None)]
    assert rows(tmp_path / "out")[0]["crop"] == [0, 0, WIDTH, HEIGHT]


def test_each_shot_loses_its_own_bars(found, tmp_path):
    bars = [(0, 0), (0, 10), (32, 0), (16, 8)]
    found([frame for seed, sides in enumerate(bars) for frame in boxed(scene(seed), *sides)])
    assert [row["crop"] for row in rows(tmp_path / "out")] == [
        [x, y, WIDTH - 2 * x, HEIGHT - 2 * y] for x, y in bars
    ]


def test_a_long_shot_is_divided_into_equal_parts(found):
    assert found(scene(1, 150), "--max-seconds", 2.5) == [(0, 50, None), (50, 100, None), (100, 150, None)]


def test_scores_rank_shots_and_thresholds_drop_them(found, prepare, tmp_path):
    sharp = [
        cv2.add(
            frame, np.indices(frame.shape[:2]).sum(0).astype(np.uint8)[..., None].repeat(3, 2) // 3 % 2 * 30
        )
        for frame in scene(2)
    ]
    found(scene(1, pace=4) + sharp + [frame // 3 for frame in scene(3)])
    fast, detailed, dark = rows(tmp_path / "out")
    assert fast["motion"] > 2 * dark["motion"] and detailed["sharpness"] > 2 * fast["sharpness"]
    assert dark["exposure"] == pytest.approx(fast["exposure"] / 3, abs=0.03)
    for option, value, reasons in [
        ("--min-motion", 0.9 * fast["motion"], [None, "little motion", "little motion"]),
        ("--min-sharpness", 0.9 * detailed["sharpness"], ["blurred", None, "blurred"]),
        ("--min-exposure", 0.3, [None, None, "too dark"]),
        ("--max-exposure", 0.3, ["too bright", "too bright", None]),
    ]:
        prepare(option, value)
        assert [reason for _, _, reason in spans(tmp_path / "out")] == reasons


def test_a_re_encoded_repeat_is_dropped_and_another_take_is_not(prepare, tmp_path):
    take = scene(1, 130)
    write(tmp_path / "raw/a.mp4", scene(2) + take[:60])
    copy = [cv2.convertScaleAbs(take[int(at * FPS / 30)], alpha=0.85) for at in range(8, 66)]
    smaller = [cv2.resize(frame, (96, 54)) for frame in boxed(copy, 16, 0)]
    write(tmp_path / "raw/b.mkv", smaller, fps=30, crf="30")
    write(tmp_path / "raw/c.mp4", take[70:])
    prepare()
    (repeat,) = rows(tmp_path / "out", "dropped")
    assert repeat["path"].endswith("b.mkv") and repeat["reason"] == "duplicate"
    assert "a.mp4 from 1.60 s to 4.00 s" in repeat["detail"]
    prepare("--duplicate-similarity", 1)
    assert len(rows(tmp_path / "out")) == 4


def test_an_excerpt_yields_to_the_whole_shot(found):
    whole = scene(1, 100)
    assert found(whole[30:60] + scene(2) + whole) == [(0, 30, "duplicate"), (30, 70, None), (70, 170, None)]


def test_damage_costs_only_the_rest_of_its_stretch(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "STRETCH_SECONDS", 1.6)
    path = write(tmp_path / "raw/a.mp4", scene(1) + scene(2) + scene(3), sc_threshold="0")
    data = bytearray(path.read_bytes())
    middle = (data.index(b"mdat") + data.index(b"moov")) // 2
    data[middle : middle + 60] = b"\xff" * 60
    path.write_bytes(data)
    (tmp_path / "raw/page.mp4").write_text("<html>")
    assert "unreadable, wholly or in part: 2" in prepare()
    kept, dropped = rows(tmp_path / "out"), rows(tmp_path / "out", "dropped")
    assert [(row["start"], row["end"]) for row in kept] == [(0, 1.6), (3.2, 4.8)]
    assert dropped[0]["detail"].startswith("not a video") and dropped[-1]["detail"].startswith("damaged")


def test_a_jump_between_takes_from_one_camera_is_a_cut(found):
    ground = scene(1)[0]
    takes = [cv2.circle(ground.copy(), (x + at, 36), 9, (0, 0, 0), -1) for x in (20, 80) for at in range(30)]
    assert found(takes) == [(0, 30, None), (30, 60, None)]


def test_a_few_frames_of_a_brighter_shot_are_no_flash(found):
    dark = [frame // 4 for frame in scene(1, 80)]
    assert found(dark[:40] + scene(2, 4) + dark[40:])[:2] == [(0, 40, None), (40, 44, "too short")]


def test_the_same_frames_at_another_rate_are_a_repeat_and_the_better_copy_stays(prepare, tmp_path):
    write(tmp_path / "raw/a.mp4", [cv2.resize(frame, (48, 28)) for frame in scene(1, 90, pace=2)], fps=30)
    write(tmp_path / "raw/b.mp4", scene(1, 90, pace=2))
    prepare()
    assert [row["path"][-5:] for row in rows(tmp_path / "out")] == ["b.mp4"]


def test_a_night_sky_between_bars_is_no_bar(found, tmp_path):
    frames = scene(1)
    for frame in frames:
        frame[:20] = frame[-20:] = 22
    found(boxed(frames, 24, 0))
    assert rows(tmp_path / "out")[0]["crop"] == [24, 0, WIDTH - 48, HEIGHT]
