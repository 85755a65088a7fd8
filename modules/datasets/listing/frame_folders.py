"""Which folders of numbered pictures are one clip each."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ....utils.media.types import frame_names
from ....utils.storage.paths import Location
from .files import is_media, printable, split_suffix
from .kohya import may_be_concept
from .labels import is_label
from .rows import Rows
from .sidecars import SIDECAR_SUFFIXES, Sidecars, is_caption_file
from .walk import Folder

_FRAME = re.compile(r"(?<![a-z])frames?(?![a-z])", re.IGNORECASE)
_EVEN_SHARE = 0.8  # of the steps between numbers; a camera's photos have gaps wherever one was deleted


class Clip(NamedTuple):
    folder: Folder
    frames: list[str]
    sidecars: list[Location]


def find_clips(folders: Sequence[Folder], rows: Rows) -> dict[str, Clip]:
    """The folders of a walk that are clips, by prefix.

    A clip's pictures are one series, without captions of their own. It has a caption file as a whole, or lies
    below the top and calls its pictures frames. `layout: frame_folders` asks for neither.
    """
    layout = rows.options.layout
    if layout == "sidecars":
        return {}
    by_path = {folder.path: folder for folder in folders}
    beside = cache(lambda parent: Sidecars(by_path[parent].files, rows.options))
    with_media_below = {up for f in folders if any(map(is_media, f.files)) for up in f.path.parents}
    clips = {}
    for folder in folders:
        if folder.path in with_media_below or not (frames := _series(folder)):
            continue
        if folder.prefix:
            parent = folder.path.parent
            sidecars = [parent / name for name in beside(parent).of(folder.name, folder.name)]
        else:
            sidecars = _beside_top(folder)
        sidecars += _within(folder, rows)
        steps = _steps(frames)
        is_even = steps.count(min(steps)) >= _EVEN_SHARE * len(steps)
        has_caption, says_frame = any(map(is_caption_file, sidecars)), bool(_FRAME.search(frames[0]))
        # Stills for an adapter are often cut from a video, and keep the names of its frames.
        may_be_bare = bool(folder.prefix) and not may_be_concept(folder.name)
        name = printable(folder.prefix or folder.name)
        if (
            layout == "frame_folders"
            or (has_caption and is_even)
            or (says_frame and (has_caption or may_be_bare))
        ):
            clips[folder.prefix] = Clip(folder, frames, sidecars)
            if len(set(steps)) > 1:
                rows.warn("Frame folders with gaps in their numbers, which play without a pause", name)
        elif has_caption or says_frame or (is_even and may_be_bare):
            rows.count(
                "Folders of numbered pictures read as photos ('layout: frame_folders' makes each a clip)"
            )
    return clips


def _series(folder: Folder) -> list[str]:
    """The frames, if they are all the folder's media but for a stray or two, and none has a sidecar."""
    media = [name for name in folder.files if is_media(name) and not is_label(name)]
    sidecars = Sidecars(name for name in folder.files if split_suffix(name)[1] != ".json")
    if len(media) < 2 or any(map(sidecars.of, media)):
        return []
    frames = frame_names(folder.files)
    if len(frames) < 2 or len(media) - len(frames) > (2 if len(frames) > 4 else 0):
        return []
    # JSON beside each frame may hold a pose as well as a caption.
    records = Sidecars(folder.files).of(frames[0])
    return [] if any(is_caption_file(folder.path / name) for name in records) else frames


def _steps(frames: list[str]) -> list[int]:
    """How far each frame's number is from the one before. Of several, the last that changes counts."""
    numbers = [[int(digits) for digits in re.findall("[0-9]+", name)] for name in frames]
    return [
        next((b - a for a, b in zip(one[::-1], other[::-1], strict=False) if a != b), 0)
        for one, other in pairwise(numbers)
    ]


def _beside_top(top: Folder) -> list[Location]:
    parent = (top.path if top.path.name == top.name else top.path.resolve()).parent
    paths = (parent / (top.name + suffix) for suffix in SIDECAR_SUFFIXES) if top.name else ()
    return [path for path in paths if path.is_file()]


def _within(folder: Folder, rows: Rows) -> list[Location]:
    sidecars = Sidecars(folder.files, rows.options)
    stems = dict.fromkeys((folder.name, "caption", "prompt"))
    return [folder.path / name for stem in stems for name in sidecars.of(stem, stem)]
