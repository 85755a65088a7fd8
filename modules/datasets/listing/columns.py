"""Which columns of a table, or keys of a record, hold the file and the caption."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.errors import UserError, suggest
from .rows import NotAListing, Options, Rows, Where, batched
from .span_columns import fold as fold
from .span_columns import span_roles
from .spans import read_spans

# The columns that mark each table layout, as `fold` spells them.
FILE_COLUMNS = {
    "huggingface": ("filename", "videofilename", "imagefilename"),
    "opensora": ("path",),
    "openvid": ("video",),
    "records": ("videopath", "imagepath", "mediapath", "filepath"),
}
_OTHER_FILE_COLUMNS = ("image", "file", "clip", "clippath", "videofile", "videoname", "imagefile", "img")
_ID_COLUMNS = ("videoid", "vid", "id")
_CAPTION_COLUMNS = ("caption", "captions", "cap", "text", "prompt")
_OTHER_CAPTION_COLUMNS = ("description", "sentence", "sentences", "prompts", "txt")
_MASK_COLUMNS = ("lossmask", "maskpath", "maskfilename", "mask")
_CHOSEN_COLUMNS, _REJECTED_COLUMNS = (
    tuple(side + end for end in ("", "path", "videopath", "imagepath", "video", "image", "file", "filename"))
    for side in ("chosen", "rejected")
)
_MAIN_FILE_COLUMNS = tuple(key for keys in FILE_COLUMNS.values() for key in keys)
TABLE_LAYOUTS = (*FILE_COLUMNS, "webvid", "pairs")


@dataclass(frozen=True)
class Columns:
    """A table's layout, and the column for each role.

    The roles are file, rejected, caption, folder, width, height, mask and those of `SPAN_ROLES`. Records,
    which may differ in their keys, give the last together, as a mapping in the role "part".
    """

    layout: str
    roles: dict[str, str]
    file_is_id: bool
    header: Sequence[str] = ()

    def add(self, rows: Rows, values: Mapping[str, pa.Array], where: Where) -> None:
        """Add a batch, given as an array for each role."""
        note_columns(rows, self.header, self.roles.values())
        if "part" in values and pa.types.is_struct((part := values["part"]).type):
            values = {**values} | {
                key.name: cells for key, cells in zip(part.type, part.flatten(), strict=True)
            }
        values, where, extras = read_spans(rows, values, where)
        names = _webvid_ids(values["file"], where) if self.layout == "webvid" else values["file"]
        if self.file_is_id:
            names = rows.with_suffix(names)
        if "folder" in values:
            folders = pc.utf8_trim_whitespace(values["folder"].fill_null(""))
            bare = pc.or_(pc.equal(folders, ""), pc.equal(names, ""))
            names = pc.if_else(bare, names, pc.binary_join_element_wise(folders, names, "/"))
        sizes = None
        if "width" in values and "height" in values:
            sizes = np.stack([_pixels(values["width"]), _pixels(values["height"])], axis=1)
            sizes[(sizes == 0).any(axis=1)] = 0
        if "rejected" in values:
            extras["rejected"] = rows.rejected_names(values["rejected"], where)
        rows.add(names, values["caption"], where, sizes, values.get("mask"), extras)

    def add_rows(self, rows: Rows, found: Iterator[Sequence[Any]]) -> None:
        """`add`, row by row. A row is its place, then its value for each role."""
        for where, values in batched(found):
            self.add(rows, dict(zip(self.roles, values, strict=True)), where)


def note_columns(rows: Rows, header: Sequence[str], read: Iterable[str]) -> None:
    """Take in what the columns that are not read say about the rows."""
    known = set(read)
    if "captioned_by" in header:  # `cineloom prepare` wrote it
        rows.crops.usual = "xywh"
        known |= {"captioned_by", "motion", "sharpness", "exposure"}
    rows.unread |= dict.fromkeys(column for column in header if column not in known and column.strip())


def is_file_column(column: str) -> bool:
    return fold(column) in _MAIN_FILE_COLUMNS + _OTHER_FILE_COLUMNS + _ID_COLUMNS + _CHOSEN_COLUMNS


def is_caption_column(column: str) -> bool:
    return fold(column) in _CAPTION_COLUMNS + _OTHER_CAPTION_COLUMNS


def choose_columns(header: Sequence[str], options: Options, place: str, *, json: bool = False) -> Columns:
    """Pick the columns to read. `place` starts any message."""
    folded = [fold(column) for column in header]
    pair = _pair_columns(header, options, place)
    file = pair["file"] if pair else _file_column(header, options, place)
    key = fold(file)
    layout = next((name for name, keys in FILE_COLUMNS.items() if key in keys), "records")
    if pair:
        layout = "pairs"
    elif key == "videoid" and (options.layout == "webvid" or {"name", "pagedir"} & set(folded)):
        layout = "webvid"
    elif options.layout in FILE_COLUMNS:
        layout = options.layout
    elif (layout == "opensora" and json) or (layout == "openvid" and "aestheticscore" not in folded):
        layout = "records"

    others = [column for column in header if column not in (file, *pair.values()) and column.strip()]
    caption = caption_column(others, options, place, also=("name",) if layout == "webvid" else ())
    if caption is None and layout == "huggingface" and len(others) == 1:
        caption = others[0]
    if caption is None:
        error = UserError if key in _MAIN_FILE_COLUMNS or layout in ("webvid", "pairs") else NotAListing
        raise error(f"{place}: no caption column among {_quoted(header)}. Name it with 'caption_column'.")

    roles = {"file": file, "caption": caption} | pair
    optional = {"width": "width", "height": "height"} | ({"folder": "pagedir"} if layout == "webvid" else {})
    roles |= {role: header[folded.index(name)] for role, name in optional.items() if name in folded}
    if mask := mask_column([column for column in others if column != caption]):
        roles["mask"] = mask
    roles |= span_roles([column for column in others if column != caption])
    for column in roles.values():
        if header.count(column) > 1:
            raise UserError(f"{place}: two columns are named '{column}'. Rename or remove one.")
    return Columns(layout, roles, file_is_id=key in _ID_COLUMNS, header=tuple(header))


def mask_column(header: Sequence[str]) -> str | None:
    return next(iter(_among(header, _MASK_COLUMNS)), None)


def caption_column(
    header: Sequence[str], options: Options, place: str, also: tuple[str, ...] = ()
) -> str | None:
    if (wanted := options.caption_column) is not None:
        found = [wanted] if wanted in header else _among(header, (fold(wanted),))
        if not found:
            raise UserError(
                f"{place}: 'caption_column' is '{wanted}', which is absent. {suggest(wanted, header)}"
            )
    else:
        found = _among(header, _CAPTION_COLUMNS + also) or _among(header, _OTHER_CAPTION_COLUMNS)
    if len(found) > 1:
        raise UserError(
            f"{place}: each of {_quoted(found)} could be the caption. Choose with 'caption_column'."
        )
    return found[0] if found else None


def _pair_columns(header: Sequence[str], options: Options, place: str) -> dict[str, str]:
    """The columns of a pair's two files, or none. Beside a file column, those names may hold texts."""
    chosen, rejected = _among(header, _CHOSEN_COLUMNS), _among(header, _REJECTED_COLUMNS)
    if options.layout != "pairs":
        has_ids = _among(header, _ID_COLUMNS) and not (chosen and rejected)
        if not (chosen or rejected) or has_ids or _among(header, _MAIN_FILE_COLUMNS + _OTHER_FILE_COLUMNS):
            return {}
    for side, found in {"chosen": chosen, "rejected": rejected}.items():
        if not found:
            raise NotAListing(f"{place}: a pair needs a '{side}' file, which is not among {_quoted(header)}.")
        if len(found) > 1:
            raise UserError(f"{place}: each of {_quoted(found)} could be the {side} file. Keep one.")
    return {"file": chosen[0], "rejected": rejected[0]}


