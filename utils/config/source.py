"""What a recipe's defaults learn of the run that `init_from` names."""

from typing import Any, NamedTuple

from ..registry import Registry

#: Through this, the modules get the engine's reader of runs. Its function `stored` gives a `SourceRun`.
SOURCE = Registry("SOURCE", "init_from")


class SourceRun(NamedTuple):
    config: dict[str, Any]  # with the encoders and the plugins where they now lie
    network_config: Any  # the model's own, if the run holds all of its weights
