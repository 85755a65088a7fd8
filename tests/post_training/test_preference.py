"""The task `preference`: its loss, its rewards, and its runs."""

import json
import math

import pytest
import torch
from support import families, gradients, jobs, pages, pretend, pretrained, runs

from cineloom import METRIC, REWARD, Denoiser, UserError
from cineloom.engine.checkpoint.stored import checkpoint_folder
from cineloom.modules.diffusion.flow import FlowMatching
from cineloom.modules.diffusion.gaussian import GaussianDiffusion
from cineloom.modules.embedders.hashed import HashEmbedder
from cineloom.modules.post_training.preference.objective import Fit, preference_loss
from cineloom.modules.post_training.preference.rewards import Reward
from cineloom.modules.post_training.preference.task import Preference
from cineloom.utils.interfaces.data import Bucket

CPU, BUCKET = torch.device("cpu"), Bucket(2, 8.0, 4, 4)


class Scaling(Denoiser):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(0.2))

    def forward(self, x, t, y):
        return self.weight * x


def scaling_task(diffusion, **settings):
    parts = {
        "model": Scaling(),
        "auto_encoder": None,
        "embedder": HashEmbedder(dim=4),
        "diffusion": diffusion,
    }
    return Preference(**parts, buckets=[BUCKET], device=CPU, **settings)


def flat(level):
    return {"caption": ["a"], "fps": torch.ones(1), "video": torch.full((1, 2, 4, 4, 3), level).byte()}


@pytest.mark.parametrize("anchor", [0, 0.5])
@pytest.mark.parametrize("process", ["gaussian", "flow"])
def test_the_loss_is_the_papers(process, anchor):
    """A white clip (x0 = 1) is preferred to a black one (-1), and all noise is 0.5."""
    if process == "gaussian":  # Wallace et al. 2023, equation 14; the first alpha_bar is 1 - 0.36
        diffusion = GaussianDiffusion("linear", 2, init_beta=0.36, last_beta=0.5, mean_type="eps")
        t, noisy, targets = 0, [0.8 + 0.3, -0.8 + 0.3], [0.5, 0.5]
    else:  # Liu et al. 2025, with a constant beta
        diffusion = FlowMatching()
        t, noisy, targets = 250.0, [0.75 + 0.125, -0.75 + 0.125], [0.5 - 1, 0.5 + 1]
    diffusion.draw_timesteps = lambda x0: torch.tensor([t])
    diffusion.draw_noise = lambda x0: torch.full_like(x0, 0.5)
    task = scaling_task(diffusion, beta=3, anchor=anchor)
    task.model.weight.data.fill_(0.7)
    terms = task.loss(task.model, flat(255) | {"rejected": flat(0)})

    won, lost = ((y - 0.7 * x) ** 2 - (y - 0.2 * x) ** 2 for x, y in zip(noisy, targets, strict=True))
    margin, drift = -3 / 2 * (won - lost), sum((0.5 * x) ** 2 for x in noisy)
    loss = -math.log(1 / (1 + math.exp(-margin))) + anchor * 3 / 4 * drift
    expected = {"loss": loss, "margin": margin, "accuracy": float(margin > 0), "drift": drift / 2}
    assert {name: term.item() for name, term in terms.items()} == pytest.approx(expected, rel=1e-5)


def test_a_tie_teaches_nothing_and_is_still_anchored():
    gain, drift = torch.tensor([1.0, 5.0, -3.0, 1.0], requires_grad=True), torch.ones(4, requires_grad=True)
    still = Fit(torch.zeros(4), torch.ones(4))
    terms = preference_loss(Fit(gain, drift), still, torch.tensor([1.0, 0, -1, -1]), beta=2, anchor=1)
    terms["loss"].sum().backward()
    assert gain.grad.sign().tolist() == [-1, 0, 1, 1] and drift.grad.tolist() == [0.5 * 3 / 4] * 4
    assert (terms["accuracy"].item(), terms["margin"].item()) == pytest.approx((2 / 3, 1))


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(REWARD, "_targets", dict(REWARD._targets))
    return REWARD.register_function("own")


