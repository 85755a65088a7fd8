"""Settles the `lora` section of a run that continues an adapter file, once the model has been built."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from statistics import mode
from typing import Any

from ...utils.config import Config
from ...utils.errors import UserError
from ...utils.interfaces.components import Model
from ...utils.weights import first_few
from ..adapters.files import adapter_files
from ..adapters.matching import Continued, match_adapters, stored_adapters, trained_parts
from ..checkpoint.locate import local_path
from .lora import target_layers
from .plan import Plan

log = logging.getLogger(__name__)


def settle_lora(plan: Plan, model: Model) -> Plan:
    """The run's config then has the adapter file as `lora.init_from`, and needs it no more."""
    origin, recipe, resumed = plan.origin, plan.training.recipe, plan.training.resumed
    if origin.adapted:
        origin = origin._replace(continued=stored_adapters(model, origin.adapted))
    elif origin.adapter:
        origin = origin._replace(continued=match_adapters(model, adapter_files(local_path(origin.adapter))))
    if not recipe.lora:
        return replace(plan, origin=origin)
    lora = {key: value for key, value in recipe.lora.items() if key != "inherited"}
    if origin.continued:
        lora |= _fitted(recipe.lora, origin.continued, model, origin.adapter) | {"init_from": origin.adapter}
    elif resumed and (before := resumed.config["lora"]).get("init_from"):
        lora |= {key: before[key] for key in ("init_from", *recipe.lora.inherited)}
        given = {origin.init_from, recipe.lora.init_from} - {None, before["init_from"]}
        if not resumed.config["init_from"] or origin.init_from == before["init_from"] or recipe.inherited:
            origin = origin._replace(init_from=resumed.config["init_from"])  # the key names no base
        for path in given - {origin.init_from}:
            log.warning("%s has no effect, since the run resumes. A new run_dir starts from it", path)
    recipe = Config(recipe, lora=lora, init_from=origin.init_from, pretrain=origin.pretrain)
    return replace(plan, origin=origin, training=replace(plan.training, recipe=recipe))


def _fitted(lora: Config, continued: Continued, model: Model, source: object) -> dict[str, Any]:
    """What `lora.inherited` leaves to the file. The rest must have room for it."""
    if not (adapters := continued.adapters):
        raise UserError(f"{source}: its adapters change nothing")
    needed = max(len(adapter.down) for adapter in adapters.values())
    rank = needed if "rank" in lora.inherited else lora.rank
    if rank < needed:
        raise UserError(f"lora.rank: is {rank}, but {source} has rank {needed}. Set it to {needed} or more")
    targets = _targets_for(model, adapters) if "targets" in lora.inherited else lora.targets
    if left_out := sorted(adapters.keys() - set(target_layers(model, targets))):
        raise UserError(
            f"lora.targets: leave out {len(left_out)} layers that {source} adapts: {first_few(left_out)}. "
            "Add them, or set lora.targets=null"
        )
    scale = abs(mode(adapter.scale for adapter in adapters.values())) or 1
    return {
        "rank": rank,
        "alpha": scale * rank if "alpha" in lora.inherited else lora.alpha,
        "targets": targets,
    }


def _targets_for(model: Model, layers: Collection[str]) -> list[str]:
    """These layers in each trained expert, with a `*` where all blocks have them."""
    prefixes = [part.prefix for part in trained_parts(model)]
    inner = {name.removeprefix(p) for name in layers for p in prefixes if name.startswith(p)}
    groups = defaultdict(list)
    for name in (prefix + name for prefix in prefixes for name in sorted(inner)):
        groups[re.sub(r"\.\d+\.", ".*.", name, count=1)].append(name)
    fitting = ([p] if {*target_layers(model, [p])} == {*names} else names for p, names in groups.items())
    return [target for targets in fitting for target in targets]
