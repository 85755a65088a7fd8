"""Animated images and folders of frames are clips."""

import numpy as np
import pytest
from PIL import Image
from support.clips import cut_off, paint, painted_indices, write_clip

from cineloom.utils.errors import Unfit, Unreadable
from cineloom.utils.media import animation
from cineloom.utils.media.animation import animated_among, is_animated
from cineloom.utils.media.decoder import Decoder
from cineloom.utils.media.looks import inspect
from cineloom.utils.media.read import digest, probe, read_clip, verify
from cineloom.utils.media.types import Box, Excerpt, MediaFile, frame_names

SUFFIXES = ["webp", "png", "avif"]


def write_animation(path, durations, **options):
    first, *rest = (Image.fromarray(paint(index)) for index in range(len(durations)))
    first.save(path, save_all=True, append_images=rest, duration=durations if rest else 100, **options)
    return MediaFile(str(path))


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "walk").mkdir()
    for index in range(12):
        Image.fromarray(paint(index)).save(path / f"frame_{index}.png")
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_animation_plays_by_its_frames_durations(tmp_path, suffix):
    file = write_animation(tmp_path / f"a.{suffix}", [100, 300, 100, 200, 100, 200])
    assert is_animated(file)
    assert probe(file) == verify(file) == (64, 48, 1, 6)
    assert painted_indices(read_clip(file, 10, 10)) == [0, 1, 1, 1, 2, 3, 3, 4, 5, 5]
    span = file._replace(excerpt=Excerpt(2, 4, unit="frames"))
    assert painted_indices(read_clip(span, 3, 10, size=(32, 24))) == [2, 3, 3]
    assert digest(file) != file.digest()
    with pytest.raises(Unfit, match="it lasts 1 s"):
        read_clip(file, 11, 10)
    with pytest.raises(Unreadable, match=r"cut off|damaged"):
        probe(MediaFile(str(cut_off(tmp_path / f"a.{suffix}", 0.8))))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_single_frame_stays_an_image(tmp_path, suffix):
    file = write_animation(tmp_path / f"a.{suffix}", [100])
    assert not is_animated(file)
    assert probe(file) == (64, 48, 0, 0)
    assert digest(file) == file.digest()


def test_rounded_or_missing_durations_and_a_poster(tmp_path):
    rounded = write_animation(tmp_path / "a.webp", [33, 34, 33] * 3)
    assert painted_indices(read_clip(rounded, 9, 30)) == list(range(9))
    assert probe(write_animation(tmp_path / "b.webp", [0] * 5)).duration == 0.5
    poster = write_animation(tmp_path / "a.apng", [100] * 4, default_image=True)
    assert painted_indices(read_clip(poster, probe(poster).windows(1, 10), 10)) == [1, 2, 3]


def test_an_avif_whose_clock_has_no_rate_is_damaged(tmp_path):
    file = write_animation(path := tmp_path / "a.avif", [100] * 3)
    data = path.read_bytes()
    at = data.index(b"mdhd") + 24
    path.write_bytes(data[:at] + bytes(4) + data[at + 4 :])
    with pytest.raises(Unreadable, match="damaged"):
        probe(file)


def test_many_images_are_all_opened_only_if_a_sample_has_an_animation(tmp_path, monkeypatch):
    monkeypatch.setattr(animation, "_MOST_ASKED", 5)
    still, moving = write_animation(tmp_path / "a.png", [100]), write_animation(tmp_path / "b.png", [100] * 2)
    asked = []
    assert animated_among(1000, lambda number: asked.append(number) or still) == []
    assert len(set(asked)) == 5
    assert animated_among(20, lambda number: moving if number in (3, 19) else still) == [3, 19]


def test_a_folders_frames_are_its_largest_series_in_the_order_of_their_numbers():
    names = ["f10.png", "f2.png", "f10.mask.png", "f2.mask.png", "._f3.png", "cover.png", "f4.txt"]
    assert frame_names(names) == ["f2.png", "f10.png"]


