"""Finds hard cuts: PySceneDetect proposes them, and those that motion explains are turned down."""

import math
from collections.abc import Iterator

import numpy as np
from scenedetect import AdaptiveDetector, FrameTimecode

from .flow import Unexplained
from .steady import Mask, Steady

# In dark or grey pictures the hue is noise, so only saturation and brightness count.
_WEIGHTS = AdaptiveDetector.Components(delta_hue=0, delta_sat=1, delta_lum=2)
_AROUND_SECONDS = 0.25  # long enough to reach past the repeated frames of footage at 4 fps
_KEYFRAME_JOLT = 6.7  # At a low bit rate, each keyframe changes all of a quiet picture by a few levels.
_SURE_CHANGE = 30  # levels that no motion leaves unexplained, as between the shots of a fast montage


def find_cuts(steady: Steady, threshold: float) -> Mask:
    """Which frames begin a new shot."""
    cuts, change = np.zeros(len(steady), bool), Unexplained(steady)
    steps = steady.measure(lambda luma: np.abs(np.diff(luma, axis=0)).mean(axis=(1, 2)), reach=1)
    steps, reach = np.roll(steps, 1), steady.frames(_AROUND_SECONDS, least=3)
    for frame in _proposals(steady, threshold):
        first = max(1, min(frame - reach, len(steady) - 2 * reach - 1))
        around = [at for at in range(first, min(len(steady), first + 2 * reach + 1)) if at != frame]
        busiest = sorted(around, key=lambda at: -steps[at])[:3]
        # The second busiest stands for the shot's own motion, since the busiest may be another cut.
        leap = steps[frame] / max(steps[busiest[1]], 0.5) if len(busiest) > 1 else math.inf
        if leap < 0.4 * threshold and steps[frame] < _SURE_CHANGE:
            continue
        usual = sorted([0.0, 0.0, *(change.between(at - 1, at) for at in busiest)])[-2]
        before = int(steady.shown[frame - 1])
        if (gap := frame - before) > 1:  # the shot has moved on behind a flash
            usual = max(usual, change.between(before - gap, before), change.between(frame, frame + gap))
        ratio = change.between(before, frame) / min(max(usual, 0.6), _SURE_CHANGE / 3)
        # Between two takes from one camera little changes, so there both measures must agree.
        is_sudden = ratio >= threshold or (gap == 1 and ratio >= 0.67 * threshold and leap >= 0.6 * threshold)
        if is_sudden and change.at_most(before, frame) >= _KEYFRAME_JOLT * threshold:
            cuts[[before + 1, frame]] = True
    return cuts


def _proposals(steady: Steady, threshold: float) -> Iterator[int]:
    detector = AdaptiveDetector(0.6 * threshold, min_scene_len=0, min_content_val=1, weights=_WEIGHTS)
    lead = 2 * detector.window_width  # It judges no frame near either end, so the ends are held for a while.
    for number in range(len(steady) + 2 * lead):
        steady.progress()
        picture = steady.picture(min(max(0, number - lead), len(steady) - 1))
        for cut in detector.process_frame(FrameTimecode(number, 25.0), picture):
            yield cut.frame_num - lead
