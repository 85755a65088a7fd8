"""What a mirror keeps beside the checkpoints: the curves, the log, the previews and weights made once."""

import errno
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from ...utils.config.earlier import FIT_FOLDER
from ...utils.storage.failures import LocalFault
from ...utils.storage.remote import Remote
from ...utils.storage.transfers import download_each, each
from ..checkpoint.stored import MANIFEST, step_of
from ..run_folder import CHANGES, CONFIG, KEPT_BASE, METRICS, REJECTED, REPORT, SCORES

FITTED = "weights.safetensors"

_REWRITTEN = (CONFIG, METRICS, SCORES, CHANGES, REJECTED, REPORT, "log.txt", FITTED)
_PATTERNS = (*_REWRITTEN, KEPT_BASE, "events.out.tfevents.*", "samples/*/*", "adapters/*/*", "sizes/*.npy")
TOP_NAMES = (*_REWRITTEN, KEPT_BASE, FIT_FOLDER, "samples", "adapters")


class Records:
    """Only what Cineloom itself writes is sent, so no file that a user keeps in the run folder leaves it."""

    def __init__(self, folder: Path, remote: Remote) -> None:
        self._folder, self._remote = folder, remote
        self._sent: dict[str, tuple[int, int]] | None = None

    def upload(self) -> None:
        """Those that are new, or have changed."""
        local = self._local()
        if self._sent is None:
            self._sent = {name: local[name] for name in self._settled(local)}
        each(self._upload, [name for name, state in local.items() if self._sent.get(name) != state])
        self._sent = local

    def _settled(self, local: dict[str, tuple[int, int]]) -> list[str]:
        """Those that earlier jobs have sent. Steps after the last seal are trained again, and may differ."""
        there = self._remote.files()
        seals = (name for name in there if PurePosixPath("/", name).match(f"/checkpoints/*/{MANIFEST}"))
        last = max(map(_step, seals), default=0)
        there = there if last else {name: there[name] for name in there.keys() - {KEPT_BASE}}  # a new start's
        alike = (name for name in local.keys() & there.keys() if local[name][0] == there[name].size)
        return [name for name in alike if not _is_rewritten(name) and _step(name) <= last]

    def download(self) -> None:
        """In place of the local ones, which an earlier job on this machine left."""
        self.fetch(filter(_is_record, self._remote.files()))

    def fetch(self, names: Iterable[str]) -> None:
        download_each(self._remote, names, self._folder)

    def _upload(self, name: str) -> None:
        try:
            (self._remote / name).upload(self._folder / name)
        except LocalFault as error:
            if error.errno != errno.ENOENT:  # a user may tidy up while the job runs
                raise

    def _local(self) -> dict[str, tuple[int, int]]:
        patterns = (root + pattern for root in ("", f"{FIT_FOLDER}/") for pattern in _PATTERNS)
        paths = (path for pattern in patterns for path in self._folder.glob(pattern))
        names = {path.relative_to(self._folder).as_posix(): path for path in paths}
        found = {name: path.stat() for name, path in names.items() if _is_record(name) and path.is_file()}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def _is_rewritten(name: str) -> bool:
    return PurePosixPath(name).name in _REWRITTEN or name.startswith("sizes/")


def _step(name: str) -> int:
    return step_of(PurePosixPath(name).parent.name) or 0


def _is_record(name: str) -> bool:
    path = PurePosixPath("/", name.removeprefix(f"{FIT_FOLDER}/"))
    is_hidden = any(part.startswith(".") for part in path.parts)  # unfinished, or a way out of the folder
    return not is_hidden and any(path.match(f"/{pattern}") for pattern in _PATTERNS)