def test_a_folder_is_a_clip_at_its_frame_rate(folder):
    file = MediaFile(str(folder), frame_rate=6)
    assert probe(file) == verify(file) == (64, 48, 2, 6)
    assert painted_indices(read_clip(file, 6, 3)) == [0, 2, 4, 6, 8, 10]
    span = file._replace(excerpt=Excerpt(0.333, 0.667, Box(8, 4, 20, 30)))
    assert np.array_equal(read_clip(span, 4, 12), [paint(index)[4:34, 8:28] for index in (2, 2, 3, 3)])


def test_a_folders_keys_follow_its_frames_and_its_rate(folder):
    file = MediaFile(str(folder), frame_rate=6)
    keys = {file.signature(), digest(file)}
    (folder / "notes.txt").touch()
    assert keys == {file.signature(), digest(file)}
    keys |= {file._replace(frame_rate=8).signature(), digest(file._replace(frame_rate=8))}
    Image.fromarray(paint(99)).save(folder / "frame_5.png")
    assert len(keys | {file.signature(), digest(file)}) == 6


def test_a_bad_frame_is_named(folder):
    file = MediaFile(str(folder), frame_rate=6)
    cut_off(folder / "frame_9.png")
    with pytest.raises(Unreadable, match=r"cut off: frame_9\.png"):
        verify(file)
    assert verify(file._replace(excerpt=Excerpt(0, 9, unit="frames"))).duration == 1.5
    Image.new("RGB", (32, 48)).save(folder / "frame_3.png")
    for look in (probe, lambda file: read_clip(file, 4, 6)):
        with pytest.raises(Unreadable, match=r"differ in size.* frame_3\.png: it is 32x48, and .* is 64x48"):
            look(file)


def test_folders_animations_and_spans_are_read_from_urls(s3, folder, tmp_path):
    write_animation(folder / "moving.webp", [100] * 3)
    write_clip(folder / "clip.mp4")
    url = s3.bucket(folder)
    remote = MediaFile(url, frame_rate=6, excerpt=Excerpt(1, 2)).connected()
    local = remote._replace(path=str(folder), objects=None)
    assert is_animated(MediaFile(f"{url}/moving.webp"))
    assert not is_animated(MediaFile(f"{url}/frame_0.png"))
    with Decoder() as decoder:
        assert (
            painted_indices(decoder.read(remote, 3, 3))
            == painted_indices(read_clip(remote, 3, 3))
            == [6, 8, 10]
        )
        assert (decoder.verify(remote), decoder.digest(remote)) == (verify(local), digest(local))
        assert painted_indices(decoder.read(MediaFile(f"{url}/clip.mp4", excerpt=Excerpt(1, 2)), 2, 2)) == [
            8,
            12,
        ]


def test_a_look_tells_black_frozen_and_identical_clips(tmp_path, folder):
    frames = [paint(index) for index in range(8)] + [paint(8)] * 8 + [0 * paint(0)] * 8
    mp4, mkv = (MediaFile(str(write_clip(tmp_path / name, frames))) for name in ("a.mp4", "a.mkv"))
    looks = [inspect(mp4._replace(excerpt=Excerpt(start, start + 1))) for start in range(3)]
    assert [(look.is_black, look.is_frozen) for look in looks] == [
        (False, False),
        (False, True),
        (True, True),
    ]
    assert inspect(mp4).pictures == inspect(mkv).pictures != looks[0].pictures
    assert inspect(MediaFile(str(folder / "frame_1.png")))[:3] == ((64, 48, 0, 0), False, False)
    assert inspect(MediaFile(str(folder), frame_rate=6))[:3] == ((64, 48, 2, 6), False, False)


def test_read_clip_gives_each_frame_of_a_folder_once(folder):
    assert painted_indices(read_clip(folder, 12, 30)) == list(range(12))
