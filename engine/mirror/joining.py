"""The start of a job with a mirror: each machine's folder and the mirror catch up with each other.

A folder may be empty, may have taken part in the job that last changed the mirror, or may be left over from
an earlier one. A `Mark` in each, and in the mirror, tells which. Only a folder of the second kind can hold
something newer than the mirror does.
"""

import json
import logging
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ...utils.errors import RunError, UserError
from ...utils.files import write_text
from ...utils.storage.remote import Remote
from ..checkpoint.side import Side
from ..checkpoint.stored import (
    MANIFEST,
    Damaged,
    file_digest,
    list_checkpoints,
    read_manifest,
    set_aside,
    step_of,
)
from ..run_folder import CONFIG, CONFIG_HEADER
from .lease import Lease
from .mirror import Mirror
from .records import FIT_FOLDER, FITTED, Records

log = logging.getLogger(__name__)

MARK = "mirror.json"
PARTING_SECONDS = 5.0  # how long a job that has failed waits to send its last records


class Mark(NamedTuple):
    run: str = ""
    jobs: tuple[str, ...] = ()  # in a folder, those that it is up to date with; in the mirror, its last
    has_records: bool = False  # the folder was rank 0's

    @classmethod
    def read(cls, file: Path | Remote) -> Self:
        try:
            found = json.loads(file.read_bytes())
            return cls(found["run"], tuple(found["jobs"]), found["has_records"])
        except FileNotFoundError:
            return cls()
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file}: is damaged, or no run wrote it. Remove it") from None

    def text(self) -> str:
        return json.dumps(self._asdict()) + "\n"


@contextmanager
def joined(folder: Path, remote: Remote, is_keeper: bool, side: Side) -> Iterator[Mirror]:
    """Hold the mirror for this job, with all that a resume needs sealed in it. A collective."""
    with ExitStack() as stack:
        lease = Lease(remote)
        side.on(0, partial(_require_no_stranger, remote))
        held = side.on(0, lambda: stack.enter_context(lease).file)
        side.together(lambda: _require_visible(held, side.rank) if is_keeper else None)
        mirror = Mirror(folder, remote, Records(folder, remote), is_keeper, lease.check)
        last = _catch_up(mirror, side)
        own, has_changed = Mark(last.run, (side.on(0, lambda: uuid.uuid4().hex),)), False
        if is_keeper:
            write_text(folder / MARK, Mark(own.run, last.jobs + own.jobs, side.rank == 0).text())

        def before_change() -> None:
            nonlocal has_changed
            lease.check()
            if not has_changed:
                (remote / MARK).write_bytes(own.text().encode())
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
    try:
        start = (remote / CONFIG).read_bytes()
    except FileNotFoundError:
        return
    if not start.startswith(CONFIG_HEADER.encode()):
        raise UserError(f"checkpoint.mirror: {remote} has a {CONFIG} that no run wrote. Choose another")


def _require_visible(file: Remote, rank: int) -> None:
    try:
        file.info()
    except FileNotFoundError:
        raise UserError(
            f"checkpoint.mirror: rank {rank} does not see what rank 0 wrote to {file.parent.parent}. "
            "All machines must reach the same one"
        ) from None


