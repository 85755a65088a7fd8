"""Keeps the folder of exported clips, and the caption file of each, in step with the listing."""

import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path

from ...utils.files import write_text
from ...utils.media.types import MediaFile
from .json_lines import read_rows, write_rows
from .listings import Entry

log = logging.getLogger(__name__)


def update_clips(folder: Path, record: Path, kept: Sequence[Entry]) -> list[tuple[MediaFile, Path]]:
    """Write the captions and delete the clips of dropped shots. Returns the clips that are still to encode.

    `record` has the captions that were written, so that one that the user has changed since is left alone.
    """
    folder.mkdir(exist_ok=True)
    written = {row["name"]: row["captions"] for row in read_rows(record)}
    wanted = {_name(entry): entry for entry in kept}
    captions = {name: [_text(entry.row["caption"])] for name, entry in wanted.items()}
    # Until the files are written, each may hold its old caption or its new one.
    _save(record, written | {name: [*written.get(name, ()), *new] for name, new in captions.items()})
    edited = 0
    for name in written.keys() | wanted.keys():
        sidecar = folder / f"{name}.txt"
        present = sidecar.read_text("utf-8", "replace") if sidecar.exists() else None
        if name not in wanted:
            (folder / f"{name}.mp4").unlink(missing_ok=True)
        if present is not None and present not in [*written.get(name, ()), *captions.get(name, ())]:
            edited += 1
        elif name not in wanted:
            sidecar.unlink(missing_ok=True)
        elif present != captions[name][0]:
            write_text(sidecar, captions[name][0])
    _save(record, captions)
    if edited:
        log.warning(
            "%s caption files in %s were edited there, and are left as they are", f"{edited:,}", folder
        )
    for unfinished in folder.glob(".????????????.*.mp4"):
        unfinished.unlink(missing_ok=True)
    jobs = ((entry.file, folder / f"{name}.mp4") for name, entry in wanted.items())
    return [(file, path) for file, path in jobs if not path.exists()]


def _name(entry: Entry) -> str:
    mark = hashlib.sha256(json.dumps([entry.key, entry.row.get("crop")]).encode()).hexdigest()[:8]
    stem = Path(entry.row["path"]).stem.encode()[:160].decode(errors="ignore")
    return f"{stem}_{round(entry.row['start'] * 1000):08d}_{mark}"


def _text(caption: object) -> str:
    """A row may have a list of captions, of which a caption file holds the first."""
    first = caption[0] if isinstance(caption, list) and caption else caption
    return f"{first or ''}\n"


def _save(record: Path, captions: dict[str, list[str]]) -> None:
    write_rows(record, ({"name": name, "captions": texts} for name, texts in captions.items()))
