"""The pages on which kept and dropped shots are reviewed. They have no script, and load nothing."""

import base64
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.files import replacing
from ...utils.pages import templates_beside
from ...utils.storage.urls import is_url

INDEX = "review.html"
PAGES = "review"
SHOTS_PER_PAGE = 100
SCORES = ("motion", "sharpness", "exposure")

Row = Mapping[str, Any]

_PAGE_NAME = re.compile(r"(\.[0-9a-f]{12}\.)?(kept|dropped-[a-z0-9-]*)-(\d+)\.html")  # or what a kill left
# Control codes, the surrogates of a name that is not UTF-8, and the marks that make text read backwards.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


class _Shot(NamedTuple):
    number: int  # its line in the listing
    row: Row
    stills: list[bytes]


@dataclass
class _Group:
    """The kept shots, or those dropped for one reason."""

    reason: str | None
    stem: str
    shots: int = 0
    seconds: float = 0.0
    written: int = 0
    waiting: list[_Shot] = field(default_factory=list)

    @property
    def pages(self) -> int:
        return max(1, math.ceil(self.shots / SHOTS_PER_PAGE))

    def tally(self, row: Row) -> None:
        self.shots += 1
        self.seconds += _length(row) or 0.0

    def file(self, page: int) -> str:
        return INDEX if self.reason is None and page == 1 else f"{PAGES}/{self.stem}-{page}.html"


def write_review(
    folder: Path, kept: Sequence[Row], dropped: Sequence[Row], stills: Callable[[Row], list[bytes]]
) -> None:
    """Write `review.html`, and the further pages in `review/`, in place of an earlier call's.

    `stills` gives a row's JPEGs, which show the whole picture. It is asked once for each row, in their order,
    and no more than a page of each group is held at a time.
    """
    groups = _groups(kept, dropped)
    (folder / PAGES).mkdir(parents=True, exist_ok=True)
    for rows in (kept, dropped):
        for number, row in enumerate(rows, 1):
            group = groups[None if rows is kept else row["reason"]]
            group.waiting.append(_Shot(number, row, stills(row)))
            if len(group.waiting) == min(SHOTS_PER_PAGE, group.shots - group.written * SHOTS_PER_PAGE):
                _write_page(folder, group, groups.values())
    if not groups[None].shots:
        _write_page(folder, groups[None], groups.values())
    _remove_stale(folder / PAGES, {group.stem: group.pages for group in groups.values()})


def _groups(kept: Sequence[Row], dropped: Sequence[Row]) -> dict[str | None, _Group]:
    """The kept shots under None, and then the reasons, of which the commonest is first."""
    groups: dict[str | None, _Group] = {None: _Group(None, "kept")}
    for row in kept:
        groups[None].tally(row)
    for row in dropped:
        if (reason := row["reason"]) not in groups:
            stem = "dropped-" + re.sub("[^a-z0-9]+", "-", reason.lower())[:40]
            while any(group.stem == stem for group in groups.values()):
                stem += "-"
            groups[reason] = _Group(reason, stem)
        groups[reason].tally(row)
    return dict(sorted(groups.items(), key=lambda item: (item[0] is not None, -item[1].shots)))


def _write_page(folder: Path, group: _Group, groups: Iterable[_Group]) -> None:
    group.written += 1
    file = group.file(group.written)
    text = _templates.get_template("review.html").render(
        folder=folder.absolute(),
        root="" if file == INDEX else "../",
        groups=list(groups),
        group=group,
        page=group.written,
        first=(group.written - 1) * SHOTS_PER_PAGE + 1,
        offered=_offered(group.written, group.pages),
        scores=SCORES,
    )
    with replacing(folder / file) as temporary:
        temporary.write_text(text, encoding="utf-8")
    group.waiting.clear()


def _offered(page: int, pages: int) -> list[int]:
    """The pages that the pager links to. With steps of 10, 100 and so on, any is a few clicks away."""
    steps = [0, 1, 2, *(10**power for power in range(1, len(str(pages))))]
    near = {page + sign * step for step in steps for sign in (-1, 1)}
    return sorted(number for number in {1, pages, *near} if 1 <= number <= pages)


def _remove_stale(folder: Path, pages: Mapping[str, int]) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            if (name := _PAGE_NAME.fullmatch(entry.name)) and (
                name[1] or int(name[3]) > pages.get(name[2], 0)
            ):
                Path(entry).unlink()


def _length(row: Row) -> float | None:
    return None if row.get("start") is None or row.get("end") is None else float(row["end"] - row["start"])


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def _footage(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:,.1f} min"


def _score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}"


def _link(row: Row, folder: Path) -> str | None:
    """What plays the span. A browser cannot fetch from an object store."""
    path = row["path"]
    if is_url(path) and not path.startswith(("http://", "https://")):
        return None
    address: str = path if is_url(path) else (folder / path).as_uri()
    return address if _length(row) is None else f"{address}#t={row['start']:.3f},{row['end']:.3f}"


def _margins(row: Row) -> list[float] | None:
    """What the crop takes from the top, right, bottom and left, in per cent. None if it takes nothing."""
    if not (row.get("crop") and row.get("width") and row.get("height")):
        return None
    (x, y, width, height), across, down = row["crop"], row["width"], row["height"]
    parts = y / down, (across - x - width) / across, (down - y - height) / down, x / across
    return [round(100 * part, 2) for part in parts] if any(parts) else None


def _visible(text: object) -> str:
    def spelt(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\x{code & 0xFF:02x}" if 0xDC80 <= code <= 0xDCFF else ascii(found[0])[1:-1]

    return _UNSHOWABLE.sub(spelt, str(text))


_templates = templates_beside(__file__)
_templates.filters |= {
    "base64": lambda data: base64.b64encode(data).decode(),
    "clock": _clock,
    "footage": _footage,
    "link": _link,
    "margins": _margins,
    "score": _score,
    "seconds": _length,
    "visible": _visible,
    "whole": "{:,}".format,
}
