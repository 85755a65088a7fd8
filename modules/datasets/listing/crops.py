"""Whether a listing's crops are `[x, y, width, height]` or Open-Sora-Plan's `[x0, x1, y0, y1]`."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .extras import Extras

CropFormat = Literal["xywh", "xxyy"]
BOX_FIELDS = ("x", "y", "width", "height")
_SPELLED: dict[CropFormat, str] = {"xywh": "[x, y, width, height]", "xxyy": "[x0, x1, y0, y1]"}


@dataclass
class Crops:
    """One form holds for the whole listing, so it is chosen when all rows are in."""

    given: CropFormat | None
    usual: CropFormat | None = None
    """The form that goes with the listing's other columns."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def settle(self, extras: Extras, sizes: NDArray[np.int32] | None) -> dict[str, pa.Array]:
        """The fields of `BOX_FIELDS` in our form, and `fault` if that leaves a row without a picture."""
        if "x" not in extras:
            return {}
        has_crop = np.asarray(extras["x"].is_valid())
        a, b, c, d = (np.asarray(extras[key].fill_null(0)) for key in BOX_FIELDS)
        boxes: dict[CropFormat, NDArray[np.int32]] = {
            "xywh": np.stack([a, b, c, d], axis=1),
            "xxyy": np.stack([a, c, b - a, d - c], axis=1),
        }
        form = self.given or self._choose(boxes, sizes, boxes["xywh"][has_crop.argmax()].tolist())
        self.notes.append(f"Rows with a crop, read as {_SPELLED[form]}: {has_crop.sum():,}.")
        is_sound = _has_area(boxes[form])
        found = {
            key: pa.array(own, mask=~is_sound) for key, own in zip(BOX_FIELDS, boxes[form].T, strict=True)
        }
        if len(empty := np.flatnonzero(has_crop & ~is_sound)):
            faults = np.full(len(has_crop), None, object)
            faults[empty] = [
                f"bad crop: {listed} is empty as {_SPELLED[form]}. Correct it, or choose with 'crops'"
                for listed in boxes["xywh"][empty].tolist()
            ]
            own = pa.array(faults, pa.large_string())
            found["fault"] = pc.coalesce(extras["fault"], own) if "fault" in extras else own
        return found

    def _choose(
        self, boxes: dict[CropFormat, NDArray[np.int32]], sizes: NDArray[np.int32] | None, example: list[int]
    ) -> CropFormat:
        """The form in which more crops have an area, or else in which more lie within the listed size."""
        scores = {}
        for form, own in boxes.items():
            inside = False if sizes is None else (own[:, :2] + own[:, 2:] <= sizes).all(axis=1)
            scores[form] = (
                int(_has_area(own).sum()),
                0 if self.usual else int((_has_area(own) & inside).sum()),
            )
        if scores["xywh"] != scores["xxyy"]:
            return max(scores, key=scores.__getitem__)
        if self.usual is None and scores["xywh"][0]:
            self.warnings.append(
                f"A crop such as {example} could be {_SPELLED['xywh']}, as which it is read, or "
                f"{_SPELLED['xxyy']}. Choose with 'crops: xywh' or 'crops: xxyy'"
            )
        return self.usual or "xywh"


def _has_area(boxes: NDArray[np.int32]) -> NDArray[np.bool_]:
    return np.asarray(boxes[:, 2:].min(axis=1) > 0)
