"""The cells of a listing's mask column, which only some of its rows may have."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.storage.paths import Location
from .files import MEDIA_SUFFIXES, LooseFiles, MaskFiles, has_store_urls, suffix_pattern
from .listing import text_lengths


class MaskColumn:
    """`counts` become notes of the listing."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._batches: list[pa.Array | int] = []  # the cells, or else the number of rows

    def extend(self, rows: int, cells: pa.Array | None) -> None:
        self._batches.append(rows if cells is None else cells.cast(pa.large_string()))

    def finish(
        self, groups: NDArray[np.int32] | None, samples: LooseFiles, folder: Location | None
    ) -> MaskFiles | None:
        """None without such a column, or with one about something else. Rows of one group are merged."""
        if all(isinstance(batch, int) for batch in self._batches):
            return None
        blank = pa.scalar("", pa.large_string())
        cells = pa.concat_arrays([pa.repeat(blank, b) if isinstance(b, int) else b for b in self._batches])
        filled = np.flatnonzero(text_lengths(cells))
        if not pc.any(pc.match_substring_regex(cells, suffix_pattern(MEDIA_SUFFIXES) + "$")).as_py():
            self._counts["Cells not read, since the mask column names no media"] = len(filled)
            return None
        if groups is not None:
            _, chosen = np.unique(groups, return_index=True)
            owners, places = np.unique(groups[filled], return_index=True)
            chosen[owners] = filled[places]
            others = pc.sum(pc.not_equal(cells.take(filled), cells.take(chosen[groups[filled]]))).as_py()
            self._counts["Masks not used, since an earlier row gives the file another"] = others
            cells = cells.take(chosen)
        # Not in `images/` or `videos/`, where a mask's name would find the sample.
        first, further = (str(folder), samples.root) if folder else (samples.root, f"{samples.root}/masks")
        loose = LooseFiles(samples.storage, first, False, further=[further], names_urls=has_store_urls(cells))
        return MaskFiles(cells, loose)
