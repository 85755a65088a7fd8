"""Small test videos whose frames carry their own index, painted as black and white squares."""

from fractions import Fraction

import av
import numpy as np

BITS = 12
X264_B_FRAMES = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}


def paint(index, width=64, height=48):
    """An RGB frame: the bits of `index` on a 4x3 grid in the top three quarters, and a moving ramp below."""
    y, x = np.mgrid[:height, :width]
    cell = y * 4 // height * 4 + x * 4 // width
    ramp = np.stack([(x * 4 + index * 5) % 256, y * 255 // height, np.full_like(x, 90)], axis=-1)
    return np.where((cell < BITS)[..., None], (index >> cell & 1)[..., None] * 255, ramp).astype(np.uint8)


def painted_indices(clip):
    """The index painted on each frame of `clip` [frames, height, width, 3], which may be scaled."""
    height, width = clip.shape[1:3]
    centres = [((2 * (bit // 4) + 1) * height // 8, (2 * (bit % 4) + 1) * width // 8) for bit in range(BITS)]
    return [sum(int(frame[y, x, 1] > 127) << bit for bit, (y, x) in enumerate(centres)) for frame in clip]


def write_clip(
    path,
    frames=24,
    fps=8,
    *,
    size=(64, 48),
    times=None,
    codec="libx264",
    options=None,
    pix_fmt="yuv420p",
    container=None,
    container_options=None,
    audio_seconds=0,
    configure=None,
):
    """Write a video and return `path`.

    `frames` is a count of painted frames, RGB arrays or PyAV frames. `times` gives their times in
    milliseconds, for a variable rate or a late start. `configure(stream)` runs before encoding.
    """
    if isinstance(frames, int):
        frames = [paint(index, *size) for index in range(frames)]
    frames = [av.VideoFrame.from_ndarray(f, "rgb24") if isinstance(f, np.ndarray) else f for f in frames]
    time_base = 1 / Fraction(fps) if times is None else Fraction(1, 1000)
    with av.open(str(path), "w", container, container_options=container_options or {}) as out:
        stream = out.add_stream(codec, Fraction(fps), dict(options or {}))
        stream.height, stream.width = frames[0].height, frames[0].width
        stream.pix_fmt, stream.thread_count = pix_fmt, 1
        stream.time_base = stream.codec_context.time_base = time_base
        if configure is not None:
            configure(stream)
        audio = out.add_stream("mp2", 32000, layout="mono") if audio_seconds else None
        for index, frame in enumerate(frames):
            frame.pts, frame.time_base = index if times is None else times[index], time_base
            out.mux(stream.encode(frame))
        out.mux(stream.encode(None))
        if audio is not None:
            mux_silence(out, audio, audio_seconds)
    return path


def mux_silence(out, stream, seconds):
    silence = av.AudioFrame.from_ndarray(np.zeros((1, int(32000 * seconds)), np.int16), "s16", "mono")
    silence.sample_rate, silence.pts = 32000, 0
    out.mux(stream.encode(silence))
    out.mux(stream.encode(None))


def decode_in_order(path):
    """Every frame of the first video stream as RGB, by the plainest use of PyAV."""
    with av.open(str(path), metadata_errors="ignore") as container:
        container.streams.video[0].thread_count = 1
        return [frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)]


def cut_off(path, share=0.6):
    """Keep only the first `share` of a file's bytes, as an interrupted download does."""
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * share)])
    return path
