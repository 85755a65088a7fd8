"""Caption files that lie beside their media: finding, reading and writing them."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from striprtf.striprtf import rtf_to_text

from ....utils.errors import Unreadable, UserError, first_sentence
from ....utils.files import no_space_cause
from ....utils.storage.paths import Location
from ....utils.text import decode_text
from .columns import caption_column
from .files import is_media, printable, split_suffix
from .json_stream import as_captions, parse_json
from .rows import MAX_CAPTION_LENGTH, Options, Rows
from .walk import scan

log = logging.getLogger(__name__)

TEXT_SUFFIXES = (".txt", ".caption")
SIDECAR_SUFFIXES = (*TEXT_SUFFIXES, ".json")
MAX_SIDECAR_BYTES = 1 << 26
_USUAL_BYTES = 1 << 14
# WebDataset's way to say what a member holds.
_LONG_SUFFIXES = (
    *(f".{word}.txt" for word in ("caption", "captions", "text", "prompt")),
    *(f".{word}.json" for word in ("caption", "captions", "metadata", "meta")),
)

Content = tuple[Location, bytes | UserError]
"""A sidecar with its bytes, or with the reason why they cannot be had."""


class Sidecars:
    """Finds `a.txt` or `a.mp4.txt` for `a.mp4` among the files of one folder or shard."""

    def __init__(self, files: Iterable[str], options: Options | None = None) -> None:
        # Only JSON has a column to choose.
        kinds = (".json",) if options and options.caption_column else SIDECAR_SUFFIXES
        names = [name for name in files if split_suffix(name)[1] in kinds]
        self._exact = set(names)
        self._folded = {fold_name(name): name for name in names}
        self._suffixes = [
            suffix
            for suffix in SIDECAR_SUFFIXES + _LONG_SUFFIXES
            if any(name.endswith(suffix) for name in self._folded)
        ]

    def of(self, media: str, stem: str | None = None) -> list[str]:
        """The sidecars of a media file, the preferred one first. `stem` replaces the file's own."""
        stems = media, split_suffix(media)[0] if stem is None else stem
        names = [stem + suffix for suffix in self._suffixes for stem in stems]
        found = (name if name in self._exact else self._folded.get(fold_name(name)) for name in names)
        return list(dict.fromkeys(filter(None, found)))


class Caption(NamedTuple):
    """What a sample's sidecars say."""

    captions: list[str] | None
    """None if none of them is a caption file."""
    place: str = ""
    fault: Unreadable | None = None
    unused: Sequence[Location] = ()
    """The later sidecars that are not empty either."""
    differences: Sequence[str] = ()
    unread: Sequence[str] = ()
    """The other keys of its JSON."""


def content(path: Location) -> Content:
    """Read a sidecar. A store that fails is no fault of one file, so its errors pass."""
    try:
        with path.open("rb") as file:
            data = file.read(_USUAL_BYTES)  # asking for the limit would allocate it
            data += file.read(MAX_SIDECAR_BYTES) if len(data) == _USUAL_BYTES else b""
        return path, data if len(data) <= MAX_SIDECAR_BYTES else too_large(path)
    except OSError as error:
        if not isinstance(path, Path):
            raise
        return path, UserError(f"{path} cannot be read: {error.strerror}.")


def contents(paths: Iterable[Location], read: Callable[[Location], Content]) -> list[Content]:
    """A sample's sidecars. JSON beside a full text file usually holds metadata, and is not fetched."""
    found: list[Content] = []
    has_text = False
    for path in paths:
        is_json = path.suffix.lower() == ".json"
        if not (is_json and has_text):
            found.append(read(path))
            has_text |= not is_json and _is_filled(found[-1][1])
    return found


def too_large(path: Location) -> UserError:
    return UserError(f"{path} is too large for a caption file.")


def read_caption(sidecars: Sequence[Content], options: Options) -> Caption:
    """The captions of the first sidecar that has any, or the fault of a bad one before it."""
    found = Caption(None)
    for index, (path, data) in enumerate(sidecars):
        try:
            own = _caption_in(path, data, options)
        except UserError as error:
            fault = Unreadable("bad caption file", str(error))
            return Caption([], str(path), fault, differences=["a bad caption file is one unusable row"])
        if own.captions and any(map(str.strip, own.captions)):
            differences = list(own.differences)
            differences += ["an empty caption file yields to a full one"] * (found.captions is not None)
            if path.name.lower().endswith(_LONG_SUFFIXES):
                differences.append("files such as a.caption.txt hold the caption of a")
            later = sidecars[index + 1 :]
            unused = [other for other, text in later if _is_filled(text)]
            return own._replace(unused=unused, differences=differences)
        if own.captions is not None:
            found = Caption([], str(path))
    return found


class CaptionTally:
    """Tells `rows` what is notable about each caption."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._any_read = rows, False
        self._fault: Unreadable | None = None

    def add(self, caption: Caption) -> None:
        self._fault = self._fault or caption.fault
        self._any_read |= caption.fault is None and caption.captions is not None
        self._rows.unread |= dict.fromkeys(caption.unread)
        for how in caption.differences:
            self._rows.differs(how)
        for path in caption.unused:
            self._rows.warn("Caption files not used, since their sample has another", printable(str(path)))

    def finish(self) -> None:
        """Where no sidecar can be read, the mistake is the source's, such as a misspelt `caption_column`."""
        if self._fault and not self._any_read:
            raise UserError(self._fault.detail)


def is_caption_file(path: Location) -> bool:
    """JSON beside a file may be about something else."""
    return path.suffix.lower() != ".json" or read_caption([content(path)], Options()).captions is not None


def fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_filled(data: bytes | UserError) -> bool:
    """Whether it holds more than a byte-order mark and white space."""
    return isinstance(data, UserError) or bool(data.strip(b" \t\r\n\0\xef\xbb\xbf\xff\xfe"))


def _caption_in(path: Location, data: bytes | UserError, options: Options) -> Caption:
    if isinstance(data, UserError):
        raise data
    text, name = decode_text(data, path), str(path)
    if path.suffix.lower() == ".json":
        record = parse_json(text, name)
        if not isinstance(record, dict) or (key := caption_column(list(record), options, name)) is None:
            return Caption(None)
        found = Caption(as_captions(record[key], name), name, unread=[k for k in record if k != key])
    elif text.lstrip().startswith("{\\rtf"):
        found = Caption([_rich_text(text, path)], name, differences=["caption files in RTF give their text"])
    else:
        found = Caption([text], name)
    length = max((len(caption.strip()) for caption in found.captions or ()), default=0)
    if length > MAX_CAPTION_LENGTH:
        raise UserError(
            f"{path}: the caption is {length:,} characters long, over the limit of {MAX_CAPTION_LENGTH:,}. "
            "Shorten it."
        )
    return found


def _rich_text(text: str, path: Location) -> str:
    try:
        plain: str = rtf_to_text(text)  # type: ignore[no-untyped-call]
        # RTF writes an emoji as its two UTF-16 halves.
        return plain.encode("utf-16", "surrogatepass").decode("utf-16")
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise UserError(f"{path} is damaged RTF ({first_sentence(error)}). Save it as plain text.") from error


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
        stem = media.name if media.is_dir() else media.stem  # a folder of frames has no suffix
        if any(is_caption_file(media.parent / name) for name in sidecars.of(media.name, stem)):
            self.kept += 1
        elif not caption.strip():
            log.warning("%s: the caption is empty, so no sidecar is written", media)
        else:  # `a.jpg` and `a.mp4` cannot share `a.txt`
            name = media.name if stems[stem.casefold()] > 1 or is_media(stem) else stem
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
