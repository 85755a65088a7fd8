"""The errors that Cineloom reports without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a config, an argument or an input file. Commands print it and exit 2."""


class RunError(RuntimeError):
    """A run that cannot go on, for a known cause such as a full disk. Commands print it and exit 1."""


class NoCounterpart(UserError):
    """A component, or a setting of it, that another library's format cannot express."""


class Mismatch(UserError):
    """Sizes of components and clips that are each valid, and do not go together."""


class Unusable(UserError):
    """A sample that cannot be trained on.

    `kind` is a short label to count by, such as "missing" or "cut off"; `detail` is the rest.
    """

    def __init__(self, kind: str, detail: str = "") -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}" if self.detail else self.kind


class Unreadable(Unusable):
    """A sample whose file is missing, damaged or of the wrong kind. It counts as a failure."""


class NotDownloaded(Unreadable):
    """A row without its file, in a layout where that is normal. It is named, but is no failure."""


class Unfit(Unusable):
    """A sound sample that a bucket cannot take, such as a clip that is too short. It is no failure."""


def first_sentence(error: BaseException) -> str:
    """The start of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid name nearest to a misspelt one."""
    names = sorted(valid)
    if not names:
        return "None is accepted here."
    folded = {option.lower(): option for option in names}
    nearest = difflib.get_close_matches(str(name).lower(), folded, n=1, cutoff=0.6)
    return f"Did you mean '{folded[nearest[0]]}'?" if nearest else f"Valid names: {', '.join(names)}."
