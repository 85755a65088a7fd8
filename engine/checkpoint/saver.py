"""Writes checkpoints in the background: whole or not at all, and prunes only afterwards."""

import json
import logging
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Self

from ...utils.errors import RunError
from ...utils.files import no_space_cause, sync, write_text
from ..distributed.world import World
from ..launch.failure import reason_of
from ..run_folder import write_config
from ..setup.encoders import Encoders
from ..setup.plan import Stage
from .background import Background
from .side import Side
from .snapshot import Snapshot
from .stored import (
    INFO,
    STATE,
    UNFINISHED,
    Checkpoint,
    beyond_keep,
    checkpoint_folder,
    checkpoint_name,
    file_digest,
    files_in,
    list_checkpoints,
    step_of,
    write_held,
)
from .tensors import shard_owner, write_tensors

log = logging.getLogger(__name__)

BACKLOG = 2  # checkpoints that may wait for the mirror before training waits too


class Saver:
    """At most one checkpoint is being written at a time, and one uploaded."""

    def __init__(self, stage: Stage, encoders: Encoders, world: World) -> None:
        self._stage, self._world, self._run_dir = stage, world, stage.folder
        self._held = encoders.held_states() if world.is_main else {}
        self._is_keeper = stage.mirror.is_keeper if stage.mirror else world.is_main
        self._writes, self._write_side = Background("checkpoint writer"), Side(world)
        self._uploads, self._upload_side = Background("checkpoint uploader"), stage.mirror and Side(world)
        self._write_side.together(self._remove_unfinished)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """After an error, let a checkpoint that is under way be completed."""
        if isinstance(error, Exception):
            try:
                self.wait()
            except Exception as second:
                if second is not error:
                    log.warning("The checkpoint that was being written failed too: %s", reason_of(second))

    def save(self, snapshot: Snapshot, prune: bool = True) -> None:
        """Start writing. Call `wait` before taking the snapshot, so that only one is in memory."""
        tidy = partial(self.prune, snapshot.step, snapshot.info["progress"]["best_step"]) if prune else None
        written = self._writes.start(partial(self._write, snapshot, None if self._stage.mirror else tidy))
        if self._stage.mirror:
            self._uploads.start(partial(self._upload, written, snapshot.step, tidy))

    def poll(self) -> None:
        """Raise the error of a write or an upload that has failed, and wait if the mirror is far behind."""
        self._writes.poll()
        self._uploads.wait(BACKLOG)
        self._uploads.poll()

    def wait(self) -> None:
        """Until the last checkpoint is on the disk."""
        self._writes.wait()

    def finish(self) -> None:
        """Until it is in the mirror too."""
        self._writes.wait()
        self._uploads.wait()

    def _write(self, snapshot: Snapshot, then: Callable[[], None] | None) -> None:
        final, side = checkpoint_folder(self._run_dir, snapshot.step), self._write_side
        folder = final.with_name(UNFINISHED + final.name)
        try:
            write_tensors(folder, snapshot.tensors, side.group)
            parts = side.together(lambda: self._complete(folder, snapshot))
            digests = {name: digest for part in parts for name, digest in part.items()}
            side.together(lambda: self._seal(folder, final, digests))
        except Exception as error:
            if (cause := no_space_cause(error)) is None:
                raise
            side.together(self._remove_unfinished)
            raise RunError(
                f"cannot write {final}: {cause}. Earlier checkpoints are whole; free some space and run again"
            ) from error
        log.debug("Saved %s", final)
        if then:
            then()

    def _complete(self, folder: Path, snapshot: Snapshot) -> dict[str, str]:
        """Add what rank 0 alone writes, and hash this rank's files."""
        if self._world.is_main:
            write_config(self._stage.record, folder)
            write_text(folder / INFO, json.dumps(snapshot.info, indent=1) + "\n")
            (folder / STATE).write_bytes(snapshot.state)
            write_held(self._held, folder)
        names = self._own(files_in(folder))
        for name in names:
            sync(folder / name)
        return {name: file_digest(folder / name) for name in names}

    def _own(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if (shard_owner(name) or 0) == self._world.rank]

    def _seal(self, folder: Path, final: Path, digests: dict[str, str]) -> None:
        if not self._is_keeper:
            return
        if not self._stage.mirror and (unseen := digests.keys() - files_in(folder)):
            raise RunError(
                f"rank 0 cannot see {folder / min(unseen)}: share run_dir, or set checkpoint.mirror"
            )
        Checkpoint.seal(folder, digests)
        folder.rename(final)
        sync(final.parent)

    def _upload(self, written: Future[None], step: int, then: Callable[[], None] | None) -> None:
        mirror, side, name = self._stage.mirror, self._upload_side, checkpoint_name(step)
        assert mirror and side
        written.result()
        mirror.publish(name, self._own(mirror.checkpoint(name).digests), side)
        log.debug("Sealed %s in %s", name, mirror.remote)
        if then:
            side.together(then)

    def prune(self, step: int, best_step: int | None) -> None:
        """Remove the checkpoints beyond `checkpoint.keep`, up to the one of `step`, but never the best."""
        if not self._is_keeper:
            return
        keep, mirror = self._stage.checkpoint.keep, self._stage.mirror
        if mirror and self._world.is_main:
            mirror.prune(step, keep, best_step)
        saved = [path for path in list_checkpoints(self._run_dir) if (step_of(path.name) or 0) <= step]
        if self._stage.checkpoint.best and saved:
            self._link("latest", saved[0])
            if best_step is not None and (best := checkpoint_folder(self._run_dir, best_step)) in saved:
                self._link("best", best)
        for name in beyond_keep((path.name for path in saved), keep, best_step):
            # Renamed first, so that a kill leaves no half checkpoint under a real name.
            folder = self._run_dir / "checkpoints" / name
            shutil.rmtree(folder.rename(folder.with_name(UNFINISHED + name)))

    def _link(self, name: str, checkpoint: Path) -> None:
        """A convenience for people. Commands find both checkpoints without it."""
        link, new = self._run_dir / name, self._run_dir / (UNFINISHED + name)
        try:
            new.unlink(missing_ok=True)
            new.symlink_to(checkpoint.relative_to(self._run_dir))
            new.replace(link)
        except OSError as error:
            log.warning("%s cannot be made a link to %s: %s", link, checkpoint.name, error.strerror)

    def _remove_unfinished(self) -> None:
        for folder in self._run_dir.glob(f"checkpoints/{UNFINISHED}*") if self._is_keeper else ():
            shutil.rmtree(folder)
