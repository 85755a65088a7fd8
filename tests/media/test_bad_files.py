"""Bad files are refused with a reason, and never read as blank or frozen frames."""

import os
import struct
import tarfile
import zlib

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.clips import X264_B_FRAMES, cut_off, mux_silence, paint, painted_indices, write_clip

from cineloom.utils.errors import Unreadable, Unusable
from cineloom.utils.media.read import probe, read_clip, verify
from cineloom.utils.media.types import MediaFile

CONTAINERS = {
    "plain.mp4": {},
    "faststart.mp4": {"container_options": {"movflags": "+faststart"}},
    "fragments.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "a.mkv": {},
    "live.mkv": {"container_options": {"live": "1"}},
    "a.webm": {"codec": "libvpx"},
    "a.avi": {"codec": "mpeg4"},
    "a.ts": {},
    "a.flv": {},
    "a.mpg": {"codec": "mpeg2video"},
    "a.mxf": {"codec": "mpeg2video"},
    "a.wmv": {"codec": "wmv2"},
    "a.ogv": {"codec": "libvpx"},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


def noisy(count=24):
    return list(np.random.default_rng(0).integers(0, 256, (count, 48, 64, 3), np.uint8))


def refusal(path, call=probe):
    with pytest.raises(Unreadable) as caught:
        call(MediaFile(str(path)))
    return caught.value.kind


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_cut_off_download_is_caught_by_the_probe(tmp_path, name):
    path = write_clip(tmp_path / name, noisy(), 25, **CONTAINERS[name])
    assert probe(MediaFile(str(path))).duration == pytest.approx(24 / 25)
    for share in (0.9, 0.7, 0.3):
        assert refusal(cut_off(path, share)) == "cut off"


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_hole_is_damage_and_never_frozen_frames(tmp_path, name):
    path = write_clip(tmp_path / name, noisy(), 25, **CONTAINERS[name])
    data = bytearray(path.read_bytes())
    start, stop = len(data) * 2 // 5, len(data) * 3 // 5
    data[start:stop] = bytes(stop - start)
    path.write_bytes(data)
    assert refusal(path, verify) == "damaged"
    for backend in ("av", "decord"):
        with pytest.raises(Unreadable, match=f"damaged: .*{name}"):
            read_clip(path, 24, 25, backend=backend)


def test_frames_that_a_decoder_drops_in_silence_are_damage(tmp_path):
    path = write_clip(tmp_path / "a.mp4", noisy(48), 25, codec="mpeg2video", options={"g": "6"})
    with av.open(str(path)) as container:
        index = container.streams.video[0].index_entries
        start, stop = index[24].pos, index[36].pos
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * (stop - start) + data[stop:])
    assert read_clip(path, 4, 25).shape == (4, 48, 64, 3)
    with pytest.raises(Unreadable, match="damaged"):
        read_clip(path, 4, 25, 1.1)
    assert refusal(path, verify) == "damaged"


def test_a_download_that_was_allocated_but_not_finished_is_cut_off(tmp_path):
    path = write_clip(tmp_path / "a.mp4", noisy(48), **CONTAINERS["faststart.mp4"])
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert refusal(path) == "cut off"


def test_packets_lost_from_a_broadcast_are_damage(tmp_path):
    path = write_clip(tmp_path / "a.ts", 48, 25, options=X264_B_FRAMES)
    data = path.read_bytes()
    middle = len(data) // 376 * 188
    path.write_bytes(data[:middle] + data[middle + 11 * 188 :])
    assert refusal(path) == "damaged"


@pytest.mark.parametrize("name", ["plain.mp4", "a.mkv", "a.avi", "a.gif", "a.mpg", "a.flv", "a.ts"])
@pytest.mark.parametrize(
    "trailer", [b"made with a camera that signs its files" * 3, bytes(300)], ids=["text", "zeros"]
)
def test_a_trailer_after_the_end_is_no_damage(tmp_path, name, trailer):
    path = write_clip(tmp_path / name, 24, 25, **CONTAINERS[name])
    path.write_bytes(path.read_bytes() + trailer)
    assert verify(MediaFile(str(path))).duration == pytest.approx(24 / 25)


def test_paths_that_are_no_files_are_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "empty.mp4").touch()
    for call in (probe, MediaFile.open, MediaFile.signature, MediaFile.digest):
        assert refusal(tmp_path / "gone.mp4", call) == "missing"
        assert refusal(tmp_path / "a\0b.mp4", call) == "missing"
        assert refusal(tmp_path / "pipe.mp4", call) == "not a file"
        assert refusal(tmp_path, call) == "not a file"
    assert refusal(tmp_path / "empty.mp4") == "empty"


