"""Telling the JSON layouts apart."""

from typing import Any

from ....utils.storage.paths import Location
from .columns import is_caption_column, is_file_column
from .files import LooseFiles, is_media
from .id_maps import coco_entries, msrvtt_entries, read_id_map
from .json_stream import JsonStream, section
from .records import record_list, record_sequence
from .rows import BATCH_ROWS, NotAListing, Options, Reading

_KEYS_TO_JUDGE_BY = 256


def json_file(path: Location, options: Options) -> Reading:
    """Judge by content, since JSON Lines are often named `.json`."""
    stream = JsonStream(path)
    opening, place = stream.peek(), stream.place
    if opening == "[":
        return record_list(path, options, None)
    if opening != "{":
        raise NotAListing(f"{place}: expected JSON that starts with '[' or '{{'.")
    start, whole = _start_of_object(stream)
    on_one_line = stream.place == place
    if options.layout != "id_map":
        more_follow = whole and stream.peek() in ("{", ",")
        if more_follow or _is_record(start):
            return record_sequence(path, options, on_one_line)
        items = {k: v[0] for k, v in start.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
        if _is_coco(path, items, options.caption_column or "caption"):
            return Reading("coco", lambda rows: rows.add_entries(coco_entries(path, rows)))
        for key, item in items.items():
            has_caption = _has_caption(item, options)
            if key == "sentences" or (key == "videos" and "video_id" in item and not has_caption):
                return Reading(
                    "msrvtt", lambda rows: rows.add_entries(msrvtt_entries(path, rows), by_id=True)
                )
            if has_caption and any(map(is_file_column, item)) and "images" not in start:
                return record_list(path, options, key)
    if options.layout == "id_map" or _is_id_map(path, start, options):
        return Reading("id_map", lambda rows: read_id_map(path, rows))
    raise NotAListing(
        f'{place}: expected records with a file and a caption, {{id: {{"caption": ...}}}}, '
        "{file name: [captions]}, MSR-VTT's 'videos' and 'sentences', or COCO's 'images' and 'annotations'. "
        "If its keys are ids, set 'layout: id_map'."
    )


def _start_of_object(stream: JsonStream) -> tuple[dict[str, Any], bool]:
    """The first members of an object, with each list cut to its first item, and whether that is all."""
    start: dict[str, Any] = {}
    for key in stream.members():
        if len(start) == _KEYS_TO_JUDGE_BY:
            return start, False
        if stream.peek() != "[":
            start[key] = stream.value()
            continue
        start[key] = []
        for count, _ in enumerate(stream.items()):
            item = stream.value()
            start[key] = start[key] or [item]
            if count == BATCH_ROWS and isinstance(item, dict):  # So long a list is the listing itself.
                return start, False
    return start, True


def _is_record(start: dict[str, Any]) -> bool:
    files = [value for key, value in start.items() if is_file_column(key) and isinstance(value, str)]
    return any(map(is_media, files)) or bool(files and any(map(is_caption_column, start)))


def _is_id_map(path: Location, start: dict[str, Any], options: Options) -> bool:
    storage, root = options.storage, str(options.root or path.parent)
    files = LooseFiles(storage, root, search=options.root is None, guessed_suffix=True)
    for key, value in start.items():
        if isinstance(value, dict):
            if _has_caption(value, options):
                return True
        # Any settings file maps keys to text, so these keys must name media.
        elif is_media(key.strip()) or storage.is_file(files.find(f"{key.strip()[:60]}.mp4", 0).path):
            return True
    return False


def _is_coco(path: Location, items: dict[str, Any], caption_key: str) -> bool:
    """`items` has the first item of each list at the document's start."""
    image, annotation = items.get("images", {}), items.get("annotations", {})
    if {"id", "file_name"} <= image.keys() and caption_key not in image and not annotation:
        _, item = next(section(path, "annotations"), ("", None))  # they lie beyond a long list of images
        annotation = item if isinstance(item, dict) else {"image_id": None}
    if "image_id" in annotation and caption_key not in annotation:
        raise NotAListing(f"{path} is a COCO file whose annotations are without a '{caption_key}'.")
    return "image_id" in annotation and "file_name" not in annotation


def _has_caption(record: dict[str, Any], options: Options) -> bool:
    return any(map(is_caption_column, record)) or options.caption_column in record
