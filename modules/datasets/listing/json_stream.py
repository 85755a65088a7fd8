"""Reading a JSON document piece by piece: parsed whole, it takes many times its size in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....utils.errors import UserError
from ....utils.text import MAX_LINE_LENGTH, text_chunks

# Numbers stay as they were typed, NaN is pandas' empty cell, and strings may hold raw tabs.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_SPACE = re.compile(r"\s*")
_NEXT_ITEM = re.compile(r'\s*,\s*(?=["{])')
_PLAIN_KEY = re.compile(r'"([^"\\]*)"\s*:\s*')
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = "the JSON is nested too deeply (the limit is about 1,000 levels)"


def parse_json(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{place}: not valid JSON: {_reason(error)}.") from None
    except RecursionError:
        raise UserError(f"{place}: {_TOO_DEEP}.") from None


def as_text(value: Any, what: str) -> str:
    """A parsed string, number or null as text. Raises a `UserError` that needs a place put before it."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise UserError(
            f"{what} must be text, but is {json.dumps(value) if isinstance(value, bool) else 'nested'}"
        )
    try:
        value.encode()
    except UnicodeEncodeError:  # Half of an emoji, cut by a scraper, has no UTF-8 form.
        return _SURROGATE.sub("\ufffd", value)
    return value


def as_captions(value: Any) -> list[str]:
    if isinstance(value, list):
        return [as_text(item, "a caption") for item in value]
    return [as_text(value, "a caption")]


class JsonStream:
    """A cursor in a JSON file. After each step of `members` or `items`, the caller consumes one value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._chunks = text_chunks(path)
        self._text, self._at = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: {problem}.")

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
                    raise self.error(f"not valid JSON: {_reason(error)}") from None
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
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
                key = as_text(self.value(), "a key")
                self._expect(":")
            yield key

    def skip(self) -> None:
        """Pass over the next value. A list is never held whole."""
        for _ in self.items() if self.peek() == "[" else [None]:
            self.value()

    def finish(self) -> None:
        if self.peek():
            raise self.error("not valid JSON: more text follows the end of the document")

    def _expect(self, char: str) -> None:
        if (found := self.peek()) != char:
            raise self.error(
                f"not valid JSON: expected {char!r}, but "
                + (f"found {found!r}" if found else "the file ends")
            )
        self._at += 1

    def _extend(self) -> bool:
        """Drop what was read and at least double the rest, so a long value is parsed only a few times."""
        rest = len(self._text) - self._at
        if rest > MAX_LINE_LENGTH:
            raise self.error(f"one value is longer than the limit of {MAX_LINE_LENGTH:,} characters")
        more = ""
        for chunk in self._chunks:
            more += chunk
            if len(more) > rest:
                break
        if more:
            self._line = self.line
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)


def section(path: Path, key: str | None, skipped: list[str] | None = None) -> Iterator[tuple[int, Any]]:
    """The items of the list under `key`, or of the document itself, with their line numbers.

    The keys of the document's other lists are added to `skipped`.
    """
    stream = JsonStream(path)
    for name in [""] if key is None else stream.members():
        if key in (None, name):
            for _ in stream.items():
                yield stream.line, stream.value()
        else:
            if skipped is not None and stream.peek() == "[":
                skipped.append(name)
            stream.skip()
    stream.finish()


def _reason(error: json.JSONDecodeError) -> str:
    reason = re.sub(r"( starting)? at$", "", error.msg)
    return reason[0].lower() + reason[1:]
