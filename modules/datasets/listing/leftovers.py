"""Counts the files of a source that no row uses."""

from collections import defaultdict
from collections.abc import Iterable

from .files import printable, split_suffix
from .rows import Rows
from .sidecars import TEXT_SUFFIXES

_SUFFIXES_SHOWN = 8
_SYSTEM_FILES = ("thumbs.db", "desktop.ini")


class Leftovers:
    """Files by suffix, with one example of each."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = defaultdict(int)
        self._examples: dict[str, str] = {}

    def add(self, names: Iterable[str], prefix: str = "") -> None:
        for name in names:
            if name.rpartition("/")[2].lower() not in _SYSTEM_FILES:
                suffix = split_suffix(name)[1]
                self._counts[suffix] += 1
                self._examples.setdefault(suffix, prefix + name)

    def report(self, rows: Rows) -> None:
        """Warn of the commonest suffixes one by one, and of the rest together."""
        for rank, suffix in enumerate(sorted(self._counts, key=lambda suffix: -self._counts[suffix])):
            if suffix in TEXT_SUFFIXES:
                what = "Caption files not used, since no sample takes them"
            elif rank >= _SUFFIXES_SHOWN:
                what = "Files skipped with other suffixes"
            else:
                what = (
                    f"Files skipped with the suffix {suffix}" if suffix else "Files skipped without a suffix"
                )
            rows.warn(printable(what), printable(self._examples[suffix]), self._counts[suffix])
