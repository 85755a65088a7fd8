"""From the cells of a batch of rows to the span and the crop of each."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .cells import is_filled, is_list, matches, seconds, shown, trimmed, whole_numbers
from .crops import BOX_FIELDS
from .rows import Rows, Where, has_image_suffix
from .span_columns import SPAN_ROLES
from .span_lists import listed_spans

_DATE = r"^\d{4}[-/.]\d\d?[-/.]\d|^\d\d?[-/.]\d\d?[-/.]\d{4}|^\d{10}"  # the last is Unix time
_THOUSANDS = r"^[1-9]\d{0,2},\d{3}$"


class Spanned(NamedTuple):
    """A batch with one row for each span."""

    values: Mapping[str, pa.Array]
    where: Where
    extras: dict[str, pa.Array]


def read_spans(rows: Rows, values: Mapping[str, pa.Array], where: Where) -> Spanned:
    """`values` has an array for each role, of text for those in `SPAN_ROLES`."""
    if values.keys().isdisjoint(SPAN_ROLES):
        return Spanned(values, where, {})
    batch = _Batch(rows, values, where)
    batch.unfold_lists()
    extras = {} if rows.options.spans is False else batch.times()
    extras |= {} if rows.options.crops is False else batch.crops()
    if batch.faults:
        faults = [batch.faults.get(row) for row in range(len(batch.values["file"]))]
        extras["fault"] = pa.array(faults, pa.large_string())
    return Spanned(batch.values, batch.where, extras)


class _Batch:
    def __init__(self, rows: Rows, values: Mapping[str, pa.Array], where: Where) -> None:
        blank = pa.repeat("", len(values["file"]))
        self.rows, self.where = rows, where
        self.values = {**values} | {r: trimmed(values[r]) if r in values else blank for r in SPAN_ROLES}
        self.faults: dict[int, str] = {}

    def unfold_lists(self) -> None:
        """Give each span of a `timestamp` cell a row with a `start` and an `end`."""
        values, where = self.values, self.where
        has_other = is_filled(values["start"]) | is_filled(values["end"]) | is_list(values["cut"])
        has_list = matches(values["timestamp"], r"^[\[(]") & ~has_other
        self._leave_unread("timestamp", is_filled(values["timestamp"]) & ~has_list)
        if not has_list.any():
            return
        cells = dict(
            zip(
                np.flatnonzero(has_list).tolist(),
                values["timestamp"].filter(has_list).to_pylist(),
                strict=True,
            )
        )
        owners, starts, ends, captions, problems, shared = zip(
            *listed_spans(cells, values["caption"]), strict=True
        )
        self.rows.differs("a list in 'timestamp' gives a row for each span, with its own caption")
        self.values = {role: cells.take(pa.array(owners)) for role, cells in values.items()}
        self.values["caption"] = pa.array(captions, pa.list_(pa.string()))
        for role, own in (("start", starts), ("end", ends)):
            self.values[role] = trimmed(pc.coalesce(pa.array(own, pa.string()), self.values[role]))
        self.where = lambda row: where(owners[row])
        if any(shared) and self.rows.options.spans is not False:
            what = "Spans that share a caption, since their row has one text and not a list"
            self.rows.warn(what, self.where(shared.index(True)), sum(shared))
        for row, problem in enumerate(problems):
            if problem and self.rows.options.spans is not False:
                self._refuse(row, "span", problem)

    def times(self) -> dict[str, pa.Array]:
        """`start` and `end`, which count frames where `in_frames` is set."""
        (start, end), cut = self._seconds(), self.values["cut"]
        in_frames = is_list(cut) & np.isnan(start) & np.isnan(end)
        self._leave_unread("cut", is_filled(cut) & ~in_frames)
        if in_frames.any():
            self.rows.crops.usual = "xxyy"
            start[in_frames], end[in_frames] = whole_numbers(cut.filter(in_frames), 2).T
            for row in np.flatnonzero(in_frames & np.isnan(start)).tolist():
                self._refuse(row, "span", f"the cut {shown(cut, row)} is not [first frame, end frame]")
        start = np.nan_to_num(start)
        is_short = (start == 0) & (end <= in_frames)  # what a table of clips and photos gives its photos
        end[is_short & has_image_suffix(pc.utf8_trim_whitespace(self.values["file"].fill_null("")))] = np.nan
        for row in np.flatnonzero(end <= start).tolist():
            self._refuse(
                row, "span", f"it ends at {end[row]:g}, which is not after its start at {start[row]:g}"
            )
        is_whole = (start == 0) & np.isnan(end)
        return {
            "start": pa.array(start, mask=is_whole),
            "end": pa.array(end, mask=np.isnan(end)),
            "in_frames": pa.array(in_frames, mask=is_whole | ~in_frames),
        }

    def crops(self) -> dict[str, pa.Array]:
        """The four numbers of each `crop`, as they are listed."""
        cells = self.values["crop"]
        if not (filled := is_filled(cells)).any() or self._is_about_something_else(
            "crop", filled, is_list(cells)
        ):
            return {}
        numbers = whole_numbers(cells, 4)
        lacking = np.isnan(numbers[:, 0])
        for row in np.flatnonzero(filled & lacking).tolist():
            self._refuse(row, "crop", f"{shown(cells, row)} is not four whole numbers of pixels")
        columns = np.nan_to_num(numbers).astype(np.int32).T
        return {key: pa.array(column, mask=lacking) for key, column in zip(BOX_FIELDS, columns, strict=True)}

    def _seconds(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each row's start and end, or NaN."""
        roles = ("start", "end", "duration")
        times = {role: np.full(len(self.values["file"]), np.nan) for role in roles}
        for role in roles:
            cells = self.values[role]
            if not (filled := is_filled(cells)).any():
                continue
            is_date = matches(cells, _DATE)
            if self._is_about_something_else(role, filled, matches(cells, r"\d") & ~is_date):
                continue
            times[role] = np.where(is_date, np.nan, seconds(cells))
            for row in np.flatnonzero(filled & np.isnan(times[role])).tolist():
                self._refuse(
                    row, "span", f"the {role} {shown(cells, row)} is neither seconds nor H:MM:SS.mmm"
                )
        self._warn_of_commas(pa.concat_arrays([self.values[role] for role in roles]))
        start, end, duration = times.values()
        self.rows.count("Spans that end at 'start' plus 'duration'", int((~np.isnan(start + duration)).sum()))
        return start, np.where(np.isnan(end), np.round(start + duration, 9), end)

    def _warn_of_commas(self, cells: pa.Array) -> None:
        """Unless other times, such as `2,5`, show that the comma is a decimal point."""
        cells = cells.filter(pc.match_substring(cells, ","))
        if (unclear := matches(cells, _THOUSANDS)).any() and not matches(
            cells.filter(~unclear), r",\d+$"
        ).any():
            what = "Times whose comma is read as a decimal point, though it might mark thousands"
            self.rows.warn(what, shown(cells, int(unclear.argmax())), int(unclear.sum()))

    def _is_about_something_else(
        self, role: str, filled: NDArray[np.bool_], likely: NDArray[np.bool_]
    ) -> bool:
        """A column of dates or words is left unread. Once it has held a likely value, they are faults."""
        if likely.any():
            self.rows.roles_read.add(role)
        elif role not in self.rows.roles_read:
            self._leave_unread(role, filled)
        return role not in self.rows.roles_read

    def _leave_unread(self, role: str, which: NDArray[np.bool_]) -> None:
        if which.any() and (role == "crop" or self.rows.options.spans is not False):
            example = shown(self.values[role], int(which.argmax()))
            self.rows.warn(
                f"Cells of '{role}' that are not read as part of a file", example, int(which.sum())
            )

    def _refuse(self, row: int, what: str, problem: str) -> None:
        advice = f"Correct it, or set '{what}s: false' to ignore all {what}s"
        text = f"bad {what}: {self.where(row)}: {problem}. {advice}"
        self.faults.setdefault(row, text.encode(errors="replace").decode())
