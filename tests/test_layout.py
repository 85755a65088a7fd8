import ast
import graphlib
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

FAMILY = """
from ....utils.interfaces.components import Denoiser
from ....utils.registry import MODEL

@MODEL.register_class()
class Newcomer(Denoiser):
    def __init__(self, depth: int = 3):
        super().__init__()
"""


def imported_names(path):
    """Each name that a file imports, as its dotted parts. Those in functions and for type checks count."""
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
            yield tuple(name)


def imported_folders(path):
    return {name[1] for name in imported_names(path) if name[0] == "cineloom" and name[1:]} & {*FOLDERS}


@pytest.fixture(scope="module")
def imports():
    """Each of our modules, with those of them that it imports."""
    paths = {
        ("cineloom", *path.relative_to(jobs.ROOT).with_suffix("").parts): path
        for folder in FOLDERS
        for path in (jobs.ROOT / folder).rglob("*.py")
    }

    def module_of(name):
        return next(
            (m for m in (name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")) if m in paths), None
        )

    return {
        ".".join(module): {".".join(found) for found in map(module_of, imported_names(path)) if found}
        for module, path in paths.items()
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_run_one_way(folder):
    found = {other for path in (jobs.ROOT / folder).rglob("*.py") for other in imported_folders(path)}
    assert found - {folder} == MAY_IMPORT[folder]


def test_no_modules_import_each_other_in_a_circle(imports):
    assert "cineloom.utils.errors" in imports["cineloom.utils.registry"]
    graphlib.TopologicalSorter(imports).prepare()  # raises, and names the circle


def test_a_family_is_imported_only_from_within_its_folder(imports):
    for module, imported in imports.items():
        for other in imported:
            if other.startswith("cineloom.modules.families."):
                assert module.split(".")[:4] == other.split(".")[:4], f"{module} imports {other}"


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


def test_a_new_family_folder_is_registered_with_no_other_edit(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy", ignore=shutil.ignore_patterns(".git", "build"))
    (family := copy / "modules/families/newcomer").mkdir()
    (family / "__init__.py").touch()
    (family / "denoiser.py").write_text(FAMILY)
    code = "import cineloom; from cineloom.utils.config import load_config;"
    code += "print(cineloom.MODEL.target({'type': 'Newcomer'}).__module__);"
    code += "print(load_config('t2v', ['model.type=Newcomer']).model.depth)"
    environment = os.environ | {"PYTHONPATH": str(copy)}
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=copy, env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["cineloom.modules.families.newcomer.denoiser", "3"], result.stderr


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