@pytest.mark.parametrize("suffix", [".mp4", ".txt", ".m3u8", ".jpg"])
@pytest.mark.parametrize(
    "text",
    [
        "<!DOCTYPE html><html><body>404</body></html>",
        "A line of text that FFmpeg could render.\n" * 500,
        "BMW clips are no longer hosted here.\n",
        "ffconcat version 1.0\nfile good.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{folder}/good.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["page", "text", "bmp-like", "concat", "playlist"],
)
def test_text_is_not_a_video_even_if_it_points_to_one(tmp_path, text, suffix):
    write_clip(tmp_path / "good.ts", 4)
    path = tmp_path / f"bad{suffix}"
    path.write_text(text.format(folder=tmp_path))
    assert refusal(path) == "not a video"


@pytest.mark.parametrize("container", ["mp4", "mp3"])
def test_audio_with_cover_art_is_not_a_video(tmp_path, container):
    path = tmp_path / "song.mp4"
    with av.open(str(path), "w", container) as out:
        audio = out.add_stream("mp3", 32000, layout="mono")
        cover = out.add_stream("mjpeg", width=64, height=48, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        out.mux(cover.encode(av.VideoFrame.from_ndarray(paint(0), "rgb24")) + cover.encode(None))
        mux_silence(out, audio, 1)
    with av.open(str(path)) as written:
        assert written.streams.video
    assert refusal(path) == "not a video"


@pytest.mark.parametrize("name", ["%03d.mp4", "concat:a.mp4", "-é ü.MP4", "video.jpg"])
def test_a_name_is_only_a_name(tmp_path, name, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "made.mp4", 4).rename(name)
    assert painted_indices(read_clip(name, 4, 8)) == [0, 1, 2, 3]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(tmp_path, side):
    png = tmp_path / "a.png"
    Image.new("RGB", (8, 8)).save(png)
    data = png.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    png.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    gif = write_clip(tmp_path / "a.gif", 2, codec="gif", pix_fmt="rgb8")
    gif.write_bytes(b"GIF89a" + struct.pack("<HH", side, side) + gif.read_bytes()[10:])
    assert refusal(png) == refusal(gif) == "too large"


def test_a_huge_video_is_refused_from_its_header(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 2)
    size = struct.pack(">HH", 64, 48) + b"\0\x48"
    path.write_bytes(path.read_bytes().replace(size, struct.pack(">HH", 16000, 16000) + b"\0\x48"))
    assert refusal(path) == "too large"


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".tif"])
def test_a_cut_off_image_is_refused(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Image.fromarray(noisy(1)[0]).save(path)
    assert refusal(cut_off(path)) == "cut off"


def test_a_replaced_file_is_measured_afresh(tmp_path):
    file = MediaFile(str(write_clip(tmp_path / "a.mp4", 8)))
    before = probe(file).duration, file.signature(), file.digest()
    write_clip(tmp_path / "a.mp4", 16)
    after = probe(file).duration, file.signature(), file.digest()
    assert all(old != new for old, new in zip(before, after, strict=True))


def test_tar_members_are_read_in_place(tmp_path):
    Image.fromarray(paint(9)).save(tmp_path / "b.png")
    paths = [write_clip(tmp_path / "a.mp4", 8), tmp_path / "b.png", write_clip(tmp_path / "c.ts", 8)]
    shard = tmp_path / "shard.tar"
    with tarfile.open(shard, "w") as tar:
        for path in paths:
            tar.add(path, path.name)
    with tarfile.open(shard) as tar:
        members = [MediaFile(str(shard), item.offset_data, item.size, item.name) for item in tar]
    for member, path in zip(members, paths, strict=True):
        alone = MediaFile(str(path))
        assert (str(member), member.is_image) == (f"{shard}/{path.name}", path.suffix == ".png")
        assert (probe(member), member.digest()) == (probe(alone), alone.digest())
        assert np.array_equal(read_clip(member, 1, 8, backend="decord"), read_clip(path, 1, 8))
    os.truncate(shard, members[2].offset + 100)
    with pytest.raises(Unreadable, match="cut off"):
        probe(members[2])


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    paths = [write_clip(folder / name, 6, 25, **spec) for name, spec in CONTAINERS.items()]
    for suffix in (".jpg", ".png", ".webp", ".bmp", ".tif"):
        Image.fromarray(paint(0)).save(folder / f"a{suffix}")
        paths.append(folder / f"a{suffix}")
    return paths


@given(edits=st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 255)), min_size=1, max_size=6))
def test_any_garbled_header_gives_frames_or_a_reason(originals, edits):
    for original in originals:
        data = bytearray(original.read_bytes())
        for position, value in edits:
            data[position % len(data)] = value
        path = original.with_name("garbled")
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            assert read_clip(path, 1, 25, 0, (16, 16)).shape == (1, 16, 16, 3)
            assert read_clip(path, 3, 25, 0.08, (16, 16)).shape == (3, 16, 16, 3)
        except Unusable as error:
            assert str(path) in error.detail
