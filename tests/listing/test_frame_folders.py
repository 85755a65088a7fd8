"""Which folders of numbered pictures are clips."""

import numpy as np
import pytest
from PIL import Image
from support.data import opened

from cineloom.modules.datasets.listing import read_listing
from cineloom.modules.datasets.listing.sidecars import SidecarWriter
from cineloom.modules.datasets.video.inputs import media_files
from cineloom.utils.errors import UserError


def numbered(pattern, numbers=range(3)):
    return {pattern.format(number): "" for number in numbers}


def test_a_folder_of_frames_is_one_clip_at_a_rate_that_is_named(write, samples):
    files = numbered("walk/frame_{:05}.png") | numbered("x/take.01/{}.JPG", range(8, 12))
    files |= numbered("red_fox/frame{}.png") | numbered("jump/{}.png") | {"a.jpg": "", "a.txt": "a photo"}
    captions = {"walk.txt": "walks", "x/take.01.json": '{"caption": "takes"}', "jump/caption.txt": "jumps"}
    folder = write(files | captions)
    assert samples(folder) == [
        ("a.jpg", ["a photo"]),
        ("jump", ["jumps"]),
        ("red_fox", ["red fox"]),
        ("walk", ["walks"]),
        ("x/take.01", ["takes"]),
    ]
    listing = read_listing(folder)
    assert listing.is_image.tolist() == [True, False, False, False, False]
    assert (listing.file(3).path, listing.file(3).frame_rate) == (str(folder / "walk"), 16)
    assert "Frame folders play at 16 fps, the default of the source key 'frame_rate'." in listing.notes
    assert listing.differences and not listing.warnings
    assert read_listing(folder, frame_rate=30).file(4).frame_rate == 30
    assert samples(folder / "walk") == [("walk", ["walks"])]
    assert len(samples(folder, layout="sidecars")) == 14


@pytest.mark.parametrize(
    "files",
    [
        numbered("a/frame_{}.png") | {"a/frame_1.txt": "its own", "a.txt": "x"},
        numbered("a/{}.png") | {f"a/{n}.json": '{"caption": "its own"}' for n in range(3)} | {"a.txt": "x"},
        numbered("a/IMG_{:04}.jpg", [1, 7, 30]) | {"a.txt": "x"},
        numbered("a/{:04}.jpg"),
        numbered("10_robot/frame_{}.png"),
        numbered("frame_{}.png"),
    ],
)
def test_numbered_photos_stay_photos(write, files):
    assert read_listing(write(files)).is_image.tolist() == [True] * 3


def test_the_layout_makes_clips_of_bare_series_and_gaps_are_named(write):
    folder = write(numbered("a/{:04}.jpg", [1, 2, 9]) | numbered("b/{:04}.jpg"))
    assert any("layout: frame_folders" in note for note in read_listing(folder).notes)
    assert "'frame_rate' does nothing" in read_listing(folder, frame_rate=8).warnings[0]
    listing = read_listing(folder, layout="frame_folders")
    assert listing.names.to_pylist() == ["a", "b"]
    assert "gaps" in listing.warnings[0] and listing.warnings[0].endswith("1, such as a/")
    with pytest.raises(UserError, match="no folder of numbered pictures"):
        read_listing(write({"c/cat.jpg": ""}) / "c", layout="frame_folders")


def test_a_listing_may_name_a_frame_folder(write):
    listing = read_listing(write(numbered("videos/walk/{}.png") | {"list.csv": "path,text\nwalk,walks\n"}))
    assert listing.file(0).path.endswith("videos/walk") and listing.file(0).frame_rate == 16
    assert any("16 fps" in note for note in listing.notes) and not listing.warnings


def test_a_frame_folder_takes_a_still_mask_or_a_folder_of_them(write):
    files = numbered("d/a/frame_{}.png") | numbered("d/b/frame_{}.png") | {"d/a-masklabel.png": ""}
    folder = write(files | numbered("m/b/{}.png"))
    listing = read_listing(folder / "d", masks=folder / "m", frame_rate=5)
    assert listing.mask(0).path == str(folder / "d/a-masklabel.png")
    assert (listing.mask(1).path, listing.mask(1).frame_rate) == (str(folder / "m/b"), 5)
    assert not listing.stray_masks


def test_predict_takes_a_frame_folder_as_one_input_and_no_masks(write, samples):
    folder = write(numbered("take.1/frame_{}.png") | {"a.jpg": "", "a-masklabel.png": ""})
    photo, clip = media_files(folder)
    assert (photo.path, clip.path, clip.frame_rate) == (str(folder / "a.jpg"), str(folder / "take.1"), 16)
    SidecarWriter().write(folder / "take.1", "written")
    assert samples(folder)[1] == ("take.1", ["written"])


def test_by_default_a_recipe_takes_each_frame_once(write, tmp_path):
    folder = write({"d/walk.txt": "walks", "d/walk/.keep": ""}) / "d"
    for number in range(4):
        Image.new("L", (16, 16), 50 * number).save(folder / f"walk/{number}.png")
    fingerprints = set()
    for rate in (8, 24):
        with opened(tmp_path, folder, f"data.sample_fps=[1, {rate}]") as (splits, _):
            train = splits["train"]
            video = train.load(0, train.buckets[1], np.random.default_rng(0))["video"]
            assert np.unique(video).tolist() == [0, 50, 100, 150]
            fingerprints.add(train.fingerprint())
    assert len(fingerprints) == 2
