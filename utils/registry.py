"""Registries: the names by which a config selects components."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from .arguments import check_arguments, named_parameters
from .errors import UserError, suggest

Target = TypeVar("Target", bound=Callable[..., Any])
Spec = Mapping[str, Any]


class Registry:
    """Maps names to the classes and functions that build one kind of component."""

    def __init__(self, name: str, key: str) -> None:
        self.name = name
        self.key = key  # the config path that selects from this registry; errors name it
        self._targets: dict[str, Callable[..., Any]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._targets

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(self.names())})"

    def names(self) -> list[str]:
        return sorted(self._targets)

    def register_class(self, name: str | None = None) -> Callable[[Target], Target]:
        """A decorator that registers a class under `name`, or under its own name."""
        return self._register(name, "class")

    def register_function(self, name: str | None = None) -> Callable[[Target], Target]:
        """A decorator that registers a function; building it returns the function's result."""
        return self._register(name, "function")

    def build(self, spec: Spec, **runtime: Any) -> Any:
        """Build `{"type": NAME, ...arguments}`, with `runtime` as further arguments."""
        target = self.target(spec)
        arguments = {key: value for key, value in spec.items() if key != "type" and key not in runtime}
        return target(**check_arguments(target, arguments, self.key, spec["type"], runtime), **runtime)

    def build_offering(self, spec: Spec, **offered: Any) -> Any:
        """Like `build`, but pass only the offered values that the target names and `spec` leaves out."""
        wanted = named_parameters(self.target(spec)).keys() - spec.keys()
        return self.build(spec, **{key: value for key, value in offered.items() if key in wanted})

    def check(
        self, spec: Spec, path: str | None = None, offered: Collection[str] = (), beside: Collection[str] = ()
    ) -> dict[str, Any]:
        """Validate `spec` without building it, and return its arguments, converted to their types.

        `beside` names further keys that are valid at `path`, as candidates for a misspelt one.
        """
        target = self.target(spec, path)
        arguments = {key: value for key, value in spec.items() if key != "type"}
        return check_arguments(target, arguments, path or self.key, spec["type"], offered, beside)

    def target(self, spec: Spec, path: str | None = None) -> Callable[..., Any]:
        """The class or function that `spec` selects."""
        path = path or self.key
        if not isinstance(spec, Mapping) or "type" not in spec:
            raise UserError(f"{path}: needs a 'type', one of: {', '.join(self.names())}")
        name = spec["type"]
        if not isinstance(name, str) or name not in self._targets:
            raise UserError(f"{path}.type: unknown {self.name} type '{name}'. {suggest(name, self._targets)}")
        return self._targets[name]

    def _register(self, name: str | None, kind: str) -> Callable[[Target], Target]:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"write @{self.name}.register_{kind}() with parentheses")

        def register(target: Target) -> Target:
            if inspect.isclass(target) != (kind == "class"):
                raise TypeError(f"{self.name}.register_{kind} needs a {kind}, not {target!r}")
            key = name or target.__name__
            if key in self._targets:
                owner = self._targets[key].__module__
                raise UserError(f"{self.name} already has a type named '{key}', from {owner}")
            self._targets[key] = target
            return target

        return register


ENGINE = Registry("ENGINE", "engine")
TASK = Registry("TASK", "task")
MODEL = Registry("MODEL", "model")
DATASETS = Registry("DATASETS", "data.dataset")
EMBEDDER = Registry("EMBEDDER", "embedder")
AUTO_ENCODER = Registry("AUTO_ENCODER", "auto_encoder")
DISTRIBUTION = Registry("DISTRIBUTION", "auto_encoder.posterior")
DIFFUSION = Registry("DIFFUSION", "diffusion")
PRETRAIN = Registry("PRETRAIN", "pretrain")
VISUAL = Registry("VISUAL", "preview")
HOOK = Registry("HOOK", "hooks")
CONDITION = Registry("CONDITION", "conditions")
METRIC = Registry("METRIC", "eval.metrics")
OPTIMIZER = Registry("OPTIMIZER", "optimizer")
SCHEDULE = Registry("SCHEDULE", "schedule")
SAMPLER = Registry("SAMPLER", "diffusion.sampler")
REWARD = Registry("REWARD", "task.reward")
DEFAULTS = Registry("DEFAULTS", "model")  # internal: a `model.type` that stands for a recipe's defaults
CACHE = Registry("CACHE", "data.cache")  # internal: through it the engine gets the modules' store
