"""Which columns say what part of its file a row is, and which unread ones look as if they might."""

import re
from collections.abc import Sequence

#: For each role, its columns as `fold` spells them. The preferred one is first.
SPAN_COLUMNS = {
    "start": ("start", "starttime", "starttimestamp"),
    "end": ("end", "endtime", "endtimestamp"),
    "cut": ("cut",),
    "timestamp": ("timestamp", "timestamps"),
    "crop": ("crop",),
}
SPAN_ROLES = (*SPAN_COLUMNS, "duration")
#: In a column's name, these hint at a part of the file, at a change to its picture, or at a choice of rows.
TELLING_WORDS = (
    *("start", "begin", "end", "stop", "offset", "onset", "timestamp", "timecode", "segment", "span"),
    *("range", "interval", "cut", "trim", "crop", "box", "bbox", "roi", "region", "rotate", "rotation"),
    *("flip", "mirror", "speed", "weight", "repeat", "split", "subset", "exclude", "skip", "ignore", "keep"),
)
_TELLING = re.compile(
    rf"\b({'|'.join(TELLING_WORDS)}|caption|prompt|description)s?\b|^(start|end|crop)(sec|ms|frame|idx|[xywh]$)"
    r"|^(from|to|in|out|t ?[01]|times?|text|[xy] ?[012]?|left|top)$"
    r"|^(from|to|in|out|first|last) (frame|time|point)"
)


def fold(column: str) -> str:
    """A column's name without case, padding and separators: "File Name" is "file_name"."""
    return re.sub(r"[\W_]+", "", column).casefold()


def span_roles(header: Sequence[str]) -> dict[str, str]:
    """The column for each role that has one."""
    named = {fold(column): column for column in reversed(header)}
    roles = {role: named[key] for role, keys in SPAN_COLUMNS.items() for key in keys[::-1] if key in named}
    if "start" in roles and "end" not in roles and "duration" in named:
        roles["duration"] = named["duration"]
    return roles


def is_telling(column: str) -> bool:
    """Whether its name suggests that it changes what a row means."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z\d])", " ", column)
    return bool(_TELLING.search(re.sub(r"[\W_]+", " ", spaced).strip().casefold()))
