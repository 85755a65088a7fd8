import os
import subprocess
import sys

import pytest
import torch

from cineloom.utils.libraries import library

#: As bitsandbytes begins on a CPU with bf16. On any other, the real one would not show the fault.
BITSANDBYTES = """
import torch

table = torch.ones(1)
try:
    from kernels import get_kernel
except ImportError:
    get_kernel = None
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    sources = {"bitsandbytes": BITSANDBYTES, "kernels": "get_kernel = 1", "peft": "import bitsandbytes"}
    monkeypatch.syspath_prepend(tmp_path)
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
        monkeypatch.setitem(sys.modules, name, None)  # so that the stand-in is forgotten afterwards
        del sys.modules[name]


@pytest.mark.parametrize("has_kernels", [False, True])
@pytest.mark.parametrize("name", ["bitsandbytes", "peft"])
def test_bitsandbytes_is_imported_on_the_cpu_and_without_the_hubs_kernels(stand_ins, name, has_kernels):
    before = library("kernels") if has_kernels else None
    with torch.device("meta"):
        assert library(name).__name__ == name
    assert sys.modules["bitsandbytes"].get_kernel is None and sys.modules["bitsandbytes"].table.is_cpu
    assert sys.modules.get("kernels") is before and library("kernels").get_kernel == 1


def test_the_real_bitsandbytes_asks_for_no_kernel_and_warns_of_none(tmp_path):
    (tmp_path / "kernels.py").write_text("raise SystemExit('it looked for the hub')")
    code = "from cineloom.utils.libraries import library; library('bitsandbytes')"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "kernels" not in result.stderr, result.stderr
