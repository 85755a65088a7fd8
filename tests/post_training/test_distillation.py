"""The two ways of distilling: their losses on cases with a known answer, and whole runs."""

import math
import random

import pytest
import torch
from support import jobs, pretend, runs
from torch import nn

import cineloom
from cineloom.engine.checkpoint.stored import Checkpoint, checkpoint_folder
from cineloom.modules.diffusion import FlowMatching, GaussianDiffusion
from cineloom.modules.embedders.hashed import HashEmbedder
from cineloom.modules.post_training.distillation.consistency import ConsistencyDistillation
from cineloom.modules.post_training.distillation.matching import DistributionMatching
from cineloom.utils.config import Config, load_config
from cineloom.utils.errors import UserError
from cineloom.utils.interfaces.data import Bucket

CPU = torch.device("cpu")
PROCESSES = {
    "gaussian": lambda **more: GaussianDiffusion(
        "linear", zero_terminal_snr=True, sampler="consistency", **more
    ),
    "flow": lambda **more: FlowMatching(shift=3, sampler="consistency", **more),
}
BRIEF = ["train.steps=3", "checkpoint.every=1", "eval=null", "preview=null", "log={every: 1, report: false}"]
BRIEF += ["optimizer={type: SGD, lr: 0.1, momentum: 0.9}", "schedule={type: constant, warmup_steps: 0}"]


class Point(cineloom.Denoiser):
    """Sees the clean value `mean` in anything, plus `slope` times its input. Without a caption it sees 0."""

    def __init__(self, process, mean, slope=0.0):
        super().__init__()
        self.process, self.mean, self.slope, self.seen = process, nn.Parameter(torch.tensor(mean)), slope, []

    def forward(self, x, t, y, y_mask):
        self.seen.append((x.detach(), t))
        alpha, sigma = self.process.scales(t, x)
        has_caption = (y_mask.sum(1) > 1).view(-1, 1, 1, 1, 1)
        x0 = self.mean * has_caption + self.slope * x
        eps = (x - alpha * x0) / sigma
        return eps - x0 if isinstance(self.process, FlowMatching) else alpha * eps - sigma * x0


def make(kind, process, student, **settings):
    parts = {"model": student, "auto_encoder": None, "embedder": HashEmbedder(dim=4), "diffusion": process}
    task = kind(**parts, buckets=[Bucket(1, 8, 2, 2)], device=CPU, **settings)
    torch.manual_seed(0)
    video = torch.randint(256, (64, 1, 2, 2, 3), dtype=torch.uint8)
    return task, {"video": video, "caption": ["a red fox"] * 64, "fps": torch.full((64,), 8.0)}


@pytest.mark.parametrize("name", PROCESSES)
@pytest.mark.parametrize("guided_below", [1, 0.6])
def test_the_students_gradient_is_the_weighted_difference_of_the_two_scores(name, guided_below):
    process = PROCESSES[name](sample_steps=2)
    task, batch = make(
        DistributionMatching, process, Point(process, 0.5), teacher_guidance=3, guided_below=guided_below
    )
    task.teacher, task.critic = Point(process, 2.0), Point(process, 0.25)
    terms = task.loss(task.model, batch, 0)
    terms["matching"].mean().backward()

    x_t, t = task.teacher.seen[0]
    alpha, sigma = process.scales(t, t)
    real = torch.where(sigma / (alpha + sigma) <= guided_below, 3 * 2.0, 2.0)
    assert len(real.unique()) == 1 + (guided_below < 1) and t.min() >= 20 and t.max() <= 980
    assert task.model.mean.grad.item() == pytest.approx(
        ((0.25 - real) / (0.5 - real).abs()).mean().item(), rel=1e-3
    )
    assert task.critic.mean.grad is None and torch.equal(task.critic.seen[0][0], x_t)

    task.model.zero_grad()
    terms["critic"].mean().backward()
    _, sigma = process.scales(*[task.critic.seen[1][1]] * 2)  # either target's error is x0's over sigma
    torch.testing.assert_close(terms["critic"], ((0.5 - 0.25) / sigma).square(), rtol=1e-2, atol=0)
    assert task.model.mean.grad is None


