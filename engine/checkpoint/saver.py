"""Writes checkpoints in the background: whole or not at all, and prunes only afterwards."""

import json
import logging
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from ...utils.errors import RunError
from ...utils.files import no_space_cause, sync, write_text
from ..distributed.world import World
from ..run_folder import write_config
from ..setup.encoders import Encoders
from ..setup.plan import Stage
from .snapshot import Snapshot
from .stored import (
    INFO,
    STATE,
    Checkpoint,
    checkpoint_folder,
    file_digest,
    files_in,
    list_checkpoints,
    write_held,
)
from .tensors import write_tensors

log = logging.getLogger(__name__)

UNFINISHED = ".unfinished_"  # the prefix of a folder that is being written or removed


class Saver:
    """At most one checkpoint is being written at a time."""

    def __init__(self, stage: Stage, encoders: Encoders, world: World) -> None:
        self._stage, self._world, self._run_dir = stage, world, stage.folder
        self._held = encoders.held_states() if world.is_main else {}
        self._writing: Future[None] | None = None
        # The writer's collectives run beside the loop's, so they need a group of their own.
        self._group: Any = dist.new_group(backend="gloo", timeout=world.timeout) if world.size > 1 else None
        world.on_main(self._remove_unfinished)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """After an error, let a checkpoint that is under way be completed."""
        if isinstance(error, Exception):
            try:
                self.wait()
            except Exception as second:
                log.warning("The checkpoint that was being written failed too: %s", second)

    def save(self, snapshot: Snapshot) -> None:
        """Start writing. Call `wait` before taking the snapshot, so that only one is in memory."""
        future = self._writing = Future()

        def write() -> None:
            try:
                self._write(snapshot)
                future.set_result(None)
            except BaseException as error:  # raised again by `wait`
                future.set_exception(error)

        threading.Thread(target=write, name="checkpoint writer", daemon=True).start()

    def poll(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, snapshot: Snapshot) -> None:
        final = checkpoint_folder(self._run_dir, snapshot.step)
        folder = final.with_name(UNFINISHED + final.name)
        try:
            write_tensors(folder, snapshot.tensors, self._group)
            digests = self._together(lambda: _digests(folder, f"__{self._world.rank}_*"))
            self._together(lambda: self._complete(folder, final, snapshot, digests))
        except Exception as error:
            if (cause := no_space_cause(error)) is None:
                raise
            self._together(self._remove_unfinished)
            raise RunError(
                f"cannot write {final}: {cause}. Earlier checkpoints are whole; free some space and run again"
            ) from error
        if self._world.is_main:
            log.debug("Saved %s", final)
            self.prune(snapshot.info["progress"]["best_step"])

    def _together(self, action: Callable[[], dict[str, str] | None]) -> dict[str, str]:
        """Merge the ranks' results, or fail on all. A rank that left early would take the others with it."""
        everyone: list[Any] = [None] * self._world.size
        try:
            everyone[self._world.rank] = action()
        except Exception as error:  # not every library's error survives pickling
            everyone[self._world.rank] = error if isinstance(error, OSError) else RunError(str(error))
        if self._group is not None:
            dist.all_gather_object(everyone, everyone[self._world.rank], group=self._group)
        for result in everyone:
            if isinstance(result, Exception):
                raise result
        return {name: digest for result in everyone for name, digest in (result or {}).items()}

    def _complete(self, folder: Path, final: Path, snapshot: Snapshot, digests: dict[str, str]) -> None:
        if not self._world.is_main:
            return
        write_config(self._stage.record, folder)
        write_text(folder / INFO, json.dumps(snapshot.info, indent=1) + "\n")
        (folder / STATE).write_bytes(snapshot.state)
        write_held(self._held, folder)
        present = files_in(folder)
        if unseen := digests.keys() - present:
            raise RunError(f"rank 0 cannot see {folder / min(unseen)}: all machines must share run_dir")
        for name in present - digests.keys():
            sync(folder / name)
            digests[name] = file_digest(folder / name)
        Checkpoint.seal(folder, digests)
        folder.rename(final)
        sync(final.parent)

    def prune(self, best_step: int | None) -> None:
        """Remove the checkpoints beyond `checkpoint.keep`, but never the best."""
        if self._stage.checkpoint.best and (saved := list_checkpoints(self._run_dir)):
            self._link("latest", saved[0])
            if best_step is not None and (best := checkpoint_folder(self._run_dir, best_step)) in saved:
                self._link("best", best)
        keep = self._stage.checkpoint.keep
        for folder in list_checkpoints(self._run_dir)[keep:] if keep else ():
            if best_step is None or folder != checkpoint_folder(self._run_dir, best_step):
                # Renamed first, so that a kill leaves no half checkpoint under a real name.
                shutil.rmtree(folder.rename(folder.with_name(UNFINISHED + folder.name)))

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
        for folder in self._run_dir.glob(f"checkpoints/{UNFINISHED}*") if self._world.is_main else ():
            shutil.rmtree(folder)


def _digests(folder: Path, pattern: str) -> dict[str, str]:
    return {path.name: file_digest(path) for path in folder.glob(pattern)}
