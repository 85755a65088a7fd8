"""Looks at many files at once, and keeps what `cineloom check` found for training to use."""

import hashlib
import logging
import os
import queue
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from ....utils.errors import Unreadable
from ....utils.files import replacing
from ....utils.media.decoder import Decoder
from ....utils.media.types import MediaInfo
from ....utils.storage.paths import Location, cache_home
from ....utils.storage.waiting import give_up_after, separate_deadline

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Finding = MediaInfo | Unreadable

FORMAT_VERSION = 2
# These may not happen again, so keeping them could change which samples a run sees.
TRANSIENT = ("timed out", "decoder crashed", "cannot open")
_SCHEMA = pa.schema(
    {
        "key": pa.uint64(),
        "width": pa.int32(),
        "height": pa.int32(),
        "duration": pa.float64(),
        "fps": pa.float64(),
    }
    | {"kind": pa.large_string(), "detail": pa.large_string()}
)


def in_parallel(
    look: Callable[[Decoder, Item], Result], items: Iterable[Item], workers: int, timeout: float
) -> Generator[Result]:
    """`look(decoder, item)` for each item, in order, with `workers` decoder processes."""
    decoders: queue.SimpleQueue[Decoder] = queue.SimpleQueue()
    for _ in range(workers):
        decoders.put(Decoder(timeout=timeout))

    def run(item: Item) -> Result:
        decoder = decoders.get()
        try:
            return look(decoder, item)
        finally:
            decoders.put(decoder)

    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(run, item))
            if len(pending) > 64 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        with separate_deadline():  # after a Ctrl-C or an error, no thread is to wait for a server
            give_up_after(0)
            pool.shutdown(cancel_futures=True)
        while not decoders.empty():
            decoders.get().close()


def findings_folder() -> Path:
    return cache_home() / "findings" / f"v{FORMAT_VERSION}"


def _table_path(listing: Location) -> Path:
    name = hashlib.sha256(os.fsencode(str(listing.resolve()))).hexdigest()[:32]
    return findings_folder() / f"{name}.arrow"


def _key(signature: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(signature), digest_size=8).digest())


class FindingsWriter:
    """Collects the probes of one listing's files."""

    def __init__(self, listing: Location) -> None:
        self._path = _table_path(listing)
        self._batches: list[pa.RecordBatch] = []
        self._rows: list[Mapping[str, object]] = []

    def add(self, signature: str, finding: Finding) -> None:
        if isinstance(finding, MediaInfo):
            self._rows.append({"key": _key(signature), **finding._asdict()})
        elif finding.kind not in TRANSIENT:
            detail = finding.detail.encode(errors="replace").decode()
            self._rows.append({"key": _key(signature), "kind": finding.kind, "detail": detail})
        if len(self._rows) >= 65536:
            self._flush()

    def save(self) -> None:
        self._flush()
        table = pa.Table.from_batches(self._batches, _SCHEMA).sort_by("key").combine_chunks()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._path) as temporary, pa.ipc.new_file(str(temporary), _SCHEMA) as writer:
            writer.write_table(table)

    def _flush(self) -> None:
        self._batches.append(pa.RecordBatch.from_pylist(self._rows, _SCHEMA))
        self._rows = []


class Findings:
    """What `check` found in these listings' files. A file that has changed since has another signature."""

    def __init__(self, listings: Iterable[Location]) -> None:
        self._tables = []
        for path in filter(os.path.isfile, map(_table_path, dict.fromkeys(listings))):
            try:
                table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            except (OSError, pa.ArrowInvalid) as error:
                log.warning("The findings in %s are not used, since they cannot be read: %s", path, error)
            else:
                self._tables.append((table["key"].to_numpy(), table))

    def get(self, signature: str) -> Finding | None:
        for keys, table in self._tables:
            key = np.uint64(_key(signature))
            if (index := int(np.searchsorted(keys, key))) < len(keys) and keys[index] == key:
                (row,) = table.slice(index, 1).to_pylist()
                if row["kind"] is not None:
                    return Unreadable(row["kind"], row["detail"])
                return MediaInfo(*(row[field] for field in MediaInfo._fields))
        return None
