"""Reading text files as editors and spreadsheets save them.

Split the results on "\\n" alone. `str.splitlines` also splits on U+2028 and others, which captions hold.
"""

from __future__ import annotations

import codecs
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, BinaryIO

import chardet

from .errors import UserError

if TYPE_CHECKING:  # reading a config needs no fsspec
    from .storage.paths import Location

CHUNK_BYTES = 1 << 20
MAX_LINE_LENGTH = 1 << 26
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
#: Each with what a text must hold for it. A lone "ê" or "à" would pass for Polish or for a Russian word.
CODE_PAGES = {
    **dict.fromkeys(("cp1252", "gb18030", "cp932", "cp949"), b""),
    "cp1250": rb"[\x80-\xff][\0-\x7f]*[\x80-\xff]",
    **dict.fromkeys(("cp1251", "koi8-r", "cp866"), rb"[\x80-\xff]{3}"),
}

_PLAIN = bytes(range(32, 127)) + b"\t\n\r"
_PLAIN_STRETCH = re.compile(rb"(?<=[\n\r -~]{8})(?:[\n\r -~]{8})+(?=[\n\r -~]{8})")
_FILES_SHOWN = 3
_EXCERPT = re.compile(r".{0,30}[^\0-\x7f].{0,50}")


class Encodings:
    """The files that were not UTF-8: for each encoding, their paths with a line of each."""

    def __init__(self) -> None:
        self.files: dict[str, dict[str, str]] = defaultdict(dict)

    def add(self, encoding: str, path: Location, text: str) -> None:
        excerpt = _EXCERPT.search(text)
        self.files[encoding][str(path)] = excerpt[0] if excerpt else text.strip().partition("\n")[0][:80]

    def notes(self) -> list[str]:
        """A line for each encoding, from which a reader can tell whether it was the right one."""
        return [
            f"Text files read as {encoding}, not UTF-8: {len(files):,}, such as "
            + "; ".join(f"{path}: {line!r}" for path, line in list(files.items())[:_FILES_SHOWN])
            for encoding, files in self.files.items()
        ]


_recording: ContextVar[Encodings | None] = ContextVar("encodings", default=None)


@contextmanager
def recorded_encodings() -> Iterator[Encodings]:
    """Records the files that this thread reads within the block, but for those of an inner such block."""
    token = _recording.set(encodings := Encodings())
    try:
        yield encodings
    finally:
        _recording.reset(token)


def read_text(path: Location) -> str:
    """The text of a file, without byte-order marks and with "\\n" line ends."""
    return "".join(text_chunks(path))


def decode_text(data: bytes, path: Location) -> str:
    """`read_text` for bytes that were read already. `path` names them in messages."""
    return "".join(_decode(io.BytesIO(data), path))


def text_blocks(path: Location) -> Iterator[tuple[int, str]]:
    """`read_text` in blocks of whole lines, each ending in "\\n", with the number of its first line."""
    line, unfinished = 1, ""
    for chunk in text_chunks(path):
        end = chunk.rfind("\n") + 1
        if end:
            yield line, unfinished + chunk[:end]
            line, unfinished = line + chunk.count("\n"), ""
        unfinished += chunk[end:]
        if len(unfinished) > MAX_LINE_LENGTH:
            raise UserError(f"{path}, line {line}: longer than the limit of {MAX_LINE_LENGTH:,} characters.")
    if unfinished:
        yield line, unfinished + "\n"


def text_chunks(path: Location) -> Iterator[str]:
    """`read_text` in pieces of about a megabyte, which may end within a line."""
    try:
        with path.open("rb") as file:
            yield from _decode(file, path)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _decode(file: BinaryIO, path: Location) -> Iterator[str]:
    encoding, decoder = "", codecs.getincrementaldecoder("ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, text, following = 1, "\n", file.read(CHUNK_BYTES)
    while data := following:
        following, at_line_start = file.read(CHUNK_BYTES), text.endswith("\n")
        # Plain ASCII says nothing of the encoding, so the first chunk with other bytes decides.
        if deciding := not encoding and bool(data.translate(None, _PLAIN)):
            encoding = _encoding(data + following[:1024], path)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = newlines.decode(decoder.decode(data, not following), not following)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            raise _damaged(path, line + before.count("\n")) from None
        if "\0" in text:
            raise _binary(path)
        if "\ufeff" in text:  # Files joined end to end keep their marks.
            text = re.sub("\n\ufeff+", "\n", text.lstrip("\ufeff") if at_line_start else text)
        if deciding and not encoding.startswith("utf-8") and (record := _recording.get()):
            record.add(encoding, path, text)
        yield text
        line += text.count("\n")


def _encoding(data: bytes, path: Location) -> str:
    # chardet weighs only the start of its input, and needs ten bytes to see UTF-16.
    sample = _PLAIN_STRETCH.sub(b"", data) * (5 if len(data) < 10 and 0 in data else 1)
    pages = [page for page, needed in CODE_PAGES.items() if re.search(needed, data)]
    found = chardet.detect(sample, include_encodings=[*UNICODE, *pages], compat_names=False)
    if found["encoding"] is None:
        raise _binary(path)
    return found["encoding"]


def _binary(path: Location) -> UserError:
    return UserError(f"{path} is not a text file: it holds binary data.")


def _damaged(path: Location, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: the text is damaged, mixes encodings, or is in one that is not read. "
        "Save the file as UTF-8."
    )
