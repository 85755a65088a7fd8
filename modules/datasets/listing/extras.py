"""What only some rows have, such as a span or a repeat count. A listing without it holds nothing for it."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Extras = Mapping[str, pa.Array]
"""An array for each field, with a null for each row that lacks it."""


class ExtraColumns:
    """Collects the fields of consecutive batches of rows."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, Extras]] = []

    def extend(self, rows: int, extras: Extras) -> None:
        self._batches.append((rows, {key: a for key, a in extras.items() if a.null_count < len(a)}))

    def finish(self) -> dict[str, pa.Array]:
        """The fields that any row has."""
        batches, self._batches = self._batches, []
        types = {key: values.type for _, extras in batches for key, values in extras.items()}
        return {
            key: pa.concat_arrays([extras.get(key, pa.nulls(rows, kind)) for rows, extras in batches])
            for key, kind in sorted(types.items())
        }


def told_apart(groups: NDArray[np.int32] | None, extras: Extras) -> NDArray[np.int32] | None:
    """Split groups of rows wherever a field differs. Groups are numbered as they first appear.

    None stands for a group for each row.
    """
    if groups is None:
        return None
    for values in extras.values():
        codes = np.asarray(values.dictionary_encode(null_encoding="encode").indices)
        groups = np.asarray(pa.array(groups.astype(np.int64) << 32 | codes).dictionary_encode().indices)
    return None if groups.max() + 1 == len(groups) else groups
