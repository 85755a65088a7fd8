"""Which layout a listing file has.

To add a layout, write a function that looks at the start of a file and returns a `Reading`, or None if the
file is something else. Put it in `RECOGNISERS`, and its name in `LAYOUTS`.
"""

from collections.abc import Callable

from ....utils.errors import UserError
from ....utils.storage.paths import Location
from .columns import TABLE_LAYOUTS
from .delimited import delimited
from .json_listing import json_file
from .lines import flickr, two_files, vgen
from .parquet import parquet
from .rows import NotAListing, Options, Reading

LAYOUTS = (
    "sidecars",
    "vgen",
    "id_map",
    "two_files",
    "msrvtt",
    "coco",
    "flickr8k",
    "webdataset",
    *TABLE_LAYOUTS,
)

RECOGNISERS: dict[str, tuple[Callable[[Location, Options], Reading | None], ...]] = {
    **dict.fromkeys((".txt", ".list", ".lst"), (two_files, vgen, flickr, delimited)),
    **dict.fromkeys((".csv", ".tsv", ".token"), (vgen, flickr, delimited)),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), (json_file,)),
    ".parquet": (parquet,),
}
_ADVICE = {
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip", ".7z", ".rar"), "is compressed. Unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "is a spreadsheet. Save it as CSV"),
}


def recognise(path: Location, options: Options) -> Reading:
    """How to read a listing file. A file with an unknown suffix is tried as text."""
    suffix = path.suffix.lower()
    if suffix in _ADVICE:
        raise UserError(f"{path} {_ADVICE[suffix]}.")
    if path.stat().st_size == 0:
        raise NotAListing(f"{path} has no samples: the file is empty.")
    for recogniser in RECOGNISERS.get(suffix, RECOGNISERS[".txt"]):
        if reading := recogniser(path, options):
            if options.layout not in (None, reading.layout):
                raise NotAListing(
                    f"{path} has the {reading.layout} layout, but 'layout' is {options.layout}."
                )
            if options.caption_column and reading.layout in ("vgen", "two_files", "flickr8k"):
                raise UserError(f"{path} has no columns ({reading.layout} layout). Remove 'caption_column'.")
            return reading
    raise NotAListing(f"{path} has none of these layouts: {', '.join(LAYOUTS)}.")
