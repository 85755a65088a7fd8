"""Folders of media files, each with its caption in a file of the same stem."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

from ....utils.errors import UserError
from ....utils.files import no_space_cause
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, Storage, expect_walk, list_folder, read_each, relative
from ....utils.text import read_text
from .columns import caption_column
from .files import is_media, media_file, printable, split_suffix
from .json_stream import as_captions, parse_json
from .rows import Entry, Options, Rows

log = logging.getLogger(__name__)

SIDECAR_SUFFIXES = (".txt", ".caption", ".json")


class Folder(NamedTuple):
    path: Location
    prefix: str
    """Its path from the top of the walk: empty, or ending in a slash."""
    files: list[str]
    folders: list[str]


class Sidecars:
    """Finds `a.txt` or `a.mp4.txt` for `a.mp4` among the files of one folder."""

    def __init__(self, files: Iterable[str], options: Options | None = None) -> None:
        # Only JSON has a column to choose.
        self._suffixes = (".json",) if options and options.caption_column else SIDECAR_SUFFIXES
        names = [name for name in files if split_suffix(name)[1] in self._suffixes]
        self._exact = set(names)
        self._folded = {fold_name(name): name for name in names}

    def of(self, media: str) -> list[str]:
        """The sidecars of a media file, the preferred one first."""
        if not self._exact:
            return []
        names = [stem + suffix for suffix in self._suffixes for stem in (media, split_suffix(media)[0])]
        found = (name if name in self._exact else self._folded.get(fold_name(name)) for name in names)
        return [name for name in found if name]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def order(name: str) -> tuple[str, str]:
    """A sort key that does not depend on how a file system composes accents."""
    return unicodedata.normalize("NFC", name), name


def scan(path: Location, prefix: str = "") -> Folder:
    """What one folder holds, sorted and without hidden entries."""
    try:
        found = list_folder(path)
    except OSError as error:
        raise UserError(f"The folder {path} cannot be read: {error.strerror}.") from error
    files, folders = (sorted(filterfalse(is_hidden, names), key=order) for names in found)
    return Folder(path, prefix, files, folders)


def walk(top: Folder, rows: Rows) -> Iterator[Folder]:
    """`top` and each folder below it, once however many links lead there, but for the folder of masks."""
    expect_walk(top.path)
    real_top = top.path.resolve()
    seen, pending = {real_top, (rows.options.masks or real_top).resolve()}, [top]
    while pending:
        folder = pending.pop()
        yield folder
        below = []
        for name in folder.folders:
            path = folder.path / name
            real = path.resolve()
            # A link within the tree adds nothing, and a link to above it would add the neighbours.
            if real in seen or real in real_top.parents:
                continue
            inside = path.is_symlink() and real_top in real.parents
            if inside and not any(map(is_hidden, relative(real, real_top).split("/"))):
                continue
            seen.add(real)
            child = scan(path, f"{folder.prefix}{name}/")
            if "config.yaml" in child.files and {"metrics.jsonl", "log.txt"} & set(child.files):
                rows.notes.append(f"Skipped the run folder {printable(child.prefix)}")
            else:
                below.append(child)
        pending += reversed(below)


def files_below(folder: Location, storage: Storage) -> Iterator[tuple[str, MediaFile]]:
    """Every media file of a walk, after its name from `folder`."""
    for inner in walk(scan(folder), Rows(Options(storage=storage), folder)):
        for name in filter(is_media, inner.files):
            yield printable(inner.prefix + name), media_file(storage, str(inner.path / name))


def read_sidecars(folders: list[Folder], rows: Rows, only: str | None = None) -> None:
    """Add the media files of these folders, or `only` the one of that name."""
    rows.loose.search = False
    samples = (sample for folder in folders for sample in _samples(folder, rows.options, only))
    rows.add_found(_entries(read_each(folders[0].path, partial(_captioned, rows.options), samples), rows))


def captions_in(name: str, text: str, options: Options) -> list[str] | None:
    """The captions in a sidecar's text. None for JSON that is about something else."""
    if split_suffix(name)[1] != ".json":
        return [text]
    record = parse_json(text, name)
    if not isinstance(record, dict):
        return None
    key = caption_column(list(record), options, name)
    return None if key is None else as_captions(record[key], name)


class _Sample(NamedTuple):
    folder: Folder
    media: str
    sidecar: Location | None


def _samples(folder: Folder, options: Options, only: str | None) -> Iterator[_Sample]:
    sidecars = Sidecars(folder.files, options)
    for media in filter(is_media, folder.files) if only is None else [only]:
        found = sidecars.of(media)
        yield _Sample(folder, media, folder.path / found[0] if found else None)


def _captioned(options: Options, sample: _Sample) -> tuple[_Sample, list[str] | None]:
    path = sample.sidecar
    return sample, None if path is None else captions_in(str(path), read_text(path), options)


def _entries(samples: Iterable[tuple[_Sample, list[str] | None]], rows: Rows) -> Iterator[Entry]:
    for (folder, media, sidecar), captions in samples:
        if captions is None and rows.options.caption_column:
            raise UserError(
                f"'caption_column' is set, but {folder.path / media} has no .json file to read it from."
            )
        if captions is None and not rows.options.names_as_captions:
            captions = [""]
            rows.count("Files without a caption file")
        elif captions is None:
            captions = [unicodedata.normalize("NFC", printable(split_suffix(media)[0])).replace("_", " ")]
            rows.count("Files without a caption file, captioned with their names")
        elif captions and "\n" in captions[0].strip():
            rows.count("Caption files of several lines, each read as one caption")
        name = printable(folder.prefix + media)
        if name != folder.prefix + media:
            rows.loose.exact[name] = str((folder.path / media).absolute())
        yield str(sidecar or media), name, captions


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class SidecarWriter:
    """Writes captions. It never replaces a sidecar, nor hides one behind a name that is preferred."""

    def __init__(self) -> None:
        self.written = self.kept = 0
        self._folders: dict[Path, tuple[Sidecars, Counter[str]]] = {}

    def write(self, media: Path, caption: str) -> None:
        if media.parent not in self._folders:
            files = scan(media.parent).files
            stems = Counter(split_suffix(name)[0].casefold() for name in files if is_media(name))
            self._folders[media.parent] = Sidecars(files), stems
        sidecars, stems = self._folders[media.parent]
        if any(_is_caption_file(media.parent / name) for name in sidecars.of(media.name)):
            self.kept += 1
        elif not caption.strip():
            log.warning("%s: the caption is empty, so no sidecar is written", media)
        else:  # `a.jpg` and `a.mp4` cannot share `a.txt`
            name = media.name if stems[media.stem.casefold()] > 1 or is_media(media.stem) else media.stem
            self._create(media.with_name(f"{name}.txt"), caption.strip() + "\n")

    def _create(self, path: Path, text: str) -> None:
        try:
            file = path.open("x", encoding="utf-8")
        except FileExistsError:
            self.kept += 1
            return
        except OSError as error:
            if no_space_cause(error):
                raise
            raise UserError(f"--write-sidecars: cannot write {path}: {error.strerror}") from error
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()  # an empty sidecar would be kept for ever
            raise
        self.written += 1


def _is_caption_file(path: Path) -> bool:
    """JSON beside a file may be about something else."""
    return path.suffix.lower() != ".json" or captions_in(str(path), read_text(path), Options()) is not None
