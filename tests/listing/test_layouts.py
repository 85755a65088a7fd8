"""Every text layout, clean and untidy, gives the same samples."""

import pickle
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.layouts import TABLES, WRITERS, table

from cineloom.modules.datasets.listing import read_listing
from cineloom.modules.datasets.listing.rows import MAX_CAPTION_LENGTH
from cineloom.utils.errors import UserError

PAIRS = [
    ("clip", 'A cat, asleep; "so" soft ||| really'),
    ("007", "007"),
    ("café au lait", "Crème brûlée"),
    ("sub/b", "NA"),
    ("c", "null"),
]
EXPECTED = [(f"{name}.mp4", [caption]) for name, caption in PAIRS]
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n  \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
each_layout = pytest.mark.parametrize("key", WRITERS)
each_table = pytest.mark.parametrize("key", TABLES)


@each_layout
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_folder_and_its_listing_file_give_the_samples(write, samples, key, form):
    layout, writer = WRITERS[key]
    files = {name: SAVED_AS[form](text) for name, text in writer(PAIRS).items()}
    folder = write(files | {f"._{name}": b"\0\5\x16\7" for name in files})
    assert samples(folder) == samples(folder, layout=layout) == EXPECTED
    assert all(samples(folder / name) == EXPECTED for name in files)
    listing = read_listing(folder)
    assert (listing.layout, listing.partial) == (layout, layout in ("webvid", "openvid"))


@each_layout
def test_files_are_found_despite_backslashes_case_and_accents(write, key):
    on_disk = [
        "été/a.MP4",
        "videos/b.mp4",
        unicodedata.normalize("NFD", "été/thé.mp4").replace("e\u0301te\u0301", "été"),
    ]
    pairs = [("été\\a", "x"), ("._a", "x"), ("b", "x"), ("été/thé", "x"), ("gone", "x")]
    folder = write(WRITERS[key][1](pairs) | dict.fromkeys(on_disk, ""))
    listing = read_listing(folder)
    assert listing.names.to_pylist() == ["été/a.mp4", "b.mp4", "été/thé.mp4", "gone.mp4"]
    assert all(Path(listing.file(row).path).samefile(folder / name) for row, name in enumerate(on_disk))
    assert listing.file(3).path == str(folder / "videos/gone.mp4")


@each_layout
def test_an_overlong_caption_is_refused_with_its_line(write, samples, key):
    writer, longest = WRITERS[key][1], "é" * MAX_CAPTION_LENGTH
    assert samples(write(writer([("a", "x"), ("b", longest)])))[1] == ("b.mp4", [longest])
    with pytest.raises(UserError, match=r"line \d+.*over the limit of 65,536"):
        samples(write(writer([("a", "x"), ("b", longest + "x")])))


@each_layout
def test_an_empty_caption_gives_no_captions(write, samples, key):
    folder = write(WRITERS[key][1]([("a", " x "), ("b", ""), ("c", "y")]))
    assert samples(folder) == [("a.mp4", ["x"]), ("b.mp4", []), ("c.mp4", ["y"])]


@each_table
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("title", ["", "My clips\n\n", "Video, exported in May\n,,\n", "sep=;\n"])
def test_titles_delimiters_and_padded_headers_change_nothing(write, samples, key, delimiter, title):
    file, _, header, row = TABLES[key]
    text = table([f" {name.upper()} " for name in header], [row(*pair) for pair in PAIRS], delimiter)
    folder = write({file: title + text + delimiter * (len(header) - 1) + "\n"})
    assert samples(folder) == EXPECTED
    assert any("Title" in note for note in read_listing(folder).notes) == bool(title)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_parquet_is_read_whatever_its_string_type(tmp_path, samples, kind):
    names, captions = [name for name, _ in EXPECTED], [caption for _, caption in PAIRS]
    columns = {"file_name": pa.array(names, kind), "caption": pa.array(captions, kind)}
    pq.write_table(pa.table(columns), tmp_path / "metadata.parquet", row_group_size=2)
    assert samples(tmp_path) == EXPECTED


def test_parquet_gives_caption_lists_and_sizes(tmp_path, samples):
    columns = {
        "height": [256.0, None],
        "path": ["a.mp4", "b.PNG"],
        "text": [["x", None, "y"], None],
        "width": [448, 9],
    }
    pq.write_table(pa.table(columns), tmp_path / "clips.parquet")
    listing = read_listing(tmp_path)
    assert samples(tmp_path) == [("a.mp4", ["x", "y"]), ("b.PNG", [])]
    assert listing.sizes.tolist() == [[448, 256], [0, 0]]
    assert (listing.layout, listing.is_image.tolist()) == ("opensora", [False, True])


def test_damaged_parquet_and_embedded_media_are_refused(write):
    folder = write({"cut.parquet": b"PAR1 cut off"})
    with pytest.raises(UserError, match=r"cut\.parquet cannot be read as Parquet"):
        read_listing(folder / "cut.parquet")
    pq.write_table(pa.table({"image": [{"bytes": b"\xff"}], "text": ["x"]}), folder / "inside.parquet")
    with pytest.raises(UserError, match="media stored inside"):
        read_listing(folder / "inside.parquet")


def test_the_fingerprint_follows_the_samples_and_not_their_form(write):
    def fingerprint(key, pairs):
        files = {f"{key}/{name}": text for name, text in WRITERS[key][1](pairs).items()}
        return read_listing(write(files) / key).fingerprint()

    assert len({fingerprint(key, PAIRS) for key in WRITERS}) == 1
    different = [
        [("a", "x"), ("b", "yz")],
        [("a", "xy"), ("b", "z")],
        [("b", "yz"), ("a", "x")],
        [("a", "x"), ("c", "yz")],
        [("a", "x"), ("a", "y"), ("b", "z")],
        [("a", "x"), ("b", "y"), ("b", "z")],
    ]
    assert len({fingerprint("vgen", pairs) for pairs in different}) == len(different)
    assert fingerprint("vgen", [("a", "x"), ("b", "z"), ("a", "y")]) == fingerprint("vgen", different[4])


def test_a_listing_survives_pickling(write):
    listing = read_listing(write(WRITERS["vgen"][1](PAIRS)))
    copy = pickle.loads(pickle.dumps(listing))
    assert (copy.fingerprint(), copy.file(1), copy.captions(1)) == (
        listing.fingerprint(),
        listing.file(1),
        ["007"],
    )


@pytest.mark.parametrize(
    ("name", "layout", "rows"),
    [("actions", "huggingface", 72), ("mixed", "vgen", 10), ("formats", "sidecars", 46)],
)
def test_public_folders_are_detected(outside_data, name, layout, rows):
    listing = read_listing(outside_data / "video" / name)
    assert (listing.layout, len(listing)) == (layout, rows)
    assert all(Path(listing.file(row).path).is_file() and listing.captions(row) for row in range(rows))
