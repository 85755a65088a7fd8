"""Flickr8k's layout: `name.jpg#0<TAB>caption` lines, with a list of names for each split beside them."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ....utils.errors import UserError
from ....utils.text import text_blocks
from .files import is_media, mentions_media, split_suffix
from .id_maps import Entry, add_entries
from .lines import first_lines
from .rows import SPLIT_NAMES, Options, Reading, Rows, Split

_LINE = re.compile(r'"?(?P<name>[^\t"]+?)#\d+"?(?: *[\t;,]|\s|$)(?P<caption>.*)')
_SPLIT_LIST = re.compile(rf"(?:.*[^a-z])?({'|'.join(SPLIT_NAMES)})(?:[^a-z]?images)?\.txt")
_IMAGE_FOLDERS = ("images", "Images", "Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images")


def flickr(path: Path, options: Options) -> Reading | None:
    """`path` is the file of captions, or one of the lists of names."""
    if _has_captions(path):
        return Reading("flickr8k", partial(_read, path, None))
    if not _split_of(path):
        return None
    beside = (file for file in sorted(path.parent.glob("*token*")) if not is_companion(file))
    captions = next((file for file in beside if file.is_file() and _has_captions(file)), None)
    return Reading("flickr8k", partial(_read, captions, path)) if captions else None


def is_companion(path: Path) -> bool:
    """Whether a file of this layout only accompanies the file of captions, and is no rival to it."""
    if ".lemma." in path.name:
        return path.with_name(path.name.replace(".lemma.", ".")).is_file()
    return path.name.startswith("._") or _split_of(path) is not None


def _has_captions(path: Path) -> bool:
    """Another layout's caption may mention `b.jpg#1`, so most lines must start with just one name."""
    matches = [_LINE.match(line) for line in first_lines(path) if mentions_media(line)]
    names = [match["name"] for match in matches if match and is_media(match["name"])]
    return bool(names) and 2 * sum(not mentions_media(split_suffix(n)[0]) for n in names) >= len(matches)


def _split_of(path: Path) -> Split | None:
    """The split, for a list of names such as `Flickr_8k.devImages.txt`."""
    if not (match := _SPLIT_LIST.fullmatch(path.name.lower())) or not path.is_file():
        return None
    names = [line for line in first_lines(path) if mentions_media(line)]
    return SPLIT_NAMES[match[1]] if names and all(is_media(name.strip('"')) for name in names) else None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, from the first that names a file."""
    started = False
    for first, block in text_blocks(path):
        for number, line in enumerate(map(str.strip, block.split("\n")), first):
            if line and (started := started or mentions_media(line)):
                yield number, line


def _unquoted(caption: str) -> str:
    """Undo a CSV writer's quoting, where doubled quotes give it away."""
    return caption[1:-1].replace('""', '"') if re.fullmatch(r'"[^"]*(""[^"]*)+"', caption) else caption


def _read(path: Path, only: Path | None, rows: Rows) -> None:
    rows.look_in(path, ".", *_IMAGE_FOLDERS, *(f"../{name}" for name in _IMAGE_FOLDERS))
    lists: dict[Split, Path] = {}
    for file in [] if only else sorted(path.parent.iterdir()):
        if file.name[0] != "." and (split := _split_of(file)):
            if lists.setdefault(split, file) != file:
                raise UserError(f"{lists[split]} and {file.name} both list '{split}'. Give one as 'path'.")
            rows.declare(split)
    wanted = rows.options.split
    chosen = only or (lists.get(wanted) if wanted else None)
    listed = {
        line.strip('"').replace("\\", "/"): number
        for file in ([chosen] if chosen else lists.values() if wanted else [])
        for number, line in _lines(file)
    }
    if lists:  # without a list of its own, training has all that the other lists leave
        rows.declare("train")

    def entries() -> Iterator[Entry]:
        for number, line in _lines(path):
            if not (match := _LINE.match(line)):
                raise UserError(f"{path}, line {number}: expected 'name.jpg#0<TAB>caption'.")
            if (match["name"].replace("\\", "/") in listed) == bool(chosen):
                yield number, match["name"], [_unquoted(match["caption"])]

    rows.joined = True
    add_entries(path, entries(), rows, by_id=False)
    if chosen:  # a listed file without a caption is then reported like any other
        add_entries(chosen, ((number, name, []) for name, number in listed.items()), rows, by_id=False)
