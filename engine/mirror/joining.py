"""Holds a mirror for the length of a job."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...utils.errors import RunError, UserError
from ...utils.storage.remote import Remote
from ..checkpoint.side import Side
from ..run_folder import CONFIG, CONFIG_HEADER
from .catching_up import catch_up
from .lease import Lease
from .marks import MARK, Mark
from .mirror import Mirror
from .records import TOP_NAMES, Records

log = logging.getLogger(__name__)

PARTING_SECONDS = 5.0  # how long a job that has failed waits to send its last records


@contextmanager
def joined(folder: Path, remote: Remote, is_keeper: bool, side: Side) -> Iterator[Mirror]:
    """Within the block, all that a resume needs is sealed in the mirror. A collective."""
    with ExitStack() as stack:
        lease = Lease(remote)
        side.on(0, partial(_require_no_stranger, remote))
        held = side.on(0, lambda: stack.enter_context(lease).file)
        side.together(lambda: _require_visible(held, side.rank) if is_keeper else None)
        mirror = Mirror(folder, remote, Records(folder, remote), is_keeper, lease.check)
        last, job, has_changed = catch_up(mirror, side), side.on(0, lambda: uuid.uuid4().hex), False
        own = Mark(last.run, last.job, job, side.rank == 0, remote.url)
        side.together(lambda: own.write(folder) if is_keeper else None)

        def before_change() -> None:
            """A job that is refused, or has nothing to do, leaves the other machines' folders current."""
            nonlocal has_changed
            lease.check()
            if not has_changed:
                Mark(last.run, job).write(remote)
            has_changed = True

        try:
            yield replace(mirror, before_change=before_change)
        except Exception:
            if has_changed:
                _send_last_records(folder, replace(remote, patience=PARTING_SECONDS), lease)
            raise
        if has_changed:
            before_change()
            mirror.records.upload()


def _send_last_records(folder: Path, remote: Remote, lease: Lease) -> None:
    """The log of a job that failed, if the mirror is not what failed."""
    try:
        (remote / MARK).info()
        lease.check()
        Records(folder, remote).upload()
    except (OSError, RunError, UserError) as error:
        log.debug("The last records did not reach the mirror: %s", error)


def _require_no_stranger(remote: Remote) -> None:
    """A job would overwrite or prune what has the names of a run's files."""
    names = remote.children().keys()
    if MARK in names or (
        CONFIG in names and (remote / CONFIG).read_bytes().startswith(CONFIG_HEADER.encode())
    ):
        return
    if taken := names & {"checkpoints", *TOP_NAMES}:
        raise UserError(f"checkpoint.mirror: {remote} has a {min(taken)} that no run wrote. Choose another")


def _require_visible(file: Remote, rank: int) -> None:
    try:
        file.info()
    except FileNotFoundError:
        raise UserError(
            f"checkpoint.mirror: rank {rank} does not see what rank 0 wrote to {file.parent.parent}. "
            "All machines must reach the same one"
        ) from None
