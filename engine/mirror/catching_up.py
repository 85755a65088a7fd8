"""The start of a job with a mirror: each machine's folder and the mirror catch up with each other.

A folder is current if it took part in the job that last changed the mirror. Only such a one can hold
something newer than the mirror does. Any other is empty, or stale.
"""

import logging
import uuid
from functools import partial
from pathlib import Path

from ...utils.config.earlier import FIT_FOLDER
from ...utils.errors import UserError
from ..checkpoint.side import Side
from ..checkpoint.stored import (
    MANIFEST,
    Damaged,
    file_digest,
    list_checkpoints,
    parse_manifest,
    read_manifest,
    set_aside,
    step_of,
)
from ..run_folder import CONFIG, KEPT_BASE
from .marks import Mark
from .mirror import Mirror
from .records import FITTED

log = logging.getLogger(__name__)


def catch_up(run: Mirror, side: Side) -> Mark:
    """Returns the mirror's mark. A collective."""
    stages = run / FIT_FOLDER, run
    sealed = side.on(0, lambda: [stage.sealed() for stage in stages])
    last, marks = _introduce(run, side, is_empty=not any(sealed))
    is_current = marks[side.rank].follows(last)
    # The author is the keeper whose folder has the newest metrics. Without one, the mirror has them.
    author = next((rank for rank, mark in enumerate(marks) if mark.has_records and mark.follows(last)), None)

    for stage, names in zip(stages, sealed, strict=True):
        side.together(partial(_set_aside_stale, stage, names, is_current))
        if author is not None:
            _publish_newer(stage, names, side, author)
        side.together(partial(_set_aside_unsealed, stage, side.on(0, stage.sealed)))
    if author is not None and (author > 0 or not side.on(0, run.sealed)):
        side.on(author, run.records.upload)
    if author != 0:
        side.on(0, run.records.download)
    fit = side.on(0, lambda: list(stages[0].remote.children().keys() & {CONFIG, FITTED}))
    lacking = [f"{FIT_FOLDER}/{name}" for name in fit if run.is_keeper and side.rank > 0]
    has_base = side.on(0, lambda: KEPT_BASE in run.remote.children())
    if has_base and run.is_keeper and side.rank > 0 and not (run.folder / KEPT_BASE).is_file():
        lacking.append(KEPT_BASE)
    side.together(partial(run.records.fetch, lacking))
    return last


def _introduce(run: Mirror, side: Side, is_empty: bool) -> tuple[Mark, list[Mark]]:
    """The mirror's mark, and that of each keeper's folder. Those that lack one get it here."""
    last = side.on(0, partial(Mark.read, run.remote))
    marks = side.together(lambda: Mark.read(run.folder) if run.is_keeper else Mark())
    mine, is_known = marks[side.rank], bool(last.run) and any(mark.run == last.run for mark in marks)
    is_seeded = is_empty and not is_known  # by what the folders hold
    if is_seeded:
        _require_a_whole_checkpoint(run, side, mine)
        is_current = True
    else:
        is_unknown = run.is_keeper and not (mine.run and mine.run == last.run)
        is_current = side.together(lambda: is_unknown and _continues(run))[side.rank]
    if is_new := is_seeded or not last.run:
        last = side.on(0, lambda: Mark(uuid.uuid4().hex, uuid.uuid4().hex))
    if run.is_keeper and is_current:
        has_records = mine.has_records if any(mark.run for mark in marks) else side.rank == 0
        mine = Mark(last.run, last.job, "", has_records, run.remote.url)
        mine.write(run.folder)
    marks = side.together(lambda: mine)
    if is_new:
        side.on(0, partial(last.write, run.remote))
    return last, marks


def _require_a_whole_checkpoint(run: Mirror, side: Side, mine: Mark) -> None:
    """Folders that hold only parts of a run must not start it afresh in an empty mirror."""
    names = side.on(0, lambda: [path.name for path in list_checkpoints(run.folder)])
    if names and not any(_shares(run, name, side, 0) is not None for name in names):
        advice = f"Give {mine.url} again, or copy that here first" if mine.url else "Choose another run_dir"
        raise UserError(
            f"checkpoint.mirror: {run.remote} is empty, and {run.folder} has no whole checkpoint. {advice}"
        )


def _continues(run: Mirror) -> bool:
    """Whether a folder without the mirror's mark has its newest checkpoint. Another run's is refused."""
    stages = [stage for stage in (run, run / FIT_FOLDER) if list_checkpoints(stage.folder)]
    for stage in stages:
        sealed = stage.sealed()
        local = [path for path in list_checkpoints(stage.folder) if path.name in sealed]
        if copies := [path.name for path in local if not _differs(stage, path)]:
            return copies[0] == sealed[0] and (stage is run or not run.sealed())
    if stages:
        raise UserError(
            f"checkpoint.mirror: {run.remote} holds another run than {run.folder}. Choose an empty run_dir "
            "to continue the mirror's, or an empty mirror to continue the folder's"
        )
    return False


def _differs(stage: Mirror, checkpoint: Path) -> bool:
    """From the sealed one of its name. A seal that is damaged proves nothing."""
    source, own = stage.remote / "checkpoints" / checkpoint.name, checkpoint / MANIFEST
    try:
        parse_manifest(sealed := (source / MANIFEST).read_bytes(), source)
    except Damaged as fault:
        log.warning("%s", fault)
        return False
    return own.is_file() and own.read_bytes() != sealed


def _set_aside_stale(stage: Mirror, sealed: list[str], is_current: bool) -> None:
    """Those of steps that another job has trained again since."""
    for path in list_checkpoints(stage.folder) if stage.is_keeper else ():
        if _differs(stage, path) if path.name in sealed else not is_current and _is_newer(path.name, sealed):
            set_aside(path)


def _publish_newer(stage: Mirror, sealed: list[str], side: Side, author: int) -> None:
    """Seal what the last job saved and did not get to upload, if the machines still have all its parts."""
    local = side.on(author, lambda: [path.name for path in reversed(list_checkpoints(stage.folder))])
    for name in local:
        if _is_newer(name, sealed) and (mine := _shares(stage, name, side, author)) is not None:
            log.info("Uploading %s, which the mirror lacks", name)
            stage.publish(name, mine, side, author)


def _set_aside_unsealed(stage: Mirror, sealed: list[str]) -> None:
    for path in list_checkpoints(stage.folder) if stage.is_keeper else ():
        if _is_newer(path.name, sealed):
            log.warning("%s never reached the mirror, and a part of it is lost or damaged", path.name)
            set_aside(path)


def _is_newer(name: str, sealed: list[str]) -> bool:
    return not sealed or (step_of(name) or 0) > (step_of(sealed[0]) or 0)


def _shares(stage: Mirror, name: str, side: Side, author: int) -> set[str] | None:
    """The files of a checkpoint that fall to this rank, or None if no machine has one of them whole."""
    folder = stage.folder / "checkpoints" / name
    digests = side.on(author, partial(_digests, folder))
    intact = side.together(partial(_intact, folder, digests if stage.is_keeper else {}))
    if not digests or digests.keys() - set().union(*intact):
        return None
    return intact[side.rank].difference(*intact[: side.rank])


def _digests(folder: Path) -> dict[str, str]:
    try:
        return dict(read_manifest(folder)["files"])
    except Damaged as fault:
        log.warning("%s, so it is not uploaded", fault)
        return {}


def _intact(folder: Path, digests: dict[str, str]) -> set[str]:
    present = (name for name in digests if (folder / name).is_file())
    return {name for name in present if file_digest(folder / name) == digests[name]}
