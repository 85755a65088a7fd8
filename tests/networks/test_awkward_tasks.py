import json

import pytest
import torch
from support import cluster, jobs, runs

from cineloom import read_clip
from cineloom.engine.checkpoint.stored import checkpoint_folder

PLUGINS = f"imports=[{cluster.HERE / 'network_plugins.py'}]"


def train(run_dir, *overrides, **options):
    return cluster.train(run_dir, PLUGINS, *overrides, **options)


@pytest.mark.parametrize(
    "options",
    [
        ["task.type=Irregular", "model.type=Skipping", "train.activation_checkpointing=full"],
        ["task.type=Irregular", "model.type=Skipping"],
        ["task.type=Attached"],
    ],
    ids=["recomputed blocks that ranks call differently", "the same, plain", "a head on the model"],
)
def test_it_trains_and_evaluates_as_on_one_rank(tmp_path, options):
    options = [*options, "train.steps=3", "eval.every=3", "optimizer={type: SGD, lr: 0.1, momentum: 0.9}"]
    train(tmp_path / "one", *options, "train.grad_accum=8")
    momenta = [t for key, t in runs.tensors(tmp_path / "one").items() if "head" in key or "critic" in key]
    assert momenta and all(momentum.any() for momentum in momenta)
    for strategy, ranks in [("ddp", 2), ("fsdp", 2), ("hsdp", 4)]:
        spread = [f"parallel.strategy={strategy}", f"train.grad_accum={8 // ranks}"]
        train(tmp_path / strategy, *options, *spread, ranks=ranks)
        runs.assert_same_state(tmp_path / strategy, tmp_path / "one", 1e-5)
        expected = [pytest.approx(line, rel=1e-4) for line in runs.metrics(tmp_path / "one")]
        assert runs.metrics(tmp_path / strategy) == expected


@pytest.mark.parametrize("optimizer", ["Counting", "Factored"])
def test_an_optimizers_unusual_state_is_sharded_and_resumed(tmp_path, optimizer):
    options = [f"optimizer={{type: {optimizer}, lr: 0.01}}", "model.type=Skipping", "checkpoint.every=3"]
    train(tmp_path / "one", *options, "train.grad_accum=2")
    train(tmp_path / "fsdp", *options, "parallel.strategy=fsdp", ranks=2)
    runs.assert_same_state(tmp_path / "fsdp", tmp_path / "one", 1e-5)
    resume = f"resume={checkpoint_folder(tmp_path / 'fsdp', 3)}"
    for strategy in ("fsdp", "ddp"):
        train(tmp_path / f"as {strategy}", *options, resume, f"parallel.strategy={strategy}", ranks=2)
        runs.assert_same_state(
            tmp_path / f"as {strategy}",
            tmp_path / "fsdp",
            1e-5 * (strategy == "ddp"),
        )


def test_a_module_that_is_not_named_is_frozen_or_never_meets_a_gradient(tmp_path):
    train(tmp_path / "frozen", "task={type: Plain, use: frozen}")
    train(tmp_path / "idle", "task={type: Plain, use: idle}")
    assert runs.losses(tmp_path / "frozen") == runs.losses(tmp_path / "idle")
    assert runs.latest(tmp_path / "frozen").networks == ["model"]
    for use, ranks in {"trained": 2, "late": 1, "tensor": 1}.items():
        result = train(tmp_path / use, f"task={{type: Plain, use: {use}}}", ranks=ranks, expect=2)
        assert "has weights that are neither trained nor frozen" in result.err


def test_an_optimizer_whose_state_cannot_be_stored_is_refused_at_its_first_update(tmp_path):
    assert "cannot be stored" in train(tmp_path, "optimizer={type: Counting, as_numpy: true}", expect=2).err
    assert len(runs.losses(tmp_path)) == 1


@pytest.mark.parametrize("source", ["seed", "init_from"])
def test_a_copy_within_another_module_starts_as_the_model(tmp_path, source):
    options = ["model.type=Skipping", "train.steps=1", "optimizer.lr=0"]
    if source == "init_from":  # which lacks the head
        train(tmp_path / "start", *options, "seed=7")
        options.append(f"init_from={tmp_path / 'start'}")
    train(tmp_path / "run", *options, "task.type=Copying", "parallel.strategy=fsdp", ranks=2)
    model, critic = (
        runs.latest(tmp_path / "run").trained_weights("raw", name) for name in ("model", "critic")
    )
    torch.testing.assert_close({key: critic[f"body.{key}"] for key in model}, model, rtol=0, atol=0)
    assert json.loads(jobs.run("evaluate", tmp_path / "run").out)["val_one"] == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.mistake=load", "load_state_dict does nothing"),
        ("task.mistake=write", "sharding would lose what its loss writes"),
        ("lora.rank=2", "would freeze the 'head'"),
    ],
)
def test_what_would_be_lost_in_silence_is_refused(tmp_path, override, message):
    options = ["model.type=Skipping", "task.type=Copying", "parallel.strategy=fsdp", override]
    assert message in train(tmp_path, *options, ranks=2, expect=2).err


