"""`cineloom export`."""

import stat
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ...engine.checkpoint.locate import open_stored
from ...engine.checkpoint.stored import Weights
from ...utils.errors import UserError
from ...utils.files import make_folder, replacing
from ..opened import Configured, Opened


def export(run: str, out: Path, format: str, weights: Weights | None, overrides: Sequence[str]) -> None:
    """Write a run's model into a folder of its own, whole or not at all."""
    out = out.resolve()
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise UserError(f"--out: {out} exists and is not an empty folder. Nothing is overwritten")
    kind = Configured if format == "comfyui" else Opened
    opened = kind(open_stored(run), weights, ["device=cpu", *overrides])
    if opened.cfg.conditions and format != "native":
        raise UserError(f"--format {format}: has no place for the model's conditions; export it as native")
    make_folder(out.parent, "--out")
    with replacing(out) as folder:
        folder.mkdir()
        import_module(f"..exports.{format}", __package__).write(opened, folder)
        _apply_umask(folder)
    print(out)


def _apply_umask(folder: Path) -> None:
    """safetensors writes private files, and copies keep their source's mode. A new folder shows the umask."""
    allowed = stat.S_IMODE(folder.stat().st_mode)
    for path in folder.rglob("*"):
        mode = stat.S_IMODE(path.stat().st_mode)
        wanted = allowed if path.is_dir() else allowed & (0o777 if mode & stat.S_IXUSR else 0o666)
        if mode != wanted:
            path.chmod(wanted)
