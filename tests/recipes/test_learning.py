"""The measures of benchmarks/learning.py, and a short form of it."""

import runpy

import numpy as np
import pytest
from support import jobs, runs

import cineloom
from cineloom.modules.datasets.synthetic.moving_shapes import write_sample_set

pytestmark = pytest.mark.long

shapes = runpy.run_path(str(jobs.ROOT / "benchmarks/shapes.py"))
SAMPLE, observe, score = (shapes[name] for name in ("SAMPLE", "observe", "score"))
ALL_RIGHT = {"colour": 1, "outline": 1, "direction": 1}


@pytest.fixture(scope="module")
def sample_set(tmp_path_factory):
    return write_sample_set(tmp_path_factory.mktemp("shapes") / "set")


def read(path):
    return cineloom.read_clip(path, 8, 8, size=(32, 32))


def test_the_measures_read_the_sample_set_and_give_a_still_clip_no_direction(sample_set):
    asked = SAMPLE.captions()
    clips = [read(sample_set / f"{'_'.join(words)}_00.mp4") for _, *words in asked]
    assert score(clips, asked, SAMPLE) == ALL_RIGHT
    assert observe(np.stack([clips[0][0]] * 8), SAMPLE) == ("red", None)
    assert observe(np.zeros_like(clips[0]), SAMPLE) == (None, None)


@pytest.mark.parametrize("name", ["other", "unseen"])
def test_the_measures_read_the_further_sets(tmp_path, name):
    words = shapes["SETS"][name]
    words = words._replace(directions=dict(list(words.directions.items())[:2]))
    folder, asked = shapes["write_set"](tmp_path / name, words, per_caption=1).parent, words.captions()
    assert score([read(folder / f"{n}.mp4") for n in range(len(asked))], asked, words) == ALL_RIGHT


def test_each_measure_sees_its_own_fault_alone(sample_set):
    red, blue, square = (
        read(sample_set / f"{name}_left_00.mp4") for name in ("red_circle", "blue_circle", "red_square")
    )
    faults = {
        "colour": np.concatenate([red[:7], red[7:, ..., ::-1]]),
        "outline": square,
        "direction": red[::-1],
    }
    for name, clip in [*faults.items(), ("colour", blue)]:
        assert score([clip], [("", "red", "circle", "left")], SAMPLE) == ALL_RIGHT | {name: 0}


def test_the_default_recipe_learns_colour_outline_and_direction(sample_set, tmp_path):
    asked = SAMPLE._replace(colours=("red", "blue"), directions=("left", "right")).captions()
    lines = [
        f"{path}|||{text}" for text, *words in asked for path in sample_set.glob("_".join(words) + "_*.mp4")
    ]
    (tmp_path / "list.txt").write_text("\n".join(sorted(lines)))
    short = {"train.steps": 500, "data.batch_sizes.8": 16, "preview.every": 0}
    short |= {"data.val_fraction": 0}  # rows are held out by their paths, which differ from run to run
    run = cineloom.train("t2v", short | {"run_dir": tmp_path / "run", "data.path": tmp_path / "list.txt"})

    losses = runs.losses(run)
    assert np.mean(losses[-10:]) < 0.6 * losses[0]
    shares = score(cineloom.load(run).generate([text for text, *_ in asked * 4]), asked * 4, SAMPLE)
    assert min(shares.values()) >= 0.85, shares  # guessing gives 0.5 at most


def test_without_data_the_default_recipe_writes_its_own_and_previews_it(tmp_path):
    run = cineloom.train("t2v", {"run_dir": tmp_path, "auto_encoder.fit_steps": 2, "train.steps": 2})
    assert len(list((run / "sample_data").glob("*.mp4"))) == 576
    assert (run / "samples/step_00000002/0000.mp4").is_file()
    assert cineloom.load(run).generate("a red circle moving left", steps=2).shape == (1, 8, 32, 32, 3)
