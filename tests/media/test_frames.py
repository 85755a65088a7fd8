"""Frame k of a clip is the picture on screen at start + k / fps, in every kind of file."""

import math
from bisect import bisect_right
from fractions import Fraction
from itertools import accumulate

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.clips import X264_B_FRAMES, decode_in_order, paint, painted_indices, write_clip

from cineloom.utils.errors import Unfit, UserError
from cineloom.utils.media import stream, timeline
from cineloom.utils.media.read import probe, read_clip, verify
from cineloom.utils.media.types import MediaFile, MediaInfo

COUNT = 72
UNEVEN = list(accumulate([0, *np.random.default_rng(0).choice([10, 30, 40, 90, 400], COUNT - 1).tolist()]))
X264 = X264_B_FRAMES["x264-params"]
X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
B_FRAMES = {"options": X264_B_FRAMES}
OPEN_GOP = {"options": {"x264-params": X264 + ":open-gop=1"}}
MPEG = {"g": "12", "bf": "2", "qmax": "4", "sc_threshold": "1000000000"}
VPX = {"g": "12", "cpu-used": "5"}

CLIPS = {
    "b_frames.mp4": B_FRAMES,
    "no_b_frames.mp4": {"options": {"g": "12", "bf": "0"}},
    "slow.mp4": {"fps": 3, **B_FRAMES},
    "ntsc.mp4": {"fps": Fraction(30000, 1001), **B_FRAMES},
    "variable.mp4": {"times": UNEVEN, **B_FRAMES},
    "variable.mkv": {"times": UNEVEN, **B_FRAMES},
    "variable.ts": {"times": UNEVEN, **B_FRAMES},
    "late.mp4": {"times": [7300 + 40 * index for index in range(COUNT)], **B_FRAMES},
    "late.mkv": {"times": [7300 + 40 * index for index in range(COUNT)], **B_FRAMES},
    "rounded_times.mkv": {"fps": 30, **B_FRAMES},
    "long_audio.mp4": {"audio_seconds": 5, **B_FRAMES},
    "long_audio.mkv": {"audio_seconds": 5, **B_FRAMES},
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}, **B_FRAMES},
    "open_gop.mp4": OPEN_GOP,
    "open_gop.mkv": OPEN_GOP,
    "open_gop.ts": OPEN_GOP,
    "intra_refresh.mp4": {"options": {"x264-params": "keyint=12:intra-refresh=1"}},
    "interlaced.ts": {"options": {"x264-params": X264 + ":interlaced=1"}},
    "b_frames.ts": B_FRAMES,
    "b_frames.m2ts": B_FRAMES,
    "b_frames.avi": B_FRAMES,
    "b_frames.flv": B_FRAMES,
    "raw.h264": B_FRAMES,
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc_layers.mp4": {"codec": "libx265", "options": {"x265-params": X265 + ":temporal-layers=3"}},
    "hevc.ts": {"codec": "libx265", "options": {"x265-params": X265}},
    "mpeg4.avi": {"codec": "mpeg4", "options": MPEG | {"bf": "0"}},
    "mpeg4_b_frames.avi": {"codec": "mpeg4", "options": MPEG},
    "mpeg4_b_frames.mp4": {"codec": "mpeg4", "options": MPEG},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": MPEG},
    "mpeg2.ts": {"codec": "mpeg2video", "options": MPEG},
    "mpeg2.m2v": {"codec": "mpeg2video", "options": MPEG},
    "mpeg2.mxf": {"codec": "mpeg2video", "options": MPEG},
    "wmv2.wmv": {"codec": "wmv2", "options": {"g": "12", "qmax": "4"}},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
    "vp8.webm": {"codec": "libvpx", "options": VPX},
    "vp8.ogv": {"codec": "libvpx", "options": VPX},
    "live.webm": {"codec": "libvpx-vp9", "options": VPX, "container_options": {"live": "1"}},
    "animation.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "raw.y4m": {"codec": "rawvideo"},
}


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    """The named clip, and the time of each of its frames after the first."""
    folder = tmp_path_factory.mktemp("clips")

    def make(name):
        spec = {"fps": 25} | CLIPS[name]
        if not (folder / name).exists():
            write_clip(folder / name, COUNT, **spec)
        if "times" in spec:
            return folder / name, [Fraction(time - spec["times"][0], 1000) for time in spec["times"]]
        return folder / name, [index / Fraction(spec["fps"]) for index in range(COUNT)]

    return make


