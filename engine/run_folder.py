"""The run folder: its lock, its config and its line-by-line records."""

import errno
import fcntl
import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from ..utils.config import Config, dump_config
from ..utils.config.parse import way_back
from ..utils.errors import UserError
from ..utils.files import make_folder, replacing, sync, write_text

log = logging.getLogger(__name__)

CONFIG, METRICS, SCORES, REJECTED = "config.yaml", "metrics.jsonl", "scores.jsonl", "rejected.jsonl"
CHANGES, LOG, REPORT, CAPTIONS = "changes.jsonl", "log.txt", "report.html", "captions.json"
KEPT_BASE = "inherited_base.safetensors"  # of a LoRA that started from a run
CONFIG_HEADER = "# The resolved config of a Cineloom run.\n"
LOCK = ".lock"
LOCK_WAIT_SECONDS = 3.0  # the ranks of a job that was just killed need a moment to go


@contextmanager
def lock_run(run_dir: Path) -> Iterator[None]:
    """Hold `run_dir` for this job. The system lets go when the process dies, so no lock is ever stale."""
    config = run_dir / CONFIG
    if config.is_file() and not config.read_bytes().startswith(CONFIG_HEADER.encode()):
        advice = way_back(config) or "Choose another folder"
        raise UserError(f"run_dir: {run_dir} has a {CONFIG} that no run wrote. {advice}")
    is_new = not run_dir.exists()
    make_folder(run_dir, "run_dir")
    with (run_dir / LOCK).open("a+") as file:
        # lockf, unlike flock, is not inherited by loader workers, which may outlive a kill.
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while not _try_lock(file.fileno()):
            if time.monotonic() > deadline:
                file.seek(0)
                raise UserError(f"run_dir: {run_dir} is in use by another job ({file.read().strip()})")
            time.sleep(0.1)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n")
        file.flush()
        try:
            yield
        finally:
            file.truncate(0)
            if is_new and [path.name for path in run_dir.iterdir()] == [LOCK]:
                (run_dir / LOCK).unlink()
                run_dir.rmdir()


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:  # some cluster file systems are mounted without locks
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise
        log.warning("run_dir is on a file system without locks, so a second job on it would not be refused")
    return True


def write_config(cfg: Config, folder: Path) -> None:
    write_text(folder / CONFIG, CONFIG_HEADER + dump_config(cfg))


def settings_of(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config without its copy of the bundled recipes, for comparing runs."""
    return {key: value for key, value in cfg.items() if key != "recipes"}


def read_json_lines(path: Path, *numbers: str) -> Iterator[dict[str, Any]]:
    """The whole lines of a JSON Lines file, each of which must have these `numbers`. It may be absent."""
    return (record for _, record in _parsed(path, numbers) if record is not None)


def keep_json_lines(
    path: Path, keep: Callable[[Any], bool] = lambda line: True, *numbers: str
) -> Iterator[dict[str, Any]]:
    """Cut a JSON Lines file back to its whole lines that pass `keep`. The result reads those on demand."""

    def judged(start: int) -> Iterator[tuple[str, bool]]:
        return ((line, record is not None and keep(record)) for line, record in _parsed(path, numbers, start))

    changes = (index for index, (line, is_kept) in enumerate(judged(0)) if not is_kept or line[-1] != "\n")
    if (first := next(changes, None)) is not None:
        with replacing(path) as temporary:
            with temporary.open("w", encoding="utf-8") as file:
                file.writelines(islice(_lines(path), first))
                file.writelines(line.removesuffix("\n") + "\n" for line, is_kept in judged(first) if is_kept)
            sync(temporary)
    return read_json_lines(path, *numbers)


def append_json_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """JSON has no NaN and no infinity, so they become null."""
    with path.open("a", encoding="utf-8") as file:
        for record in records:
            plain = {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
            }
            file.write(json.dumps(plain) + "\n")


def _lines(path: Path) -> Iterator[str]:
    if path.exists():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                yield line
                if not line.endswith("\n"):  # what a writer adds to it meanwhile is no line of its own
                    return


def _parsed(
    path: Path, numbers: Sequence[str], start: int = 0
) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """The lines after the first `start`, each with its record. A blank or an unfinished one has none."""
    for number, line in enumerate(islice(_lines(path), start, None), start + 1):
        try:
            record = json.loads(line)
        except ValueError:
            if line.strip() and line.endswith("\n"):  # a kill, or a writer at work, leaves half a line
                raise UserError(f"{path}, line {number}: not JSON. Mend or remove that line") from None
            yield line, None
            continue
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {number}: should be a JSON object. Mend or remove that line")
        for key in numbers:
            if type(record.get(key)) is not int or not 0 <= record[key] < 2**63:
                raise UserError(f"{path}, line {number}: has no '{key}'. Mend or remove that line")
        yield line, record


def preview_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "samples" / f"step_{step:08d}"


def read_previews(folder: Path) -> list[tuple[Path, str]]:
    """Each file and its caption. The captions are written last, so an unfinished preview has none."""
    if not (path := folder / CAPTIONS).is_file():
        return []
    try:
        captions = json.loads(path.read_bytes()).items()
    except (ValueError, AttributeError):
        raise UserError(f"{path}: should be a JSON object of file names and captions") from None
    present = {file.name for file in folder.iterdir() if file.suffix in (".mp4", ".png")}
    return [(folder / name, str(caption)) for name, caption in captions if name in present]
