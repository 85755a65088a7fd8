"""Where a config selects components, and which arguments the engine offers them."""

import inspect
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from .. import registry
from ..arguments import named_parameters, takes_any_name
from ..interfaces.base import Component, attributes, declared
from ..interfaces.components import AutoEncoder, Diffusion, Embedder, Model
from ..interfaces.conditions import Condition
from ..interfaces.data import Dataset
from ..interfaces.metrics import Metric
from ..interfaces.training import Hook, Task
from ..registry import Registry
from . import schema


class Selector(NamedTuple):
    """A config key that holds a spec."""

    registry: Registry
    offered: tuple[str, ...] = ()  # passed to a component that names them, unless its spec does
    reserved: frozenset[str] = frozenset()  # keys that the engine reads, and the component never sees
    base: type[Component] | None = None  # whatever is built gets the members of this that it lacks

    def spec(self, section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: section[key] for key in section if key not in self.reserved}

    def defaults(self, section: Mapping[str, Any]) -> dict[str, Any]:
        """The component's defaults, as far as YAML can hold them."""
        target = self.registry.target(section)
        parameters = named_parameters(target, inherited=is_built_in(target))  # a plugin may fix its parent's
        return {
            n: p.default for n, p in parameters.items() if n not in self.offered and _fits_yaml(p.default)
        }


def _fits_yaml(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_fits_yaml, value))
    return value is None or type(value) in (bool, int, float, str)


def _own_keys(section: type[schema.Section]) -> frozenset[str]:
    return frozenset(section.model_fields) - {"type"}


SELECTORS = {
    selector.registry.key: selector
    for selector in (
        Selector(registry.ENGINE, ("cfg", "world")),
        Selector(
            registry.TASK,
            ("model", "auto_encoder", "embedder", "diffusion", "conditions", "buckets", "data", "device"),
            base=Task,
        ),
        Selector(
            registry.MODEL,
            (
                *("in_dim", "out_dim", "context_dim", "vocab_size", "conditions"),
                *("network_config", "base_config", "vocabulary"),
            ),
            base=Model,
        ),
        Selector(registry.AUTO_ENCODER, reserved=_own_keys(schema.AutoEncoder), base=AutoEncoder),
        Selector(registry.EMBEDDER, base=Embedder),
        Selector(registry.DIFFUSION, base=Diffusion),
        Selector(registry.SAMPLER, ("estimate", "x", "levels", "draw")),
        Selector(registry.CONDITION, ("latent_channels",), _own_keys(schema.Condition), Condition),
        Selector(registry.PRETRAIN, ("model", "has_weights")),
        Selector(registry.OPTIMIZER, ("params", "hidden_matrices"), _own_keys(schema.Optimizer)),
        Selector(registry.SCHEDULE),
        Selector(registry.VISUAL, ("task", "prompts", "examples", "seed"), _own_keys(schema.Preview)),
        Selector(registry.DATASETS, ("data", "run_dir", "world"), base=Dataset),
        Selector(registry.HOOK, base=Hook),
        Selector(registry.METRIC, reserved=_own_keys(schema.Metric), base=Metric),
    )
}


def find_specs(cfg: Mapping[str, Any]) -> Iterator[tuple[str, Selector, dict[str, Any]]]:
    """Each spec in a config, with its config path."""
    for key, selector in SELECTORS.items():
        found: Any = _sampler(cfg) if key == "diffusion.sampler" else reduce(getitem, key.split("."), cfg)
        if isinstance(found, list):
            yield from ((f"{key}[{index}]", selector, item) for index, item in enumerate(found))
        elif found is not None:
            yield key, selector, found
    if fit := (cfg["auto_encoder"] or {}).get("fit_optimizer"):  # a copy, since its defaults have an `lr`
        yield "auto_encoder.fit_optimizer", SELECTORS["optimizer"], dict(fit)


def _sampler(cfg: Mapping[str, Any]) -> dict[str, Any] | None:
    """A copy, since defaults filled into the config would hide `diffusion.eta`."""
    section = cfg["diffusion"]
    if not section or not declared(registry.DIFFUSION.target(section), Diffusion, "takes_sampler"):
        return None
    sampler = section.get("sampler")
    return {"type": sampler} if isinstance(sampler, str) else deepcopy(sampler)


def frozen_section(cfg: Mapping[str, Any], name: str) -> Any:
    """The spec of a frozen component, such as `embedder` or `conditions.depth`. None if `cfg` has none."""
    key, _, condition = name.partition(".")
    if not condition:
        return cfg.get(key)
    return next((spec for spec in cfg.get(key) or () if spec["name"] == condition), None)


def build(key: str, section: Mapping[str, Any], **offered: Any) -> Any:
    """Build the component that `section`, the value of the config key `key`, selects."""
    selector = SELECTORS[key]
    spec = deepcopy(selector.spec(section))  # a component may change its arguments
    if key in ("model", "task") and takes_any_name(selector.registry.target(spec)):  # they cannot do without
        built = selector.registry.build(spec, **{n: v for n, v in offered.items() if n not in spec})
    else:
        built = selector.registry.build_offering(spec, **offered)
    return selector.base.adapt(built) if selector.base else built


def is_built_in(target: Any) -> bool:
    return bool(target.__module__.startswith("cineloom."))


def is_rehearsable(target: Any) -> bool:
    """Whether it runs on the meta device, as the built-in ones do."""
    return is_built_in(target) or promises(target, "rehearsable")


def promises(target: Any, name: str) -> bool:
    """Whether it has this flag. A plugin may do more than its parent, so it cannot inherit one."""
    kinds = inspect.getmro(target) if isinstance(target, type) else [target]
    own = [kind for kind in kinds if kind.__name__ == target.__name__]  # adapting adds one of its name
    flags = (attributes(kind).get(name) for kind in (kinds if is_built_in(target) else own))
    return bool(next((flag for flag in flags if flag is not None), False))
