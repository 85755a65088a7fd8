"""Untidy caption files, and the files that no row uses, in folders and in shards alike."""

import io
import json

import pytest
from PIL import Image
from support.layouts import tar

from cineloom.modules.datasets.listing import read_listing
from cineloom.modules.datasets.video.inputs import media_files
from cineloom.utils.errors import UserError

RTF = rb"{\rtf1\ansi\ansicpg1252{\fonttbl\f0\fcharset0 Arial;}\f0\fs24 a caf\'e9 \uc0\u55357 \u56328 }"


@pytest.fixture(params=["folder", "shard"])
def listed(request, write):
    def read(files):
        files = {name: data if isinstance(data, bytes) else data.encode() for name, data in files.items()}
        return read_listing(write(files if request.param == "folder" else {"s.tar": tar(files)}))

    return read


def captioned(*contents):
    return {
        f"{n}.{kind}": data for n, text in enumerate(contents) for kind, data in (("jpg", ""), ("txt", text))
    }


def test_code_pages_and_rtf_are_read_and_each_encoding_is_shown(listed):
    texts = {
        "cp932": "猫がソファで寝ている",
        "cp1250": "pies biegnie przez łąkę",
        "cp1251": "кошка спит на диване",
    }
    listing = listed(captioned(*(text.encode(page) for page, text in texts.items()), RTF))
    assert [listing.captions(row)[0] for row in range(4)] == [*texts.values(), "a café 🐈"]
    for page, text in texts.items():
        assert any(page in note and text in note for note in listing.notes)
    assert len(listing.differences) == 2


def test_a_listing_file_has_its_encoding_shown_too(write):
    folder = write({"list.txt": b"a.mp4|||" + "кошка спит на диване".encode("cp1251")})
    assert "cp1251, not UTF-8: 1" in " ".join(read_listing(folder).notes)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("b.txt", b"\0\0\0\x18ftypmp42\0\0"),
        ("b.json", '{"caption": '),
        ("b.txt", "x" * 70_000),
        ("b.txt", r"{\rtf1 \u55357 }"),
    ],
    ids=["binary", "json", "long", "rtf"],
)
def test_one_bad_sidecar_is_one_unusable_row(listed, name, data):
    with pytest.raises(UserError, match=name):
        listed({"b.jpg": "", name: data})
    listing = listed(captioned("good") | {"b.jpg": "", name: data})
    assert (listing.captions(0), listing.fault(0)) == (["good"], None)
    assert listing.fault(1).kind == "bad caption file" and name in listing.fault(1).detail


def test_an_empty_sidecar_yields_to_a_full_one(listed):
    listing = listed(captioned("\ufeff\r\n") | {"0.caption": "full"})
    assert (listing.captions(0), listing.warnings) == (["full"], []) and listing.differences


def test_skipped_files_and_unused_captions_are_counted(listed):
    others = {
        "0.caption": "lost",
        "gone.txt": "orphan",
        "a.psd": "",
        "b.PSD": "",
        "c.cr2": "",
        "Thumbs.db": "",
    }
    listing = listed(captioned("kept") | others)
    assert sorted(warning.replace("s.tar/", "").rpartition(", such")[0] for warning in listing.warnings) == [
        "Caption files not used, since no sample takes them: 1",
        "Caption files not used, since their sample has another: 1",
        "Files skipped with the suffix .cr2: 1",
        "Files skipped with the suffix .psd: 2",
    ]
    assert not listing.differences


def test_heic_files_are_photos_and_animated_images_are_clips(listed):
    def picture(kind, frames):
        first, *rest = (Image.new("RGB", (8, 8), (80 * n, 0, 0)) for n in range(frames))
        first.save(buffer := io.BytesIO(), kind, save_all=True, append_images=rest)
        return buffer.getvalue()

    stills = {"a.HEIC": "", "b.webp": picture("webp", 1), "c.png": picture("png", 1)}
    listing = listed(stills | {"d.webp": picture("webp", 2), "e.png": picture("png", 2), "f.apng": ""})
    assert listing.is_image.tolist() == [True] * 3 + [False] * 3
    assert len(listing.differences) == 2


def test_what_a_listing_leaves_out_is_counted(write):
    files = dict.fromkeys(["videos/a.mp4", "videos/b.mp4", "more/c.jpg", "videos/a-masklabel.png"], "")
    folder = write(files | {"videos/a.txt": "x", "metadata.csv": "file_name,text\na.mp4,x\n"})
    listing = read_listing(folder)
    assert listing.warnings == [
        f"Media files that the listing leaves out: 2, such as {folder}/more/c.jpg",
        f"Caption files not used, since the listing gives the captions: 1, such as {folder}/videos/a.txt",
    ]
    assert listing.mask(0).path == f"{folder}/videos/a-masklabel.png"


def test_a_prepared_folder_is_its_listing_wherever_it_lies(write, samples, tmp_path):
    def lines(*starts):
        row = {"path": str(tmp_path / "raw/a.mp4"), "caption": "a shot"}
        return "".join(json.dumps(row | {"start": start, "end": start + 1}) + "\n" for start in starts)

    own = {"metadata.jsonl": lines(0, 2), "dropped.jsonl": lines(1), "review.html": "", "review/0.jpg": ""}
    own |= {"clips/0.mp4": "", ".prepare/state": ""}
    write(
        {f"raw/sets/out/{name}": text for name, text in own.items()} | {"raw/a.mp4": "", "raw/a.txt": "all"}
    )
    for path in ("raw/sets/out", "raw/sets/out/metadata.jsonl", "raw/sets"):
        assert not read_listing(tmp_path / path).warnings
        assert [file.excerpt.start for file in media_files(tmp_path / path)] == [0, 2]
    assert samples(tmp_path / "raw") == [("a.mp4", ["all"])]
    assert "sets/out/" in read_listing(tmp_path / "raw").warnings[0]
    assert [file.path for file in media_files(tmp_path / "raw")] == [str(tmp_path / "raw/a.mp4")]
    (tmp_path / "raw/sets/out/metadata.jsonl").unlink()
    with pytest.raises(UserError, match=r"no metadata\.jsonl yet"):
        read_listing(tmp_path / "raw/sets/out")


def test_a_span_in_a_json_caption_is_named_as_unread(write):
    listing = read_listing(write({"a.mp4": "", "a.json": '{"caption": "x", "start": 2, "end": 4, "id": 7}'}))
    assert listing.warnings[0].endswith("may change what a row means: 2 ('start', 'end')")
    assert listing.notes == ["Other columns, which are not read: 1 ('id')"]
