"""Writes checkpoints in the background: whole or not at all, and prunes only afterwards."""

import json
import logging
import shutil
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ...utils.config import Config
from ...utils.errors import RunError
from ...utils.files import no_space_cause, sync, write_text
from ..frozen import Frozen, write_held
from ..run_folder import write_config
from ..world import World
from .stored import INFO, STATE, Checkpoint, checkpoint_folder, file_digest, files_in, list_checkpoints
from .tensors import write_tensors

log = logging.getLogger(__name__)

UNFINISHED = ".unfinished_"  # the prefix of a folder that is being written or removed


class Snapshot(NamedTuple):
    """A copy of the training state, which later updates cannot change."""

    step: int
    tensors: Mapping[str, Tensor]
    info: Mapping[str, Any]
    state: bytes


class Saver:
    """At most one checkpoint is being written at a time."""

    def __init__(self, cfg: Config, frozen: Frozen, world: World) -> None:
        self._cfg, self._world, self._run_dir = cfg, world, Path(cfg.run_dir)
        self._held = frozen.held_states() if world.is_main else {}
        self._writing: Future[None] | None = None
        # The writer's collectives run beside the loop's, so they need a group of their own.
        timeout = timedelta(seconds=cfg.parallel.timeout)
        self._group = dist.new_group(backend="gloo", timeout=timeout) if world.size > 1 else None
        world.on_main(self._remove_unfinished)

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
            shards = [path.name for path in folder.glob(f"__{self._world.rank}_*")]
            digests = self._gather({name: file_digest(folder / name) for name in shards})
            if self._world.is_main:
                self._complete(folder, snapshot, digests)
                folder.rename(final)
                sync(final.parent)
        except Exception as error:
            if (cause := no_space_cause(error)) is None:
                raise
            if self._world.is_main:
                self._remove_unfinished()
            raise RunError(
                f"cannot write {final}: {cause}. Earlier checkpoints are whole; free some space and run again"
            ) from error
        if self._world.is_main:
            log.debug("Saved %s", final)
            self.prune(snapshot.info["progress"]["best_step"])

    def _gather(self, digests: dict[str, str]) -> dict[str, str]:
        everyone = [digests] * self._world.size
        if self._group is not None:
            dist.all_gather_object(everyone, digests, group=self._group)
        return {name: digest for found in everyone for name, digest in found.items()}

    def _complete(self, folder: Path, snapshot: Snapshot, digests: dict[str, str]) -> None:
        write_config(self._cfg, folder)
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

    def prune(self, best_step: int | None) -> None:
        """Remove the checkpoints beyond `checkpoint.keep`, but never the best."""
        keep = self._cfg.checkpoint.keep
        for folder in list_checkpoints(self._run_dir)[keep:] if keep else ():
            if best_step is None or folder != checkpoint_folder(self._run_dir, best_step):
                # Renamed first, so that a kill leaves no half checkpoint under a real name.
                shutil.rmtree(folder.rename(folder.with_name(UNFINISHED + folder.name)))

    def _remove_unfinished(self) -> None:
        for folder in self._run_dir.glob(f"checkpoints/{UNFINISHED}*"):
            shutil.rmtree(folder)


def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with torch.no_grad():
        return {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
