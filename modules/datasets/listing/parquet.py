"""Parquet tables."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ....utils.errors import UserError
from .columns import choose_columns
from .rows import BATCH_ROWS, Options, Reading, Rows, counted_from


def parquet(path: Path, options: Options) -> Reading:
    with _open(path) as file:
        columns = choose_columns(file.schema_arrow.names, options, str(path))

    def read(rows: Rows) -> None:
        with _open(path) as file:
            wanted, first = sorted(set(columns.roles.values())), 1
            for batch in file.iter_batches(BATCH_ROWS, columns=wanted, use_threads=False):
                values = {role: _as_text(batch[key], role, key, path) for role, key in columns.roles.items()}
                columns.add(rows, values, counted_from(first, f"{path}, row"))
                first += len(batch)

    return Reading(columns.layout, read)


def _as_text(values: pa.Array, role: str, name: str, path: Path) -> pa.Array:
    several = role == "caption" and pa.types.is_nested(values.type)
    try:
        texts = values.cast(pa.list_(pa.string()) if several else pa.string())
        texts.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
        raise UserError(
            f"{path}: column '{name}' holds {values.type}, not UTF-8 text. "
            "A listing names files; media stored inside the table cannot be read."
        ) from None
    return texts


@contextmanager
def _open(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # With a buffer, a column is read page by page, however large its row group.
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error
