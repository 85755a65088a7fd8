"""`cineloom train --dry-run`: what a recipe would do, without data and without weights."""

from collections.abc import Sequence

import torch

from ... import modules  # noqa: F401  (registers the built-in components)
from ...engine.data.order import Slots
from ...engine.distributed.parallel import shard_count
from ...engine.distributed.world import choose_device
from ...engine.launch import planned_layout
from ...engine.profiling.memory import activation_bytes, estimate_memory
from ...engine.profiling.speed import peak_memory
from ...engine.setup.assembly import Parts, assemble
from ...engine.setup.lora import add_adapters, trained_parameters
from ...utils.config import Config, dump_config, load_config
from ...utils.errors import UserError
from ...utils.interfaces.base import implements

RANKS_SHOWN = 8


def dry_run(cfg: str, overrides: Sequence[str]) -> None:
    config = load_config(cfg, overrides)
    size, local_size, _ = planned_layout(config)
    shards = shard_count(config.parallel, size, local_size)
    try:
        with torch.device("meta"):
            parts = assemble(config, torch.device("meta"))
            if config.lora:
                add_adapters(parts.task.model, config.lora, config.seed)
    except RuntimeError as error:
        if "meta tensor" not in str(error):
            raise
        raise UserError(f"--dry-run builds on the meta device, where a component failed: {error}") from error

    model = parts.task.model
    print(dump_config(config))
    print(*_slot_plan(config, size), "", sep="\n")
    print(*_memory(config, parts, size, shards), "", sep="\n")
    if config.lora:
        print(f"trained by LoRA: {trained_parameters(model)}")
    print(f"parameters: {sum(p.numel() for p in model.parameters())}")


def _slot_plan(cfg: Config, size: int) -> list[str]:
    slots, per_update = Slots(cfg.data), size * (cfg.train.grad_accum or 1)
    lines = [f"Slots, for {size} rank{'s' * (size > 1)}; micro-batches per update: {per_update}"]
    for slot, (bucket, batch_size) in enumerate(zip(slots.buckets, slots.batch_sizes, strict=True)):
        ranks = [str(rank) for rank in range(slot, size, len(slots))]
        shown = ranks if len(ranks) <= RANKS_SHOWN else [*ranks[:RANKS_SHOWN], "..."]
        where = f"rank{'s' * (len(ranks) > 1)} {', '.join(shown)}"
        batch = "measured at the start" if cfg.data.batch_sizes == "auto" else batch_size
        lines.append(f"  {slot}: {bucket}, batch {batch}, {'in turn' if size % len(slots) else where}")
    return lines


def _memory(cfg: Config, parts: Parts, size: int, shards: int) -> list[str]:
    own = peak_memory(torch.device("cpu"))
    activations, caveat = _activations(cfg, parts)
    device, host = estimate_memory(cfg, parts, size, shards, activations)
    host["Python and libraries"] = own
    if (cfg.device if cfg.device != "auto" else choose_device("auto").type) != "cuda":
        device, host = device | host, {}
    lines = [f"Memory estimate per rank, with {cfg.parallel.strategy}{caveat}"]
    lines += [f"  {name:<26}{value / 1e9:8.2f} GB" for name, value in device.items() if value]
    lines.append(f"  {'peak':<26}{sum(device.values()) / 1e9:8.2f} GB")
    if host:
        lines.append(f"  and {sum(host.values()) / 1e9:.2f} GB on the host, for {' and '.join(host)}")
    return lines


def _activations(cfg: Config, parts: Parts) -> tuple[int, str]:
    """The most that any slot needs, or why that is not known."""
    if not implements(parts.task.example_inputs):
        return 0, " (without activations: the task has no example_inputs)"
    slots = Slots(cfg.data)
    shapes = {
        (bucket._replace(fps=1.0), size)
        for bucket, size in zip(slots.buckets, slots.batch_sizes, strict=True)
    }
    try:
        most = max(activation_bytes(parts.task.model, parts.task.example_inputs(*s), cfg) for s in shapes)
        return most, " (for batches of one sample)" * (cfg.data.batch_sizes == "auto")
    except (RuntimeError, TypeError) as error:  # a plugin may need real values to run
        return 0, f" (without activations, which need real tensors: {str(error).splitlines()[0]})"
