"""Layouts of plain lines: VGen's list, a file of paths beside a file of captions, and Flickr8k's."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, compress, dropwhile, islice

import numpy as np

from ....utils.errors import UserError
from ....utils.storage.paths import Location, in_order
from ....utils.text import text_blocks
from .columns import is_file_column
from .files import is_media, mentions_media, split_suffix
from .rows import SPLIT_NAMES, Entry, Options, Reading, Rows, Split

PATH_FILES = ("videos.txt", "video.txt", "images.txt")
CAPTION_FILES = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
PAIRED_FILES = PATH_FILES + CAPTION_FILES

_FLICKR_LINE = re.compile(r'"?(?P<name>[^\t"]+?)#\d+"?(?: *[\t;,]|\s|$)(?P<caption>.*)')
_SPLIT_LIST = re.compile(rf"(?:.*[^a-z])?({'|'.join(SPLIT_NAMES)})(?:[^a-z]?images)?\.txt")
_FLICKR_FOLDERS = ("images", "Images", "Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images")


def vgen(path: Location, options: Options) -> Reading | None:
    """`path|||caption` on each line."""
    names = [line.partition("|||")[0].strip(' \t"') for line in _first_lines(path) if "|||" in line]
    # A quoted caption in a table may hold "|||" too, but not right after a file's name.
    if any(map(is_media, names)) or (names and options.layout == "vgen"):
        return Reading("vgen", lambda rows: rows.add_entries(_vgen_entries(path, rows)))
    return None


def _vgen_entries(path: Location, rows: Rows) -> Iterator[Entry]:
    file, in_title = str(path), True
    for number, line in enumerate(_lines(path), 1):
        if not line:
            continue
        name, separator, caption = line.partition("|||")
        # A title or a header names no media file.
        in_title = in_title and not mentions_media(line) and (not separator or is_file_column(name))
        if in_title:
            rows.count("Title lines skipped")
        elif separator:
            yield f"{file}, line {number}", name, _unquoted(caption)
        elif line.startswith("#"):
            rows.count("Comment lines skipped")
        else:
            raise UserError(f"{file}, line {number}: expected 'file|||caption', but found no '|||'.")


def two_files(path: Location, options: Options) -> Reading | None:
    """`videos.txt` line by line with a file of captions. `path` is either of the two."""
    if path.name.lower() not in PAIRED_FILES:
        return None
    beside = in_order(path.parent.glob("*.[tT][xX][tT]"))
    paths, captions = (
        [path] if path.name.lower() in names else [file for file in beside if file.name.lower() in names]
        for names in (PATH_FILES, CAPTION_FILES)
    )
    paths = [file for file in paths if options.layout == "two_files" or _holds_paths(file)]
    if not paths:
        return None
    if not captions:
        raise UserError(f"{path} lists files, but none of {', '.join(CAPTION_FILES)} lies beside it.")
    for files in (paths, captions):
        if len(files) > 1:
            names = " or ".join(file.name for file in files)
            raise UserError(f"{path} could pair with {names}. Give the one to use as 'path'.")
    return Reading("two_files", lambda rows: rows.add_entries(_paired_entries(paths[0], captions[0])))


def _holds_paths(path: Location) -> bool:
    lines = _first_lines(path)
    return any(is_media(line.strip('"')) for line in lines) and not any("|||" in line for line in lines)


def _paired_entries(paths: Location, captions: Location) -> Iterator[Entry]:
    """A blank line is an empty caption only if nothing else fits."""
    named, used = (np.fromiter(map(bool, _lines(file)), np.bool_) for file in (paths, captions))
    name_lines, caption_lines = np.flatnonzero(named) + 1, np.flatnonzero(used) + 1
    if len(name_lines) != len(caption_lines):
        if named[len(used) :].any() or not np.isin(caption_lines, name_lines).all():
            raise UserError(
                f"{paths} has {len(name_lines):,} paths, but {captions.name} has {len(caption_lines):,} "
                "captions. They must pair line by line."
            )
        used, caption_lines = named, name_lines
    file, partner = str(captions), paths.name
    numbers = zip(caption_lines.data, name_lines.data, strict=True)
    places = (f"{file}, line {number} (for {partner}, line {other})" for number, other in numbers)
    return zip(places, filter(None, _lines(paths)), compress(_lines(captions), used), strict=True)


def flickr(path: Location, options: Options) -> Reading | None:
    """`name.jpg#0<TAB>caption` lines, beside a list of names for each split. `path` is any of these."""
    if _has_numbered_captions(path):
        return Reading("flickr8k", partial(_read_flickr, path, None))
    if not _split_of(path):
        return None
    beside = (file for file in in_order(path.parent.glob("*token*")) if not is_companion(file))
    captions = next((file for file in beside if file.is_file() and _has_numbered_captions(file)), None)
    return Reading("flickr8k", partial(_read_flickr, captions, path)) if captions else None


def is_companion(path: Location) -> bool:
    """Whether a Flickr8k file only accompanies the file of captions, and is no rival to it."""
    if ".lemma." in path.name:
        return path.with_name(path.name.replace(".lemma.", ".")).is_file()
    return path.name.startswith("._") or _split_of(path) is not None


def _has_numbered_captions(path: Location) -> bool:
    """Another layout's caption may mention `b.jpg#1`, so most lines must start with just one name."""
    matches = [_FLICKR_LINE.match(line) for line in _first_lines(path) if mentions_media(line)]
    names = [match["name"] for match in matches if match and is_media(match["name"])]
    return bool(names) and 2 * sum(not mentions_media(split_suffix(n)[0]) for n in names) >= len(matches)


