"""Finds the configs that earlier starts have stored."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import UserError
from ..storage.remote import PATIENCE, Remote
from ..storage.urls import is_url
from .bundled import FIRST_RELEASE
from .locations import check_locations
from .parse import parse_yaml

CONFIG, FIT_FOLDER = "config.yaml", "auto_encoder"
#: The keys of `data` that a fit sets anew.
_OF_FIT = ("frame_lens", "sample_fps", "slot_repeats", "batch_sizes", "cache")


def earlier_config(content: Mapping[str, Any], with_mirror: bool = True) -> dict[str, Any]:
    """That with which a recipe's run was last started, and empty for a new run.

    The mirror's comes before the run folder's, since a machine's own folder may be empty or stale.
    """
    check_locations(content)

    def files() -> Iterator[Remote]:
        if isinstance(resume := content.get("resume"), str) and resume not in ("auto", "none"):
            yield from _files_of_run(resume)
            if (parent := Path(resume).parent).name == "checkpoints":  # its files may be in a mirror alone
                yield from _files_of_run(str(parent.parent))
        match content:
            case {"checkpoint": {"mirror": str(place)}} if with_mirror and place != "none":
                yield from _files_of_run(place, _patience(content))
        yield from _files_of_run(str(content["run_dir"]))

    return _first_whole(files())


def config_behind(place: str) -> dict[str, Any]:
    """That of the run whose weights are at `place`, a folder or a file in one. Empty if there is none."""
    if is_url(place):
        is_file = PurePosixPath(place.partition("://")[2]).suffix in (".safetensors", ".pth", ".pt", ".bin")
        return {} if is_file else _first_whole([Remote(place) / CONFIG])
    path = _absolute(place)
    if os.path.isfile(path):  # noqa: PTH113 (pathlib's raises for a name that is too long)
        path = path.parent.parent if path.parent.name == "frozen" else path.parent
    return _first_whole(_files_of_run(str(path)))


def _files_of_run(place: str, patience: float = PATIENCE) -> Iterator[Remote]:
    """A run that is fitting its autoencoder has no config of its own yet."""
    if is_url(place):
        yield from (Remote(place, patience) / name for name in (CONFIG, f"{FIT_FOLDER}/{CONFIG}"))
    elif os.path.isdir(folder := _absolute(place)):  # noqa: PTH112
        copies = sorted(folder.glob(f"checkpoints/step_*/{CONFIG}"), reverse=True)
        files = (folder / CONFIG, *copies, folder / FIT_FOLDER / CONFIG)
        yield from (Remote.at(str(file)) for file in files if file.is_file())


def _first_whole(files: Iterable[Remote]) -> dict[str, Any]:
    """A damaged one is passed over. What checks run folders and checkpoints tells of it, with the remedy."""
    for file in files:
        try:
            text = file.read_bytes().decode(errors="replace")
        except FileNotFoundError:
            continue
        with suppress(UserError):
            match parse_yaml(text, str(file)):
                case {"ema": dict(ema), "data": dict(), "profile": _} as found:  # `profile` is the last key
                    config = {"recipes": FIRST_RELEASE, **found, "ema": {"warmup": False} | ema}
                    is_fit = file.parent.name == FIT_FOLDER and config.get("model") is None
                    return _of_training(config) if is_fit else config
    return {}


def _of_training(fit: Mapping[str, Any]) -> dict[str, Any]:
    """What the config of an autoencoder's fit has in common with that of its run."""
    return {key: fit.get(key) for key in ("recipes", "seed", "imports", "auto_encoder")} | {
        "ema": {"warmup": fit["ema"]["warmup"]},
        "data": {key: value for key, value in fit["data"].items() if key not in _OF_FIT},
    }


def _patience(content: Mapping[str, Any]) -> float:
    match content:
        case {"parallel": {"timeout": int(seconds) | float(seconds)}}:
            return seconds
    return PATIENCE


def _absolute(place: str) -> Path:
    return Path(os.path.expanduser(place)).absolute()  # noqa: PTH111 (pathlib's raises for an unknown user)
