"""A user's mistake exits 2 with its cause, before any model is built, and nothing is lost."""

import shutil

import pytest
from support import jobs, runs

TRIPWIRE = """
from cineloom import MODEL

@MODEL.register_class()
class Tripwire:
    def __init__(self):
        raise AssertionError("the model was built")
"""


def refused(*arguments, **options):
    result = jobs.run(*arguments, expect=2, **options)
    assert "Traceback" not in result.err and not result.out
    return result.err


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", "train.stpes: unknown key. Did you mean 'steps'?"),
        ("model.type=Tripwir", "Did you mean 'Tripwire'?"),
        ("train.precision=half", "train.precision: should be"),
        ("data.path={tmp}/nowhere", "nowhere"),
        ("data.path={tmp}/empty", "empty"),
        ("data.path=null", "data.path: is not set"),
        ("data.val_path={tmp}/nowhere", "data.val_path: "),
        ("data.sample_fps=[8, 1]", "nothing for the bucket of 4 frames at 1 fps, 16x16: 12 too short"),
        ("init_from={tmp}/nowhere.safetensors", "init_from: no such file"),
        ("resume={tmp}/nowhere", "resume: no such checkpoint folder"),
        ("run_dir={tmp}/tripwire.py/run", "run_dir: cannot make the folder"),
    ],
)
def test_train_refuses_before_building_the_model(tmp_path, clips, override, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "tripwire.py").write_text(TRIPWIRE)
    overrides = [f"imports=[{tmp_path}/tripwire.py]", "model.type=Tripwire", override.format(tmp=tmp_path)]
    assert message in refused("train", *runs.train_arguments(tmp_path / "run", clips, *overrides))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["data.resolution=[18, 16]"],
            "data.resolution: 18x16 does not fit, since VideoDiT takes multiples of 4",
        ),
        ([*runs.UNET, "data.resolution=[16, 15]"], "Both sides must be multiples of 2"),
        (["data.aspect_buckets=[[16, 10]]"], "data.aspect_buckets: 16x10 does not fit"),
        (["model.num_heads=5"], "model.num_heads: "),
        (["model.in_dim=4"], "model.in_dim: is 4, but the data gives 3"),
        (["diffusion={mean_type: eps, zero_terminal_snr: true}"], "eps says nothing about x0 at zero SNR"),
        (["checkpoint.best=val_los", "eval.every=9", "data.val_fraction=0.2"], "Did you mean 'val_loss'?"),
        (["embedder=null"], "embedder: the diffusion task needs one"),
        (["preview={every: 1, steps: 5000}"], "steps"),
    ],
)
def test_train_refuses_what_the_components_cannot_take(tmp_path, clips, overrides, message):
    assert message in refused("train", *runs.train_arguments(tmp_path / "run", clips, *overrides))


def test_a_mistake_on_several_ranks_is_told_once(tmp_path, clips):
    arguments = runs.train_arguments(tmp_path / "run", clips, "data.resolution=[18, 16]")
    assert refused("train", *arguments, ranks=2).count("18x16 does not fit") == 1


def test_a_missing_recipe_suggests_the_nearest():
    assert "Did you mean 't2v'?" in refused("train", "--cfg", "t2b")


def test_another_models_run_is_never_overwritten(tmp_path, clips):
    runs.train(tmp_path, clips)
    before = contents(tmp_path)
    for overrides, message in [
        (runs.UNET, 'model.type: "VideoDiT" -> "UNet3D"'),
        (["model.num_heads=1"], "model.num_heads: 2 -> 1"),
        ([*runs.UNET, "resume=none"], "already holds a run"),
    ]:
        assert message in refused("train", *runs.train_arguments(tmp_path, clips, *overrides))
        assert contents(tmp_path) == before
    shutil.rmtree(tmp_path / "checkpoints")
    assert "another model's records" in refused("train", *runs.train_arguments(tmp_path, clips, *runs.UNET))


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_a_users_own_file_is_never_overwritten(tmp_path, clips, name):
    (tmp_path / name).write_text("mine: 1")
    assert f"has a {name} that no run wrote" in refused("train", *runs.train_arguments(tmp_path, clips))
    assert (tmp_path / name).read_text() == "mine: 1"


def test_a_finished_run_does_not_pretend_to_train_on_other_data(tmp_path, clips):
    run = tmp_path / "run"
    runs.train(run, clips)
    config, lines = (run / "config.yaml").read_text(), runs.metrics(run)
    assert "Nothing to train" in runs.train(run, clips, "train.steps=2", "optimizer.lr=1").err
    other = runs.write_clips(tmp_path / "other", 2)
    assert "has finished, at step 6" in refused("train", *runs.train_arguments(run, other))
    assert "nothing is left" in refused(
        "train", *runs.train_arguments(tmp_path / "new", clips, f"resume={run}")
    )
    assert ((run / "config.yaml").read_text(), runs.metrics(run)) == (config, lines)
