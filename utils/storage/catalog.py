"""Which objects there are, with their sizes and versions. It asks the server once, and remembers."""

import logging
import os
import posixpath
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache

from ..errors import UserError
from .remote import Entry, Remote
from .threads import fork_safe_lock
from .waiting import answer_of

log = logging.getLogger(__name__)

T = TypeVar("T")

REMEMBERED_ENTRIES = 4_000_000  # in folders, at about 100 bytes each
REMEMBERED_OBJECTS = 65_536  # that were asked for one by one
FOLDER = Entry(0, "", is_folder=True)

_lock = fork_safe_lock()
_being_listed: "WeakValueDictionary[tuple[int, str], threading.Lock]" = WeakValueDictionary()


def canonical(url: str) -> str:
    """Without `.`, `..` and spare slashes, which a store takes literally. It never leaves its bucket."""
    protocol, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{protocol}://{bucket}{posixpath.normpath('/' + key.lstrip('/')).rstrip('/')}"


def split(url: str) -> tuple[str, str]:
    """The folder and the name of a canonical URL. A bucket is its own folder, and has no name in it."""
    folder, _, name = url.rpartition("/")
    return (url, "") if folder.endswith(":/") else (folder, name)


class _Folder:
    """Its files lie in flat arrays, which are small and which forked workers share."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self.folders = frozenset(name for name, entry in entries.items() if entry.is_folder)
        files = sorted((_encoded(name), entry) for name, entry in entries.items() if not entry.is_folder)
        self._names = np.array([name for name, _ in files], "S")
        self._sizes = np.array([entry.size for _, entry in files], np.int64)
        self._versions = np.array([entry.version.encode() for _, entry in files], "S")

    def __len__(self) -> int:
        return len(self._names) + len(self.folders)

    @property
    def files(self) -> list[str]:
        return [name.decode(errors="surrogatepass") for name in self._names.tolist()]

    def get(self, name: str) -> Entry | None:
        if name in self.folders:
            return FOLDER
        if len(wanted := _encoded(name)) > self._names.itemsize:  # NumPy would widen the array to search
            return None
        index = int(self._names.searchsorted(wanted))
        if index == len(self._names) or self._names[index] != wanted:
            return None
        return Entry(int(self._sizes[index]), self._versions[index].decode())


def _encoded(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def _weight(folder: _Folder) -> int:
    """Even the largest folder is kept, with room for others beside it."""
    return min(len(folder) + 16, REMEMBERED_ENTRIES // 4)


class Catalog:
    """All URLs are canonical. A folder is there if something lies in it."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._buckets: dict[str, Remote] = {}  # pickled, they tell a spawned worker that a server is real
        self._folders: LRUCache[str, _Folder] = LRUCache(REMEMBERED_ENTRIES, _weight)
        self._objects: LRUCache[str, Entry | None] = LRUCache(REMEMBERED_OBJECTS)
        self._visited: LRUCache[str, bool] = LRUCache(REMEMBERED_OBJECTS)  # and whether it may be listed
        self._trees: set[str] = set()

    def ask(self, url: str, request: Callable[[Remote], T]) -> T:
        """Every request for data goes through here."""
        bucket = "/".join(url.split("/", 3)[:3])
        remote = replace(self._buckets.setdefault(bucket, Remote(bucket, self._patience)), url=url)
        return answer_of(url, partial(request, remote))

    def entry(self, url: str) -> Entry | None:
        """The first object of a folder is asked for alone. A second one has the folder listed."""
        parent, name = split(url)
        if not name:
            return FOLDER if self._folder(url) else None
        with _lock:
            if url in self._objects:
                return self._objects[url]
            if (known := self._known(parent)) is not None:
                return known.get(name)
            should_list = self._visited.get(parent, False)
            self._visited.setdefault(parent, True)
        if should_list:
            try:
                return self._folder(parent).get(name)
            except UserError as error:  # a policy may allow reading and not listing
                log.debug("Asking for objects one by one, since %s", error)
                with _lock:
                    self._visited[parent] = False
        return self.refresh(url)

    def refresh(self, url: str) -> Entry | None:
        """`entry`, as the server has it now."""
        try:
            entry: Entry | None = self.ask(url, Remote.info)
        except FileNotFoundError:
            entry = None
        with _lock:
            self._objects[url] = entry
        return entry

    def is_folder(self, url: str) -> bool:
        """It never lists the folder above, which may be large or forbidden."""
        parent, name = split(url)
        if not name:
            return bool(self._folder(url))
        with _lock:
            if (above := self._known(parent)) is not None:
                return name in above.folders
            was_asked, entry = url in self._objects, self._objects.get(url)
        if (entry := entry if was_asked else self.refresh(url)) is None:
            return False
        return entry.is_folder or (not entry.size and bool(self._folder(url)))  # some tools mark a folder so

    def children(self, url: str) -> tuple[list[str], list[str]]:
        """The names of a folder's files, and of its folders."""
        folder = self._folder(url)
        return folder.files, sorted(folder.folders)

    def read_tree(self, url: str) -> None:
        """Learn of all below a folder, at one request for a thousand objects however they are nested."""
        if url in self._trees or not self._folder(url).folders:
            return
        tree: dict[str, dict[str, Entry]] = defaultdict(dict)
        for key, entry in self.ask(url, Remote.files).items():
            *folders, name = parts = key.split("/")
            if not {"", ".", ".."}.isdisjoint(parts):
                log.warning("%s/%s is left out, since no file could have that name", url, key)
                continue
            place = url
            for folder in folders:
                tree[place][folder] = FOLDER
                place += f"/{folder}"
            tree[place].setdefault(name, entry)
        listed = {place: _Folder(entries) for place, entries in tree.items()}
        with _lock:
            self._folders.update(listed)
        self._trees.add(url)

    def _known(self, url: str) -> _Folder | None:
        """The folder if it was listed, or an empty one if a listing above it shows that it is not there."""
        if (folder := self._folders.get(url)) is not None:
            return folder
        parent, name = split(url)
        above = self._known(parent) if name else None
        return _EMPTY if above is not None and name not in above.folders else None

    def _folder(self, url: str) -> _Folder:
        with _lock:
            turn = _being_listed.setdefault((os.getpid(), url), threading.Lock())
        with turn:
            with _lock:
                folder = self._known(url)
            if folder is None:
                folder = _Folder(self.ask(url, Remote.children))
                with _lock:
                    self._folders[url] = folder
        return folder


_EMPTY = _Folder({})
