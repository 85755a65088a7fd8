"""What every layout writes its rows into: names are tidied, limits checked and repeats merged here."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ....utils.errors import Unreadable, UserError
from ....utils.media.types import IMAGE_SUFFIXES
from ....utils.storage.paths import Location, Storage, normal_path
from .cells import matches
from .crops import CropFormat as CropFormat
from .crops import Crops
from .extras import ExtraColumns, Extras, told_apart
from .files import (
    MEDIA_SUFFIXES,
    STORE_URL,
    LooseFiles,
    ShardFiles,
    has_store_urls,
    printable,
    suffix_pattern,
)
from .listing import Listing, TextColumn, offsets_of, text_lengths
from .mask_column import MaskColumn
from .span_columns import is_telling

MAX_CAPTION_LENGTH = 65_536
MAX_NAME_LENGTH = 4096
BATCH_ROWS = 4096

Split = Literal["train", "val", "test"]
SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
Sizes = NDArray[np.int32] | None
Where = Callable[[int], str]
"""From a position in a batch to its place in the source, such as "list.txt, line 7"."""
Entry = tuple[str, str, str | list[str]]
"""One row: its place in the source, its file name, and its caption or captions."""

_MAC_FILE = r"(^|/)(\._|__MACOSX/)"
_URL = r"^[A-Za-z][A-Za-z0-9+.-]+://"
_CONTROL = r"[\x00\n]"


class Found(NamedTuple):
    """An `Entry` for a file of a folder or a tar, with what only some files have."""

    place: str
    name: str
    captions: list[str]
    repeats: int = 1
    """How often training draws it in one pass."""
    fault: Unreadable | None = None
    """Why the row cannot be used."""
    is_image: bool | None = None
    """None leaves it to the suffix."""


class NotAListing(UserError):
    """A sound file that holds something else."""


@dataclass(frozen=True)
class Options:
    """The keys of a source."""

    root: Location | None = None
    layout: str | None = None
    caption_column: str | None = None
    split: Split | None = None
    names_as_captions: bool = True
    masks: Location | Literal[False] | None = None
    storage: Storage = field(default_factory=Storage)
    frame_rate: float | None = None
    spans: bool | None = None
    crops: CropFormat | Literal[False] | None = None


class Reading(NamedTuple):
    """A file's layout, as judged from its start, and the function that reads all of it."""

    layout: str
    fill: Callable[["Rows"], None]