@pytest.mark.parametrize("sign", [1, -1])
def test_a_step_moves_the_samples_towards_the_reward(register, sign):
    register(lambda clips: sign * clips.square().flatten(1).mean(1))
    task = scaling_task(FlowMatching(sample_steps=2), reward="own")
    torch.manual_seed(0)
    task.loss(task.model, {"caption": ["a"] * 256, "fps": torch.ones(256), "bucket": BUCKET})[
        "loss"
    ].sum().backward()
    assert task.model.weight.grad.sign() == sign  # a lower velocity leaves more of the noise


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (1.0, "one number for each of 2 clips, not 1.0"),
        (None, "not None"),
        (["good", "bad"], "not \\['good', 'bad'\\]"),
        (torch.ones(2, 3), r"shape \[2, 3\]"),
        ([1.0], r"shape \[1\]"),
        ([0.0, math.nan], "gave nan for a clip of 'b'"),
    ],
)
def test_a_rewards_result_is_checked(register, result, message):
    register(lambda clips, captions: result)
    with pytest.raises(UserError, match=message):
        Reward("own", CPU)(torch.zeros(2, 3, 1, 4, 4), ["a", "b"])


def test_a_rewards_arguments_are_checked(register):
    register(lambda videos, prompts: 0)
    for spec, message in [
        ("motoin", "Did you mean 'motion'"),
        ({"type": "motion", "targt": 1}, "Did you mean 'target'"),
        ({"type": "motion", "target": "fast"}, "task.reward.target: should be a valid number"),
        ({"type": "clip_similarity", "clips": 1}, "is given by the task"),
        ("own", "should take `clips`"),
    ]:
        with pytest.raises(UserError, match=message):
            Reward(spec, CPU)


def test_motion_is_no_reward_for_a_model_of_pictures():
    task = scaling_task(FlowMatching(), reward="motion")
    task.check_data([])
    task.buckets = [BUCKET._replace(frames=1)]
    with pytest.raises(UserError, match="needs clips of 2 frames"):
        task.check_data([])


def test_a_class_is_built_once_and_draws_nothing_from_the_run(register):
    @REWARD.register_class()
    class Judge(torch.nn.Module):
        def __init__(self, scale: float):
            super().__init__()
            self.scale, self.head = scale, torch.nn.Linear(3, 1)

        def forward(self, clips):
            return self.scale * self.head(clips.mean(dim=(2, 3, 4)))

    clips, state = torch.rand(2, 3, 1, 4, 4), torch.get_rng_state()
    one, two = (Reward({"type": "Judge", "scale": scale}, CPU) for scale in (1, "2"))
    assert torch.equal(2 * one(clips, "ab"), two(clips, "ab")) and one.load() is one.load()
    assert torch.equal(state, torch.get_rng_state())


def test_motion_prefers_the_moving_clip_or_the_one_near_its_target():
    wave = torch.arange(32.0).expand(3, 32, 32)
    clips = torch.stack([torch.stack([((wave - v * f) / 3).sin() for f in range(3)], 1) for v in (0, 1, 2)])
    assert Reward("motion", CPU)(clips, "abc").argsort().tolist() == [0, 1, 2]
    assert Reward({"type": "motion", "target": 1}, CPU)(clips, "abc").argmax() == 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory, clips):
    """A start with dropout and no zero weights, pairs, prompts, and the manual's reward."""
    folder = pages.write_examples(tmp_path_factory.mktemp("preference"), "preference.md")
    runs.train(folder / "start", clips, "optimizer.lr=0.02", "ema.decay=0", "train.steps=3")
    files = sorted(map(str, clips.glob("*.mp4")))
    pairs = ({"caption": f"pair {n}", "chosen": a, "rejected": files[n - 1]} for n, a in enumerate(files))
    (folder / "pairs.jsonl").write_text("".join(f"{json.dumps(pair)}\n" for pair in pairs))
    (folder / "prompts.txt").write_text("one prompt\nanother\na third\n")
    return folder


