"""Where a file of the data is: a `Path`, or an `ObjectPath`, which readers use in the same way."""

# ruff: noqa: PTH112, PTH113, PTH118, PTH207 (unlike pathlib, os.path takes any name without raising)

import glob
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self, TypeVar

from .catalog import Catalog, canonical, split
from .downloads import LIMIT_GB, Downloads
from .objects import Objects
from .remote import PATIENCE
from .threads import overlapped
from .urls import is_url

Item = TypeVar("Item")
Result = TypeVar("Result")

_WILDCARD = re.compile(r"[*?\[]")


class Status(NamedTuple):
    st_size: int


@dataclass(frozen=True)
class ObjectPath:
    """The part of `Path` that reads, for a canonical URL. Without `__fspath__`, it never passes for one."""

    url: str
    objects: Objects = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "ObjectPath":
        return ObjectPath(canonical(f"{self.url}/{name}"), self.objects)

    @property
    def name(self) -> str:
        return split(self.url)[1]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.url.split("/"))

    @property
    def parent(self) -> "ObjectPath":
        return ObjectPath(split(self.url)[0], self.objects)

    @property
    def parents(self) -> tuple["ObjectPath", ...]:
        return (self.parent, *self.parent.parents) if self.name else ()

    def with_name(self, name: str) -> "ObjectPath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "ObjectPath":
        return self.with_name(self.stem + suffix)

    def absolute(self) -> Self:
        return self

    def resolve(self) -> Self:
        return self

    def is_absolute(self) -> bool:
        return True

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self.objects.catalog.entry(self.url) is not None

    def is_file(self) -> bool:
        return (entry := self.objects.catalog.entry(self.url)) is not None and not entry.is_folder

    def is_dir(self) -> bool:
        return self.objects.catalog.is_folder(self.url)

    def stat(self) -> Status:
        return Status(self.objects.entry(self.url).size)

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(self.objects.open(self.url))

    def iterdir(self) -> Iterator["ObjectPath"]:
        return self.glob("*")

    def glob(self, pattern: str) -> Iterator["ObjectPath"]:
        first, _, rest = pattern.partition("/")
        if first == "**":
            self.objects.catalog.read_tree(self.url)
            found = self._folders() if rest else self.glob("**/*")
        elif _WILDCARD.search(first):
            files, folders = self.objects.catalog.children(self.url)
            found = (
                self / name for name in (folders if rest else files + folders) if fnmatchcase(name, first)
            )
        else:
            found = (path for path in [self / first] if rest or path.exists())
        return (inner for path in found for inner in path.glob(rest)) if rest else found

    def _folders(self) -> Iterator["ObjectPath"]:
        yield self
        for name in self.objects.catalog.children(self.url)[1]:
            yield from (self / name)._folders()


Location = Path | ObjectPath


class Storage:
    """Finds paths and URLs alike. It shows each object as it was when first seen, so a job makes its own."""

    def __init__(
        self, folder: str | None = None, limit_gb: float = LIMIT_GB, patience: float = PATIENCE
    ) -> None:
        downloads = Downloads(Path(folder) if folder else cache_home() / "downloads", round(limit_gb * 1e9))
        self.objects = Objects(Catalog(patience), downloads)

    @classmethod
    def of(cls, data: Any, world: Any = None) -> Self:
        """From the config's `data` section, and the job's ranks if there are any."""
        return cls(data.download_dir, data.download_limit_gb, PATIENCE if world is None else world.patience)

    def locate(self, path: str | Location) -> Location:
        if isinstance(path, str) and is_url(path):
            return ObjectPath(canonical(path), self.objects)
        return path if isinstance(path, ObjectPath) else Path(path).expanduser()

    def join(self, folder: str, name: str) -> str:
        """`name` may start at this machine's root, and then `folder` does not count."""
        path = os.path.join(folder, name)
        return canonical(path) if is_url(path) else path

    def is_file(self, path: str) -> bool:
        return self.locate(path).is_file() if is_url(path) else os.path.isfile(path)

    def is_dir(self, path: str) -> bool:
        return self.locate(path).is_dir() if is_url(path) else os.path.isdir(path)

    def glob(self, pattern: str) -> list[str]:
        """As a shell has it: a wildcard matches no hidden name."""
        if not is_url(pattern):
            return glob.glob(pattern, recursive=True)
        plain = _WILDCARD.split(pattern)[0].rpartition("/")[0]
        if plain.endswith(":/"):  # buckets are not searched
            return []
        top, rest = self.locate(plain), pattern[len(plain) + 1 :]
        found = map(str, top.glob(rest))
        return [url for url in found if "/." in f"/{rest}" or "/." not in url[len(str(top)) :]]


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cineloom"


def relative(path: Location, folder: Location) -> str:
    """The way down from `folder` to `path`, with slashes."""
    return "/".join(path.parts[len(folder.parts) :])


def in_order(paths: Iterable[Location]) -> list[Location]:
    """Sorted as paths are, part by part."""
    return sorted(paths, key=lambda path: path.parts)


def normal_path(path: str) -> str:
    """Without detours."""
    return canonical(path) if is_url(path) else os.path.normpath(path)


def real_path(path: str) -> str:
    """Without detours and links."""
    return canonical(path) if is_url(path) else os.path.realpath(path)


def list_folder(path: Location) -> tuple[list[str], list[str]]:
    """The names of a folder's files, and of its folders. A link that leads nowhere is a file."""
    if isinstance(path, ObjectPath):
        return path.objects.catalog.children(path.url)
    files: list[str] = []
    folders: list[str] = []
    with os.scandir(path) as entries:
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            (folders if is_folder else files).append(entry.name)
    return files, folders


def expect_walk(path: Location) -> None:
    """Every folder below will be listed, which a store can do in one go."""
    if isinstance(path, ObjectPath):
        path.objects.catalog.read_tree(path.url)


def read_each(near: Location, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` for work that reads files which lie where `near` does. A store is asked for several at once."""
    return overlapped(read, items) if isinstance(near, ObjectPath) else map(read, items)
