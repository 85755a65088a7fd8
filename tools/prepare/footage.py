"""The videos of the raw folders."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...modules.datasets.listing.files import printable, split_suffix
from ...modules.datasets.listing.rows import Options
from ...modules.datasets.listing.sidecars import Sidecars, content, read_caption
from ...modules.datasets.listing.walk import Folder, scan, walk
from ...utils.errors import Unreadable, UserError
from ...utils.media.types import VIDEO_SUFFIXES, MediaFile
from ...utils.progress import note_progress

log = logging.getLogger(__name__)

_SUFFIXES = VIDEO_SUFFIXES - {".apng"}  # FFmpeg does not get animated images
_SAMPLE_BYTES = 1 << 16
_UNLISTABLE = re.compile(r"[\\\n\ud800-\udfff]")


class Video(NamedTuple):
    path: Path
    identity: str
    """From its size and some of its bytes, so that captions and edits follow it when it is moved."""
    version: str
    """Its identity and its modification time. Traces are kept under this."""
    sidecar: str | None = None
    """The caption that lies beside it."""
    fault: str | None = None

    @property
    def file(self) -> MediaFile:
        return MediaFile(str(self.path))


def find_videos(raw: Sequence[Path]) -> list[Video]:
    """In a fixed order. Whatever else the folders hold is counted in the log."""
    videos: dict[Path, Video] = {}
    others: dict[str, list[Path]] = {}
    for folder, names, is_whole in _folders(raw):
        place, sidecars, used = Path(str(folder.path)), Sidecars(folder.files), set(names)
        for name in names:
            used.update(found := sidecars.of(name))
            videos.setdefault((place / name).resolve(), _video(place / name, [place / n for n in found]))
        for name in folder.files if is_whole else ():
            if name not in used:
                others.setdefault(split_suffix(name)[1], []).append(place / name)
    counts = Counter({suffix: len(paths) for suffix, paths in others.items()})
    skipped = ", ".join(f"{count:,} {suffix or 'without a suffix'}" for suffix, count in counts.most_common())
    if not videos:
        raise UserError(f"RAW: no videos in {', '.join(map(str, raw))}" + f", only {skipped}" * bool(skipped))
    if skipped:
        example = others[counts.most_common(1)[0][0]][0]
        log.warning("%s", printable(f"Files skipped, as they are not videos: {skipped}, such as {example}"))
    return list(videos.values())


def _folders(raw: Sequence[Path]) -> Iterator[tuple[Folder, list[str], bool]]:
    """Each folder with the names of its videos, and whether all of it was asked for."""
    for given in raw:
        path = Path(os.path.abspath(given))  # noqa: PTH100 (links stay as the user wrote them)
        if path.is_dir():
            skipped: list[Folder] = []
            for folder in walk(scan(path), skipped):
                yield folder, [name for name in folder.files if split_suffix(name)[1] in _SUFFIXES], True
            for folder in skipped:
                log.warning("Skipped %s, which Cineloom wrote", printable(str(folder.path)))
        elif not path.exists():
            raise UserError(f"RAW: {given} does not exist")
        elif split_suffix(path.name)[1] not in _SUFFIXES:
            raise UserError(f"RAW: {given} is neither a folder nor a video")
        else:
            yield scan(path.parent), [path.name], False


def _video(path: Path, sidecars: list[Path]) -> Video:
    note_progress()
    if _UNLISTABLE.search(str(path)):
        fault = (
            "a listing cannot hold its path, which has a backslash, a line break or bytes that are not UTF-8"
        )
        return Video(path, "", "", fault=fault)
    try:
        identity = _identity(MediaFile(str(path)))
        version = f"{identity}-{path.stat().st_mtime_ns}"
    except (Unreadable, OSError) as error:
        return Video(path, "", "", fault=str(error))
    caption = read_caption([content(sidecar) for sidecar in sidecars], Options())
    if caption.fault is not None:
        log.warning("%s", caption.fault)
    return Video(path, identity, version, caption.captions[0].strip() if caption.captions else None)


def _identity(file: MediaFile) -> str:
    size = file.length()
    digest = hashlib.sha256(str(size).encode())
    with file.open() as source:
        for place in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
            source.seek(place)
            digest.update(source.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:24]
