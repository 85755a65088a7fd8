"""The plugins of docs/tasks.md and docs/components.md, as the pages have them."""

import pytest
import torch
from support import jobs, pages, runs

from cineloom.engine.checkpoint.stored import checkpoint_folder

EXAMPLES = {
    "colour_head.py": ["task={type: ColourHead, strength: 0.5, p_zero: 0.2}"],
    "distilled.py": ["task={type: Distilled, guide_scale: 1}", "train.activation_checkpointing=full"],
    "smooth.py": ["optimizer={type: Smoothed, lr: 1e-3, lr_factors: {out: 2}}", "schedule.type=inverse_root"],
}


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return pages.write_examples(tmp_path_factory.mktemp("page"), "tasks.md", "components.md")


@pytest.fixture(scope="module")
def start(tmp_path_factory, clips):
    """A run far enough from the zero gates for every weight to have a gradient."""
    run_dir = tmp_path_factory.mktemp("start")
    runs.train(run_dir, clips, "optimizer.lr=0.02", "ema.decay=0")
    return run_dir


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_trains_alike_under_every_strategy_and_resumes_exactly(
    example, page, start, clips, tmp_path
):
    def train(name, *options, ranks):
        common = [f"imports=[{page / example}]", f"init_from={start}", f"data.val_path={clips}"]
        common += ["train.steps=5", "checkpoint.every=3", "eval={every: 5, max_samples: 3}"]
        common += ["preview={every: 5, count: 1}", *EXAMPLES[example]]
        runs.train(tmp_path / name, clips, *common, *options, ranks=ranks)
        return tmp_path / name

    one = train("one", "train.grad_accum=2", ranks=1)
    for strategy in ("ddp", "fsdp"):
        unbroken = train(strategy, f"parallel.strategy={strategy}", ranks=2)
        runs.assert_same_state(unbroken, one, 2e-5)
        assert runs.metrics(unbroken) == [pytest.approx(line, rel=1e-4) for line in runs.metrics(one)]
        assert (unbroken / "samples/step_00000005/sheet.png").is_file()

        resume = f"resume={checkpoint_folder(unbroken, 3)}"
        resumed = train(f"{strategy} resumed", f"parallel.strategy={strategy}", resume, ranks=2)
        runs.assert_same_state(resumed, unbroken)
        assert runs.metrics(resumed) == runs.metrics(unbroken)[3:]
    runs.assert_same_state(train("alone", resume, ranks=1), one, 2e-5)


def test_the_head_learns_its_term_and_goes_with_exports_and_init_from(page, clips, tmp_path):
    options = [f"imports=[{page}/colour_head.py]", "task.type=ColourHead", "optimizer.lr=0.02"]
    runs.train(tmp_path / "run", clips, *options, "train.steps=20", f"data.val_path={clips}", "eval.every=20")
    lines = runs.metrics(tmp_path / "run")
    assert all(line["loss"] == pytest.approx(line["denoising"] + line["colour"]) for line in lines)
    assert lines[-1]["val_colour"] < lines[0]["colour"] / 3 and "val_loss_t0_250" in lines[-1]
    head = runs.latest(tmp_path / "run").trained_weights("ema", "head")

    jobs.run("export", tmp_path / "run", "--out", tmp_path / "export")
    jobs.run("sample", tmp_path / "export", "--prompt", "a", "--out", tmp_path / "clips")
    assert (tmp_path / "clips/0000.mp4").is_file()
    held = ["optimizer.lr=0", "train.steps=1", "seed=3", f"init_from={tmp_path / 'export'}"]
    runs.train(tmp_path / "next", clips, *options, *held)
    torch.testing.assert_close(runs.latest(tmp_path / "next").trained_weights("raw", "head"), head)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]], ids=["whole", "lora"])
def test_copies_start_as_the_model_and_each_network_keeps_its_turn(page, start, clips, tmp_path, lora):
    options = [f"imports=[{page}/distilled.py]", "task.type=Distilled", f"init_from={start}", *lora]
    runs.train(tmp_path, clips, *options, "train.steps=3", "checkpoint={every: 1, keep: 0}")
    steps = [runs.Checkpoint(checkpoint_folder(tmp_path, step)) for step in (1, 2, 3)]

    def changes(network):
        weights = [step.trained_weights("raw", network) for step in steps]
        return [any(not torch.equal(a[key], b[key]) for key in a) for a, b in zip(weights, weights[1:])]  # noqa: B905, RUF007

    assert (changes("model"), changes("critic"), changes("teacher")) == (
        [False, True],
        [True] * 2,
        [False] * 2,
    )
    teacher = steps[-1].trained_weights("raw", "teacher")
    torch.testing.assert_close(teacher, runs.latest(start).weights(), rtol=0, atol=0)
    assert {key.rpartition("/")[2] for key in steps[0].listed("networks/critic/optimizer/")} == {
        "momentum_buffer"
    }
    assert not steps[0].listed("networks/critic/ema/") and steps[0].listed("ema/")
    lines = runs.metrics(tmp_path)
    assert [("student" in line, "grad_norm" in line) for line in lines] == [
        (True, True),
        (False, False),
        (True, True),
    ]
    assert [line["lr_critic"] for line in lines] == pytest.approx([0.01 / 3, 0.02 / 3, 0.01])


def test_the_model_the_hook_and_the_plain_task_train(page, clips, tmp_path):
    files = f"imports=[{page}/tiny_net.py, {page}/weight_norm.py, {page}/regression.py]"
    runs.train(tmp_path / "net", clips, files, "model={type: TinyNet, width: 4}", "hooks=[WeightNorm]")
    weights = runs.latest(tmp_path / "net").weights("ema").values()
    norm = torch.cat([weight.flatten() for weight in weights]).norm().item()
    assert runs.metrics(tmp_path / "net")[-1]["weight_norm"] == pytest.approx(norm)

    line = ["task.type=Regression", "data.dataset.type=Line", "optimizer={type: SGD, lr: 0.3}"]
    runs.train(tmp_path / "line", clips, files, *line, "train={steps: 100, clip_norm: null}")
    expected = {"weight": torch.tensor([[3.0]]), "bias": torch.tensor([2.0])}
    torch.testing.assert_close(runs.latest(tmp_path / "line").weights("raw"), expected, rtol=0, atol=1e-3)


def test_a_subclass_has_the_tasks_arguments_checked(page, clips, tmp_path):
    imports = f"imports=[{page}/colour_head.py]"
    for mistake, message in {
        "guide_scal: 2": "Did you mean 'guide_scale'",
        "p_zero: 2": "task.p_zero",
    }.items():
        assert (
            message
            in runs.train(tmp_path, clips, imports, f"task={{type: ColourHead, {mistake}}}", expect=2).err
        )