def assert_windows_are_right(path, times, backend="av"):
    whole = np.stack(decode_in_order(path))
    info = verify(MediaFile(str(path)))
    for frames, fps in [(5, 8), (7, 30), (1, 25), (3, 1)]:
        windows = info.windows(frames, fps)
        for start in sorted({*range(0, windows, max(1, windows // 9)), windows - 1}):
            clip = read_clip(path, frames, fps, start / fps, backend=backend)
            expected = [bisect_right(times, Fraction(start + k, fps)) - 1 for k in range(frames)]
            assert painted_indices(clip) == expected, (frames, fps, start)
            assert np.array_equal(clip, whole[expected]), (frames, fps, start)


@pytest.mark.parametrize("name", CLIPS)
def test_any_window_holds_the_frames_on_screen_as_an_in_order_decode_gives_them(make, name):
    path, times = make(name)
    info = probe(MediaFile(str(path)))
    if "variable" in name:
        assert times[-1] < info.duration <= times[-1] + Fraction(1, 2)
    else:
        assert info.duration == pytest.approx(float(times[-1] + times[1]), abs=0.001)
    assert info.fps == pytest.approx(COUNT / info.duration)
    assert_windows_are_right(path, times)


@pytest.mark.parametrize(
    "name", ["b_frames.mp4", "slow.mp4", "variable.mp4", "late.mp4", "open_gop.mp4", "hevc.ts"]
)
def test_decord_gives_the_same_frames(make, name):
    assert_windows_are_right(*make(name), backend="decord")


@pytest.mark.parametrize(
    "name", ["b_frames.mp4", "variable.mp4", "late.mp4", "open_gop.mp4", "fragments.mp4"]
)
def test_an_mp4_index_measures_the_same_as_a_scan(make, name, monkeypatch):
    with make(name)[0].open("rb") as source:
        scanned = timeline.survey(source)
        monkeypatch.setattr(timeline, "_SCAN_BYTES", 0)
        assert timeline.survey(source) == scanned


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_a_read_touches_only_the_packets_near_its_window(tmp_path, name, monkeypatch):
    path = write_clip(tmp_path / name, 480, 25, size=(32, 32), **B_FRAMES)
    probe(MediaFile(str(path)))
    seen, packets = [], stream.Stream.packets
    monkeypatch.setattr(stream.Stream, "packets", lambda self: (seen.append(1) or p for p in packets(self)))
    assert painted_indices(read_clip(path, 2, 25, 12)) == [300, 301]
    assert len(seen) < 60


def test_joined_broadcast_segments_play_on_across_the_jump_in_their_clock(tmp_path):
    pictures = [paint(index) for index in range(COUNT)]
    parts = [write_clip(tmp_path / f"{at}.ts", pictures[at : at + 24], 25, **B_FRAMES) for at in (0, 24, 48)]
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    assert probe(MediaFile(str(path))).duration == pytest.approx(COUNT / 25)
    assert_windows_are_right(path, [Fraction(index, 25) for index in range(COUNT)])


def test_a_stream_that_begins_late_in_a_broadcast_is_ignored(tmp_path):
    path = write_clip(tmp_path / "a.ts", 80, 8)
    path.write_bytes(path.read_bytes() + write_clip(tmp_path / "b.ts", 8, 8, audio_seconds=1).read_bytes())
    assert verify(MediaFile(str(path))).duration == 11
    assert painted_indices(read_clip(path, 3, 8, 9.875)) == [79, 0, 1]


def remux(source, target, change):
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        copy = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = copy
            new.mux(packet)
    return target


def test_a_recording_that_begins_between_keyframes_starts_at_its_first_whole_frame(make, tmp_path):
    path = remux(make("open_gop.ts")[0], tmp_path / "midway.ts", lambda packets: packets[5:])
    assert probe(MediaFile(str(path))).duration == pytest.approx((COUNT - 12) / 25)
    assert painted_indices(read_clip(path, 4, 5)) == [12, 17, 22, 27]


def test_an_edit_list_hides_the_frames_before_the_cut(make, tmp_path):
    def shift(packets):
        for packet in packets:
            packet.pts, packet.dts = packet.pts - 5 * packet.duration, packet.dts - 5 * packet.duration
            yield packet

    path = remux(make("b_frames.mp4")[0], tmp_path / "trimmed.mp4", shift)
    assert probe(MediaFile(str(path))).duration == pytest.approx((COUNT - 5) / 25)
    assert painted_indices(read_clip(path, 4, 5)) == [5, 10, 15, 20]
    assert painted_indices(read_clip(path, 2, 25, 0.12)) == [8, 9]


@pytest.mark.parametrize("name", ["b_frames.mp4", "mpeg4_b_frames.mp4"])
def test_false_keyframe_flags_do_not_spoil_a_window(make, name, tmp_path):
    source, times = make(name)
    path = tmp_path / "flags.mp4"
    path.write_bytes(source.read_bytes().replace(b"stss", b"free"))  # Without this table all frames are keys.
    assert_windows_are_right(path, times)


def test_b_frames_stamped_in_decoding_order_come_out_in_display_order(make, tmp_path):
    source, times = make("b_frames.mp4")
    path = tmp_path / "careless.mp4"
    path.write_bytes(source.read_bytes().replace(b"ctts", b"free").replace(b"edts", b"free"))
    assert_windows_are_right(path, times)


def test_scaled_frames_are_identical_in_every_window(make):
    path, _ = make("open_gop.mp4")
    whole = read_clip(path, 23, 8, size=(40, 24))
    for start in range(20):
        assert np.array_equal(read_clip(path, 4, 8, start / 8, (40, 24)), whole[start : start + 4])


def test_a_clip_that_is_too_short_is_refused_with_both_lengths(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 16, 8)
    assert painted_indices(read_clip(path, 16, 8)) == list(range(16))
    with pytest.raises(Unfit, match=r"too short: .*a\.mp4: it lasts 2 s.* 20 frames at 8 fps .* 2\.375 s"):
        read_clip(path, 20, 8)
    for frames, start in [(17, 0), (16, 1 / 8), (1, 2)]:
        with pytest.raises(Unfit):
            read_clip(path, frames, 8, start)


@given(
    count=st.integers(1, 100_000),
    source=st.sampled_from([1, 8, 10, 24, 25, 30, 60, Fraction(30000, 1001)]),
    fps=st.sampled_from([Fraction(1, 10), 1, 3, 8, 10, 24, 30, Fraction(30000, 1001)]),
    frames=st.integers(1, 40),
)
def test_window_counts_agree_with_exact_arithmetic(count, source, fps, frames):
    info = MediaInfo(8, 8, float(count / Fraction(source)), float(source))
    windows = info.windows(frames, float(fps))
    assert windows == max(0, math.ceil(count / Fraction(source) * fps) - frames + 1)
    assert not info.fits(frames, float(fps), windows / float(fps))
    assert windows == 0 or info.fits(frames, float(fps), (windows - 1) / float(fps))


def test_an_image_has_one_window_of_one_frame():
    info = MediaInfo(8, 8, 0.0, 0.0)
    assert (info.windows(1, 8), info.windows(2, 8)) == (1, 0)


@pytest.mark.parametrize(
    "bad",
    [
        {"frames": 0},
        {"frames": 2.5},
        {"fps": 0},
        {"fps": math.nan},
        {"start": -1},
        {"size": (0, 8)},
        {"size": 64},
        {"size": (10**6, 10**6)},
        {"backend": "ffmpeg"},
    ],
)
def test_a_bad_argument_is_named(make, bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        read_clip(make("b_frames.mp4")[0], **{"frames": 2, "fps": 8} | bad)
