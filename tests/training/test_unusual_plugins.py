"""Plugins as people write them without reading the protocols."""

import shutil

import pytest
from support import jobs, runs

PLUGINS = """
import os
import torch
from torch import nn

from cineloom import DATASETS, HOOK, MODEL, TASK
from beside import KERNEL


@MODEL.register_class()
class Loose(nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        self.out, self.log = kwargs.get("channels", kwargs["out_dim"]), open(os.devnull, "w")
        conv = nn.LazyConv3d(3, 1) if kwargs.get("lazy") else nn.Conv3d(kwargs["in_dim"], self.out, KERNEL)
        self.conv = conv if kwargs.get("lazy") else nn.utils.weight_norm(conv)

    def forward(self, x, t, y=None, fps=None):
        return self.conv(x)


@TASK.register_class()
class Counting(nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        self.model = nn.Linear(1, 1)
        self.register_buffer("calls", torch.zeros(()))

    def loss(self, model, batch):
        self.calls += 1
        return (model(batch) - self.calls).square()


@DATASETS.register_class()
class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.rand(1) + index


@HOOK.register_class()
class Misnamed:
    def on_step_end(self, training): ...


@HOOK.register_class()
class Forgetful:
    def close(self): ...

    def state_dict(self):
        return {}
"""


@pytest.fixture
def imports(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/unusual.py").write_text(PLUGINS)
    (tmp_path / "code/beside.py").write_text("KERNEL = 1")
    return f"imports=[{tmp_path}/code/unusual.py]"


def test_a_model_with_kwargs_an_open_file_and_a_sibling_module_trains_and_exports(tmp_path, clips, imports):
    runs.train(tmp_path / "run", clips, imports, "model={type: Loose, items: 1}", "preview.every=6")
    jobs.run("export", tmp_path / "run", "--out", tmp_path / "export")
    shutil.rmtree(tmp_path / "code")
    jobs.run("sample", tmp_path / "export", "--prompt", "a", "--out", tmp_path)
    assert (tmp_path / "0000.mp4").is_file()


def test_a_module_as_task_on_a_torch_data_set_resumes_with_its_own_buffers(tmp_path, clips, imports):
    inherited = ["data.cache=auto", "preview.every=2"]
    settings = [imports, "task.type=Counting", "data.dataset.type=Numbers", *inherited]
    assert "Nothing is cached" in runs.train(tmp_path / "unbroken", clips, *settings).err
    runs.train(tmp_path / "resumed", clips, *settings, "train.steps=3")
    runs.train(tmp_path / "resumed", clips, *settings)
    runs.assert_same_state(tmp_path / "resumed", tmp_path / "unbroken")
    assert runs.latest(tmp_path / "resumed").state["task"] == {"calls": 6}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model={type: Loose, channels: 1}", "should return a tensor like its input, [3, 3, 1, 16, 16]"),
        ("model={type: Loose, lazy: true}", "Loose.conv.weight is lazy"),
        ("hooks=[{type: Misnamed}]", "hooks[0]: Misnamed has none of the methods before_train"),
        ("hooks=[{type: Forgetful}]", "needs its load_state_dict"),
    ],
)
def test_what_would_go_wrong_in_silence_or_later_is_refused(tmp_path, clips, imports, override, message):
    assert message in runs.train(tmp_path / "run", clips, imports, override, expect=2).err


def test_a_bad_file_that_is_held_out_is_named_too(tmp_path, clips):
    from cineloom.modules.datasets.video.sources import read_training
    from cineloom.utils.storage.paths import Storage

    data = shutil.copytree(clips, tmp_path / "data")
    listing, row = read_training(str(data), Storage(), 0.1)[1][0]
    (data / listing.name(row)).write_bytes(b"")
    assert f"{listing.name(row)}: empty" in runs.train(tmp_path / "run", data, "data.val_fraction=0.1").err