def test_a_hook_may_call_the_sharded_model(tmp_path):
    train(tmp_path / "one", "hooks=[Probe]", "train.grad_accum=2")
    train(tmp_path / "fsdp", "hooks=[Probe]", "parallel.strategy=fsdp", ranks=2)
    runs.assert_same_state(tmp_path / "fsdp", tmp_path / "one", 2e-5)
    one, many = ([line["probe"] for line in runs.metrics(tmp_path / name)] for name in ("one", "fsdp"))
    assert many == pytest.approx(one, abs=1e-4) and len(set(one)) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("role: null", "its 'head' has weights that are neither trained nor frozen"),
        ("role: shared", "the networks 'model' and 'head' share weights"),
        ("role: own, name: a/b", "needs a name of letters"),
        ("role: own, name: model", "should be the task's model"),
        ("role: own, options: {every: 0}", "a whole number above 0"),
        ("role: own, options: {optimizer: {lrr: 1}}", "'head': optimizer.lrr: AdamW has no such argument"),
        ("role: own, init_from: nowhere.pt", "starts from nowhere.pt, which does not exist"),
    ],
)
def test_a_mistake_in_the_networks_is_refused_and_leaves_no_run(tmp_path, arguments, message):
    assert message in train(tmp_path / "run", f"task={{type: Configured, {arguments}}}", expect=2).err
    assert not (tmp_path / "run").exists()


def test_terms_beside_the_loss_are_only_logged_and_may_know_the_step(tmp_path):
    task = ["task={type: Configured, role: own}", "eval.every=6"]
    train(tmp_path / "bare", *task)
    train(tmp_path / "terms", *task, "task.terms=[made]", "checkpoint.best=val_made")
    assert runs.losses(tmp_path / "terms") == runs.losses(tmp_path / "bare")
    lines = runs.metrics(tmp_path / "terms")
    assert [line["made"] for line in lines] == [0, 1, 2, 3, 4, 5] and lines[-1]["val_made"] == 6
    assert "a loss term named 'lr'" in train(tmp_path / "taken", *task, "task.terms=[lr]", expect=2).err


def test_a_network_starts_from_its_own_file_which_a_resume_does_not_need(tmp_path):
    weights = torch.nn.Linear(5, 5).state_dict()
    torch.save(weights, file := tmp_path / "head.pt")
    task = f"task={{type: Configured, role: own, init_from: {file}, options: {{optimizer: {{lr: 0}}}}}}"
    train(tmp_path / "run", task, "train.steps=1")
    file.unlink()
    train(tmp_path / "run", task, "train.steps=2")
    torch.testing.assert_close(runs.latest(tmp_path / "run").trained_weights("raw", "head"), dict(weights))
    result = train(tmp_path / "run", task, "task.options.optimizer.type=SGD", expect=2)
    assert "trained the network 'head' with AdamW" in result.err


@pytest.mark.parametrize("task", ["Painting", "Delegating"])
def test_a_task_with_only_generate_samples_with_the_options_that_it_names(tmp_path, task):
    train(tmp_path, f"task.type={task}", "train.steps=1")
    sample = ["sample", tmp_path, "--prompt", "a", "--out", tmp_path]
    jobs.run(*sample)
    assert read_clip(tmp_path / "0000.mp4", 4, 8).shape == (4, 16, 16, 3)
    for options, level in {(): 7, ("--steps", 9): 9}.items():
        jobs.run(*sample, "--frames", 1, *options)
        assert (read_clip(tmp_path / "0000.png", 1, 1) == level).all()
    assert (
        f"guidance: the task '{task}' has no such option" in jobs.run(*sample, "--guidance", 2, expect=2).err
    )


def test_plugins_are_rehearsed_only_if_all_say_so_and_inherit_no_promise(tmp_path):
    def devices(task):
        return train(
            tmp_path / task, "model.type=Announced", f"task.type={task}", "train.steps=1"
        ).out.split()[2::3]

    assert (devices("Painting"), devices("Rehearsed")) == (["cpu"], ["meta", "cpu"])
