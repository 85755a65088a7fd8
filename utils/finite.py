"""Notices outputs that are not finite, which rounding to pixels or choosing a token would hide."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

log = logging.getLogger(__name__)

_found: ContextVar[list[str] | None] = ContextVar("not finite", default=None)


@contextmanager
def watching_outputs() -> Iterator[list[str]]:
    """Gives a list of the outputs, such as "pixels", that turn out not to be finite within the block."""
    found: list[str] = []
    token = _found.set(found)
    try:
        yield found
    finally:
        _found.reset(token)


def note_unless(is_finite: Tensor, outputs: str) -> None:
    """Tell whoever watches, or else warn. It raises nothing: a run may be sound though a preview is not."""
    if is_finite.all():
        return
    if (found := _found.get()) is None:
        log.warning("The model's %s are not finite", outputs)
    else:
        found.append(outputs)
