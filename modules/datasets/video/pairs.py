"""Pairs of a chosen and a rejected clip: a sample is the chosen one's, with the other's under `rejected`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ....utils.errors import Unreadable
from ....utils.media.types import MediaFile

REJECTED = "rejected"


@contextmanager
def blaming_rejected(file: MediaFile) -> Iterator[None]:
    """A row goes by its chosen file's name, so the reason names the other where that is at fault."""
    try:
        yield
    except Unreadable as error:
        raise Unreadable("bad rejected clip", f"{file}: {error}") from None


def collate_paired(collate: Callable[[list[Any]], Any], samples: Sequence[Mapping[str, Any]]) -> Any:
    """`collate` for each side."""
    if REJECTED not in samples[0]:
        return collate(list(samples))
    chosen = collate([{key: sample[key] for key in sample if key != REJECTED} for sample in samples])
    return chosen | {REJECTED: collate([sample[REJECTED] for sample in samples])}
