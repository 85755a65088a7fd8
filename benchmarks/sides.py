"""In which half of the picture a shape lies. As a plugin, this gives the reward `on_side`."""

import numpy as np
from shapes import centres
from torch import Tensor

from cineloom import REWARD

SIDES = {"left": (0, -1), "right": (0, 1), "top": (1, -1), "bottom": (1, 1)}  # an axis, and a sign along it


def is_on(side: str, clip: np.ndarray) -> bool:
    (axis, sign), track = SIDES[side], centres(clip)
    return track is not None and bool(sign * (track[:, axis].mean() - (clip.shape[2 - axis] - 1) / 2) > 0)


@REWARD.register_function()
def on_side(clips: Tensor, side: str) -> list[bool]:
    frames = ((clips + 1) * 127.5).permute(0, 2, 3, 4, 1).cpu().numpy()
    return [is_on(side, clip) for clip in frames]