def _split_of(path: Location) -> Split | None:
    """The split, for a list of names such as `Flickr_8k.devImages.txt`."""
    if not (match := _SPLIT_LIST.fullmatch(path.name.lower())) or not path.is_file():
        return None
    names = [line for line in _first_lines(path) if mentions_media(line)]
    return SPLIT_NAMES[match[1]] if names and all(is_media(name.strip('"')) for name in names) else None


def _read_flickr(path: Location, only: Location | None, rows: Rows) -> None:
    rows.look_in(path, ".", *_FLICKR_FOLDERS, *(f"../{name}" for name in _FLICKR_FOLDERS))
    lists: dict[Split, Location] = {}
    for file in [] if only else in_order(path.parent.iterdir()):
        if file.name[0] != "." and (split := _split_of(file)):
            if lists.setdefault(split, file) != file:
                raise UserError(f"{lists[split]} and {file.name} both list '{split}'. Give one as 'path'.")
            rows.declare(split)
    wanted = rows.options.split
    chosen = only or (lists.get(wanted) if wanted else None)
    listed = {
        line.strip('"').replace("\\", "/"): number
        for file in ([chosen] if chosen else lists.values() if wanted else [])
        for number, line in _flickr_lines(file)
    }
    if lists:  # without a list of its own, training has all that the other lists leave
        rows.declare("train")

    def entries() -> Iterator[Entry]:
        for number, line in _flickr_lines(path):
            if not (match := _FLICKR_LINE.match(line)):
                raise UserError(f"{path}, line {number}: expected 'name.jpg#0<TAB>caption'.")
            if (match["name"].replace("\\", "/") in listed) == bool(chosen):
                yield f"{path}, line {number}", match["name"], _unquoted(match["caption"])

    rows.add_entries(entries())
    if chosen:  # a listed file without a caption is then reported like any other
        rows.add_entries((f"{chosen}, line {number}", name, "") for name, number in listed.items())


def _flickr_lines(path: Location) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, from the first that names a file, with their numbers."""
    filled = ((number, line) for number, line in enumerate(_lines(path), 1) if line)
    return dropwhile(lambda numbered: not mentions_media(numbered[1]), filled)


def _lines(path: Location) -> Iterator[str]:
    """Every line, stripped."""
    return chain.from_iterable(map(str.strip, block.split("\n")[:-1]) for _, block in text_blocks(path))


def _first_lines(path: Location) -> list[str]:
    return list(islice(filter(None, _lines(path)), 50))


def _unquoted(caption: str) -> str:
    """Undo a CSV writer's quoting. Doubled quotes give it away; a plain quotation is left alone."""
    is_quoted = '""' in caption and re.fullmatch(r'"[^"]*(""[^"]*)+"', caption)
    return caption[1:-1].replace('""', '"') if is_quoted else caption