class Rows:
    """Collects batches of rows, then makes a `Listing` of them."""

    def __init__(self, options: Options, folder: Location) -> None:
        self.options = options
        root = str((options.root or folder).absolute())
        self.loose = LooseFiles(options.storage, root, search=options.root is None)
        self.shards: ShardFiles | None = None
        self.prefix = ""
        """Put before relative names: the folder of a listing that lies below the source's own."""
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.crops = Crops(options.crops or None)
        self.roles_read: set[str] = set()
        """The roles whose columns have held a span's time or a crop."""
        self.unread: dict[str, None] = {}
        """The columns that are not read, and may change what a row means."""
        self._differences: dict[str, None] = {}
        self._splits: set[str] = set()
        self._warned: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._extras = ExtraColumns()
        self._counts: Counter[str] = Counter()
        self._names, self._captions = TextColumn(), TextColumn()
        self._caption_counts: list[NDArray[np.int32]] = []
        self._sizes: list[NDArray[np.int32]] = []
        self._masks = MaskColumn(self._counts)

    def count(self, what: str, number: int = 1) -> None:
        """Add to a note of the form "`what`: total"."""
        self._counts[what] += number

    def warn(self, what: str, example: str, number: int = 1) -> None:
        """Add to a warning of the form "`what`: total, such as `example`". The first example is kept."""
        if number:
            self._warned[what] += number
            self._examples.setdefault(what, example)

    def differs(self, how: str) -> None:
        """Record that the first release read the source otherwise. `how` is a clause on how it reads now."""
        self._differences[how] = None

    def declare(self, split: Split) -> bool:
        """Record that the source has this split, and say whether its rows are wanted."""
        self._splits.add(split)
        return self.options.split in (None, split)

    def look_in(self, listing: Location, *folders: str) -> None:
        """Unless a root is given, also look for files in these folders, which are relative to the listing."""
        if self.options.root is None:
            places = ((listing.parent / folder).absolute() for folder in folders)
            self.loose.further += [normal_path(str(place)) for place in places if place.is_dir()]

    def add(
        self,
        names: pa.Array,
        captions: pa.Array,
        where: Where,
        sizes: Sizes = None,
        masks: pa.Array | None = None,
        extras: Extras | None = None,
    ) -> None:
        """Add rows as a listing file has them. A caption is a string, a list of strings or null."""
        texts, owners = _flatten(captions, where)
        names = pc.utf8_trim_whitespace(names.fill_null(""))
        lengths = text_lengths(names)
        if len(nameless := owners[lengths[owners] == 0]):
            raise UserError(f"{where(int(nameless[0]))}: this caption has no file name.")
        _refuse_long_names(lengths, where)
        names, keep = self._tidy(names, where)
        keep &= lengths > 0
        counts = np.bincount(owners, minlength=len(names))
        other = keep & ~matches(names, suffix_pattern(MEDIA_SUFFIXES) + "$")
        keep &= ~other | (counts > 0)
        self.count("Rows skipped with neither a media file nor a caption", int((other & ~keep).sum()))
        self.count("Rows whose file has no video or image suffix", int((other & keep).sum()))
        if not keep.all():
            names, texts, counts = names.filter(keep), texts.filter(keep[owners]), counts[keep]
            sizes = None if sizes is None else sizes[keep]
            extras = {key: values.filter(keep) for key, values in (extras or {}).items()}
        self._append(names, texts, counts, sizes, self._mask_paths(masks, keep), extras)

    def rejected_names(self, cells: pa.Array, where: Where) -> pa.Array:
        """The second files of pairs, tidied as the first are. A blank cell stays blank."""
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
        _refuse_long_names(text_lengths(cells), where)
        names, _ = self._tidy(cells, where)
        return pc.if_else(pc.equal(cells, ""), cells, names).cast(pa.large_string())

    def add_entries(self, entries: Iterator[Entry], by_id: bool = False) -> None:
        """`add`, row by row. `by_id` says that a name without a media suffix stands for an `.mp4`."""
        for where, (names, captions) in batched(entries):
            self.add(self.with_suffix(names) if by_id else names, captions, where)

    def add_found(self, entries: Iterator[Entry | Found]) -> None:
        """Add files that were found in a folder or a tar. Each becomes one row, under exactly its name."""
        for where, (names, captions, repeats, faults, is_image) in batched(map(_as_cells, entries)):
            texts, owners = _flatten(captions, where)
            is_image = is_image.cast(pa.bool_())
            is_usual = pc.equal(is_image, has_image_suffix(names))
            extras = {"repeats": repeats.cast(pa.int32()), "fault": faults.cast(pa.large_string())}
            extras["is_image"] = pc.if_else(is_usual, None, is_image)
            self._append(names, texts, np.bincount(owners, minlength=len(names)), extras=extras)

    def finish(self, layout: str, path: Location) -> Listing:
        wanted = self.options.split
        if self._splits and wanted and wanted not in self._splits:
            raise UserError(f"{path} has no '{wanted}' split, only: {', '.join(sorted(self._splits))}.")
        if not any(map(len, self._caption_counts)):
            raise UserError(f"{path} has no samples: read as the {layout} layout, it names no file.")
        names, texts = self._names.finish(), self._captions.finish()
        counts = np.concatenate(self._caption_counts)
        sizes = np.concatenate(self._sizes) if any(map(np.any, self._sizes)) else None
        extras = self._extras.finish()
        extras |= self.crops.settle(extras, sizes)
        # Members of tars are found by row number, and are distinct already.
        groups = None if self.shards else told_apart(_repeats(names), extras)
        masks = self._masks.finish(groups, self.loose, self.options.masks or None)
        if masks is not None:
            self.differs("the mask column gives loss masks")
        if groups is not None:
            _, first = np.unique(groups, return_index=True)
            if layout not in ("msrvtt", "coco", "flickr8k"):  # These give each caption a row of its own.
                same = "pair" if "rejected" in extras else "file"
                same += " and the same part of it" * bool({"start", "x"} & extras.keys())
                self.count(
                    f"Rows merged into an earlier row that names the same {same}", len(names) - len(first)
                )
            names, sizes = names.take(first), None if sizes is None else sizes[first]
            extras = {key: values.take(first) for key, values in extras.items()}
            owners = np.repeat(groups, counts)
            counts = np.bincount(owners, minlength=len(first)).astype(np.int32)
            if (owners[1:] < owners[:-1]).any():
                texts = texts.take(np.argsort(owners, kind="stable"))
        is_image = has_image_suffix(names)
        if "is_image" in extras:
            is_image = np.asarray(pc.coalesce(extras["is_image"], is_image))
        self._tell_of_parts(extras)
        pa.default_memory_pool().release_unused()
        return Listing(
            layout=layout,
            path=path,
            names=names,
            is_image=is_image,
            sizes=sizes,
            partial=layout in ("openvid", "webvid"),
            splits=frozenset(self._splits),
            notes=self._all_notes(),
            _captions=pa.LargeListArray.from_arrays(offsets_of(counts), texts),
            _files=self.shards or self.loose,
            masks=masks,
            warnings=self._all_warnings(),
            differences=list(self._differences),
            extras=extras,
        )

    def _tell_of_parts(self, extras: Extras) -> None:
        if "rejected" in extras:
            self.notes.append(
                "Each row is a pair. Any task but `preference` trains on the chosen clips alone."
            )
        if (starts := extras.get("start")) is not None:
            self.count("Rows that are a span of their file", len(starts) - starts.null_count)
            self.differs("a row with a start or an end is that span of its file, and a sample of its own")
        if "x" in extras:
            self.notes += self.crops.notes
            self.differs("a row with a crop is that part of the picture")

    def _all_warnings(self) -> list[str]:
        counted = [f"{what}: {n:,}, such as {self._examples[what]}" for what, n in self._warned.items()]
        what = "Columns that are not read, and may change what a row means"
        unread = _named(what, list(filter(is_telling, self.unread)))
        return [*self.warnings, *self.crops.warnings, *counted, *unread]

    def _all_notes(self) -> list[str]:
        counted = [f"{what}: {count:,}." for what, count in self._counts.items() if count]
        others = [column for column in self.unread if not is_telling(column)]
        return [*self.notes, *counted, *_named("Other columns, which are not read", others)]

    def with_suffix(self, ids: pa.Array) -> pa.Array:
        """`<id>.mp4` for each id that is not a file name already."""
        ids = pc.utf8_trim_whitespace(ids.fill_null(""))
        complete = matches(ids, f"^$|{suffix_pattern(MEDIA_SUFFIXES)}$")
        self.loose.guessed_suffix |= not complete.all()
        return pc.if_else(complete, ids, pc.binary_join_element_wise(ids, ".mp4", ""))

    def _tidy(self, names: pa.Array, where: Where) -> tuple[pa.Array, NDArray[np.bool_]]:
        """Names with forward slashes, and which of them to keep."""
        keep = np.ones(len(names), np.bool_)
        if matches(names, rf'\\|^"|^\./|{_MAC_FILE}|{_URL}|{_CONTROL}').any():
            if len(broken := np.flatnonzero(matches(names, _CONTROL))):
                raise UserError(f"{where(int(broken[0]))}: the file name holds a line break or a null.")
            names = _with_slashes(names)
            keep = ~matches(names, _MAC_FILE)
            self.count("Rows skipped that name macOS '._' files", int((~keep).sum()))
            unread = matches(names, _URL) & ~matches(names, STORE_URL)
            self.count(
                "Rows that name a URL outside object storage, which is never fetched", int(unread.sum())
            )
            self.loose.names_urls |= has_store_urls(names)
        return self._with_prefix(names), keep

    def _with_prefix(self, names: pa.Array) -> pa.Array:
        if not self.prefix:
            return names
        joined = pc.binary_join_element_wise(self.prefix, names, "/")
        return pc.if_else(pc.match_substring_regex(names, f"^/|{STORE_URL}"), names, joined)

    def _mask_paths(self, cells: pa.Array | None, keep: NDArray[np.bool_]) -> pa.Array | None:
        if cells is None or cells.null_count == len(cells) or self.options.masks is False:
            return None
        cells = pc.utf8_trim_whitespace(cells.fill_null("")).filter(keep)
        return pc.if_else(pc.equal(cells, ""), cells, self._with_prefix(_with_slashes(cells)))

    def _append(
        self,
        names: pa.Array,
        texts: pa.Array,
        counts: NDArray[np.intp],
        sizes: Sizes = None,
        masks: pa.Array | None = None,
        extras: Extras | None = None,
    ) -> None:
        self._names.extend(names)
        self._extras.extend(len(names), extras or {})
        self._masks.extend(len(names), masks)
        self._captions.extend(texts)
        self._caption_counts.append(counts.astype(np.int32))
        self._sizes.append(np.broadcast_to(np.int32(0), (len(names), 2)) if sizes is None else sizes)


