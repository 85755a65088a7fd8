"""Copies on this machine of the weights that a URL names."""

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from ...utils.errors import UserError
from ...utils.files import make_folder
from ...utils.storage.paths import cache_home
from ...utils.storage.remote import Entry, Remote
from ...utils.storage.transfers import download_each

log = logging.getLogger(__name__)

UNUSED_SECONDS = 3600  # weights are read as they are needed, so another command may still use an older copy


def download(remote: Remote, files: Mapping[str, Entry], group: Remote) -> Path:
    """A folder that has these files of `remote`. It replaces the older copies of its `group`."""
    if escaping := [name for name in files if {"..", ""} & set(name.split("/"))]:
        raise UserError(f"{remote / escaping[0]}: cannot be the name of a local file")
    top = cache_home() / "weights" / _hash(group.url)
    folder = top / _hash([remote.url, sorted(files.items())]) / remote.name
    make_folder(folder, "XDG_CACHE_HOME")

    with FileLock(top / ".lock"):  # a machine's ranks share one download
        os.utime(folder.parent)
        for other in top.glob("*/"):
            if other.is_dir() and time.time() - other.stat().st_mtime > UNUSED_SECONDS:
                shutil.rmtree(other)
        if lacking := [name for name in files if not (folder / name).is_file()]:
            log.info("Downloading %.3g GB from %s", sum(files[name].size for name in lacking) / 1e9, remote)
            download_each(remote, lacking, folder)
    return folder


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
