"""A metric's result, and how it stands to the teacher's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...utils.interfaces.metrics import Metric

OF_TEACHER = "_teacher"  # ends the name of its value
COLLAPSED_BELOW = 0.5  # of the teacher's value


class Score(NamedTuple):
    """A result, with all that decides whether it compares with another."""

    value: float
    extractor: str
    samples: int
    clips: str
    preprocessing: str
    warning: str = ""

    def record(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if key != "warning" or value}


def beside_teacher(
    scores: Mapping[str, Score], teacher: Mapping[str, Score], metrics: Mapping[str, Metric]
) -> dict[str, Score]:
    """Each score followed by the teacher's, and with a warning if it has collapsed."""
    both = {}
    for name, score in scores.items():
        both[name] = score
        if (theirs := teacher.get(name)) is None:
            continue
        both[name + OF_TEACHER] = theirs
        if metrics[name].shows_collapse and theirs.value > 0 and score.value < COLLAPSED_BELOW * theirs.value:
            both[name] = score._replace(
                warning=f"{name} has fallen to {score.value / theirs.value:.0%} of the teacher's "
                f"({score.value:.3g} against {theirs.value:.3g}), so the model may have collapsed. "
                "If it stays there, take an earlier checkpoint, or train with a lower optimizer.lr"
            )
    return both
