"""A short form of benchmarks/learning.py."""

import runpy

import numpy as np
import pytest
from support import jobs, runs

import cineloom
from cineloom.modules.datasets.synthetic.moving_shapes import write_sample_set

pytestmark = pytest.mark.long

benchmark = runpy.run_path(str(jobs.ROOT / "benchmarks/learning.py"))
SAMPLE, observe, score = (benchmark[name] for name in ("SAMPLE", "observe", "score"))


@pytest.fixture(scope="module")
def sample_set(tmp_path_factory):
    return write_sample_set(tmp_path_factory.mktemp("shapes") / "set")


def test_the_measure_reads_real_clips_and_gives_a_still_one_no_direction(sample_set):
    for _, colour, shape, direction in SAMPLE.captions():
        clip = cineloom.read_clip(sample_set / f"{colour}_{shape}_{direction}_00.mp4", 8, 8, size=(32, 32))
        assert observe(clip, SAMPLE) == (colour, direction)
    assert observe(np.stack([clip[0]] * 8), SAMPLE) == (colour, None)
    assert observe(np.zeros_like(clip), SAMPLE) == (None, None)


def test_one_frame_of_another_colour_makes_a_clip_unsteady(sample_set):
    red, blue = (
        cineloom.read_clip(sample_set / f"{colour}_circle_left_00.mp4", 8, 8) for colour in ("red", "blue")
    )
    clips, asked = [red, np.concatenate([red[:7], blue[7:]])], [("", "red", "circle", "left")] * 2
    assert score(clips, asked, SAMPLE)["colour"] == 1
    assert benchmark["steady"](clips, asked, SAMPLE) == 0.5


def test_the_default_recipe_learns_colour_and_direction(sample_set, tmp_path):
    asked = SAMPLE._replace(colours=("red", "blue"), directions=("left", "right")).captions()
    lines = [
        f"{path}|||{text}" for text, *words in asked for path in sample_set.glob("_".join(words) + "_*.mp4")
    ]
    (tmp_path / "list.txt").write_text("\n".join(sorted(lines)))
    short = {"auto_encoder.fit_steps": 600, "train.steps": 1800, "ema.decay": 0.99, "preview.every": 0}
    short |= {
        "auto_encoder.fit_batch_size": 8,
        "data.batch_sizes.1": 16,
        "schedule.type": "cosine",
        "schedule.warmup_steps": 100,
    }
    short |= {"data.val_fraction": 0}  # rows are held out by their paths, which differ from run to run
    run = cineloom.train("t2v", short | {"run_dir": tmp_path / "run", "data.path": tmp_path / "list.txt"})

    losses = runs.losses(run)
    assert np.mean(losses[-10:]) < 0.6 * losses[0]
    shares = score(cineloom.load(run).generate([text for text, *_ in asked * 4]), asked * 4, SAMPLE)
    assert min(shares.values()) >= 0.85, shares  # guessing between the two of each gives 0.5


def test_without_data_the_default_recipe_writes_its_own_and_previews_it(tmp_path):
    run = cineloom.train("t2v", {"run_dir": tmp_path, "auto_encoder.fit_steps": 2, "train.steps": 2})
    assert len(list((run / "sample_data").glob("*.mp4"))) == 576
    assert (run / "samples/step_00000002/0000.mp4").is_file()
    assert cineloom.load(run).generate("a red circle moving left", steps=2).shape == (1, 8, 32, 32, 3)
