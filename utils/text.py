"""Reading text files as editors and spreadsheets save them.

Split the results on "\\n" alone. `str.splitlines` also splits on U+2028 and others, which captions hold.
"""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

import chardet

from .errors import UserError

if TYPE_CHECKING:  # reading a config needs no fsspec
    from .storage.paths import Location

CHUNK_BYTES = 1 << 20
MAX_LINE_LENGTH = 1 << 26
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# With a Cyrillic page among these, chardet takes the "à" of a French caption for a Russian word.
CODE_PAGES = ("cp1252", "gb18030", "cp932", "cp949")

_PLAIN = bytes(range(32, 127)) + b"\t\n\r"
_PLAIN_STRETCH = re.compile(rb"(?<=[\n\r -~]{8})(?:[\n\r -~]{8})+(?=[\n\r -~]{8})")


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
        if not encoding and data.translate(None, _PLAIN):
            encoding = _encoding(data + following[:1024], path)
            decoder = codecs.getincrementaldecoder(encoding)()
        if encoding in CODE_PAGES:
            _refuse_garbling(data + following[:1024], encoding, path, line)
        try:
            text = newlines.decode(decoder.decode(data, not following), not following)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            raise _damaged(path, line + before.count("\n")) from None
        if "\0" in text:
            raise _binary(path)
        if "\ufeff" in text:  # Files joined end to end keep their marks.
            text = re.sub("\n\ufeff+", "\n", text.lstrip("\ufeff") if at_line_start else text)
        yield text
        line += text.count("\n")


def _encoding(data: bytes, path: Location) -> str:
    # chardet weighs only the start of its input, and needs ten bytes to see UTF-16.
    sample = _PLAIN_STRETCH.sub(b"", data) * (5 if len(data) < 10 and 0 in data else 1)
    found = chardet.detect(sample, include_encodings=UNICODE + CODE_PAGES, compat_names=False)
    if found["encoding"] is None:
        raise _binary(path)
    return found["encoding"]


def _refuse_garbling(data: bytes, encoding: str, path: Location, first: int) -> None:
    """Nearly any bytes pass for a code page: UTF-8 with one stray byte does, and so does another script."""
    lines = [(n, line) for n, line in enumerate(data.split(b"\n"), first) if not line.isascii()]
    utf8 = [n for n, line in lines[:100] if line.decode(errors="ignore").encode() == line]
    if utf8 and 2 * len(utf8) >= len(lines[:100]):
        raise _damaged(path, next((n for n, _ in lines if n not in utf8), utf8[0]))
    # No western word has six accented letters in a row.
    if encoding == "cp1252" and (word := re.search(rb"[\xc0-\xff]{6}", data)):
        raise _damaged(path, first + data.count(b"\n", 0, word.start()))


def _binary(path: Location) -> UserError:
    return UserError(f"{path} is not a text file: it holds binary data.")


def _damaged(path: Location, line: int) -> UserError:
    return UserError(
        f"{path}, line {line}: the text is damaged, mixes encodings, or is in one that is not read. "
        "Save the file as UTF-8."
    )
