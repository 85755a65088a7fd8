"""A real trainer inside the benchmark's own process, so that its updates can take turns with a peer's."""

from collections.abc import Callable, Mapping
from typing import Any

import cineloom
from cineloom.engine.loop.trainer import Trainer

_after_step: list[Callable[[Trainer], None]] = []


@cineloom.HOOK.register_class()
class Interlude:
    def after_step(self, training: Trainer) -> None:
        _after_step[-1](training)


def train_with(after_step: Callable[[Trainer], None], recipe: Any, overrides: Mapping[str, Any]) -> None:
    """Train, and call `after_step` between the updates."""
    _after_step.append(after_step)
    try:
        cineloom.train(recipe, {"device": "cpu", "hooks": [{"type": "Interlude"}], **overrides})
    finally:
        _after_step.pop()
