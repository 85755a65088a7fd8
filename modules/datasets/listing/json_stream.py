"""Reading a JSON document piece by piece: parsed whole, it takes many times its size in memory."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from ....utils.text import CHUNK_BYTES, MAX_LINE_LENGTH, text_chunks

# Numbers stay as they were typed, NaN is pandas' empty cell, and strings may hold raw tabs.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_SPACE = re.compile(r"\s*")
_NEXT_ITEM = re.compile(r'\s*,\s*(?=["{])')
_PLAIN_KEY = re.compile(r'"([^"\\]*)"\s*:\s*')
_SURROGATE = re.compile("[\ud800-\udfff]")

Values = Iterator[tuple[str, Any]]
"""Parsed values, each after its place in the file."""


def parse_json(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise _invalid(place, error) from None


def as_text(value: Any, what: str, place: str) -> str:
    """A parsed string, number or null as text."""
    if value is None:
        return ""
    if not isinstance(value, str):
        found = json.dumps(value) if isinstance(value, bool) else "nested"
        raise UserError(f"{place}: {what} must be text, but is {found}.")
    # Half of an emoji, cut by a scraper, has no UTF-8 form.
    return value if value.isascii() else _SURROGATE.sub("\ufffd", value)


def as_captions(value: Any, place: str) -> list[str]:
    return [as_text(item, "a caption", place) for item in (value if isinstance(value, list) else [value])]


class JsonStream:
    """A cursor in a JSON file. After each step of `members` or `items`, the caller consumes one value."""

    def __init__(self, path: Location) -> None:
        self._file, self._chunks = str(path), filter(None, text_chunks(path))
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def place(self) -> str:
        """The file and the line of the cursor."""
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return f"{self._file}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            char = self._text[self._at : self._at + 1]
            if char.isspace():
                self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            elif char or not self._extend():
                return char

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (cut_short and self._extend()):
                    self._at = error.pos
                    raise _invalid(self.place, error) from None
            except RecursionError as error:
                raise _invalid(self.place, error) from None
            else:
                # A number may go on in the next chunk.
                if end < len(self._text) - 2 or not self._extend():
                    self._at = end
                    return value

    def items(self, brackets: str = "[]") -> Iterator[None]:
        """Stop at each item of the list that comes next."""
        self._expect(brackets[0])
        while self.peek() != brackets[1]:
            yield
            while match := _NEXT_ITEM.match(self._text, self._at):  # A short cut for the usual case.
                self._at = match.end()
                yield
            if self.peek() != brackets[1]:
                self._expect(",")
        self._at += 1

    def members(self) -> Iterator[str]:
        """Stop at each value of the object that comes next, and give its key."""
        for _ in self.items("{}"):
            if match := _PLAIN_KEY.match(self._text, self._at):
                key, self._at = match[1], match.end()
            else:
                if self.peek() != '"':
                    self._expect('"')
                key = as_text(self.value(), "a key", self.place)
                self._expect(":")
            yield key

    def finish(self) -> None:
        if self.peek():
            raise UserError(f"{self.place}: not valid JSON: more text follows the end of the document.")

    def _expect(self, char: str) -> None:
        if (found := self.peek()) != char:
            instead = f"found {found!r}" if found else "the file ends"
            raise UserError(f"{self.place}: not valid JSON: expected {char!r}, but {instead}.")
        self._at += 1

    def _extend(self) -> bool:
        """Drop what was read and about double the rest, so a long value is parsed only a few times."""
        rest = len(self._text) - self._at
        if rest > MAX_LINE_LENGTH:
            raise UserError(f"{self.place}: one value is over the limit of {MAX_LINE_LENGTH:,} characters.")
        if more := "".join(islice(self._chunks, 1 + rest // CHUNK_BYTES)):
            self._line += self._text.count("\n", self._counted, self._at)
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)


def section(path: Location, key: str | None, skipped: list[str] | None = None) -> Values:
    """The items of the list under `key`, or of the document. The keys of other lists go to `skipped`."""
    stream = JsonStream(path)
    for name in [""] if key is None else stream.members():
        if key in (None, name):
            yield from ((stream.place, stream.value()) for _ in stream.items())
        elif stream.peek() == "[":
            if skipped is not None:
                skipped.append(name)
            for _ in stream.items():  # A list is never held whole.
                stream.value()
        else:
            stream.value()
    stream.finish()


def _invalid(place: str, error: json.JSONDecodeError | RecursionError) -> UserError:
    if isinstance(error, RecursionError):
        return UserError(f"{place}: the JSON is nested too deeply (the limit is about 1,000 levels).")
    reason = re.sub(r"( starting)? at$", "", error.msg)
    return UserError(f"{place}: not valid JSON: {reason[0].lower()}{reason[1:]}.")
