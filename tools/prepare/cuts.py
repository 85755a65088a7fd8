"""Finds hard cuts: PySceneDetect proposes them, and those that motion explains are turned down."""

from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np
from scenedetect import AdaptiveDetector, FrameTimecode

from .steady import Mask, Steady
from .traces import THUMBNAIL

# In dark or grey pictures the hue is noise, so only saturation and brightness count.
_WEIGHTS = AdaptiveDetector.Components(delta_hue=0, delta_sat=1, delta_lum=2)
_AROUND_SECONDS = 0.25  # long enough to reach past the repeated frames of footage at 4 fps
_SURE_CHANGE = 30  # levels that no motion leaves unexplained, as between the shots of a fast montage


def find_cuts(steady: Steady, threshold: float) -> Mask:
    """Which frames begin a new shot."""
    cuts, change = np.zeros(len(steady), bool), _Change(steady)
    steps = steady.measure(lambda luma: np.abs(np.diff(luma, axis=0)).mean(axis=(1, 2)), reach=1)
    steps, reach = np.roll(steps, 1), steady.frames(_AROUND_SECONDS, least=3)
    for frame in _proposals(steady, threshold):
        around = [
            at for at in range(max(1, frame - reach), min(len(steady), frame + reach + 1)) if at != frame
        ]
        busiest = sorted(around, key=lambda at: -steps[at])[:3]
        # The second busiest stands for the shot's own motion, since the busiest may be another cut.
        if len(busiest) > 1 and steps[frame] < min(threshold / 2 * steps[busiest[1]], _SURE_CHANGE):
            continue
        usual = sorted([0.0, 0.0, *(change.between(at - 1, at) for at in busiest)])[-2]
        before = int(steady.shown[frame - 1])
        if (gap := frame - before) > 1:  # the shot has moved on behind a flash
            usual = max(usual, change.between(before - gap, before), change.between(frame, frame + gap))
        if change.between(before, frame) >= threshold * min(max(usual, 0.8), _SURE_CHANGE / 3):
            cuts[[before + 1, frame]] = True
    return cuts


def _proposals(steady: Steady, threshold: float) -> Iterator[int]:
    detector = AdaptiveDetector(0.6 * threshold, min_scene_len=0, min_content_val=threshold, weights=_WEIGHTS)
    lead = 2 * detector.window_width  # It judges no frame near either end, so the ends are held for a while.
    for number in range(len(steady) + 2 * lead):
        steady.progress()
        picture = steady.picture(min(max(0, number - lead), len(steady) - 1))
        for cut in detector.process_frame(FrameTimecode(number, 25.0), picture):
            yield cut.frame_num - lead


class _Change:
    def __init__(self, steady: Steady) -> None:
        self._steady = steady
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._flow.setFinestScale(0)
        self._flow.setPatchStride(3)
        self._grid = np.indices((THUMBNAIL, THUMBNAIL), np.float32)[::-1].transpose(1, 2, 0)
        self.between = lru_cache(64)(self._between)

    def _between(self, first: int, second: int) -> float:
        """The mean difference of two frames that remains once the first is moved onto the second."""
        old, new = (self._steady.picture(min(max(0, at), len(self._steady) - 1)) for at in (first, second))
        greys = (cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY) for picture in (new, old))
        flow = self._flow.calc(*greys, None)  # type: ignore[call-overload]
        moved = cv2.remap(old, self._grid + flow, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]
        return float(cv2.absdiff(moved, new).mean())