def command(folder, run_dir, *overrides):
    brief = [
        "train.steps=3",
        "checkpoint.every=2",
        "eval.every=0",
        "preview.every=0",
        "log={every: 1, report: false}",
    ]
    start = ["--cfg", "preference", f"init_from={folder / 'start'}", f"imports=[{folder / 'brightness.py'}]"]
    return ["train", *start, f"run_dir={run_dir}", *brief, gradients.SGD, "optimizer.lr=0.01", *overrides]


@pytest.mark.parametrize("source", ["pairs", "reward"])
def test_a_run_starts_at_log_2_and_resumes_on_other_ranks(source, folder, tmp_path):
    if source == "pairs":
        own = [f"data.path={folder / 'pairs.jsonl'}", "data.dataset.flip=true"]
        other = ["parallel.strategy=fsdp", "data.cache=auto"]
    else:
        own = ["task.reward={type: brightness, wanted: 0.8}", "lora.rank=2"]
        other = ["train.activation_checkpointing=full"]
    one, two = tmp_path / "one", tmp_path / "two"
    jobs.run(*command(folder, one, *own, "train.grad_accum=2"))
    first, *_, last = runs.metrics(one)
    assert (first["loss"], first["accuracy"], first["margin"]) == pytest.approx(
        (math.log(2), 0.5, 0), abs=1e-6
    )
    assert last["margin"] and last["drift"] > 0

    jobs.run(*command(folder, tmp_path / "again", *own, f"resume={checkpoint_folder(one, 2)}"))
    runs.assert_same_state(tmp_path / "again", one)
    jobs.run(*command(folder, two, *own, *other, f"resume={checkpoint_folder(one, 2)}"), ranks=2)
    runs.assert_same_state(two, one, 1e-4)
    assert runs.metrics(two) == [pytest.approx(last, rel=1e-2)]


@pytest.mark.parametrize("source", ["pairs.jsonl", "prompts.txt"])
def test_it_trains_evaluates_and_previews_on_the_pretend_device(source, folder, tmp_path):
    options = [f"data.{key}={folder / source}" for key in ("path", "val_path")]
    options += ["task.reward=motion"] if source == "prompts.txt" else ["data.cache=auto"]
    options += ["train={steps: 2, precision: bf16}", "eval={every: 2, max_samples: 2, metric_samples: 2}"]
    options += ["preview={every: 2, count: 1}", "checkpoint={best: val_accuracy, best_mode: max}"]
    pretend.run(*command(folder, tmp_path, *options, "device=cuda"))
    assert {"val_accuracy", "val_margin", "val_diversity_teacher"} <= runs.metrics(tmp_path)[-1].keys()
    assert (tmp_path / "samples/step_00000002/sheet.png").is_file()


def test_without_pairs_or_a_reward_it_says_what_to_give(folder, tmp_path):
    error = jobs.run(*command(folder, tmp_path / "run"), expect=2).err
    assert "has no pairs" in error and "task.reward" in error and not (tmp_path / "run/log.txt").exists()


def test_clip_similarity_is_the_metrics_score(tmp_path):
    spec = {"type": "clip_similarity", "pretrained": str(pretrained.write_clip(tmp_path))}
    clips, captions = torch.rand(2, 3, 1, 16, 16), ["a dog", "two cats"]
    torch.testing.assert_close(
        Reward(spec, CPU)(clips, captions), METRIC.build(spec).measure(clips, captions)
    )


def test_a_pipeline_with_experts_and_a_first_frame_learns_from_a_filled_cache(
    folder, pipeline_folder, tmp_path
):
    settings = families.scaled_down(tmp_path, folder / "pairs.jsonl", pipeline_folder("wan22_picture"))
    options = [f"{key}={value}" for key, value in settings.items()] + ["eval.every=0", "log.every=1"]
    jobs.run("cache", "--cfg", "preference", *options)
    filled = {path: path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()}
    jobs.run("train", "--cfg", "preference", *options)
    assert filled == {path: path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()}
    assert runs.losses(tmp_path)[0] == pytest.approx(math.log(2))
