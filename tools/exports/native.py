"""Cineloom's own export: the model, and all else that sampling needs."""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ...engine.checkpoint.stored import (
    EXPORTED_MODEL,
    INFO,
    STATE,
    Export,
    file_digest,
    files_in,
    network_prefix,
    write_held,
)
from ...engine.run_folder import write_config
from ...utils.config import Config
from ...utils.config.schema import NO_SAVINGS
from ...utils.deferred import write_safetensors
from ...utils.errors import UserError
from ...utils.interfaces.base import attributes
from ...utils.published_names import to_published
from ..opened import Opened


def write(run: Opened, folder: Path) -> None:
    stored = run.stored
    for name, network in run.networks.items():
        (place := folder / network_prefix(name)).mkdir(parents=True, exist_ok=True)
        write_safetensors(place / EXPORTED_MODEL, to_published(network, run.exported_state(name)))
    train = run.cfg.train | {key: stored.config["train"].get(key) for key in (*NO_SAVINGS, "memory_gb")}
    write_config(Config(run.cfg | {"lora": None, "train": train}), folder)  # the adapters are merged
    has_state = "task" in stored.state and run.task.state_dict() is not None  # an override may end its use
    torch.save({"task": stored.state["task"]} if has_state else {}, folder / STATE)
    write_held(run.frozen.held_states(), folder)
    has_wide_weights = any(t.dtype == torch.float32 and t.ndim > 1 for t in run.exported_state().values())
    is_wide = run.base_dtype == "fp32" or (has_wide_weights and run.cfg.train.precision != "bf16")
    info = {
        "weights": run.weights,
        "progress": stored.info["progress"],
        "frozen": run.frozen.digests,
        "pretrained": _copy_pretrained(run, folder),
        "network_config": run.model.network_config,
        "frozen_dtype": "fp32" if is_wide else "bf16",  # the widest to sample it in
        "networks": list(run.networks),
        "vocabulary": stored.info.get("vocabulary"),
        "plugins": _copy_plugins(run.cfg.imports, folder),
    }
    (folder / INFO).write_text(json.dumps(info, indent=1) + "\n")
    Export.seal(folder, {name: file_digest(folder / name) for name in files_in(folder)})


def _copy_pretrained(run: Opened, folder: Path) -> dict[str, str]:
    """Where each pretrained encoder now lies, within the export."""
    places = {}
    for name, source in run.frozen.pretrained.items():
        module, place = run.frozen.modules[name], folder / "frozen" / name
        place.mkdir(parents=True)
        if saved := module.save_weights(place):
            place = saved
        elif Path(source).exists():
            place = _copy(Path(source), place)
        else:
            raise UserError(f"{name}: {type(module).__name__} needs save_weights(folder) to be exported")
        places[name] = place.relative_to(folder).as_posix()
    return places


def _copy_plugins(imports: Sequence[str], folder: Path) -> dict[str, str]:
    """Where each plugin file now lies. What it imported from its own folder lies beside it."""
    places = {}
    for number, plugin in enumerate(filter(Path.is_absolute, map(Path, imports))):
        place = folder / "plugins" / str(number)
        for source in {plugin, *_imported_from(plugin.parent)}:
            _copy(source, place)
        places[str(plugin)] = (place / plugin.name).relative_to(folder).as_posix()
    return places


def _imported_from(folder: Path) -> set[Path]:
    """The modules and packages in `folder` that this process has imported, apart from Cineloom."""
    names = {name.partition(".")[0] for name in sys.modules} - {"cineloom", "__main__"}
    files = [Path(file) for name in names if (file := attributes(sys.modules.get(name)).get("__file__"))]
    sources = {file.parent if file.name == "__init__.py" else file for file in files}
    return {source for source in sources if source.parent == folder}


def _copy(source: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        return Path(
            shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__"))
        )
    return Path(shutil.copy(source, folder))
