"""The rows of folders without a listing: media files and frame folders, captioned by their sidecars."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....utils.errors import Unreadable
from ....utils.media.types import MediaFile
from ....utils.storage.paths import Location, read_each
from .files import is_media, media_file, printable, split_suffix
from .frame_folders import Clip
from .kohya import Concept, find_concepts
from .labels import MASK_LABEL, sort_media
from .leftovers import Leftovers
from .rows import Found, Rows
from .sidecars import Caption, CaptionTally, Content, Sidecars, content, contents, fold_name, read_caption
from .walk import Folder


class _Sample(NamedTuple):
    folder: Folder
    media: str | None
    """None is the folder itself, as a clip."""
    sidecars: list[Location]


def read_loose(folders: list[Folder], clips: dict[str, Clip], rows: Rows) -> tuple[str, list[MediaFile]]:
    """Add the samples of a walk. Returns the name of its layout, and the masks that lie beside them."""
    concepts = find_concepts([folder for folder in folders if folder.prefix not in clips], rows)
    masks: list[MediaFile] = []
    _add(_samples(folders, clips, masks, rows), folders[0], concepts, rows)
    if clips:
        rows.differs("a folder of numbered frames is one clip")
        rows.notes.append(
            f"Folders of numbered pictures read as one clip each: {len(clips):,}. "
            "If they are photos, set 'layout: sidecars'."
        )
    return "kohya" if concepts else "frame_folders" if clips else "sidecars", masks


def read_file(folder: Folder, name: str, rows: Rows) -> list[MediaFile]:
    """Add one media file of `folder`. Returns its labelled masks."""
    sidecars = [folder.path / sidecar for sidecar in Sidecars(folder.files, rows.options).of(name)]
    _add(iter([_Sample(folder, name, sidecars)]), folder, {}, rows)
    stems = fold_name(name), fold_name(split_suffix(name)[0])
    masks = [mask for mask in sort_media(folder.files)[1] if fold_name(re.sub(MASK_LABEL, "", mask)) in stems]
    return [media_file(rows.options.storage, str((folder.path / mask).absolute())) for mask in masks]


def _samples(
    folders: list[Folder], clips: dict[str, Clip], masks: list[MediaFile], rows: Rows
) -> Iterator[_Sample]:
    """Also collects `masks`, and counts the files that are of no use."""
    leftovers = Leftovers()
    of_clips: dict[Location, set[str]] = {}
    for path in (path for clip in clips.values() for path in clip.sidecars):
        of_clips.setdefault(path.parent, set()).add(path.name)
    for folder in folders:
        media, labels = sort_media(folder.files)
        masks += (media_file(rows.options.storage, str((folder.path / n).absolute())) for n in labels)
        used = {*labels, *of_clips.get(folder.path, ())}
        if clip := clips.get(folder.prefix):
            used.update(clip.frames)
            yield _Sample(folder, None, clip.sidecars)
        else:
            sidecars = Sidecars(folder.files, rows.options)
            for name in media:
                used.update(found := sidecars.of(name), [name])
                yield _Sample(folder, name, [folder.path / sidecar for sidecar in found])
            if any(is_media(name) for name in folder.files if name not in used):
                rows.differs("conditioning images are no samples")
        leftovers.add((name for name in folder.files if name not in used), folder.prefix)
    leftovers.report(rows)


def _add(samples: Iterator[_Sample], top: Folder, concepts: dict[str, Concept], rows: Rows) -> None:
    def entries() -> Iterator[Found]:
        for sample, sidecars in read_each(top.path, _fetch, samples):
            caption = read_caption(sidecars, rows.options)
            if caption.captions is None and rows.options.caption_column:
                detail = f"'caption_column' is set, but {_path(sample)} has no .json file to read it from."
                caption = Caption([], fault=Unreadable("bad caption file", detail))
            tally.add(caption)
            yield _entry(sample, caption, _concept(sample, concepts), rows)

    rows.loose.search = False
    tally = CaptionTally(rows)
    rows.add_found(entries())
    tally.finish()


def _fetch(sample: _Sample) -> tuple[_Sample, Sequence[Content]]:
    return sample, contents(sample.sidecars, content)


def _path(sample: _Sample) -> Location:
    return sample.folder.path / sample.media if sample.media else sample.folder.path


def _concept(sample: _Sample, concepts: dict[str, Concept]) -> Concept | None:
    """A clip has that of the folder above it."""
    prefix = sample.folder.prefix
    return concepts.get(prefix if sample.media else prefix[: prefix.rfind("/", 0, -1) + 1])


def _entry(sample: _Sample, caption: Caption, concept: Concept | None, rows: Rows) -> Found:
    folder, media, _ = sample
    captions = caption.captions
    if concept and not captions and not caption.fault:
        captions = [concept.caption]
        rows.count("Files without a caption, captioned with their folder's name")
        rows.differs("a folder such as '10_zxq robot' captions its files that have no caption")
    elif captions is None and not rows.options.names_as_captions:
        captions = []
        rows.count("Files without a caption file")
    elif captions is None:
        stem = split_suffix(media)[0] if media else folder.name
        captions = [unicodedata.normalize("NFC", printable(stem)).replace("_", " ")]
        rows.count("Files without a caption file, captioned with their names")
    elif captions and "\n" in captions[0].strip():
        rows.count("Caption files of several lines, each read as one caption")
    if (repeats := concept.repeats if concept else 1) > 1:
        rows.differs("a folder such as '10_zxq robot' repeats its files")
    real = folder.prefix + media if media else folder.prefix[:-1] or folder.name
    name = printable(real)
    if name != real or not media:
        rows.loose.exact[name] = str(_path(sample).absolute())
    if not media:
        rows.loose.frame_folders.add(name)
    return Found(caption.place or name, name, captions, repeats, caption.fault, None if media else False)
