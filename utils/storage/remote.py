"""A file or folder behind an fsspec URL. Every call waits out the failures that may pass."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import fsspec
from fsspec.callbacks import Callback
from fsspec.implementations.local import LocalFileSystem
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_random_exponential

from ..errors import RunError, UserError
from ..files import no_space_cause, replacing, sync
from ..progress import note_progress
from .failures import LocalFault, Unreachable, may_pass, reason, status_of
from .urls import is_url

log = logging.getLogger(__name__)

T = TypeVar("T")

PATIENCE = 300.0  # seconds, outside a run
FIRST_PATIENCE = 75.0  # a server that has never answered is more likely a wrong address than away
LONGEST_PAUSE = 4.0
WARNING_INTERVAL = 60.0
TAKEN = HTTPStatus.PRECONDITION_FAILED

_answered: set[str] = set()
_warned: dict[str, float] = {}
# A forked child needs its own. It keeps those of its parent too, as collecting them would close sockets
# that the parent still uses.
_file_systems: dict[tuple[object, ...], Any] = {}


class Entry(NamedTuple):
    size: int
    version: str  # changes with the content: an ETag, or a time
    is_folder: bool = False


@dataclass(frozen=True)
class Remote:
    """A missing object raises `FileNotFoundError`, a refusal `UserError`, and silence `Unreachable`."""

    url: str
    patience: float = PATIENCE  # seconds for which a call is tried again, from its first failure
    is_work: bool = True  # whether its calls show that this rank is not stuck

    @classmethod
    def at(cls, place: str, patience: float = PATIENCE) -> Self:
        """For a URL, or an absolute path."""
        return cls(place if is_url(place) else f"file://{place}", patience)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self._server in _answered, self.url, self.patience, self.is_work)

    @property
    def name(self) -> str:
        return self.url.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> Self:
        """A bucket is its own parent."""
        above = self.url.rstrip("/").rpartition("/")[0]
        return self if above.endswith(":/") else replace(self, url=above)

    def info(self) -> Entry:
        return _entry(self._call(lambda fs, path: fs.info(path)))

    def files(self) -> dict[str, Entry]:
        """Every file below, by its relative name and in that order. A folder that is not there has none."""

        def find(fs: Any, path: str) -> dict[str, Entry]:
            found, start = fs.find(path, detail=True), path.rstrip("/") + "/"
            below = sorted(name for name in found if name.startswith(start) and not name.endswith("/"))
            return {name.removeprefix(start): _entry(found[name]) for name in below}

        with suppress(FileNotFoundError):  # nor has a bucket that is not there
            return self._call(find)
        return {}

    def children(self) -> dict[str, Entry]:
        """The files and folders directly below, by name. A folder that is not there has none."""

        def list_(fs: Any, path: str) -> dict[str, Entry]:
            start, found = path.rstrip("/") + "/", fs.ls(path, detail=True)
            found.sort(key=lambda info: info["type"] == "directory")  # a folder outranks a marker of its name
            below = {info["name"].rstrip("/"): info for info in found}
            return {n.removeprefix(start): _entry(below[n]) for n in sorted(below) if n.startswith(start)}

        try:
            return self._call(list_)
        except FileNotFoundError:
            return {}

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._call(lambda fs, path: fs.cat_file(path, start=start, end=end)))

    def write_bytes(self, data: bytes) -> None:
        self._call(lambda fs, path: fs.pipe_file(path, data), writes=True)

    def create(self, data: bytes) -> bool:
        """Write `data` unless something is here already, and say whether it is what is here now."""

        def write(fs: Any, path: str) -> None:
            try:
                fs.pipe_file(path, data, mode="create")
            except OSError as error:  # it may be ours, from an attempt whose answer was lost
                if not isinstance(error, FileExistsError) and status_of(error) != TAKEN:
                    raise

        self._call(write, writes=True)
        return self.read_bytes() == data

    def download(self, path: Path) -> None:
        """`path` appears whole or not at all."""

        def get(fs: Any, source: str) -> None:
            fs.get_file(source, str(temporary), callback=(seen := _Transfer()))
            if seen.size and (size := temporary.stat().st_size) != seen.size:
                raise ConnectionError(f"the answer ended after {size} of {seen.size} bytes")

        try:
            with replacing(path) as temporary:
                self._call(get, local=temporary)
        except FileNotFoundError as error:
            if error.filename == str(temporary):
                raise LocalFault(error.errno, error.strerror, str(path)) from error
            raise

    def upload(self, path: Path) -> None:
        self._call(
            lambda fs, target: fs.put_file(str(path), target, callback=_Transfer()), writes=True, local=path
        )

    def copy_to(self, other: "Remote") -> None:
        """Within one store, which copies by itself."""
        self._call(lambda fs, path: fs.cp_file(path, fs._strip_protocol(other.url)), writes=True)

    def remove(self, names: Iterable[str] | None = None) -> None:
        """This file or emptied folder, or these files below. Those that are gone already do not matter."""
        for target in [self] if names is None else [self / name for name in names]:
            target._call(_remove)

    @property
    def _server(self) -> str:
        protocol, _, rest = self.url.partition("://")
        return f"{protocol}://{rest.partition('/')[0]}"

    def _call(self, action: Callable[[Any, str], T], writes: bool = False, local: Path | None = None) -> T:
        """`local` is this machine's end of a transfer."""

        def attempt() -> T:
            fs = self._file_system()
            try:
                return action(fs, fs._strip_protocol(self.url))
            except OSError as error:
                is_full = no_space_cause(error)
                if is_full and writes:
                    raise RunError(f"cannot write {self}: {is_full}") from None
                if local and (is_full or error.filename == str(local)):
                    raise LocalFault(error.errno, error.strerror, str(local)) from error
                raise

        patience = self.patience if self._server in _answered else min(self.patience, FIRST_PATIENCE)
        retrying = Retrying(
            retry=retry_if_exception(may_pass),
            wait=wait_random_exponential(0.1, LONGEST_PAUSE),
            stop=partial(_has_lasted, patience, []),
            before_sleep=self._report,
            reraise=True,
        )
        try:
            result = retrying(attempt)
        except (LocalFault, RunError):
            raise
        except Exception as error:  # a library's own may quote credentials, so it is not chained
            if may_pass(error):
                raise Unreachable(f"{self}: no answer within {patience:g} s ({reason(error)})") from None
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not writes:
                _answered.add(self._server)
                raise FileNotFoundError(self.url) from None
            raise UserError(
                f"{self}: cannot be {'written' if writes else 'read'} ({reason(error)})"
            ) from None
        _answered.add(self._server)
        self._note_progress()
        return result

    def _note_progress(self) -> None:
        if self.is_work:
            note_progress()

    def _file_system(self) -> Any:
        key = os.getpid(), self._server, os.environ.get("AWS_ENDPOINT_URL")
        if key not in _file_systems:
            # A listing that fsspec remembered would hide what another rank has written since.
            options = {"skip_instance_cache": True, "use_listings_cache": False}
            fs = fsspec.url_to_fs(self._server, **options)[0]
            _file_systems[key] = _Disk(auto_mkdir=True) if type(fs) is LocalFileSystem else fs
        return _file_systems[key]

    def _report(self, state: RetryCallState) -> None:
        self._note_progress()  # waiting for a server is not being stuck
        error, now = state.outcome and state.outcome.exception(), time.monotonic()
        if error and now - _warned.get(self._server, -WARNING_INTERVAL) >= WARNING_INTERVAL:
            _warned[self._server] = now
            log.warning("%s: %s. Trying again", self, reason(error))


