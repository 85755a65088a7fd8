"""Tells the job's watchdog that this rank is slow, and not stuck."""

import mmap

_flag = mmap.mmap(-1, 1)  # anonymous and shared, so a forked loader worker sets its rank's


def note_progress() -> None:
    """Say that a piece of work is done, or that a wait which has its own limit goes on.

    It costs one store to memory, and any thread or forked child of a rank may call it.
    """
    _flag[0] = 1


def take_progress() -> bool:
    """Whether progress was noted since the last call."""
    if noted := bool(_flag[0]):
        _flag[0] = 0
    return noted


def separate_progress() -> None:
    """From now on, count this process and its later children apart from the one that forked it."""
    global _flag
    _flag = mmap.mmap(-1, 1)
