"""Each registry's config key selects a plugin."""

import shutil

import numpy as np
import pytest
import torch
from support import jobs, runs

DIFFUSION_PLUGINS = """
import numpy as np
import torch
from torch import nn

from cineloom import AUTO_ENCODER, DIFFUSION, EMBEDDER, HOOK, MODEL, PRETRAIN, VISUAL


@MODEL.register_class()
class Linear(nn.Module):
    def __init__(self, in_dim, context_dim):
        super().__init__()
        self.mix, self.text = nn.Conv3d(in_dim, in_dim, 1), nn.Linear(context_dim, in_dim)

    def forward(self, x, t, y):
        return self.mix(x) + self.text(y.mean(1))[..., None, None, None]


@AUTO_ENCODER.register_class()
class Halving(nn.Module):
    latent_channels, spatial_compression, temporal_compression, per_frame = 5, 2, 1, True

    def __init__(self):
        super().__init__()
        self.down = nn.Conv3d(3, 5, (1, 2, 2), (1, 2, 2))
        self.up = nn.ConvTranspose3d(5, 3, (1, 2, 2), (1, 2, 2))

    def encode(self, pixels):
        return self.down(pixels)

    def sample_latents(self, encoded):
        return encoded

    def decode(self, latents):
        return self.up(latents)


@EMBEDDER.register_class()
class Lengths(nn.Module):
    dim = 7

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 7)

    def forward(self, texts):
        return self.table(torch.tensor([[len(text)] for text in texts]))


@DIFFUSION.register_class()
class OneShot:
    def loss(self, denoise, x0):
        return (denoise(torch.randn_like(x0), torch.zeros(len(x0))) - x0).square().flatten(1).mean(1)

    def sample(self, denoise, noise, *, steps, generators):
        return denoise(noise, torch.zeros(len(noise)))


@PRETRAIN.register_function()
def fix_bias(model, value: float):
    nn.init.constant_(model.mix.bias, value).requires_grad_(False)


@VISUAL.register_class()
class Flat:
    def __init__(self, prompts):
        self.prompts = prompts

    def __len__(self):
        return len(self.prompts)

    def render(self, model, index):
        return np.full((1, 96, 96, 3), 200 * model.mix.bias[0].item(), np.uint8), 1, self.prompts[index]


@HOOK.register_class()
class Doubled:
    def after_step(self, training):
        training.metrics["doubled"] = 2 * training.step
"""

RECIPE = """
base: {tiny}
imports: [parts.py]
model: {{type: Linear}}
auto_encoder: {{type: Halving}}
embedder: {{type: Lengths}}
diffusion: {{type: OneShot}}
pretrain: {{type: fix_bias, value: 0.5}}
preview: {{type: Flat, every: 6, prompts: [grey]}}
hooks: [{{type: Doubled}}]
"""

REGRESSION = """
import numpy as np
import torch

from cineloom import DATASETS, ENGINE, TASK


@DATASETS.register_class()
class Line:
    def __len__(self):
        return 40

    def load(self, row, bucket, rng):
        return np.float32([row / 20 - 1]), np.float32([3 * (row / 20 - 1) + 2])


@TASK.register_class()
class Regression:
    def __init__(self):
        self.model = torch.nn.Linear(1, 1)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square()


@ENGINE.register_function()
def greet(cfg, world, word="hello"):
    print(word, cfg.seed, sum(world.gather(world.rank)), flush=True)
"""


def test_a_diffusion_run_made_of_plugins_trains_and_exports_whole(tmp_path, clips):
    import cineloom

    recipes = tmp_path / "recipes"
    recipes.mkdir()
    (recipes / "parts.py").write_text(DIFFUSION_PLUGINS)
    (recipes / "mine.yaml").write_text(RECIPE.format(tiny=runs.TINY))
    run = tmp_path / "run"
    jobs.run("train", "--cfg", recipes / "mine.yaml", f"run_dir={run}", f"data.path={clips}", ranks=2)

    weights = runs.latest(run).weights()
    assert weights["text.weight"].shape == (5, 7)
    assert weights["mix.bias"].tolist() == [0.5] * 5
    assert [line["doubled"] for line in runs.metrics(run)] == [2, 4, 6, 8, 10, 12]
    assert cineloom.read_clip(run / "samples/step_00000006/0000.png", 1, 1)[0, 0, 0].tolist() == [100] * 3

    jobs.run("sample", run, "--prompt", "a", "--frames", 1, "--out", tmp_path / "before")
    jobs.run("export", run, "--out", tmp_path / "export")
    shutil.rmtree(run)
    shutil.rmtree(recipes)
    # Another seed would build other random encoders, if the export did not hold their weights.
    jobs.run(
        "sample", tmp_path / "export", "--prompt", "a", "--frames", 1, "--out", tmp_path / "after", "seed=9"
    )
    assert np.array_equal(
        *(cineloom.read_clip(tmp_path / f"{name}/0000.png", 1, 1) for name in ("before", "after"))
    )


@pytest.fixture
def regression(tmp_path):
    (tmp_path / "regression.py").write_text(REGRESSION)
    (tmp_path / "line.yaml").write_text(
        "imports: [regression]\ndevice: cpu\ntask: {type: Regression}\noptimizer: {type: SGD, lr: 0.3}\n"
        "data: {dataset: {type: Line}, batch_sizes: 8}\ntrain: {epochs: 20}\n"
    )
    return tmp_path


def test_a_task_and_a_data_set_of_ones_own_run_on_the_same_loop(regression):
    jobs.run("train", "--cfg", "line.yaml", cwd=regression)
    run = regression / "runs/line"
    assert runs.saved_steps(run) == [100]
    expected = {"weight": torch.tensor([[3.0]]), "bias": torch.tensor([2.0])}
    torch.testing.assert_close(runs.latest(run).weights(), expected, rtol=0, atol=1e-4)


def test_an_engine_of_ones_own_runs_on_every_rank(regression):
    result = jobs.run(
        "train", "--cfg", "line.yaml", "engine={type: greet, word: hi}", "seed=4", cwd=regression, ranks=2
    )
    assert result.out.count("hi") == 2 and result.out.count("4") == 2 and result.out.count("1") == 2


def test_a_plugins_own_exception_keeps_its_traceback(tmp_path, clips):
    (tmp_path / "broken.py").write_text("import a_library_that_is_missing")
    result = runs.train(tmp_path / "run", clips, f"imports=[{tmp_path}/broken.py]", expect=1)
    assert "ModuleNotFoundError" in result.err and "broken.py" in result.err
