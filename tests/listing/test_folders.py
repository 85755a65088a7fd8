import os
import sys
from pathlib import Path

import pytest

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils.errors import UserError


def test_sidecars_are_found_at_any_depth_in_a_fixed_order(write, samples):
    folder = write(
        {
            "z/deep/c.JPG": "",
            "z/deep/c.TXT": "Crème\r\n".encode("utf-16"),
            "b.mp4": "",
            "b.mp4.txt": "thé".encode("cp1252"),
            "B b.MOV": "",
            "B b.txt": "\ufeffNA\n",
            "cafe\u0301.png": "",
            "café.txt": "",
            "cafz.png": "",
            "cafz.json": '{"caption": ["x", "y"]}',
            "z/red_fox_2.webp": "",
        }
    )
    assert samples(folder) == [
        ("B b.MOV", ["NA"]),
        ("b.mp4", ["thé"]),
        ("cafz.png", ["x", "y"]),
        ("cafe\u0301.png", []),
        ("z/red_fox_2.webp", ["red fox 2"]),
        ("z/deep/c.JPG", ["Crème"]),
    ]
    listing = read_listing(folder)
    assert listing.is_image.tolist() == [False, False, True, True, True, True]
    assert listing.notes[0] == "Files without a caption file, captioned with their names: 1."


def test_a_sidecar_of_several_lines_is_one_caption(write):
    listing = read_listing(write({"a.mp4": "", "a.txt": "A cat.\r\n\r\nIt sleeps.\r\n"}))
    assert listing.captions(0) == ["A cat.\n\nIt sleeps."]
    assert "several lines" in listing.notes[0]


def test_one_media_file_is_a_source(write, samples):
    folder = write({"a.mp4": "", "a.txt": "x", "b.mp4": ""})
    assert samples(folder / "a.mp4") == [("a.mp4", ["x"])]


def test_hidden_files_and_run_folders_are_skipped(write, samples):
    hidden = [
        "._a.mp4",
        ".cache/b.mp4",
        "__MACOSX/c.mp4",
        "run/config.yaml",
        "run/log.txt",
        "run/samples/0.mp4",
    ]
    assert samples(write(dict.fromkeys(["a.mp4", *hidden], ""))) == [("a.mp4", ["a"])]


def test_linked_folders_are_followed_once(write, samples):
    folder = write(dict.fromkeys(["data/real/a.mp4", "elsewhere/b.mp4"], ""))
    links = {
        "data/alias": "data/real",
        "data/more": "elsewhere",
        "data/real/up": ".",
        "elsewhere/back": "data",
    }
    for link, target in (links | {"data/self": "data/self"}).items():
        (folder / link).symlink_to(folder / target)
    assert [name for name, _ in samples(folder / "data")] == ["more/b.mp4", "real/a.mp4"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf8_is_still_found(write):
    name = os.fsdecode(b"caf\xe9.mp4")
    folder = write({name: ""})
    listing = read_listing(folder)
    assert (listing.name(0), listing.file(0).path) == ("caf%E9.mp4", str(folder / name))


def test_sidecars_with_the_names_of_listings_stay_sidecars(write, samples):
    stems = ["list", "metadata", "prompt", "train", "videos"]
    files = {f"{stem}.mp4": "" for stem in stems} | {f"{stem}.txt": f"a {stem} ||| here" for stem in stems}
    strays = {
        "orphan.txt": "video, text, logo",
        "README.txt": "See train.mp4",
        "config.json": '{"name": "x"}',
    }
    assert samples(write(files | strays)) == [(f"{stem}.mp4", [f"a {stem} ||| here"]) for stem in stems]


def test_a_listing_with_the_name_of_a_sidecar_stays_a_listing(write, samples):
    folder = write({"train.mp4": "", "train.txt": "train.mp4|||a train\n"})
    assert samples(folder) == [("train.mp4", ["a train"])]


def test_a_listing_and_sidecars_that_disagree_need_a_choice(write, samples):
    folder = write({"a.mp4": "", "a.txt": "x", "metadata.csv": "file_name,text\na.mp4,x\n"})
    assert samples(folder) == [("a.mp4", ["x"])]
    write({"a.txt": "y"})
    with pytest.raises(
        UserError, match=r"metadata\.csv \(layout: huggingface\).*a\.txt \(layout: sidecars\)"
    ):
        samples(folder)
    assert samples(folder, layout="sidecars") == [("a.mp4", ["y"])]
    assert samples(folder, layout="huggingface") == [("a.mp4", ["x"])]


def test_two_listings_need_a_choice(write, samples):
    folder = write({"list.txt": "a.mp4|||x\n", "metadata.csv": "file_name,text\na.mp4,y\n"})
    with pytest.raises(UserError, match=r"list\.txt \(layout: vgen\), metadata\.csv .*'layout'"):
        samples(folder)
    assert samples(folder, layout="vgen") == [("a.mp4", ["x"])]


@pytest.mark.parametrize(
    ("name", "text"), [("metadata.csv", "a,b\n1,2\n"), ("clips.json", '{"a": {"caption": ')]
)
def test_file_names_never_stand_in_for_a_broken_listing(write, samples, name, text):
    folder = write({"a.mp4": "", name: text})
    with pytest.raises(UserError, match=f"{name}.*layout: sidecars"):
        samples(folder)
    assert samples(folder, layout="sidecars") == [("a.mp4", ["a"])]


def test_listings_named_for_splits_declare_them(write, samples):
    folder = write({"train.txt": "a.mp4|||x\n", "val.txt": "b.mp4|||y\n"})
    assert read_listing(folder).splits == {"train", "val"}
    assert samples(folder) == [("a.mp4", ["x"]), ("b.mp4", ["y"])]
    assert samples(folder, split="val") == [("b.mp4", ["y"])]


def test_hugging_face_split_folders_declare_splits(write, samples):
    for split in ("train", "validation"):
        folder = write(
            {f"{split}/metadata.csv": f"file_name,text\na.mp4,{split}\n", f"{split}/videos/a.mp4": ""}
        )
    assert samples(folder, split="val") == [("validation/a.mp4", ["validation"])]
    assert read_listing(folder, split="train").file(0).path == f"{folder}/train/videos/a.mp4"


def test_a_listing_in_a_subfolder_does_not_hide_other_media(write):
    folder = write({"annotations/list.txt": "a.mp4|||x\n", "videos/a.mp4": ""})
    with pytest.raises(UserError, match=r"annotations/list\.txt.*videos/a\.mp4.*'root'"):
        read_listing(folder)


def test_a_missing_or_empty_source_says_what_was_looked_for(write):
    folder = write({"notes.txt": "hello"})
    with pytest.raises(UserError, match=r"has no samples\. Looked for video and image files"):
        read_listing(folder)
    with pytest.raises(UserError, match=r"nowhere does not exist\. Looked in"):
        read_listing(Path("nowhere"))