@pytest.mark.parametrize("name", PROCESSES)
def test_the_student_trains_on_what_it_sees_when_it_samples(name):
    process = PROCESSES[name](sample_steps=3)
    task, batch = make(DistributionMatching, process, Point(process, 4.0), critic_updates=2)
    task.teacher, task.critic = Point(process, 0.0), Point(process, 0.0)
    task.generate(task.model, batch["caption"], range(64))
    sampled, task.model.seen = task.model.seen, []
    random.seed(5)
    assert "matching" not in task.loss(task.model, batch, 1) and len(task.model.seen) == 3
    for (x, t), (expected, time) in zip(task.model.seen, sampled, strict=True):
        assert torch.equal(t, time)
        torch.testing.assert_close(torch.std_mean(x), torch.std_mean(expected), rtol=0, atol=0.15)


@pytest.mark.parametrize("name", PROCESSES)
def test_the_consistency_loss_compares_two_points_of_the_teachers_trajectory(name):
    process = PROCESSES[name](sample_steps=2)
    student = Point(process, 0.1, slope=0.5)
    task, batch = make(
        ConsistencyDistillation, process, student, teacher_guidance=3, solver_steps=4, huber_c=0.3
    )
    task.teacher = Point(process, 0.2)
    loss = task.loss(student, batch, 0)

    x_t, t = student.seen[-1]
    times = {"gaussian": [999, 749, 499, 249], "flow": [1000, 900, 750, 500]}[name]
    assert t.unique().tolist() == pytest.approx(times[::-1])
    for x, time, found in zip(x_t, t, loss, strict=True):
        index, x0 = times.index(round(time.item())), 3 * 0.2
        target = torch.tensor(x0)
        if index < 3:
            (alpha, next_alpha), (sigma, next_sigma) = process.scales(
                *[torch.tensor(times[index : index + 2])] * 2
            )
            target = 0.1 + 0.5 * (next_alpha * x0 + next_sigma * (x - alpha * x0) / sigma)
        expected = (((0.1 + 0.5 * x - target) ** 2 + 0.3**2).sqrt() - 0.3).mean()
        assert found.item() == pytest.approx(expected.item(), rel=1e-3, abs=1e-6)
    loss.mean().backward()
    assert student.mean.grad.abs() > 0.01  # it would cancel if the target had a gradient too


def test_the_consistency_target_has_the_students_dropout_masks():
    process, draws = PROCESSES["flow"](), []
    task, batch = make(ConsistencyDistillation, process, Point(process, 0.1))
    task.model.register_forward_pre_hook(lambda *_: draws.append(torch.rand(4)))
    task.loss(task.model, batch, 0)
    task.loss(task.model, batch, 1)
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[1], draws[2])


def test_a_trajectory_has_no_more_steps_than_the_process():
    process = GaussianDiffusion(num_timesteps=20)
    with pytest.raises(UserError, match=r"task.solver_steps: should be at most .*\(20\), got 50"):
        make(ConsistencyDistillation, process, Point(process, 0.1))


@pytest.mark.parametrize("own", [1, 2, 8])
def test_a_flows_student_takes_even_steps_however_many_are_asked_for(own):
    levels = PROCESSES["flow"](sample_steps=own).sampling_levels(4)
    assert (levels[0].sigma, levels[-1].sigma) == pytest.approx((1, 0.5))


def test_options_of_guidance_on_a_student_get_one_warning(caplog):
    process = PROCESSES["flow"](sample_steps=1)
    task, _ = make(ConsistencyDistillation, process, Point(process, 0.1))
    for options in [{}, {"guidance": 1}, {"guidance": 3}, {"negative_prompt": "dull"}] * 2:
        task.generate(task.model, ["a fox"], [0], **options)
    assert caplog.messages == [
        "A distilled model has its guidance built in, and 3 comes on top of that",
        "negative_prompt has no effect at a guidance of 1",
    ]