def counted_from(first: int, unit: str) -> Where:
    """For a batch of consecutive lines or rows. `unit` is such as "list.txt, line"."""
    return lambda index: f"{unit} {first + index}"


def batched(entries: Iterator[Sequence[Any]]) -> Iterator[tuple[Where, list[pa.Array]]]:
    """Batches of rows that each start with their place, with an array for each further field."""
    while batch := list(islice(entries, BATCH_ROWS)):
        places, *columns = zip(*batch, strict=True)
        yield places.__getitem__, [pa.array(column) for column in columns]


def _named(what: str, columns: Sequence[str]) -> list[str]:
    """A line that counts the columns and names the first, if there are any."""
    names = ", ".join(f"'{printable(column[:40])}'" for column in columns[:12])
    return [f"{what}: {len(columns):,} ({names})"] if columns else []


def _as_cells(entry: Entry | Found) -> tuple[Any, ...]:
    """With a null for all that is usual."""
    if not isinstance(entry, Found):
        return *entry, None, None, None
    fault = None if entry.fault is None else printable(str(entry.fault))
    return *entry[:3], None if entry.repeats == 1 else entry.repeats, fault, entry.is_image


def has_image_suffix(names: pa.Array) -> NDArray[np.bool_]:
    return matches(names, suffix_pattern(IMAGE_SUFFIXES) + "$")


