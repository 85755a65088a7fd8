"""Pictures come out as a player shows them: upright, in proportion and in the right colours."""

import csv
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps
from support.clips import decode_in_order, paint, painted_indices, write_clip

from cineloom.utils.errors import Unfit
from cineloom.utils.media.read import probe, read_clip, rendition, verify
from cineloom.utils.media.types import VIDEO_SUFFIXES, Crop, MediaFile

# The red and blue weights of luma, by FFmpeg's number for the matrix. Untagged (2) is taken as BT.601.
WEIGHTS = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)} | dict.fromkeys((2, 3, 5, 6), (0.299, 0.114))


def distance(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(float) - b).mean()


def reference_rgb(frame):
    """A planar YUV frame as RGB, by the equations of BT.601, BT.709 and BT.2020."""
    bits = frame.format.components[0].bits
    planes = []
    for plane in frame.planes:
        values = np.frombuffer(plane, np.uint8 if bits == 8 else "<u2").reshape(plane.height, -1)
        values = values[:, : plane.width].astype(float)
        values = values.repeat(-(-frame.height // plane.height), 0).repeat(-(-frame.width // plane.width), 1)
        planes.append(values[: frame.height, : frame.width])
    unit, top = 2 ** (bits - 8), 2**bits - 1
    black, luma, chroma = (0, top, top) if frame.color_range == 2 else (16 * unit, 219 * unit, 224 * unit)
    y, u, v = (planes[0] - black) / luma, (planes[1] - 128 * unit) / chroma, (planes[2] - 128 * unit) / chroma
    kr, kb = WEIGHTS[frame.colorspace]
    r, b = y + 2 * (1 - kr) * v, y + 2 * (1 - kb) * u
    return (np.stack([r, (y - kr * r - kb * b) / (1 - kr - kb), b], -1).clip(0, 1) * 255).round()


@pytest.mark.parametrize("matrix", [1, 2, 3, 6, 9])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv444p10le"])
def test_matrix_and_range_are_honoured(tmp_path, matrix, full_range, pix_fmt):
    frame = av.VideoFrame(64, 48, pix_fmt)
    frame.colorspace, frame.color_range = matrix, 1 + full_range
    for plane, level in zip(frame.planes, (70, 90, 190), strict=True):
        np.frombuffer(plane, "<u2" if "10" in pix_fmt else np.uint8)[:] = level * (
            4 if "10" in pix_fmt else 1
        )

    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full_range

    colour = reference_rgb(frame)[0, 0]
    path = write_clip(tmp_path / "a.mp4", [frame], pix_fmt=pix_fmt, options={"qp": "0"}, configure=tag)
    assert np.abs(read_clip(path, 1, 8) - colour).max() <= 3
    assert np.abs(read_clip(path, 1, 8, size=(30, 20)) - colour).max() <= 1


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("backend", ["av", "decord"])
def test_a_turned_or_mirrored_video_reads_upright(tmp_path, degrees, mirrored, backend):
    upright = paint(0b010011)
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90).copy()
    path = write_clip(
        tmp_path / "a.mp4", [stored], configure=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    assert probe(MediaFile(str(path)))[:2] == (64, 48)
    assert painted_indices(read_clip(path, 1, 8, backend=backend)) == [0b010011]
    assert painted_indices(read_clip(path, 1, 8, size=(32, 24), backend=backend)) == [0b010011]


@pytest.mark.parametrize("name", ["a.mp4", "no_pasp.mp4", "a.mkv", "a.ts"])
def test_wide_pixels_widen_the_picture(tmp_path, name):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = write_clip(tmp_path / name, 2, configure=widen)
    if name == "no_pasp.mp4":  # Only the bitstream tells.
        wide, square = (96 << 16).to_bytes(4) + b"\0\x30", (64 << 16).to_bytes(4) + b"\0\x30"
        path.write_bytes(path.read_bytes().replace(b"pasp", b"free").replace(wide, square))
    clip = read_clip(path, 2, 8)
    assert (clip.shape, painted_indices(clip)) == ((2, 48, 96, 3), [0, 1])


def test_a_size_change_in_mid_stream_is_scaled_to_the_first_size(tmp_path):
    small, large = (write_clip(tmp_path / f"{n}.ts", 8, size=(64 * n, 48 * n)) for n in (1, 2))
    small.write_bytes(small.read_bytes() + large.read_bytes())
    clip = read_clip(small, 4, 8, 0.75)
    assert (clip.shape, painted_indices(clip)) == ((4, 48, 64, 3), [6, 7, 0, 1])


@pytest.fixture(params=["a.png", "a.mkv"])
def lossless(request, tmp_path):
    """Stores one RGB picture exactly, as an image or as a video."""

    def store(pixels):
        path = tmp_path / request.param
        if path.suffix == ".mkv":
            return write_clip(path, [pixels], codec="ffv1", pix_fmt="bgr0")
        Image.fromarray(pixels).save(path)
        return path

    return store


def test_a_crop_sits_where_it_is_told(lossless):
    picture = paint(1234)
    path = lossless(picture)
    for size, crop, expected in [
        ((48, 48), Crop(), picture[:, 8:56]),
        ((48, 48), Crop(x=0), picture[:, :48]),
        ((48, 48), Crop(x=1, flip=True), picture[:, :15:-1]),
        ((64, 16), Crop(y=1), picture[32:]),
    ]:
        assert np.array_equal(read_clip(path, 1, 8, size=size, crop=crop)[0], expected)
    assert painted_indices(read_clip(path, 1, 8, size=(24, 72), crop=Crop("stretch"))) == [1234]


def test_shrinking_is_antialiased(lossless):
    noise = np.random.default_rng(0).integers(0, 2, (240, 320, 1), np.uint8).repeat(3, -1) * 255
    small = read_clip(lossless(noise), 1, 8, size=(32, 24))
    assert abs(small.mean() - 127.5) < 3
    assert small.std() < 15


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a{suffix}"
    Image.fromarray(paint(0b010011)).save(path, exif=exif)
    with path.open("rb") as source, Image.open(source) as image:
        expected = ImageOps.exif_transpose(image)
    assert probe(MediaFile(str(path)))[:2] == expected.size == ((64, 48) if orientation < 5 else (48, 64))
    assert np.array_equal(read_clip(path, 1, 8)[0], np.asarray(expected))


@pytest.mark.parametrize(
    ("name", "mode", "stored", "shown"),
    [
        ("grey.jpg", "L", 90, (90, 90, 90)),
        ("bits.png", "1", 1, (255, 255, 255)),
        ("deep.png", "I;16", 90 * 257, (90, 90, 90)),
        ("float.tif", "F", 0.4, (102, 102, 102)),
        ("palette.png", "P", (200, 40, 10), (200, 40, 10)),
        ("print.jpg", "CMYK", (255, 0, 55, 0), (0, 255, 200)),
        ("clear.png", "RGBA", (9, 9, 9, 0), (255, 255, 255)),
        ("half.png", "LA", (0, 128), (127, 127, 127)),
        ("clear.gif", "RGBA", (9, 9, 9, 0), (255, 255, 255)),
    ],
)
def test_every_kind_of_image_becomes_rgb(tmp_path, name, mode, stored, shown):
    Image.new(mode, (20, 10), stored).save(tmp_path / name)
    clip = read_clip(tmp_path / name, 1, 8, size=(8, 8))
    assert (clip.shape, clip.dtype) == ((1, 8, 8, 3), np.uint8)
    assert np.abs(clip - np.array(shown)).max() <= 1


def test_a_large_jpeg_shrinks_to_the_same_picture_as_a_full_decode(tmp_path):
    Image.fromarray(paint(1234, 1283, 963)).save(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(image.resize((64, 48), Image.Resampling.BILINEAR))
    assert distance(read_clip(tmp_path / "a.jpg", 1, 8, size=(64, 48))[0], expected) < 2


def test_an_image_is_one_frame_whatever_its_name(tmp_path):
    path = tmp_path / "a.mp4"
    Image.fromarray(paint(7)).save(path, "JPEG", exif=b"Exif\0\0MM\0*broken")
    assert probe(MediaFile(str(path))) == (64, 48, 0.0, 0.0)
    assert painted_indices(read_clip(path, 1, 8)) == [7]
    with pytest.raises(Unfit, match="too short"):
        read_clip(path, 2, 8)


def test_public_files_read_upright_and_in_the_reference_colours(outside_data):
    folder = outside_data / "video" / "formats"
    rows = list(csv.DictReader((folder / "PROPERTIES.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == 46
    for row in rows:
        path = folder / row["file"]
        info = verify(MediaFile(str(path)))
        assert round(info.duration * info.fps) == int(row["decoded_frames"]), path.name
        if path.suffix == ".gif":
            with Image.open(path) as image:
                rgba = np.asarray(image.convert("RGBA"))
            expected = np.where(rgba[..., 3:] > 0, rgba[..., :3], 255)
        else:
            with av.open(str(path)) as container:
                expected = reference_rgb(next(container.decode(video=0)))
        expected = np.rot90(expected, int(row["rotation"]) // 90).astype(np.uint8)
        if row["sar"] not in ("1", "unset"):
            width = round(expected.shape[1] * Fraction(row["sar"]))
            expected = np.asarray(Image.fromarray(expected).resize((width, len(expected))))
        ours = read_clip(path, 1, 8)[0]
        assert ours.shape == expected.shape == (info.height, info.width, 3), path.name
        # At sharp edges, ways to interpolate the colour planes differ; elsewhere they must agree.
        picture = Image.fromarray(expected)
        low, high = (
            np.asarray(picture.filter(rank(5))) for rank in (ImageFilter.MinFilter, ImageFilter.MaxFilter)
        )
        smooth = (high - low).max(-1) < 24
        # The four HDR files are tone-mapped, which the reference does not do.
        assert (distance(ours[smooth], expected[smooth]) < 2) != bool(rendition(MediaFile(str(path)))), (
            path.name
        )


def test_public_files_are_sound_and_seek_to_the_frames_of_an_in_order_decode(outside_data):
    paths = [path for path in sorted((outside_data / "video").glob("*/*")) if path.suffix in VIDEO_SUFFIXES]
    assert len(paths) == 128
    for path in paths:
        info = verify(MediaFile(str(path)))
        if info.width * info.height > 426 * 240 or path.parent.name == "actions":
            continue
        whole = decode_in_order(path)
        as_stored = whole[0].shape[:2] == (info.height, info.width) and not rendition(MediaFile(str(path)))
        if as_stored and path.suffix != ".gif":
            picks = range(len(whole) // 2, len(whole), 3)[:4]
            clip = read_clip(path, len(picks), info.fps / 3, (picks[0] + 0.5) / info.fps)
            assert np.array_equal(clip, [whole[index] for index in picks]), path.name