def _catch_up(mirror: Mirror, side: Side) -> Mark:
    """Returns the mirror's mark."""
    stages = mirror / FIT_FOLDER, mirror
    there, sealed = side.on(0, lambda: (Mark.read(mirror.remote / MARK), [s.sealed() for s in stages]))
    marks = side.together(lambda: Mark.read(mirror.folder / MARK) if mirror.is_keeper else Mark())
    mine, is_known = marks[side.rank], bool(there.run) and any(mark.run == there.run for mark in marks)
    if mirror.is_keeper and any(sealed) and not (mine.run and mine.run == there.run):
        _require_same_run(stages, sealed)
    if not there.run or not (is_known or any(sealed)):
        there = Mark(marks[0].run or uuid.uuid4().hex, marks[0].jobs[-1:] or (uuid.uuid4().hex,))
        side.on(0, partial((mirror.remote / MARK).write_bytes, there.text().encode()))

    def is_current(mark: Mark) -> bool:
        return there.jobs[0] in mark.jobs if is_known or any(sealed) else True

    authors = [rank for rank, mark in enumerate(marks) if mark.has_records and is_current(mark)]
    author = authors[0] if authors else 0 if is_current(marks[0]) else None
    for stage, names in zip(stages, sealed, strict=True):
        if mirror.is_keeper:
            _set_aside_stale(stage, names, is_current(mine))
        if author is not None:
            _publish_newer(stage, names, side, author, is_known)
    if author is not None and (author != 0 or not any(side.on(0, mirror.sealed))):
        side.on(author, mirror.records.upload)
    if author != 0:
        side.on(0, mirror.records.download)
    fit = side.on(0, lambda: list(stages[0].remote.files().keys() & {CONFIG, FITTED}))
    if mirror.is_keeper and side.rank > 0:
        mirror.records.fetch(f"{FIT_FOLDER}/{name}" for name in fit)
    return there


def _require_same_run(stages: tuple[Mirror, Mirror], sealed: list[list[str]]) -> None:
    """Without marks to go by, a checkpoint that both have is proof."""
    local = [
        (stage, path, names)
        for stage, names in zip(stages, sealed, strict=True)
        for path in list_checkpoints(stage.folder)
    ]
    if local and not any(path.name in names and _is_copy(stage, path) for stage, path, names in local):
        run = stages[-1]
        raise UserError(
            f"checkpoint.mirror: {run.remote} holds another run than {run.folder}. Choose an empty run_dir "
            "to continue the mirror's, or an empty mirror to continue the folder's"
        )


def _is_copy(stage: Mirror, checkpoint: Path) -> bool:
    sealed = (stage.remote / "checkpoints" / checkpoint.name / MANIFEST).read_bytes()
    return (checkpoint / MANIFEST).is_file() and (checkpoint / MANIFEST).read_bytes() == sealed


def _set_aside_stale(stage: Mirror, sealed: list[str], is_current: bool) -> None:
    """Those of steps that another job has trained again since."""
    for path in list_checkpoints(stage.folder):
        if path.name in sealed:
            is_stale = not is_current and (path / MANIFEST).exists() and not _is_copy(stage, path)
        else:
            is_stale = not is_current and _is_newer(path.name, sealed)
        if is_stale:
            set_aside(path)


def _publish_newer(stage: Mirror, sealed: list[str], side: Side, author: int, is_known: bool) -> None:
    """Seal what the last job saved and did not get to upload, if the machines still have all its parts."""
    local = side.on(author, lambda: [path.name for path in reversed(list_checkpoints(stage.folder))])
    for name in filter(partial(_is_newer, sealed=sealed), local):
        folder = stage.folder / "checkpoints" / name
        digests = side.on(author, partial(_digests, folder))
        intact = side.together(partial(_intact, folder, digests if stage.is_keeper else {}))
        if digests and not digests.keys() - set().union(*intact):
            log.info("Uploading %s, which the mirror lacks", name)
            stage.publish(name, intact[side.rank].difference(*intact[: side.rank]), side, author)
    now = side.on(0, stage.sealed)
    for path in list_checkpoints(stage.folder) if is_known and stage.is_keeper else ():
        if _is_newer(path.name, now):
            log.warning("%s never reached the mirror, and a part of it is lost", path.name)
            set_aside(path)


def _is_newer(name: str, sealed: list[str]) -> bool:
    return not sealed or (step_of(name) or 0) > (step_of(sealed[0]) or 0)


def _digests(folder: Path) -> dict[str, str]:
    try:
        return dict(read_manifest(folder)["files"])
    except Damaged as fault:
        log.warning("%s, so it is not uploaded", fault)
        return {}


def _intact(folder: Path, digests: dict[str, str]) -> set[str]:
    return {
        n for n, digest in digests.items() if (folder / n).is_file() and file_digest(folder / n) == digest
    }
