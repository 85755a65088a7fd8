"""An excerpt is read as if it were the whole file."""

import io
import tarfile
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from support.clips import X264_B_FRAMES, paint, painted_indices, write_clip

from cineloom.utils.errors import Unfit, Unreadable
from cineloom.utils.media import read, stream, timeline
from cineloom.utils.media.decoder import Decoder
from cineloom.utils.media.read import probe, read_clip, verify
from cineloom.utils.media.types import Box, Excerpt, MediaFile, MediaInfo

UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([10, 30, 40, 90, 400], 79)]).tolist()
BOX = Box(16, 8, 64, 48)


def part(path, *excerpt, **more):
    return MediaFile(str(path), excerpt=Excerpt(*excerpt, **more))


def barred(box=BOX, colour=(40, 160, 60)):
    picture = np.full((64, 112, 3), 255, np.uint8)
    picture[box.y : box.y + box.height, box.x : box.x + box.width] = colour
    return picture


@pytest.fixture(scope="module")
def reel(tmp_path_factory):
    """80 frames at 10 fps."""
    return write_clip(tmp_path_factory.mktemp("reel") / "reel.mp4", 80, 10, options=X264_B_FRAMES)


@pytest.mark.parametrize("fps", [30, Fraction(24000, 1001)])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi", "flv"])
def test_times_rounded_to_milliseconds_give_exactly_the_shots_frames(tmp_path, suffix, fps):
    path = write_clip(tmp_path / f"a.{suffix}", 40, fps, options=X264_B_FRAMES)
    for first in (1, 10, 11, 14, 26):
        for rounded in (lambda t: round(float(t), 3), lambda t: int(t * 1000) / 1000):
            file = part(path, rounded(Fraction(first) / fps), rounded(Fraction(first + 7) / fps))
            assert verify(file).windows(1, float(fps)) == 7
            assert painted_indices(read_clip(file, 7, float(fps))) == list(range(first, first + 7))
            assert painted_indices(read_clip(file, 1, 1, probe(file).duration - 1e-6)) == [first + 6]


@pytest.mark.parametrize("backend", ["av", "decord"])
def test_a_span_between_frames_goes_by_what_is_on_screen(reel, backend):
    if backend == "decord":
        pytest.importorskip("decord")
    file = part(reel, 2.05, 3.05)
    assert probe(file) == pytest.approx((64, 48, 1, 10))
    assert painted_indices(read_clip(file, 3, 4, 0.25, backend=backend)) == [23, 25, 28]
    with pytest.raises(Unfit, match=r"reel.mp4 \[2.05 s to 3.05 s\]: it lasts 1 s"):
        read_clip(file, 5, 4)


