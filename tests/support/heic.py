"""Writes a HEIC photo in tiles, as phones do. The library that reads them cannot write."""

import io
import struct

import av
import numpy as np

TILE = 64
SRGB = b"nclx" + struct.pack(">3HB", 1, 13, 6, 128)


def box(name, *parts):
    body = b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), name) + body


def encode_tile(pixels):
    """The HEVC configuration box and the data of one picture."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as out:
        parameters = "log-level=none:pools=none:frame-threads=1:qp=4:range=full:info=0:bframes=0"
        stream = out.add_stream("libx265", 1, {"x265-params": parameters})
        stream.width = stream.height = TILE
        stream.pix_fmt = "yuvj420p"
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
        frame.pts = 0
        out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    with av.open(io.BytesIO(buffer.getvalue())) as source:
        return box(b"hvcC", source.streams.video[0].codec_context.extradata), bytes(next(source.demux()))


def write_heic(path, pixels, turns=0, colours=SRGB):
    """`pixels` has sides that are multiples of 64, and is shown `turns` quarter turns anticlockwise."""
    height, width = pixels.shape[:2]
    corners = [(y, x) for y in range(0, height, TILE) for x in range(0, width, TILE)]
    configurations, tiles = zip(
        *(encode_tile(pixels[y : y + TILE, x : x + TILE]) for y, x in corners), strict=True
    )
    items = [struct.pack(">4B2H", 0, 0, height // TILE - 1, width // TILE - 1, width, height), *tiles]
    numbers = range(1, len(items) + 1)
    properties = [
        configurations[0],
        box(b"ispe", struct.pack(">3I", 0, TILE, TILE)),
        box(b"ispe", struct.pack(">3I", 0, width, height)),
        box(b"colr", colours),
        box(b"irot", bytes([turns])),
    ]
    uses = [struct.pack(">H4B", n, 3, *((3, 4, 0x85) if n == 1 else (0x81, 2, 4))) for n in numbers]
    kinds = [
        box(b"infe", struct.pack(">I2H4sx", 2 << 24 | (n > 1), n, 0, b"hvc1" if n > 1 else b"grid"))
        for n in numbers
    ]

    def header(start):
        offsets = np.cumsum([start, *map(len, items)])
        places = [struct.pack(">3H2I", n, 0, 1, offsets[n - 1], len(items[n - 1])) for n in numbers]
        return box(b"ftyp", b"heic\0\0\0\0mif1heic") + box(
            b"meta",
            bytes(4),
            box(b"hdlr", bytes(8), b"pict", bytes(13)),
            box(b"pitm", struct.pack(">IH", 0, 1)),
            box(b"iloc", struct.pack(">I2BH", 0, 0x44, 0, len(items)), *places),
            box(b"iinf", struct.pack(">IH", 0, len(items)), *kinds),
            box(
                b"iref",
                bytes(4),
                box(b"dimg", struct.pack(f">{len(items) + 1}H", 1, len(tiles), *numbers[1:])),
            ),
            box(b"iprp", box(b"ipco", *properties), box(b"ipma", struct.pack(">2I", 0, len(items)), *uses)),
        )

    path.write_bytes(header(len(header(0)) + 8) + box(b"mdat", *items))
    return path
