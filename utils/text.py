"""Reading text files as editors and spreadsheets save them.

Split the results on "\\n" alone. `str.splitlines` also splits on U+2028 and others, which captions hold.
"""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import UserError

CHUNK_BYTES = 1 << 20
MAX_LINE_LENGTH = 1 << 26

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# In Windows-1252, an accented letter before closing punctuation ("CAFÉ…") is valid UTF-8 by chance.
_UTF8_BY_CHANCE = re.compile(rb"[\xc4-\xef][\x85\x92-\x94\x96\x97\x99\xa0\xae\xbb]+")
# No western word has six accented letters in a row: this is Cyrillic, Greek or another code page.
_OTHER_CODE_PAGE = re.compile(rb"[\xc0-\xff]{6}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")


def read_text(path: Path) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, without byte-order marks and with "\\n" line ends."""
    return "".join(text_chunks(path))


def decode_text(data: bytes, path: Path) -> str:
    """`read_text` for bytes that were read already. `path` names them in messages."""
    return "".join(_decode(io.BytesIO(data), path))


def text_blocks(path: Path) -> Iterator[tuple[int, str]]:
    """`read_text` in blocks of whole lines, each ending in "\\n", with the number of its first line."""
    line, unfinished = 1, list[str]()
    for chunk in text_chunks(path):
        lines, newline, rest = chunk.rpartition("\n")
        if newline:
            block = "".join([*unfinished, lines, newline])
            yield line, block
            line, unfinished = line + block.count("\n"), []
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_LINE_LENGTH:
            raise UserError(f"{path}, line {line}: longer than the limit of {MAX_LINE_LENGTH:,} characters.")
    if last := "".join(unfinished):
        yield line, last + "\n"


def text_chunks(path: Path) -> Iterator[str]:
    """`read_text` in pieces of about a megabyte, which may end within a line."""
    try:
        with path.open("rb") as file:
            yield from _decode(file, path)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error


def _decode(file: BinaryIO, path: Path) -> Iterator[str]:
    data = _read_chunk(file)
    encoding = _encoding_of_start(data)
    decoder = codecs.getincrementaldecoder(encoding or "ascii")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, first, at_line_start = 1, True, True
    while data:
        following = _read_chunk(file)
        # Up to the first byte above 127, UTF-8 and Windows-1252 read alike, so that chunk decides.
        if encoding is None and not data.isascii():
            encoding = "utf-8" if _is_utf8(data) or not _could_be_windows(data) else "cp1252"
            decoder = codecs.getincrementaldecoder(encoding)()
        if first and encoding in (None, "utf-8", "cp1252") and b"\0" in data:
            raise _binary(path)
        try:
            text = newlines.decode(decoder.decode(data, not following), not following)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding or "ascii", "replace")
            raise _binary(path) if _CONTROL.search(before) else _mixed(path, line, before) from None
        if "\0" in text or (first and len(_CONTROL.findall(text, 0, 4096)) > 1 + min(len(text), 4096) / 50):
            raise _binary(path)
        if encoding == "cp1252" and not _could_be_windows(data):
            good = next((n for n, part in enumerate(data.split(b"\n")) if not _could_be_windows(part)), 0)
            raise _mixed(path, line + good, "")
        line += text.count("\n")
        # Files joined end to end keep their marks.
        if "\ufeff" in text:
            text = re.sub("\n\ufeff+", "\n", text.lstrip("\ufeff") if at_line_start else text)
        yield text
        data, first, at_line_start = following, False, text.endswith("\n")


def _read_chunk(file: BinaryIO) -> bytes:
    """The next chunk, extended so that it does not end within a UTF-8 character."""
    data = file.read(CHUNK_BYTES)
    tail = bytearray(data[-1:])
    while tail and tail[-1] > 127 and len(tail) < 1 << 16 and (byte := file.read(1)):
        tail += byte
    return data + tail[1:]


def _encoding_of_start(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each space, line end and Latin letter.
    start = data[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    # A stray zero or two in otherwise sound UTF-8 is not enough.
    sound = max(even, odd) and _is_utf8(data) and not re.search(rb"[\x01-\x08\x0e-\x19]", start)
    if max(even, odd) * (3 if sound else 50) > len(start):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


def _could_be_windows(data: bytes) -> bool:
    """Whether reading these bytes as Windows-1252 would garble no UTF-8 and no other script."""
    as_utf8 = _UTF8_BY_CHANCE.sub(b" ", data).decode("utf-8", "ignore")
    return as_utf8.isascii() and not _OTHER_CODE_PAGE.search(data)


def _binary(path: Path) -> UserError:
    return UserError(f"{path} is not a text file: it holds binary data.")


def _mixed(path: Path, first_line: int, before: str) -> UserError:
    line = first_line + len(re.findall(r"\r\n?|\n", before))
    return UserError(
        f"{path}, line {line}: the text is damaged, mixes encodings, or is in none of UTF-8, UTF-16 and "
        "Windows-1252. Save the file as UTF-8."
    )