@pytest.mark.parametrize("times", [UNEVEN, [40 * index for index in range(80)]])
@pytest.mark.parametrize("options", [X264_B_FRAMES, {"g": "12", "bf": "0"}])
@pytest.mark.parametrize("scan_bytes", [0, 1 << 22])
def test_frame_numbers_go_by_the_frames_own_times(tmp_path, monkeypatch, times, options, scan_bytes):
    monkeypatch.setattr(timeline, "_SCAN_BYTES", scan_bytes)
    file = part(write_clip(tmp_path / "a.mp4", 80, times=times, options=options), 31, 40, unit="frames")
    assert probe(file).duration == pytest.approx((times[40] - times[31]) / 1000)
    clip = read_clip(file, probe(file).windows(1, 100), 100)
    assert painted_indices(clip) == np.repeat(range(31, 40), np.diff(times[31:41]) // 10).tolist()


def test_an_end_just_past_the_files_is_the_files(reel):
    assert probe(part(reel, 7, 8.6)).duration == probe(part(reel, 70, 81, unit="frames")).duration == 1


@pytest.mark.parametrize(
    ("excerpt", "message"),
    [
        (Excerpt(8, 9), "bad span: it starts at 8 s, and the file lasts 8 s"),
        (Excerpt(2, 30), "bad span: it ends at 30 s, and the file lasts 8 s"),
        (Excerpt(3, 2), "bad span: it starts at 3 s and ends at 2 s"),
        (Excerpt(80, unit="frames"), "bad span: it starts at frame 80, and the file has 80 frames"),
        (Excerpt(box=Box(8, 0, 60, 48)), r"bad crop: it is 60x48 at \(8, 0\), and the picture is 64x48"),
    ],
)
def test_an_excerpt_that_the_file_lacks_is_refused(reel, excerpt, message):
    with pytest.raises(Unreadable, match=message):
        probe(part(reel, *excerpt))


@pytest.mark.parametrize("box", [BOX, Box(15, 7, 63, 49)])
@pytest.mark.parametrize("size", [None, (20, 16), (128, 96)])
@pytest.mark.parametrize("suffix", ["mp4", "png"])
def test_no_bar_bleeds_into_a_box(tmp_path, suffix, size, box):
    path = tmp_path / f"a.{suffix}"
    if suffix == "png":
        Image.fromarray(barred(box)).save(path)
    else:
        write_clip(path, [barred(box)] * 2, pix_fmt="yuv444p", options={"qp": "0"})
    assert probe(part(path, box=box))[:2] == box[2:]
    clip = read_clip(part(path, box=box), 1, 8, size=size)
    assert clip.shape[2:0:-1] == (size or box[2:])
    assert np.abs(clip.astype(int) - (40, 160, 60)).max() <= 3


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_box_is_in_the_pixels_that_a_player_shows(tmp_path, degrees):
    def configure(stream):
        stream.set_display_rotation(degrees)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.codec_context.colorspace = 1

    path = write_clip(tmp_path / "a.mp4", [paint(1365)], configure=configure)
    expected = read_clip(path, 1, 8)[0, 8:40, 4:36]
    clip = read_clip(part(path, box=Box(4, 8, 32, 32)), 1, 8)
    assert np.abs(clip[0].astype(int) - expected).mean() < 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photos_box_follows_its_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(paint(1365, 256, 192)).save(path := tmp_path / "a.jpg", exif=exif)
    expected, file = read_clip(path, 1, 8)[0, 8:136, 24:152], part(path, box=Box(24, 8, 128, 128))
    assert np.array_equal(read_clip(file, 1, 8)[0], expected)
    small = np.asarray(Image.fromarray(expected).resize((16, 16), Image.Resampling.BILINEAR))
    assert np.abs(read_clip(file, 1, 8, size=(16, 16))[0].astype(int) - small).mean() < 3


def test_verifying_a_span_leaves_the_rest_alone(reel, monkeypatch):
    probe(file := part(reel, 4, 5))
    seen, packets = [], stream.Stream.packets
    monkeypatch.setattr(stream.Stream, "packets", lambda self: (seen.append(1) or p for p in packets(self)))
    verify(file)
    assert 10 <= len(seen) <= 20


def test_spans_have_their_own_keys_and_share_one_look_at_the_file(tmp_path, monkeypatch):
    path, surveys = write_clip(tmp_path / "a.mkv"), []
    monkeypatch.setattr(read, "survey", lambda *given: surveys.append(1) or timeline.survey(*given))
    files = [part(path, 1, 2), part(path, 1, 2, unit="frames"), part(path, 1, 3), part(path, 1, 2, BOX)]
    for file in files[:3]:
        probe(file)
    fetched, whole = [], MediaFile(str(path))
    digests = {files[0].digest(), *(file.digest(lambda: fetched.append(1)) for file in files[1:])}
    assert (surveys, fetched) == ([1], [])
    assert len(digests | {whole.digest()}) == len({file.signature() for file in [*files, whole]}) == 5
    assert (part(path).signature(), part(path).digest()) == (whole.signature(), whole.digest())


def test_the_decoder_reads_a_span_of_a_tars_member(reel, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(reel, "reel.mp4")
    with tarfile.open(fileobj=io.BytesIO((tmp_path / "a.tar").read_bytes())) as tar:
        member = tar.getmember("reel.mp4")
    file = part(tmp_path / "a.tar", 3, 4)._replace(offset=member.offset_data, size=member.size)
    with Decoder() as decoder:
        assert painted_indices(decoder.read(file, 2, 2)) == [30, 35]
        assert decoder.digest(file) == part(reel, 3, 4).digest()


def test_an_excerpt_is_carried_to_a_mask_in_proportion():
    excerpt, sample = Excerpt(10, 20, BOX, "frames"), MediaInfo(112, 64, 8, 10)
    half = Box(8, 4, 32, 24)
    assert excerpt.carried(sample, MediaInfo(56, 32, 8, 10)) == (10, 20, half, "frames")
    assert excerpt.carried(sample, MediaInfo(56, 32, 8, 5)) == (1, 2, half, "seconds")
    assert excerpt.carried(sample, MediaInfo(56, 32, 0, 0)) == Excerpt(box=half)
