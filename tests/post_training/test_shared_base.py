"""Under LoRA, a task's twins are the model with other adapters."""

import copy
import re
from pathlib import Path

import pytest
import torch
from support import families, jobs, pretend, runs

from cineloom.engine.checkpoint.stored import checkpoint_folder
from cineloom.engine.memory.frozen import narrow
from cineloom.engine.memory.savings import Savings
from cineloom.engine.setup.lora import add_adapters
from cineloom.engine.setup.twins import fill_twin
from cineloom.modules.models.dit.video_dit import VideoDiT
from cineloom.tools.cli import main
from cineloom.utils.config import Config
from cineloom.utils.config.schema import NO_SAVINGS, Train
from cineloom.utils.interfaces.twins import Twin

CPU, LORA = torch.device("cpu"), Config(rank=2, alpha=4, dropout=0, targets=["blocks"])
CHAINED = [f"imports=[{Path(jobs.__file__).with_name('twin_plugin.py')}]", "task.type=Chained"]
CHAINED += ["optimizer={type: SGD, lr: 0.3, momentum: 0.9}", "schedule={type: constant, warmup_steps: 0}"]
CHAINED += ["lora={rank: 2, targets: [blocks], dropout: 0.1}", "ema.decay=0.5", "train.steps=3"]
CHAINED += ["device=cpu", "log={every: 1, report: false}", "eval=null", "preview=null", "checkpoint.every=1"]


def arguments(run_dir, source, *overrides):
    return ["train", "--cfg", "distill", f"run_dir={run_dir}", f"init_from={source}", *CHAINED, *overrides]


def shake(module):
    for parameter in module.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad


@pytest.mark.parametrize(
    "savings",
    [
        {},
        {"activation_checkpointing": "selective"},
        {"activation_checkpointing": "full", "feed_forward_chunks": 2, "frozen_dtype": "int8"},
        {"feed_forward_chunks": 2},
    ],
)
def test_twins_compute_what_whole_copies_do(savings):
    torch.manual_seed(0)
    model = VideoDiT(in_dim=3, context_dim=4, dim=24, depth=2, num_heads=2, patch_size=(1, 2, 2))
    shake(model)
    whole_teacher = copy.deepcopy(model).requires_grad_(False)
    add_adapters(model, LORA, 0)
    teacher, critic = Twin(lambda: model).eval(), Twin(lambda: model)
    for twin in (teacher, critic):
        fill_twin(twin, model, LORA, twin is critic)
        shake(model)
    shake(critic)
    whole_model, whole_critic = copy.deepcopy(model), copy.deepcopy(model)
    whole_critic.load_state_dict(critic.state_dict(), strict=False)
    train = Train.model_construct(**NO_SAVINGS | savings)
    for network in (model, whole_model, whole_teacher, whole_critic):
        narrow(network, train.frozen_dtype, CPU)
    Savings(train, CPU).wrap(model)

    def gradients(*networks):
        x, t = torch.linspace(-1, 1, 96).view(1, 3, 2, 4, 4), torch.tensor([300])
        for network in (*networks, networks[0]):
            x = network(x, t, torch.ones(1, 2, 4))
        x.square().sum().backward()
        return [{name: p.grad for name, p in n.named_parameters() if p.requires_grad} for n in networks]

    found, expected = gradients(model, teacher, critic), gradients(whole_model, whole_teacher, whole_critic)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not [*teacher.parameters()] and sum(g.abs().sum() for g in found[2].values()) > 1


def test_a_frozen_twin_draws_the_models_dropout_masks():
    lora = Config(LORA, dropout=0.3)
    model = VideoDiT(in_dim=3, context_dim=4, dim=24, depth=2, num_heads=2, patch_size=(1, 2, 2), dropout=0.3)
    shake(model)
    add_adapters(model, lora, 0)
    fill_twin(twin := Twin(lambda: model), model, lora, is_trained=False)

    def output(network, seed):
        torch.manual_seed(seed)
        return network(torch.linspace(-1, 1, 96).view(1, 3, 2, 4, 4), torch.ones(1), torch.ones(1, 2, 4))

    torch.testing.assert_close(output(twin, 0), output(model, 0))
    assert not torch.allclose(output(twin, 0), output(twin, 1)) and not twin.state_dict()


