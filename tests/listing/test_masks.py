"""Which file is the loss mask of which row."""

import io
import json
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils.errors import UserError


def masks_of(folder, listing):
    masks = {listing.name(row): listing.mask(row) for row in range(len(listing))}
    return {name: mask and Path(str(mask)).relative_to(folder).as_posix() for name, mask in masks.items()}


def empty(*names):
    return dict.fromkeys(names, "")


@pytest.mark.parametrize("column", ["mask", "Mask Path", "loss_mask"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet"])
def test_a_column_names_masks_for_some_rows(write, column, suffix):
    records = [{"path": "a.mp4", "text": "a"}, {"path": "b.mp4", "text": "b", column: " m\\b.png"}]
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([records[0] | {column: None}, records[1]]), buffer)
    texts = {
        "csv": f"path,text,{column}\na.mp4,a,\nb.mp4,b,m\\b.png\n",
        "jsonl": "".join(json.dumps(record) + "\n" for record in records),
        "json": json.dumps(records),
        "parquet": buffer.getvalue(),
    }
    folder = write({f"metadata.{suffix}": texts[suffix]} | empty("m/b.png"))
    assert masks_of(folder, read_listing(folder)) == {"a.mp4": None, "b.mp4": "m/b.png"}
    assert read_listing(folder, masks=False).masks is None


@pytest.mark.parametrize("value", [True, "yes", {"counts": [1, 2]}])
def test_a_mask_column_about_something_else_is_noted(write, value):
    record = {"path": "a.mp4", "text": "a", "mask": value}
    folder = write({"list.jsonl": json.dumps(record) + "\n"})
    pq.write_table(pa.Table.from_pylist([record]), folder / "list.parquet")
    for listing in map(read_listing, folder.iterdir()):
        assert listing.masks is None and "not read" in listing.notes[0]


def test_merged_rows_keep_their_mask_and_a_listed_mask_is_no_sample(write):
    text = "path,text,mask\na.png,one,\nb.png,b,\na.png,two,b.png\nc.png,c,c2.png\na.png,three,z.png\n"
    folder = write({"train/metadata.csv": text} | empty("train/b.png", "train/c2.png"))
    listing = read_listing(folder)
    assert masks_of(folder, listing) == {"train/a.png": "train/b.png", "train/c.png": "train/c2.png"}
    assert listing.captions(1) == ["c"] and any("gives the file another: 1" in n for n in listing.notes)


def test_a_folder_gives_masks_by_stem_and_is_no_longer_trained_on(write):
    samples = "a.mp4", "b.jpg", "b.mp4", "none.mp4", "x/a.mp4", "x/c.mp4", "y/c.mp4", "y/d.mp4"
    masks = "A.PNG", "b.png", "b.mp4", "x/c.png", "d.mp4.png", "lost.png"
    folder = write(empty(*samples, *(f"masks/{name}" for name in masks)))
    unasked = read_listing(folder)
    assert len(unasked) == 14 and unasked.warnings[0].startswith("6 files, such as masks/A.PNG")
    assert not read_listing(folder, masks=False).warnings
    listing = read_listing(folder, masks=folder / "masks")
    expected = ["A.PNG", "b.png", "b.mp4", None, None, "x/c.png", None, "d.mp4.png"]
    assert masks_of(folder / "masks", listing) == dict(zip(samples, expected, strict=True))
    assert listing.stray_masks == [str(folder / "masks/lost.png")]


def test_a_listing_takes_masks_from_its_column_and_then_from_the_folder(write):
    text = "path,text,mask\na.png,a,\nb.png,b,other.png\nm/a.png,a mask,\n"
    folder = write({"metadata.csv": text} | empty("a.png", "b.png", "m/a.png", "m/b.png", "m/other.png"))
    listing = read_listing(folder, masks=folder / "m")
    assert masks_of(folder, listing) == {"a.png": "m/a.png", "b.png": "m/other.png"}
    assert listing.stray_masks == [str(folder / "m/b.png")]


@pytest.mark.parametrize("has_key", [False, True])
def test_labelled_masks_lie_beside_their_samples_or_in_their_shard(write, has_key):
    folder = write(empty("loose/a.jpg", "loose/a-masklabel.png", "loose/b.jpg", "tars/.keep"))
    with tarfile.open(folder / "tars/0.tar", "w") as tar:
        for name in ("001.mask.png", "001.jpg", "002.jpg"):
            tar.add(folder / "loose/a.jpg", name)
    loose, shards = (
        read_listing(folder / name, masks=folder / name if has_key else None) for name in ("loose", "tars")
    )
    assert masks_of(folder, loose) == {"a.jpg": "loose/a-masklabel.png", "b.jpg": None}
    assert masks_of(folder, shards) == {"0.tar/001.jpg": "tars/0.tar/001.mask.png", "0.tar/002.jpg": None}
    assert shards.file(0).offset > shards.mask(0).offset
    assert loose.differences and shards.differences


def test_a_labelled_mask_serves_only_its_own_folder_and_is_never_a_sample(write):
    files = "a.jpg", "a-MaskLabel.PNG", "a-condlabel.png", "x/a.jpg", "x/gone-masklabel.png"
    folder = write(empty(*files, "gas.mask.jpg") | {"gas.mask.txt": "a gas mask"})
    listing = read_listing(folder)
    assert masks_of(folder, listing) == {"a.jpg": "a-MaskLabel.PNG", "gas.mask.jpg": None, "x/a.jpg": None}
    assert listing.stray_masks == [str(folder / "x/gone-masklabel.png")]
    assert masks_of(folder, read_listing(folder / "a.jpg")) == {"a.jpg": "a-MaskLabel.PNG"}
    unmasked = read_listing(folder, masks=False)
    assert (unmasked.masks, unmasked.names) == (None, listing.names)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ("m", "could be the mask of x/a.mp4 or of y/a.mp4"),
        ("nowhere", "not a folder"),
        ("texts", "no pictures or videos"),
        ("data", "no files such as a-masklabel.png"),
    ],
)
def test_mistakes_are_refused(write, masks, message):
    folder = write(empty("data/x/a.mp4", "data/y/a.mp4", "m/a.png", "texts/a.txt"))
    with pytest.raises(UserError, match=message):
        read_listing(folder / "data", masks=folder / masks)
