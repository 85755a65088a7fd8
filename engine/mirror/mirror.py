"""The checkpoints in a mirror. One counts once its manifest is there, which is written last."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ...utils.config.earlier import FIT_FOLDER
from ...utils.errors import RunError
from ...utils.storage.remote import Remote
from ...utils.storage.transfers import each
from ..checkpoint.side import Side
from ..checkpoint.stored import MANIFEST, Checkpoint, beyond_keep, newest_first, read_manifest, step_of
from .records import FITTED, Records

log = logging.getLogger(__name__)


def listed_checkpoints(run: Remote) -> dict[str, list[str]]:
    """The files in each folder of its `checkpoints`, sealed or not."""
    folders = defaultdict(list)
    for path in (run / "checkpoints").files():
        folder, _, name = path.partition("/")
        folders[folder].append(name)
    return folders


def sealed_checkpoints(run: Remote) -> list[str]:
    """Their names, newest first."""
    return _sealed(listed_checkpoints(run))


def _sealed(listed: dict[str, list[str]]) -> list[str]:
    return newest_first(name for name, files in listed.items() if MANIFEST in files)


@dataclass(frozen=True)
class Mirror:
    """One rank's view of a stage's folder, and of its counterpart."""

    folder: Path
    remote: Remote
    records: Records  # the whole run's
    is_keeper: bool  # the first of the ranks that share this folder, which looks after it
    before_change: Callable[[], None]  # rank 0 calls it; it fails if the mirror is no longer this job's
    is_glance: bool = False  # no job will follow, so the tensors are neither checked nor fetched

    @classmethod
    def glance(cls, url: str, scratch: Path) -> Self:
        """For a plan that is only printed."""
        remote = Remote.at(url)
        return cls(scratch, remote, Records(scratch, remote), True, lambda: None, is_glance=True)

    def __truediv__(self, name: str) -> Self:
        return replace(self, folder=self.folder / name, remote=self.remote / name)

    def sealed(self) -> list[str]:
        return sealed_checkpoints(self.remote)

    def checkpoint(self, name: str) -> Checkpoint:
        """It fetches the files that this machine lacks, when they are needed."""
        return Checkpoint(self.folder / "checkpoints" / name, self.remote / "checkpoints" / name)

    def publish(self, name: str, mine: Iterable[str], side: Side, author: int = 0) -> None:
        """Upload each rank's files of a checkpoint, and the `author`'s records. Then seal it."""
        local, remote = self.folder / "checkpoints" / name, self.remote / "checkpoints" / name

        def upload() -> None:
            each(lambda file: (remote / file).upload(local / file), mine)
            if side.rank == author:
                self.records.upload()

        def seal() -> None:
            named, there = read_manifest(local)["files"].keys(), remote.files().keys()
            if lacking := named - there:
                raise RunError(f"{remote / min(lacking)} was uploaded, but is not there")
            remote.remove(there - named)  # an earlier try at this step may have had more ranks
            (remote / MANIFEST).upload(local / MANIFEST)

        side.on(0, self.before_change)
        side.together(upload)
        side.on(0, self.before_change)
        side.on(author, seal)

    def share_fitted(self, side: Side) -> None:
        """Bring rank 0's fitted autoencoder to the mirror, and to the other machines. A collective."""
        side.on(0, self.before_change)
        side.on(0, self.records.upload)
        lacking = [f"{FIT_FOLDER}/{FITTED}"] if self.is_keeper and side.rank > 0 else []
        side.together(lambda: self.records.fetch(lacking))

    def prune(self, step: int, keep: int, best_step: int | None) -> None:
        """Remove what lies beyond `keep`, and what killed jobs left unsealed before `step`."""
        listed, top = listed_checkpoints(self.remote), self.remote / "checkpoints"
        sealed = _sealed(listed)
        unsealed = [name for name in newest_first(listed.keys() - sealed) if (step_of(name) or 0) < step]
        if unwanted := beyond_keep(sealed, keep, best_step) + unsealed:
            self.before_change()
        for name in unwanted:
            self._remove(top / name, listed[name])

    def set_aside_after(self, step: int) -> None:
        """Rename the checkpoints whose steps are about to be trained again."""
        listed, top = listed_checkpoints(self.remote), self.remote / "checkpoints"
        for name in _sealed(listed):
            if (step_of(name) or 0) > step:
                self.before_change()
                names = (f"set_aside_{n}_{name}" for n in itertools.count(1))
                aside = top / next(other for other in names if MANIFEST not in listed.get(other, ()))
                for file in sorted(listed[name], key=lambda file: file == MANIFEST):
                    (top / name / file).copy_to(aside / file)
                self._remove(top / name, listed[name])
                log.warning("%s is kept as %s", name, aside)

    @staticmethod
    def _remove(folder: Remote, files: list[str]) -> None:
        """The seal goes first, so that a kill leaves no half checkpoint that counts."""
        folder.remove([MANIFEST])
        each(lambda file: (folder / file).remove(), set(files) - {MANIFEST})
        folder.remove()
