"""The run folder: its lock, its config and its line-by-line records."""

import errno
import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..utils.config import Config, dump_config
from ..utils.errors import UserError
from ..utils.files import make_folder, write_text

log = logging.getLogger(__name__)

CONFIG, METRICS = "config.yaml", "metrics.jsonl"
CONFIG_HEADER = "# The resolved config of a Cineloom run.\n"
LOCK = ".lock"
LOCK_WAIT_SECONDS = 3.0  # the ranks of a job that was just killed need a moment to go


@contextmanager
def lock_run(run_dir: Path) -> Iterator[None]:
    """Hold `run_dir` for this job. The system lets go when the process dies, so no lock is ever stale."""
    config = run_dir / CONFIG
    if config.is_file() and not config.read_bytes().startswith(CONFIG_HEADER.encode()):
        raise UserError(f"run_dir: {run_dir} has a {CONFIG} that no run wrote. Choose another folder")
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


def keep_json_lines(path: Path, keep: Callable[[Any], bool] = lambda line: True) -> list[Any]:
    """Cut a JSON Lines file back to its whole lines that pass `keep`, and return those."""
    if not path.exists():
        return []
    text = path.read_text(encoding="utf-8", errors="replace")
    records = []
    for number, line in enumerate(text.split("\n")[:-1], 1):  # a kill may have cut off what follows
        try:
            records.append((line, json.loads(line)))
        except json.JSONDecodeError:
            raise UserError(f"{path}, line {number}: not JSON. Mend or remove that line") from None
    kept = [(line, record) for line, record in records if keep(record)]
    if (shorter := "".join(line + "\n" for line, _ in kept)) != text:
        write_text(path, shorter)
    return [record for _, record in kept]
