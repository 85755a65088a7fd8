import pytest
import torch
from support import cluster, gradients, runs

from cineloom.engine.checkpoint.stored import Checkpoint, checkpoint_folder

STRATEGIES = [("ddp", 2), ("fsdp", 2), ("hsdp", 4)]


def spread(strategy, ranks, micro_batches=8):
    return [f"parallel.strategy={strategy}", f"train.grad_accum={micro_batches // ranks}"]


def assert_same_run(one, other, tolerance=2e-5):
    runs.assert_same_state(one, other, tolerance)
    for line, expected in zip(runs.metrics(one), runs.metrics(other), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("model", [[], runs.UNET], ids=["VideoDiT", "UNet3D"])
def test_every_strategy_equals_one_process(tmp_path, clips, model):
    common = gradients.shaken_start(tmp_path, clips, *model)
    common += [gradients.SGD, "train.steps=2", "train.clip_norm=0.1"]

    runs.train(tmp_path / "one", clips, *common, "train.grad_accum=4")
    momenta, start = gradients.momenta(tmp_path / "one").values(), torch.load(tmp_path / "start.pt")
    assert len(momenta) == len(start) and all(momentum.any() for momentum in momenta)
    assert all(line["grad_norm"] > 0.1 for line in runs.metrics(tmp_path / "one"))
    for strategy, ranks in STRATEGIES:
        options = [*spread(strategy, ranks, 4), "train.activation_checkpointing=full"]
        runs.train(tmp_path / strategy, clips, *common, *options, ranks=ranks)
        assert_same_run(tmp_path / strategy, tmp_path / "one", 1e-6)


@pytest.mark.parametrize(
    "options",
    [
        ["task.type=Weighted", "train.clip_value=0.05", "train.activation_checkpointing=full"],
        ["model.type=Awkward", "train.clip_norm=0.3"],
    ],
    ids=["weighted, clipped by value", "no blocks, clipped by norm"],
)
def test_tied_frozen_and_unused_weights_train_alike_under_every_strategy(tmp_path, options):
    options = [*options, "train.steps=3"]
    cluster.train(tmp_path / "one", *options, "train.grad_accum=8")
    for strategy, ranks in STRATEGIES:
        cluster.train(tmp_path / strategy, *options, *spread(strategy, ranks), ranks=ranks)
        assert_same_run(tmp_path / strategy, tmp_path / "one")
    stored = runs.latest(tmp_path / "hsdp")
    assert stored.info["tied"]["last.weight"] == "first.weight"
    assert stored.info["tied"]["blocks.1.always.weight"] == "blocks.0.always.weight"


@pytest.mark.parametrize(
    ("clip", "size"), [("clip_norm", torch.norm), ("clip_value", lambda t: t.abs().max())]
)
def test_clipping_bounds_the_whole_sharded_gradient(tmp_path, clip, size):
    options = ["optimizer={type: SGD, momentum: 0.5}", "train.steps=1", f"train.{clip}=0.01"]
    cluster.train(tmp_path, *options, "parallel.strategy=fsdp", ranks=2)
    gradient = torch.cat([t.flatten() for key, t in runs.tensors(tmp_path).items() if "momentum" in key])
    assert size(gradient).item() == pytest.approx(0.01, rel=1e-5)


def test_buffers_follow_rank_0_under_every_strategy_and_resume_bit_for_bit(tmp_path):
    options = ["model.buffers=true", "eval.every=6", "checkpoint.every=3"]
    cluster.train(tmp_path / "ddp", *options, ranks=2)
    cluster.train(tmp_path / "fsdp", *options, "parallel.strategy=fsdp", ranks=2)
    assert_same_run(tmp_path / "fsdp", tmp_path / "ddp")
    assert runs.tensors(tmp_path / "fsdp")["model/norm.num_batches_tracked"] == 6

    resume = f"resume={checkpoint_folder(tmp_path / 'fsdp', 3)}"
    cluster.train(tmp_path / "resumed", *options, "parallel.strategy=fsdp", resume, ranks=2)
    runs.assert_same_state(tmp_path / "resumed", tmp_path / "fsdp")
    assert runs.metrics(tmp_path / "resumed") == runs.metrics(tmp_path / "fsdp")[3:]


def test_fsdp_never_has_more_than_two_blocks_whole_from_building_to_resuming(tmp_path):
    options = ["model.type=Watched", "parallel.strategy=fsdp", "train.grad_accum=2"]
    cluster.train(tmp_path, *options, "train.steps=2", ranks=2)
    cluster.train(tmp_path, *options, "train.steps=3", ranks=2)
    assert "blocks are whole" in cluster.train(tmp_path / "ddp", "model.type=Watched", expect=1).err


def test_init_from_fills_the_shards_and_the_ema(tmp_path, unbroken):
    options = [f"init_from={unbroken}", "optimizer.lr=0", "train.steps=1", "parallel.strategy=fsdp", "seed=5"]
    cluster.train(tmp_path, *options, ranks=3)
    for kind in ("raw", "ema"):
        torch.testing.assert_close(
            runs.latest(tmp_path).weights(kind), runs.latest(unbroken).weights("ema"), rtol=0, atol=0
        )


def test_a_scalar_parameter_is_refused_by_fsdp_with_its_name(tmp_path):
    options = ["model={type: Awkward, scalar: true}", "parallel.strategy=fsdp"]
    assert "cannot shard Awkward.scalar" in cluster.train(tmp_path, *options, ranks=2, expect=2).err


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("fsdp", 3)])
def test_previews_and_evaluation_leave_training_bit_for_bit(tmp_path, clips, strategy, ranks):
    val = runs.write_clips(tmp_path / "val", 1, seed=1)
    common = [f"parallel.strategy={strategy}", f"data.val_path={val}", "train.steps=3"]
    watching = ["eval.every=1", "preview={every: 1, prompts: [a clip]}"]
    runs.train(tmp_path / "plain", clips, *common, ranks=ranks)
    runs.train(tmp_path / "watched", clips, *common, *watching, ranks=ranks)
    runs.assert_same_state(tmp_path / "watched", tmp_path / "plain")
    assert len(list(tmp_path.glob("watched/samples/*/sheet.png"))) == 3

    runs.train(tmp_path / "one", clips, *common, "eval.every=1", f"train.grad_accum={ranks}")
    one, many = ([line["val_loss"] for line in runs.metrics(tmp_path / run)] for run in ("one", "watched"))
    assert many == pytest.approx(one, rel=1e-6) and len(set(many)) == 3


def test_a_run_saved_on_two_ranks_continues_on_one_three_and_four(tmp_path):
    def train(name, *options, ranks):
        trace = tmp_path / f"{name}.jsonl"
        cluster.train(tmp_path / name, f"task.trace={trace}", "train.steps=4", *options, ranks=ranks)
        rows = [line["rows"] for line in runs.json_lines(trace)]
        return [sorted(rows[first : first + 12]) for first in range(0, len(rows), 12)]

    for saved_as, resumes in {"fsdp": [("ddp", 1), ("ddp", 3), ("hsdp", 4)], "ddp": [("fsdp", 3)]}.items():
        updates = train(saved_as, *spread(saved_as, 2, 12), "checkpoint.every=2", ranks=2)
        half = Checkpoint(checkpoint_folder(tmp_path / saved_as, 2))
        for strategy, ranks in resumes:
            name = f"{strategy}{ranks}"
            assert (
                train(name, f"resume={half.folder}", f"parallel.strategy={strategy}", ranks=ranks)
                == updates[2:]
            )
            runs.assert_same_state(tmp_path / name, tmp_path / saved_as, 2e-5)
            assert runs.latest(tmp_path / name).config["train"]["grad_accum"] == 12 // ranks