@pytest.fixture(scope="module")
def reference(source_run, tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    jobs.run(*arguments(run, source_run, "train.grad_accum=2", *WATCHED))
    return run


WATCHED = ["data.val_fraction=0.3", "eval={every: 3, max_samples: 2, metrics: [motion], metric_samples: 2}"]


@pytest.mark.parametrize(
    "ranks",
    [
        ["parallel.strategy=ddp"],
        ["parallel.strategy=fsdp", "train.activation_checkpointing=full"],
        ["parallel.strategy=fsdp", "parallel.sequence=2", "train.activation_checkpointing=full"],
    ],
)
def test_two_ranks_continue_what_one_began(source_run, reference, tmp_path, ranks):
    resume = f"resume={checkpoint_folder(reference, 1)}"
    jobs.run(*arguments(tmp_path, source_run, resume, *WATCHED, *ranks), ranks=2)
    runs.assert_same_state(tmp_path, reference, 1e-4)
    assert runs.metrics(tmp_path)[-1] == pytest.approx(runs.metrics(reference)[-1], rel=1e-3)


def test_a_checkpoint_has_only_adapters_and_evaluate_has_the_twins(reference, capsys):
    tensors = runs.tensors(reference)
    own = {name: t for name, t in tensors.items() if name.startswith("model/")}
    critics = {n.removeprefix("networks/critic/"): t for n, t in tensors.items() if "critic/model/" in n}
    assert own.keys() == critics.keys() and all(".lora_" in name for name in tensors)
    assert not any(torch.equal(own[name], critics[name]) for name in own if "lora_B" in name)
    assert main(["evaluate", str(reference)]) == 0
    loss = float(re.search(r'"val_loss": ([\d.]+)', capsys.readouterr().out)[1])
    assert loss == pytest.approx(runs.metrics(reference)[-1]["val_loss"], rel=1e-4)


def test_an_offloaded_quantised_pair_of_experts_trains_as_one_on_the_device(pipeline_folder, clips, tmp_path):
    small = families.scaled_down(None, clips, None)
    small = [f"{key}={value}" for key, value in small.items() if key.startswith("data.")]
    small += ["device=cuda", "train.precision=fp32", "train.frozen_dtype=nf4", "embedder.max_length=8"]
    away = ["train.offload_blocks=all", "train.offload_activations=true", "train.feed_forward_chunks=2"]
    for name, savings in {"kept": ["train.offload_blocks=0"], "away": away}.items():
        pretend.run(*arguments(tmp_path / name, pipeline_folder("wan22"), *small, *savings, "lora.dropout=0"))
    runs.assert_same_state(tmp_path / "away", tmp_path / "kept", 1e-4)
    ups = [t for name, t in runs.tensors(tmp_path / "away").items() if re.search("model/.*lora_B", name)]
    assert all(up.any() for up in ups)


def test_the_estimate_has_one_base_and_a_pass_for_each_trained_network(source_run, tmp_path, capsys):
    def estimate(*overrides):
        assert main([*arguments(tmp_path, source_run, *overrides), "--dry-run"]) == 0
        rows = re.findall(r"^  (\w[\w ]+?) +([\d.]+) GB", capsys.readouterr().out, re.MULTILINE)
        return {name: float(size) for name, size in rows}

    large = "data.batch_sizes=16"
    both, one, whole = estimate(large), estimate(large, "task.type=lcm"), estimate(large, "lora=null")
    assert both["gradients"] == pytest.approx(2 * one["gradients"], rel=0.02)
    assert both["weights"] == pytest.approx(whole["weights"] / 3 + both["gradients"], rel=0.02)
    assert 1.6 < both["activations"] / one["activations"] < 2.1
