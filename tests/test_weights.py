import argparse
import collections
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from cineloom.utils.errors import UserError
from cineloom.utils.weights import match_state, on_meta, read_state, state_digest

STATE = {"a.weight": torch.arange(6.0).view(2, 3), "a.count": torch.tensor(7)}


def write(path, content):
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


def assert_is_state(state):
    torch.testing.assert_close(state, STATE, atol=0, rtol=0)


@pytest.mark.parametrize("suffix", [".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".PTH"])
def test_reads_each_format(tmp_path, suffix):
    assert_is_state(read_state(write(tmp_path / f"w{suffix}", STATE)))


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_reads_real_values_under_the_meta_device(tmp_path, suffix):
    path = write(tmp_path / f"w{suffix}", STATE)
    with torch.device("meta"):
        state = read_state(path)
    assert_is_state(state)


def test_reads_the_format_before_zip_files(tmp_path):
    torch.save(STATE, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_is_state(read_state(tmp_path / "old.pth"))


def test_unwraps_a_checkpoint_saved_under_ddp(tmp_path):
    wrapped = {"state_dict": {f"module.{name}": value for name, value in STATE.items()}, "step": 1000}
    assert_is_state(read_state(write(tmp_path / "w.pth", wrapped)))


def test_keeps_a_module_prefix_that_only_some_names_have(tmp_path):
    state = {"module.weight": torch.ones(1), "bias": torch.ones(1)}
    assert read_state(write(tmp_path / "w.pth", state)).keys() == state.keys()


def test_reads_a_lightning_checkpoint_without_its_classes(tmp_path, monkeypatch):
    package = types.ModuleType("absent_trainer")
    package.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": package.__name__})
    package.AttributeDict = type("AttributeDict", (dict,), {"__module__": package.__name__})
    callback = package.ModelCheckpoint()
    callback.monitor = "val/loss"
    checkpoint = {
        "callbacks": {
            package.ModelCheckpoint: {"score": np.float64(0.5), "folder": Path("logs")},
            1: callback,
        },
        "hyper_parameters": package.AttributeDict(lr=1e-4, args=argparse.Namespace(seed=1)),
        "history": collections.defaultdict(list, loss=[np.ones(2)]),
        "state_dict": STATE,
    }
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, package.__name__, package)
        path = write(tmp_path / "sd.ckpt", checkpoint)

    allowed = set(torch.serialization.get_safe_globals())
    assert_is_state(read_state(path))
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("zipped", [True, False])
def test_a_function_named_in_a_file_is_never_called(tmp_path, zipped):
    marker, path = tmp_path / "marker", tmp_path / "w.ckpt"

    class TouchesMarker:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save({"state_dict": STATE, "extra": TouchesMarker()}, path, _use_new_zipfile_serialization=zipped)
    if zipped:
        assert_is_state(read_state(path))
    else:
        with pytest.raises(UserError, match="without running code"):
            read_state(path)
    assert not marker.exists()


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-20], lambda b: b"<html>Not found</html>"])
def test_a_damaged_file_is_named_in_one_line(tmp_path, suffix, damage):
    path = write(tmp_path / f"w{suffix}", STATE)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=rf"w\{suffix}: is damaged[^\n]*$"):
        read_state(path)


def test_other_wrong_paths_say_why(tmp_path):
    with pytest.raises(UserError, match="no such weights file"):
        read_state(tmp_path / "absent.pth")
    with pytest.raises(UserError, match="should be a file"):
        read_state(tmp_path)
    with pytest.raises(UserError, match=r"one of \.safetensors"):
        read_state(write(tmp_path / "w.txt", STATE))
    for content in ([torch.ones(1)], {"step": 3}, nn.Linear(1, 1)):
        with pytest.raises(UserError, match="no named tensors"):
            read_state(write(tmp_path / "w.pt", content))


def test_a_mismatch_names_tensors_of_each_kind():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    state = {**model.state_dict(), "0.weight": torch.ones(3, 5), **{f"x{i}": torch.ones(1) for i in range(9)}}
    del state["1.bias"]
    with pytest.raises(UserError) as caught:
        match_state(model, state, "w.pth")
    assert str(caught.value).splitlines() == [
        "w.pth: the tensors do not fit Sequential",
        "  1 missing: 1.bias",
        "  9 unexpected: x0, x1, x2, x3, ...",
        "  1 misshapen: 0.weight is [3, 5] but should be [3, 2]",
    ]


@pytest.mark.parametrize("listed", ["0.weight", "1.weight"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_tensors_may_be_listed_once(listed, device):
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
    model[1].weight = model[0].weight
    weight = torch.ones(3, 2)
    matched = match_state(model, {listed: weight, "1.bias": torch.ones(3)}, "w")
    assert matched["0.weight"] is matched["1.weight"] is weight
    with pytest.raises(UserError, match=r"1 missing: 1\.bias"):
        match_state(model, {listed: weight}, "w")


def test_a_model_translates_foreign_names():
    class Renaming(nn.Linear):
        def rename_foreign(self, state):
            return {name.replace("kernel", "weight"): value for name, value in state.items()}

    assert list(match_state(Renaming(1, 1, bias=False), {"kernel": torch.ones(1, 1)}, "w")) == ["weight"]


def holding(tensor, name="value"):
    module = nn.Module()
    module.register_buffer(name, tensor)
    return module


def test_digest_ignores_memory_format():
    tensor = torch.randn(2, 3, 4, 5)
    channels_last = tensor.contiguous(memory_format=torch.channels_last)
    assert state_digest(holding(tensor)) == state_digest(holding(channels_last))


def test_digest_tells_names_dtypes_shapes_and_values_apart():
    zeros = torch.zeros(4)
    tensors = [
        zeros,
        zeros.int(),
        zeros.bfloat16(),
        zeros.bool(),
        zeros.view(2, 2),
        zeros + 1,
        zeros[0],
        zeros[:0],
    ]
    modules = [holding(zeros, "other"), *map(holding, tensors)]
    assert len(set(map(state_digest, modules))) == len(modules)


def test_on_meta_follows_the_default_device():
    assert not on_meta()
    with torch.device("meta"):
        assert on_meta()