def test_a_student_with_another_sampler_gets_a_warning(caplog):
    make(DistributionMatching, process := FlowMatching(), Point(process, 0.1))
    assert caplog.messages == ["diffusion.sampler: a student learns to sample with consistency, not euler"]


def test_the_students_turns_meet_every_slot():
    slots = {"frame_lens": [1], "sample_fps": [8], "slot_repeats": {"1": 2}}
    process, data = PROCESSES["flow"](), Config(slots, resolution=[2, 2], dataset={})
    task, _ = make(DistributionMatching, process, Point(process, 0.0), critic_updates=4, data=data)
    assert math.gcd(task.named_networks()["model"].every, 2) == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [("task.p_zero=0.1", "task.p_zero"), ("task.guided_below=2", "task.guided_below")],
)
def test_a_setting_without_meaning_is_refused(source_run, tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        cineloom.train("distill", [f"init_from={source_run}", f"run_dir={tmp_path}", override])


def test_each_method_has_its_own_rates(source_run, pipeline_folder):
    dmd, lcm = (
        load_config("distill", [f"init_from={source_run}", f"task.type={kind}"]) for kind in ("dmd", "lcm")
    )
    assert (dmd.optimizer.lr, dmd.task.critic_optimizer.lr, lcm.optimizer.lr) == (0.0045, 0.0105, 0.00105)
    published = load_config("distill", [f"model.pretrained={pipeline_folder('stable_diffusion')}"])
    assert (published.task.critic_updates, published.task.guided_below) == (5, 1)


def test_a_student_does_not_inherit_a_last_level_near_zero(pipeline_folder):
    cfg = load_config("distill", [f"model.pretrained={pipeline_folder('ltx')}"])
    assert cfg.diffusion.last_sigma is None and cfg.task.teacher_sampling.last_sigma == 0.1


@pytest.fixture(scope="module")
def flow_run(tmp_path_factory, clips):
    settings = {"run_dir": tmp_path_factory.mktemp("flow"), "data.path": clips, "log.report": False}
    settings |= {"diffusion": {"type": "FlowMatching", "shift": 3}, "optimizer.lr": 0.03, "ema.decay": 0}
    return cineloom.train(runs.TINY, settings | {"train.steps": 4})


def arguments(run_dir, source, *overrides):
    return ["train", "--cfg", "distill", f"run_dir={run_dir}", f"init_from={source}", *BRIEF, *overrides]


@pytest.mark.parametrize(
    ("source", "task", "strategy"),
    [
        ("source_run", "{type: dmd, critic_updates: 2}", "fsdp"),
        ("flow_run", "{type: dmd}", "ddp"),
        ("flow_run", "{type: lcm}", "fsdp"),
    ],
)
def test_a_run_resumes_exactly_and_on_two_ranks(request, tmp_path, source, task, strategy):
    source, settings = request.getfixturevalue(source), [f"task={task}", "device=cpu"]
    whole, again, spread = (tmp_path / name for name in ("whole", "again", "spread"))
    jobs.run(*arguments(whole, source, *settings, "train.grad_accum=2"))
    settings.append(f"resume={checkpoint_folder(whole, 1)}")
    jobs.run(*arguments(again, source, *settings))
    jobs.run(*arguments(spread, source, *settings, f"parallel.strategy={strategy}"), ranks=2)
    runs.assert_same_state(runs.latest(whole), runs.latest(again))
    runs.assert_same_state(runs.latest(whole), runs.latest(spread), 1e-4)
    with pytest.raises(AssertionError):
        runs.assert_same_state(Checkpoint(checkpoint_folder(whole, 1)), runs.latest(whole), 1e-4)


@pytest.mark.parametrize(("source", "task"), [("source_run", "lcm"), ("flow_run", "dmd")])
def test_it_trains_on_a_card_with_the_memory_savings(request, tmp_path, source, task):
    savings = "train={precision: bf16, activation_checkpointing: full, frozen_dtype: int8}"
    pretend.run(
        *arguments(tmp_path, request.getfixturevalue(source), f"task.type={task}", savings, "device=cuda")
    )
    assert len(losses := runs.losses(tmp_path)) == 3 and all(0 < loss < math.inf for loss in losses)
