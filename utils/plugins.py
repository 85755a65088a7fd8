"""Loads the plugin files and modules that a config's `imports` lists."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError


def is_plugin_file(name: str) -> bool:
    return name.endswith(".py") or "/" in name


def load_plugins(names: Sequence[str]) -> None:
    """Import each plugin, once per process."""
    if names:
        sys.modules["utils.registry_class"] = importlib.import_module(".registry_class", __package__)
    for name in names:
        if is_plugin_file(name):
            _load_file(Path(name))
        else:
            _load_module(name)


def _load_file(path: Path) -> None:
    source = path / "__init__.py" if path.is_dir() else path
    if not source.is_file() or source.suffix != ".py":
        raise UserError(f"imports: no such plugin file: {source}")
    folder = str(path.parent)
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)

    # Under its own name, a plugin that another one imports is still run only once.
    name = path.stem
    loaded = getattr(sys.modules.get(name), "__file__", None)
    if name in sys.modules and (loaded is None or Path(loaded).resolve() != source.resolve()):
        name = f"{name}_{hashlib.sha256(bytes(source)).hexdigest()[:8]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _load_module(name: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"imports: '{name}' is neither a module name nor a .py file")
    if str(Path.cwd()) not in sys.path:  # as under `python -m`; a console script leaves it out
        sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise  # the plugin was found; something that it imports is missing
        raise UserError(f"imports: no module named '{name}'. A plugin file's name ends in .py") from None
