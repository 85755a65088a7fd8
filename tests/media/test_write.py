"""Written videos, GIFs and images read back as they were given."""

import av
import numpy as np
import pytest
from support.clips import paint, painted_indices

from cineloom.utils.errors import UserError
from cineloom.utils.media.read import probe, read_clip
from cineloom.utils.media.types import MediaFile
from cineloom.utils.media.write import write_gif, write_image, write_video


def painted(count, width=64, height=48):
    return np.stack([paint(index, width, height) for index in range(count)])


@pytest.mark.parametrize(
    ("count", "fps", "size"),
    [
        (9, 8, (64, 48)),
        (9, 30000 / 1001, (65, 47)),
        (9, 0.5, (64, 47)),
        (1, 7.5, (64, 48)),
        (2, 240, (64, 48)),
    ],
)
def test_a_video_keeps_its_frames_size_and_rate(tmp_path, count, fps, size):
    write_video(tmp_path / "a.mp4", painted(count, *size), fps)
    assert probe(MediaFile(str(tmp_path / "a.mp4"))) == pytest.approx((*size, count / fps, fps))
    assert painted_indices(read_clip(tmp_path / "a.mp4", count, fps)) == list(range(count))


@pytest.mark.parametrize("size", [(64, 48), (33, 17), (2, 2), (1, 1)])
def test_colours_come_back(tmp_path, size):
    colours = np.array([(255, 0, 0), (0, 255, 0), (20, 40, 230), (0, 0, 0), (255, 255, 255), (200, 150, 90)])
    frames = np.broadcast_to(colours.astype(np.uint8)[:, None, None], (6, size[1], size[0], 3))
    write_video(tmp_path / "a.mp4", frames, 8)
    assert np.abs(read_clip(tmp_path / "a.mp4", 6, 8).astype(int) - frames).max() <= 4


def test_a_video_is_what_browsers_play_and_repeats_byte_for_byte(tmp_path):
    for name in ("a.mp4", "b.mp4"):
        write_video(tmp_path / name, painted(9), 8)
    data = (tmp_path / "a.mp4").read_bytes()
    assert data == (tmp_path / "b.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(str(tmp_path / "a.mp4")) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.profile, codec.pix_fmt) == ("h264", "High", "yuv420p")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_gif_keeps_its_length_although_delays_are_rounded(tmp_path, count):
    write_gif(tmp_path / "a.gif", painted(count), 8)
    assert probe(MediaFile(str(tmp_path / "a.gif"))).duration == pytest.approx(count / 8, abs=0.0051)
    assert painted_indices(read_clip(tmp_path / "a.gif", count, 8, 0.05)) == list(range(count))


def test_an_image_is_written_in_the_format_of_its_suffix(tmp_path):
    for name in ("new/a.png", "new/a.JPG"):
        write_image(tmp_path / name, paint(5))
    assert np.array_equal(read_clip(tmp_path / "new/a.png", 1, 8)[0], paint(5))
    assert (tmp_path / "new/a.JPG").read_bytes().startswith(b"\xff\xd8")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.mp4"
    path.write_bytes(b"old")
    with pytest.raises(av.FFmpegError):
        write_video(path, np.zeros((1, 2, 70_000, 3), np.uint8), 8)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.parametrize("frames", [painted(2) / 255, painted(2)[0], painted(2)[:0], painted(2)[..., :2]])
def test_pixels_of_the_wrong_kind_are_refused(tmp_path, frames):
    with pytest.raises(UserError, match="uint8"):
        write_video(tmp_path / "a.mp4", frames, 8)
