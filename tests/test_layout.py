import ast
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support import jobs, runs

FOLDERS = ("engine", "modules", "tools", "utils")
MAY_IMPORT = {
    "utils": set(),
    "engine": {"utils"},
    "modules": {"utils"},
    "tools": {"engine", "modules", "utils"},
}

PLUGIN = """
import cineloom
import torch
from utils.registry_class import MODEL
from utils.mine import WIDTH

assert "site" in cineloom.__file__, cineloom.__file__

@MODEL.register_class()
class Mine(torch.nn.Module):
    def __init__(self, in_dim, **kwargs):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Conv3d(in_dim, WIDTH, 1), torch.nn.Conv3d(WIDTH, in_dim, 1))

    def forward(self, x, t, y=None, fps=None):
        return self.net(x)
"""


def imported_folders(path):
    package = ("cineloom", *path.relative_to(jobs.ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            names = [
                [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
            ]
        else:
            names = [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            assert name[0] not in FOLDERS, f"{path} must import {name[0]} relatively"
            if name[0] == "cineloom" and name[1:2] and name[1] in FOLDERS:
                yield name[1]


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_one_way(folder):
    found = {other for path in (jobs.ROOT / folder).rglob("*.py") for other in imported_folders(path)}
    assert found - {folder} == MAY_IMPORT[folder]


def test_importing_the_api_loads_no_heavy_library():
    heavy = "{'diffusers', 'transformers', 'open_clip', 'decord', 'tensorboard'}"
    code = "import sys, cineloom; a = 'torch' in sys.modules; cineloom.MODEL;"
    code += f"print(a, {heavy} & sys.modules.keys())"
    assert jobs.start_script("-c", code).wait().out == "False set()\n"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with the working tree's source."""
    folder = tmp_path_factory.mktemp("source")
    for name in (*FOLDERS, "cineloom", "configs"):
        shutil.copytree(jobs.ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(jobs.ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "source"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def pip(*arguments):
    result = jobs.start_script(
        "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index"
    ).wait()
    assert result.code == 0, result.err


def test_the_wheel_has_every_source_file_and_config_under_one_name(source, tmp_path):
    expected = {f"cineloom/{path.name}" for path in (source / "cineloom").iterdir()}
    for name in (*FOLDERS, "configs"):
        expected |= {f"cineloom/{p.relative_to(source)}" for p in (source / name).rglob("*") if p.is_file()}
    pip("wheel", source, "--wheel-dir", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_installed_from_git_a_plugins_model_trains_in_spawned_ranks(source, clips, tmp_path):
    pip("install", f"git+{source.as_uri()}", "--target", tmp_path / "site")
    work = tmp_path / "work"
    (work / "utils").mkdir(parents=True)
    (work / "utils" / "__init__.py").touch()
    (work / "utils" / "mine.py").write_text("WIDTH = 5")
    (work / "mine.py").write_text(PLUGIN)
    (work / "mine.yaml").write_text(
        "base: t2v\nimports: [mine.py]\nmodel: {type: Mine}\nauto_encoder: null\n"
    )

    overrides = [
        f"data.path={clips}",
        "parallel.nproc=2",
        "train.steps=2",
        "device=cpu",
        "data.num_workers=1",
    ]
    command = [sys.executable, tmp_path / "site/bin/cineloom", "train", "--cfg", "mine.yaml", *overrides]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert runs.latest(work / f"runs/mine-{clips.name}").weights()["net.0.weight"].shape == (5, 3, 1, 1, 1)
    assert runs.latest(work / f"runs/mine-{clips.name}").info["world_size"] == 2
