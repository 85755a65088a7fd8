"""Parquet tables."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from .columns import choose_columns
from .rows import BATCH_ROWS, Options, Reading, Rows, counted_from
from .span_columns import SPAN_ROLES


def parquet(path: Location, options: Options) -> Reading:
    with _open(path) as file:
        schema = file.schema_arrow
    columns, notes = choose_columns(schema.names, options, str(path)), []
    if (mask := columns.roles.get("mask")) and not _is_text(kind := schema.field(mask).type):
        del columns.roles["mask"]
        notes.append(f"The column '{mask}' is not read, since it holds {kind} and not the paths of masks.")

    def read(rows: Rows) -> None:
        rows.notes += notes
        with _open(path) as file:
            wanted, first = sorted(set(columns.roles.values())), 1
            for batch in file.iter_batches(BATCH_ROWS, columns=wanted, use_threads=False):
                values = {role: _as_text(batch[key], role, key, path) for role, key in columns.roles.items()}
                columns.add(rows, values, counted_from(first, f"{path}, row"))
                first += len(batch)

    return Reading(columns.layout, read)


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.null())


def _as_text(values: pa.Array, role: str, name: str, path: Location) -> pa.Array:
    if role in SPAN_ROLES and pa.types.is_duration(values.type):
        return pc.divide(values.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6).cast(pa.string())
    if role in SPAN_ROLES and pa.types.is_nested(values.type):
        return pa.array(map(repr, values.to_pylist()), pa.string())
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
def _open(path: Location) -> Iterator[pq.ParquetFile]:
    try:
        # With a buffer, a column is read page by page, however large its row group.
        with path.open("rb") as raw, pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error
