"""A hook that spoils the cache in mid-run."""

import errno
import os
import shutil
from pathlib import Path

from cineloom import HOOK


def refuse_writes(folder, code):
    """In this process, as a full or a read-only disk does. Permissions would not stop root."""
    real = os.open

    def refusing(path, flags, *arguments, **options):
        if str(path).startswith(str(folder)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(code, os.strerror(code), str(path))
        return real(path, flags, *arguments, **options)

    os.open = refusing


if folder := os.environ.get("FULL_DISK"):
    refuse_writes(folder, errno.ENOSPC)


@HOOK.register_class()
class Spoil:
    """After each step, rank `on_rank` deletes `folder`, or has its writes there fail with the error `how`."""

    def __init__(self, folder, how, on_rank=0):
        self.folder, self.how, self.on = Path(folder), how, on_rank

    def after_step(self, training):
        if training.world.rank != self.on:
            return
        if self.how == "delete":
            shutil.rmtree(self.folder, ignore_errors=True)  # other ranks write meanwhile
        else:
            refuse_writes(self.folder, getattr(errno, self.how))
