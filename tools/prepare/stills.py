"""The pictures by which a span is reviewed. They come from its trace, so nothing is decoded for them."""

import cv2
import numpy as np

from .traces import Trace

_PLACES = (0.0, 0.5, 1.0)
_NEAR_FRAMES = 64


def pick_stills(trace: Trace, start: float, end: float) -> list[bytes]:
    """JPEGs of the span's beginning, middle and end. A span between two stills gets a thumbnail."""
    first, last = np.searchsorted(trace.times, [start - 1e-5, end - 1e-5]).tolist()
    if first >= last:
        return []
    chosen = {}
    for place in _PLACES:
        frame = first + round(place * (last - 1 - first))
        low = max(first, frame - _NEAR_FRAMES)
        stills = trace.scores("still", low, min(last, frame + _NEAR_FRAMES))
        if present := [at for at, still in enumerate(stills, low) if still is not None]:
            nearest = min(present, key=lambda at: abs(at - frame))
            chosen[nearest] = stills[nearest - low]
    return list(chosen.values()) or [cv2.imencode(".jpg", trace.picture((first + last) // 2))[1].tobytes()]
