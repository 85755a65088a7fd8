"""The commit that each hub name stands for, so that a run reads the same files after a branch has moved."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_commits: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def pinning(commits: dict[str, str]) -> Iterator[None]:
    """What is built meanwhile reads these hub names at these commits, and adds the others that it reads."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


def pinned() -> dict[str, str]:
    """The table of the enclosing `pinning`, or else one that nothing keeps."""
    return _commits.get({})
