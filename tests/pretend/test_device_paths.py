"""What the product does differently on a GPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import gradients, jobs, pretend, runs
from torch.utils._python_dispatch import TorchDispatchMode

from cineloom import UserError
from cineloom.engine.setup.preflight import check_compiler
from cineloom.modules.models.unet3d.layers import GroupNorm
from cineloom.utils.devices import to_device


@pytest.mark.parametrize(("device", "is_queued"), [("cuda", True), ("mps", False), ("cpu", False)])
def test_only_a_copy_to_cuda_is_queued(device, is_queued):
    to_device(tensor := mock.Mock(), torch.device(device))
    tensor.to.assert_called_once_with(torch.device(device), non_blocking=is_queued)


def test_nothing_else_queues_a_copy_to_any_device():
    """What has to know about pinned memory or streams names CUDA."""
    paths = [
        path for name in ("engine", "modules", "tools", "utils") for path in (jobs.ROOT / name).rglob("*.py")
    ]
    sources = {path: text for path in paths if "non_blocking=" in (text := path.read_text())}
    assert sources and [path for path, text in sources.items() if "cuda" not in text] == []


@pytest.mark.parametrize(("present", "named"), [("gcc", None), ("clang", None), ("mine", "mine")])
def test_compiling_for_cuda_needs_a_c_compiler(present, named, tmp_path, monkeypatch):
    monkeypatch.setattr("cineloom.engine.setup.preflight.find_spec", lambda package: True)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", named) if named else monkeypatch.delenv("CC", raising=False)
    arguments = SimpleNamespace(train=SimpleNamespace(compile=True)), torch.device("cuda")
    with pytest.raises(UserError, match=f"train.compile: needs the C compiler {named or 'gcc or clang'}"):
        check_compiler(*arguments)
    (tmp_path / present).touch(0o755)
    check_compiler(*arguments)


def test_compiling_for_cuda_needs_triton(monkeypatch):
    monkeypatch.setattr("cineloom.engine.setup.preflight.find_spec", lambda package: None)
    with pytest.raises(UserError, match="pip install triton"):
        check_compiler(SimpleNamespace(train=SimpleNamespace(compile=True)), torch.device("cuda"))


def copies_in_a_norm():
    copies, norm = [], GroupNorm(32).cuda()
    x = torch.randn(2, 4, 4, 32, device="cuda").bfloat16().permute(0, 3, 1, 2)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            is_norm = op is torch.ops.aten.native_group_norm.default
            if not is_norm or not args[0].is_contiguous():  # then the kernel copies
                copies.append(str(op))
            return op(*args, **kwargs or {})

    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16), Watching():
        out = norm(x)
    return copies, out, torch.group_norm(x.cpu().float(), 32)


def test_a_group_norm_copies_its_input_once():
    copies, found, expected = pretend.call(copies_in_a_norm).value
    assert copies == ["aten._to_copy.default"]
    torch.testing.assert_close(found, expected)


def test_training_on_the_device_computes_what_the_cpu_does(clips, tmp_path):
    common = [*gradients.shaken_start(tmp_path, clips), *gradients.PORTABLE, gradients.SGD]
    common += ["train.steps=2", "model.dropout=0"]
    runs.train(tmp_path / "cpu", clips, *common)
    pretend.train(tmp_path / "card", clips, *common, waits_per_update=None)  # its draws are copied
    gradients.assert_same(tmp_path / "card", tmp_path / "cpu", 1e-3)


def test_an_inflector_learns_the_same_with_its_padding_on_the_device(tmp_path):
    (words := tmp_path / "words").write_text("takata\ttakatala\tN;PL\nsy\tsyn\tV;PRS;3\nhu\thutu\tV\n")
    common = ["train", "--cfg", "inflection", f"data.path={words}", "data.batch_sizes=3", gradients.SGD]
    common += ["model={dim: 16, hidden_dim: 16, encoder_layers: 1, decoder_layers: 1, dropout: 0}"]
    common += ["train.steps=2", "eval.every=0", "checkpoint.best=null", "log={every: 1, report: false}"]
    jobs.run(*common, "device=cpu", f"run_dir={tmp_path / 'cpu'}")
    pretend.run(*common, "device=cuda", f"run_dir={tmp_path / 'card'}")
    gradients.assert_same(tmp_path / "card", tmp_path / "cpu", 1e-3)