def _refuse_long_names(lengths: NDArray[np.int32], where: Where) -> None:
    if len(long := np.flatnonzero(lengths > MAX_NAME_LENGTH)):
        raise UserError(f"{where(int(long[0]))}: the file name is over {MAX_NAME_LENGTH:,} bytes long.")


def _with_slashes(names: pa.Array) -> pa.Array:
    """Paths without quotes, backslashes and a leading `./`."""
    names = pc.replace_substring_regex(names, '^"(.+)"$', r"\1")
    names = pc.replace_substring_regex(names, r"\\+", "/")
    return pc.replace_substring_regex(names, r"^(?:\./+)+(.)", r"\1")


def _flatten(captions: pa.Array, where: Where) -> tuple[pa.Array, NDArray[np.int64]]:
    """The stripped captions that are not blank, and the row of each."""
    owners = np.arange(len(captions))
    if pa.types.is_list(captions.type):
        owners = np.repeat(owners, np.asarray(pc.list_value_length(captions).fill_null(0)))
        captions = captions.flatten().cast(pa.string())  # Empty lists have no type of item.
    texts = pc.utf8_trim_whitespace(captions.fill_null(""))
    lengths = text_lengths(texts)
    for index in np.flatnonzero(lengths > MAX_CAPTION_LENGTH):
        if (length := len(texts[index].as_py())) > MAX_CAPTION_LENGTH:
            raise UserError(
                f"{where(int(owners[index]))}: the caption is {length:,} characters long, over the limit of "
                f"{MAX_CAPTION_LENGTH:,}. Shorten it."
            )
    return (texts, owners) if lengths.all() else (texts.filter(lengths > 0), owners[lengths > 0])


def _repeats(names: pa.Array) -> NDArray[np.int32] | None:
    """For each row, the rank of its name in order of first appearance. None if no name repeats."""
    # Sorted hashes rule out repeats in a tenth of the memory that a table of all names takes.
    hashes = np.empty(len(names), np.int64)
    for start in range(0, len(names), BATCH_ROWS):
        batch = names[start : start + BATCH_ROWS].to_numpy(zero_copy_only=False)
        hashes[start : start + BATCH_ROWS] = np.fromiter(map(hash, batch), np.int64)
    hashes.sort()
    if (hashes[1:] != hashes[:-1]).all():
        return None
    encoded = names.dictionary_encode()
    return None if len(encoded.dictionary) == len(names) else np.asarray(encoded.indices)