class _Disk(LocalFileSystem):  # type: ignore[misc]
    """Its files appear whole or not at all, as objects do."""

    def put_file(self, source: str, target: str, **options: object) -> None:
        self._replace(target, partial(shutil.copyfile, source))

    def pipe_file(self, target: str, data: bytes, mode: str = "overwrite") -> None:
        if mode == "create":
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            with Path(target).open("xb") as file:
                file.write(data)
        else:
            self._replace(target, lambda path: path.write_bytes(data))

    def _replace(self, target: str, write: Callable[[Path], object]) -> None:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(target)) as temporary:
            write(temporary)
            sync(temporary)
        sync(Path(target).parent)


class _Transfer(Callback):  # type: ignore[misc]
    def call(self, *arguments: object, **named: object) -> None:
        note_progress()


def _has_lasted(seconds: float, failures: list[float], state: RetryCallState) -> bool:
    """Time counts from the first failure, or a long transfer would get no second try."""
    failures.append(time.monotonic())
    return failures[-1] - failures[0] >= seconds


def _entry(info: dict[str, Any]) -> Entry:
    marks = (info.get(key) for key in ("ETag", "etag", "generation", "mtime", "LastModified", "created"))
    mark = next(filter(None, marks), "")
    version = str(mark.timestamp() if isinstance(mark, datetime) else mark).strip('"')  # quoted at times
    return Entry(info.get("size") or 0, version, info["type"] == "directory")


def _remove(fs: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        if isinstance(fs, LocalFileSystem) and fs.isdir(path):  # in a store, a folder goes with its last file
            shutil.rmtree(path)
        else:
            fs.rm_file(path)


def _revive(has_answered: bool, *fields: Any) -> Remote:
    remote = Remote(*fields)
    if has_answered:
        _answered.add(remote._server)
    return remote
