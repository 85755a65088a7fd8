"""A preview's columns are labelled."""

import numpy as np
import pytest
from PIL import Image
from support import runs

import cineloom
from cineloom.utils.interfaces.training import LabelledPicture
from cineloom.utils.pictures import labelled

LONG = "sample with first_frame and a_condition_with_a_very_long_name without text or fps"


def ink(pixels):
    return (pixels < 100).all(axis=-1)


@pytest.mark.parametrize(("width", "height"), [(32, 32), (16, 64), (64, 128), (832, 480)])
def test_each_label_stays_whole_in_its_column_and_covers_nothing(width, height):
    clip = np.random.default_rng(0).integers(0, 256, (2, height, width, 3), np.uint8)
    picture = LabelledPicture.of([("reconstruction", clip), ("", clip), (LONG, clip)], 8, "a caption")
    frames, _, _ = picture
    drawn = labelled(frames, picture.columns)
    factor = drawn.shape[2] // frames.shape[2]
    top = drawn.shape[1] - factor * height
    assert np.array_equal(drawn[:, top::factor, ::factor], frames) and top % 2 == 0
    word, nothing, long = np.split(ink(drawn[1, :top]), 3, axis=1)
    assert word.any() and not nothing.any() and long.sum() > 4 * word.sum()
    assert not long[:, :2].any() and not long[:, -3:].any() and not long[-1].any()
    rows = np.flatnonzero(word.any(axis=1))
    assert len(rows) == rows[-1] - rows[0] + 1  # one line


def test_the_files_and_the_sheet_say_what_each_column_is(clips, tmp_path):
    stills = "data={frame_lens: [1], sample_fps: [8]}"
    more = ["conditions=[edges]", "preview={every: 1, count: 1, prompts: [a]}", "train.steps=1"]
    runs.train(tmp_path, clips, stills, *more)
    folder = tmp_path / "samples/step_00000001"
    sheet, row = np.asarray(Image.open(folder / "sheet.png")), 0
    for name, labels in (
        ("0000", ["sample"]),
        ("0001", ["real", "reconstruction", "sample", "sample with edges"]),
    ):
        blank = np.zeros((1, 16, 16 * len(labels), 3), np.uint8)
        heading = labelled(blank, [(label, 16) for label in labels])[0, :-96]
        picture = np.asarray(Image.open(folder / f"{name}.png"))
        assert np.array_equal(picture[: len(heading)], heading)
        assert np.array_equal(sheet[row : row + len(heading), : heading.shape[1]], heading)
        row += len(picture)

    pipeline = cineloom.load(tmp_path)
    spec = {"type": "SideBySide", "steps": 1, "inputs": [["y", "fps"], ["y"], ["fps"]]}
    visual = cineloom.VISUAL.build(spec, task=pipeline.task, prompts=["a"], examples=None, seed=0)
    columns = visual.render(pipeline.task.model, 0).columns
    assert columns == [("sample", 16), ("sample without fps", 16), ("sample without text", 16)]
