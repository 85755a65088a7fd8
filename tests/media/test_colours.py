"""HDR, wide primaries, ICC profiles and HEIC photos come out as an ordinary screen shows them."""

import struct
from itertools import product

import av
import numpy as np
import pytest
from PIL import Image, ImageCms
from support.clips import cut_off, write_clip
from support.heic import write_heic

from cineloom.utils.errors import Unreadable
from cineloom.utils.media.read import digest, probe, read_clip
from cineloom.utils.media.types import Box, Excerpt, MediaFile

CHART = np.array([(200, 40, 40), (40, 160, 60), (40, 60, 200), (200, 160, 130), (128,) * 3, (20,) * 3])
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
P3_COLORANTS = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
D50 = 0.9642, 1.0, 0.8249


def pq(light):
    power = (light @ TO_2020.T * 203 / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    scene = (light @ TO_2020.T * 0.203) ** (1 / 1.2)
    upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)


def write_bars(path, signal, transfer, primaries):
    """A bar of 16 pixels for each colour, in 10-bit BT.2020 YUV."""

    def tag(stream):
        codec = stream.codec_context
        codec.color_trc, codec.color_primaries, codec.colorspace = transfer, primaries, 9

    luma = signal @ [0.2627, 0.678, 0.0593]
    yuv = (
        64 + 876 * luma,
        512 + 896 * (signal[:, 2] - luma) / 1.8814,
        512 + 896 * (signal[:, 0] - luma) / 1.4746,
    )
    frame = av.VideoFrame(16 * len(signal), 16, "yuv420p10le")
    for plane, values in zip(frame.planes, yuv, strict=True):
        row = np.zeros(plane.line_size // 2, "<u2")
        row[: plane.width] = values.round().repeat(plane.width // len(signal))
        plane.update(np.tile(row, plane.height).tobytes())
    return write_clip(path, [frame], pix_fmt="yuv420p10le", options={"qp": "1"}, configure=tag)


def bars(path, count, **options):
    row = read_clip(path, 1, 8, **options)[0, 2].astype(int)
    return row[len(row) // count // 2 :: len(row) // count]


def is_keyed_anew(path):
    return digest(MediaFile(str(path))) != MediaFile(str(path)).digest()


@pytest.mark.parametrize("size", [None, (48, 8)])
@pytest.mark.parametrize(
    ("encode", "transfer", "primaries"),
    [
        (hlg, 18, 9),
        (pq, 16, 9),
        (lambda light: (light @ TO_2020.T) ** (1 / 2.4), 1, 9),
        (lambda light: (light @ TO_P3.T) ** (1 / 2.4), 1, 12),
    ],
)
def test_hdr_and_wide_video_has_the_colours_of_its_sdr_master(tmp_path, encode, transfer, primaries, size):
    path = write_bars(tmp_path / "a.mp4", encode((CHART / 255) ** 2.4), transfer, primaries)
    assert np.abs(bars(path, len(CHART), size=size) - CHART).max() <= 4
    boxed = MediaFile(str(path), excerpt=Excerpt(box=Box(16, 0, 16, 16)))
    assert np.abs(bars(boxed, 1, size=size) - CHART[1]).max() <= 4
    assert is_keyed_anew(path)


@pytest.mark.parametrize(("encode", "transfer"), [(hlg, 18), (pq, 16)])
def test_highlights_keep_their_order_and_their_hue(tmp_path, encode, transfer):
    light = np.array([(1, 1, 1), (2, 2, 2), (4.9, 4.9, 4.9), (3, 1.5, 0.5)])
    *whites, orange = bars(write_bars(tmp_path / "a.mp4", encode(light), transfer, 9), 4)
    assert 230 < whites[0][1] < whites[1][1] < whites[2][1]
    assert (orange / orange[0]) ** 2.4 == pytest.approx(light[3] / 3, abs=0.02)


def test_ordinary_video_keeps_its_key(tmp_path):
    assert not is_keyed_anew(write_bars(tmp_path / "a.mp4", CHART / 255, 1, 1))


def fixed(*numbers):
    return struct.pack(f">{len(numbers)}i", *(round(number * 65536) for number in numbers))


def icc(space, tags, kind=b"mntr", connection=b"XYZ "):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + fixed(*D50)} | tags
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    size = 128 + len(table) + len(body)
    header = struct.pack(">I4xI4s4s4s12x4s28x", size, 0x02100000, kind, space, connection, b"acsp")
    return (header + fixed(*D50)).ljust(128, b"\0") + table + body


def display_p3():
    curve = b"para" + struct.pack(">IH2x", 0, 3) + fixed(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
    tags = {
        c + b"XYZ": b"XYZ \0\0\0\0" + fixed(*v) for c, v in zip((b"r", b"g", b"b"), P3_COLORANTS, strict=True)
    }
    return icc(b"RGB ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), curve))


def grey_inks():
    """A CMYK profile in which black prints black, and cyan a grey of lightness 50."""
    corners = [(0 if k else 128 if c else 255, 128, 128) for c, _, _, k in product((0, 1), repeat=4)]
    head = b"mft1" + struct.pack(">I3Bx", 0, 4, 3, 2) + fixed(*np.eye(3).ravel())
    table = head + bytes(range(256)) * 4 + np.array(corners, np.uint8).tobytes() + bytes(range(256)) * 3
    return icc(b"CMYK", {b"A2B0": table, b"A2B1": table}, b"prtr", b"Lab ")


@pytest.mark.parametrize(
    ("name", "mode", "stored", "profile", "shown"),
    [
        *(
            (f"a.{suffix}", "RGB", (81, 157, 74), display_p3(), (40, 160, 60))
            for suffix in ("jpg", "png", "webp", "avif", "tif")
        ),
        ("a.png", "RGBA", (81, 157, 74, 0), display_p3(), (255, 255, 255)),
        ("a.png", "L", 55, icc(b"GRAY", {b"kTRC": b"curv" + bytes(8)}), (128, 128, 128)),
        ("a.jpg", "CMYK", (255, 0, 0, 0), grey_inks(), (119, 119, 119)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_profile_is_applied(tmp_path, name, mode, stored, profile, shown):
    Image.new(mode, (32, 32), stored).save(tmp_path / name, icc_profile=profile, quality=100)
    assert np.abs(bars(tmp_path / name, 1, size=(8, 8)) - shown).max() <= 6  # the codecs lose a level
    assert is_keyed_anew(tmp_path / name)


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        display_p3()[:150],
        b"x",
        grey_inks(),
    ],
    ids=["srgb", "cut off", "garbage", "of another mode"],
)
def test_an_srgb_or_useless_profile_changes_neither_pixels_nor_key(tmp_path, profile):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png", icc_profile=profile)
    assert np.array_equal(read_clip(tmp_path / "a.png", 1, 8)[0], pixels)
    assert not is_keyed_anew(tmp_path / "a.png")


@pytest.mark.parametrize("turns", [0, 1, 2])
def test_a_tiled_heic_is_one_upright_image(tmp_path, turns):
    cells = CHART.reshape(2, 3, 3).astype(np.uint8)
    path = write_heic(tmp_path / "a.HEIC", cells.repeat(64, 0).repeat(64, 1), turns=turns)
    expected, file = np.rot90(cells, turns), MediaFile(str(path))
    assert probe(file) == (64 * expected.shape[1], 64 * expected.shape[0], 0, 0)
    assert np.abs(read_clip(path, 1, 8)[0, 32::64, 32::64].astype(int) - expected).max() <= 3
    assert file.is_image
    assert is_keyed_anew(path)
    with pytest.raises(Unreadable, match="cut off"):
        probe(MediaFile(str(cut_off(path, 0.9))))


@pytest.mark.parametrize(
    "colours", [b"prof" + display_p3(), b"nclx" + struct.pack(">3HB", 12, 13, 6, 128)], ids=len
)
def test_a_heic_in_display_p3_is_converted(tmp_path, colours):
    path = write_heic(tmp_path / "a.heif", np.full((64, 64, 3), (81, 157, 74), np.uint8), colours=colours)
    assert np.abs(bars(path, 1) - (40, 160, 60)).max() <= 5