def _file_column(header: Sequence[str], options: Options, place: str) -> str:
    own = ("videoid",) if options.layout == "webvid" else FILE_COLUMNS.get(options.layout or "", ())
    if found := _among(header, own):
        return found[0]
    found = _among(header, _MAIN_FILE_COLUMNS)
    layouts = {
        name: column for column in found for name, keys in FILE_COLUMNS.items() if fold(column) in keys
    }
    if len(layouts) > 1:
        readings = " or ".join(f"'{column}' (layout: {name})" for name, column in layouts.items())
        raise UserError(f"{place}: the files could be in column {readings}. Choose with 'layout'.")
    if found := found or _among(header, _OTHER_FILE_COLUMNS + _ID_COLUMNS):
        return found[0]
    raise NotAListing(
        f"{place}: no file column among {_quoted(header)}. "
        "Expected file_name, path, video_path, video or videoid, or else chosen and rejected."
    )


def _among(header: Sequence[str], keys: Sequence[str]) -> list[str]:
    """The columns that have one of these folded names, in the order of `keys`."""
    found = [column for column in dict.fromkeys(header) if fold(column) in keys]
    return sorted(found, key=lambda column: keys.index(fold(column)))


def _quoted(columns: Sequence[str]) -> str:
    shown = [f"'{column.strip()[:40]}'" for column in columns[:12]]
    return ", ".join(shown + [f"and {len(columns) - 12} more"] * (len(columns) > 12))


def _webvid_ids(ids: pa.Array, where: Where) -> pa.Array:
    """Ids are numbers, so spreadsheets rewrite them. "12.0" can be undone; "1.07E+09" cannot."""
    ids = pc.utf8_trim_whitespace(ids.fill_null(""))
    if pc.all(pc.ascii_is_decimal(ids)).as_py():
        return ids
    ids = pc.replace_substring_regex(ids, r"^(\d+)\.0$", r"\1")
    rewritten = pc.match_substring_regex(ids, r"^\d+([.,\pZ]\d+)+$|^[\d.,]+[eE]\+\d+$|^\d+\.\d+[eE]\d+$")
    if (index := pc.index(rewritten, True).as_py()) >= 0:
        raise UserError(f"{where(index)}: the id '{ids[index]}' was formatted as a number. Save ids as text.")
    return ids


def _pixels(values: pa.Array) -> NDArray[np.int32]:
    """Whole positive numbers, and 0 for anything else: the file itself knows its size."""
    try:
        numbers = values.cast(pa.int32())
    except pa.ArrowInvalid:
        digits = pc.extract_regex(values.cast(pa.string()), r"^\s*(?P<n>\d{1,9})(?:[.,]0{1,2})?\s*$")
        numbers = pc.struct_field(digits, "n").cast(pa.int32())
    return np.asarray(numbers.fill_null(0), np.int32).clip(0)
