"""What COCO and Flickr8k have beyond the other layouts."""

import json
from pathlib import Path

import pytest

from cineloom import UserError
from cineloom.modules.datasets.listing import read_listing

FLICKR = {
    "Flickr8k.token.txt": "a.jpg#0\tOne .\na.jpg#1\tTwo .\nb.jpg#0\tB\nc.jpg#0\tC\nd.jpg.1#0\tStray\n",
    "Flickr8k.lemma.token.txt": "a.jpg#0\tone\n",
    "Flickr_8k.trainImages.txt": "a.jpg\n",
    "Flickr_8k.devImages.txt": "b.jpg\n",
    "Flickr_8k.testImages.txt": "c.jpg\nuncaptioned.jpg\n",
    "Flicker8k_Dataset/a.jpg": "",
    "readme.txt": "Please cite us",
}
COCO = {
    "info": {"year": 2017},
    "images": [{"id": 7, "file_name": "b.jpg"}, {"id": 3, "file_name": "a.jpg"}],
    "annotations": [
        {"image_id": i, "caption": text} for i, text in [(3, "x"), (7, "y\n"), (3, "z"), (9, "?")]
    ],
}


def test_flickrs_lists_declare_its_splits(write, samples):
    folder = write(FLICKR)
    for path in (folder, folder / "Flickr8k.token.txt"):
        assert samples(path, split="train") == [("a.jpg", ["One .", "Two ."])]
        assert samples(path, split="val") == [("b.jpg", ["B"])]
        assert samples(path, split="test") == [("c.jpg", ["C"]), ("uncaptioned.jpg", [])]
    assert samples(folder / "Flickr_8k.devImages.txt", split="train") == [("b.jpg", ["B"])]
    assert Path(read_listing(folder).file(0).path) == folder / "Flicker8k_Dataset/a.jpg"


def test_without_a_list_of_its_own_training_has_the_rest(write, samples):
    folder = write({name: text for name, text in FLICKR.items() if "train" not in name})
    assert [name for name, _ in samples(folder, split="train")] == ["a.jpg", "d.jpg.1"]


def test_a_malformed_flickr_line_is_named(write):
    with pytest.raises(UserError, match=r"token\.txt, line 2: expected"):
        read_listing(write({"token.txt": "a.jpg#0\tOne\nb.jpg Two\n"}))


@pytest.mark.parametrize("keys", [list(COCO), list(COCO)[::-1]])
def test_coco_joins_on_ids_and_finds_the_published_folder(write, samples, keys):
    name = "annotations/captions_val2017.json"
    folder = write({name: json.dumps({key: COCO[key] for key in keys}), "val2017/b.jpg": ""})
    assert samples(folder / name) == [("b.jpg", ["y"]), ("a.jpg", ["x", "z"])]
    listing = read_listing(folder / name)
    assert Path(listing.file(0).path) == folder / "val2017/b.jpg"
    assert listing.notes == ["Annotations skipped whose image is not in 'images': 1."]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"annotations": [{"image_id": 3, "bbox": [0, 0, 1, 1]}]}, "without a 'caption'"),
        (
            {"images": [{"id": 3, "file_name": "a.jpg"}, {"id": 3, "file_name": "b.jpg"}]},
            "is both a.jpg and b.jpg",
        ),
    ],
)
def test_coco_files_that_cannot_be_joined_are_refused(write, change, cause):
    with pytest.raises(UserError, match=cause):
        read_listing(write({"coco.json": json.dumps(COCO | change)}) / "coco.json")


def test_the_published_root_folders_are_read(write):
    files = {f"flickr/{'' if '/' in name else 'Flickr8k_text/'}{name}": text for name, text in FLICKR.items()}
    files |= {"kaggle/captions.txt": "image,caption\na.jpg,One\n", "kaggle/Images/a.jpg": ""}
    boxes = {
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(5000)],
        "annotations": [{"image_id": 1}],
    }
    for split in ("train", "val"):
        files[f"coco/annotations/captions_{split}2017.json"] = json.dumps(COCO)
        files[f"coco/annotations/instances_{split}2017.json"] = json.dumps(boxes)
        files[f"coco/{split}2017/{'b' if split == 'train' else 'a'}.jpg"] = ""
    folder = write(files)
    for name in ("flickr", "kaggle", "coco"):
        assert Path(read_listing(folder / name, split="train").file(0).path).is_file()
    assert read_listing(folder / "coco").splits == {"train", "val"}


def test_a_caption_that_mentions_a_numbered_picture_does_not_make_a_table_flickrs(write, samples):
    folder = write({"metadata.csv": "file_name,text\na.jpg,like b.jpg#1 but red\n"})
    assert samples(folder) == [("a.jpg", ["like b.jpg#1 but red"])]
