"""Panda-70M's rows, whose `timestamp` and `caption` cells hold a Python list each."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from .json_stream import as_text

_BETWEEN_ITEMS = re.compile(r"""(?<=['"],)\s+(?=['"])""")  # Python takes no no-break space there


class ListedSpan(NamedTuple):
    row: int
    start: str | None
    end: str | None
    captions: list[str]
    problem: str | None = None
    is_shared: bool = False  # its row has one text for several spans


def listed_spans(timestamps: Mapping[int, str], captions: pa.Array) -> Iterator[ListedSpan]:
    """The spans of the rows that have a `timestamps` entry, and every other row whole."""
    for row, cell in enumerate(captions.to_pylist()):
        own = [text or "" for text in (cell if isinstance(cell, list) else [cell])]
        if row in timestamps:
            yield from _spans_of(row, timestamps[row], own)
        else:
            listed = _listed_captions(own)
            yield ListedSpan(row, None, None, own if listed is None else listed)


def _spans_of(row: int, cell: str, captions: list[str]) -> list[ListedSpan]:
    spans = _literal(cell)
    if _is_pair(spans):  # one span, whose captions are alternatives
        spans = [spans]
    if not (isinstance(spans, list | tuple) and spans and all(map(_is_pair, spans))):
        return [ListedSpan(row, None, None, captions, f"'{cell[:60]}' is not a list of [start, end] pairs")]
    if (listed := _listed_captions(captions)) is not None:
        captions = listed
    elif len(captions) == 1 and captions[0].lstrip().startswith(("['", '["')):
        return [ListedSpan(row, None, None, captions, "its list of captions is cut off or badly quoted")]
    elif len(captions) == 1:
        is_shared = len(spans) > 1 and bool(captions[0].strip())
        return [ListedSpan(row, str(start), str(end), captions, None, is_shared) for start, end in spans]
    if len(spans) > 1 and len(captions) != len(spans):
        return [
            ListedSpan(row, None, None, captions, f"it has {len(spans)} spans and {len(captions)} captions")
        ]
    each = [captions] if len(spans) == 1 else [[caption] for caption in captions]
    return [ListedSpan(row, str(start), str(end), own) for (start, end), own in zip(spans, each, strict=True)]


def _listed_captions(captions: list[str]) -> list[str] | None:
    """The items of a single text that is a Python list of texts."""
    listed = _literal(captions[0].strip()) if len(captions) == 1 else None
    if isinstance(listed, list) and all(isinstance(text, str | None) for text in listed):
        return [as_text(text, "a caption", "") for text in listed]
    return None


def _is_pair(value: Any) -> bool:
    is_two = isinstance(value, list | tuple) and len(value) == 2
    return is_two and all(isinstance(item, str | int | float | None) for item in value)


def _literal(text: str) -> Any:
    """The list or tuple that Python printed as `text`, or else None. No code is run."""
    if not text.startswith(("[", "(")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
            return ast.literal_eval(_BETWEEN_ITEMS.sub(" ", text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
