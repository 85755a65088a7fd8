"""COCO's caption files: `images` and `annotations`, which join on the image's id."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ....utils.errors import UserError
from .id_maps import Entry, add_entries, fields
from .json_stream import section
from .rows import NotAListing, Rows


def is_coco(path: Path, start: Mapping[str, Any], caption_key: str) -> bool:
    """`start` has the document's first members, each list cut to its first item."""
    first = {k: v[0] for k, v in start.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    image, annotation = first.get("images", {}), first.get("annotations", {})
    if {"id", "file_name"} <= image.keys() and caption_key not in image and not annotation:
        _, item = next(section(path, "annotations"), (0, None))  # they lie beyond a long list of images
        annotation = item if isinstance(item, dict) else {"image_id": None}
    if "image_id" in annotation and caption_key not in annotation:
        raise NotAListing(f"{path} is a COCO file whose annotations are without a '{caption_key}'.")
    return "image_id" in annotation and "file_name" not in annotation


def read_coco(path: Path, rows: Rows) -> None:
    # As published, `annotations/captions_val2017.json` goes with the folder `val2017`.
    folder = path.stem.removeprefix("captions_")
    rows.look_in(path, ".", folder, f"images/{folder}", f"../{folder}", f"../images/{folder}", "../images")
    files: dict[str, str] = {}

    def images() -> Iterator[Entry]:
        for line, (key, name) in fields(path, "images", "id", "file_name"):
            if not name or files.setdefault(key, name) != name:
                problem = f"is both {files[key]} and {name}" if name else "has no 'file_name'"
                raise UserError(f"{path}, line {line}: the image with the id {key} {problem}.")
            yield line, name, []

    def annotations() -> Iterator[Entry]:
        caption_key = rows.options.caption_column or "caption"
        for line, (key, caption) in fields(path, "annotations", "image_id", caption_key):
            if key in files:
                yield line, files[key], [caption]
            else:
                rows.count("Annotations skipped whose image is not in 'images'")

    add_entries(path, images(), rows, by_id=False)
    add_entries(path, annotations(), rows, by_id=False)
