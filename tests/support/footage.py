"""Raw footage for `prepare`: scenes that differ by their seed, and what an editor does with them."""

import json

import av
import cv2
import numpy as np

FPS, WIDTH, HEIGHT = 25, 128, 72


def scene(seed, frames=40, pace=1.0):
    """A pan over a landscape of its own, which a disc crosses."""
    rng = np.random.default_rng(seed)
    ground = cv2.resize(rng.integers(40, 220, (9, 32, 3), np.uint8), (4 * WIDTH, 2 * HEIGHT), None, 0, 0, 2)
    colour, pictures = rng.integers(0, 255, 3).tolist(), []
    for at in np.arange(frames) * pace:
        move = np.float32([[1, 0, -WIDTH * (1 - np.cos(at / 120 + 0.5))], [0, 1, -20]])
        picture = cv2.warpAffine(ground, move, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
        place = round(64 + 40 * np.sin(at / 17 + seed)), round(36 + 15 * np.cos(at / 11 + seed))
        pictures.append(cv2.circle(picture, place, 8, colour, -1))
    return pictures


def flat(level, frames):
    return [np.full((HEIGHT, WIDTH, 3), level, np.uint8)] * frames


def blend(old, new):
    shares = np.linspace(0, 1, len(old) + 2)[1:-1]
    return [cv2.addWeighted(a, 1 - share, b, share, 0) for a, b, share in zip(old, new, shares, strict=True)]


def boxed(frames, x, y):
    """With bars of this width at the sides, and of this height above and below."""
    size = WIDTH - 2 * x, HEIGHT - 2 * y
    return [cv2.copyMakeBorder(cv2.resize(frame, size), y, y, x, x, cv2.BORDER_CONSTANT) for frame in frames]


def write(path, frames, fps=FPS, codec="libx264", times=None, **options):
    """`times` gives each frame's place on the grid of `fps`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as out:
        stream = out.add_stream(codec, fps, {"crf": "20", "preset": "veryfast", "g": "20", **options})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.bit_rate = "yuv420p", 0 if codec == "libx264" else 10**6
        for number, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = number
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
    return path


def rows(folder, name="metadata"):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().split("\n") if line]


def rewrite(folder, listed):
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))


def spans(folder, fps=FPS):
    """Each span's first frame, its end, and why it was dropped."""
    listed = sorted(rows(folder) + rows(folder, "dropped"), key=lambda row: (row["path"], row["start"]))
    return [(round(row["start"] * fps), round(row["end"] * fps), row.get("reason")) for row in listed]
