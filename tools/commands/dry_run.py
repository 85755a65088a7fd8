"""`cineloom train --dry-run`: the plan that training would use, without data and without weights."""

import logging
from collections.abc import Iterator, Sequence

import torch

from ... import modules  # noqa: F401  (registers the built-in components)
from ...engine.distributed.mesh import Mesh
from ...engine.distributed.world import World, choose_device
from ...engine.launch import planned_layout
from ...engine.profiling.memory import activation_bytes, estimate_memory
from ...engine.profiling.speed import peak_memory
from ...engine.setup.assembly import Parts, assemble
from ...engine.setup.lora import add_adapters, trained_parameters
from ...engine.setup.plan import Origin, Plan, Stage, make_plan
from ...utils.config import dump_config, load_config
from ...utils.errors import UserError

log = logging.getLogger(__name__)

RANKS_SHOWN = 8


def dry_run(cfg: str, overrides: Sequence[str]) -> None:
    config = load_config(cfg, overrides)
    size, local_size, _ = planned_layout(config)
    mesh = Mesh.of(config.parallel.strategy, config.parallel.shard_size, size, local_size)
    try:
        plan = make_plan(config, mesh, World(torch.device("cpu")))
    except UserError as error:  # the job may be meant for another machine, and still has a size
        log.warning(
            "Training would be refused here, so this plan is for a new run without weights. %s", error
        )
        plan = Plan(Stage.of(config, mesh), Origin.of(config))
    stage = plan.training
    try:
        with torch.device("meta"):
            parts = assemble(config, torch.device("meta"), stage.resumed)
            if config.lora:
                add_adapters(parts.task.model, config.lora, config.seed)
    except RuntimeError as error:
        if "meta tensor" not in str(error):
            raise
        raise UserError(f"--dry-run builds on the meta device, where a component failed: {error}") from error

    print(dump_config(stage.record))
    for lines in (_stages(plan, parts), _slots(stage), _memory(stage, parts)):
        print(*lines, "", sep="\n")
    if config.lora:
        print(f"trained by LoRA: {trained_parameters(parts.task.model)}")
    print(f"parameters: {sum(p.numel() for p in parts.task.model.parameters())}")


def _stages(plan: Plan, parts: Parts) -> Iterator[str]:
    training, (key, source) = plan.training, plan.origin.last_word()
    yield "Plan, on the mesh " + " x ".join(f"{name} {n}" for name, n in training.mesh._asdict().items())
    for name, file in plan.encoder_files.items():
        yield f"  load the {name} from {file}"
    if plan.fit:
        yield f"  fit the autoencoder {_course(plan.fit, 'its initial weights')}"
    if plan.cache:
        yield f"  fill the cache in {plan.cache} as rows are met, if the task can"
    yield f"  train {_course(training, str(source) if key == 'seed' else f'{key} {source}')}"
    for name, network in parts.networks.items():
        turn = "at every update" if network.every == 1 else f"at one update in {network.every}"
        yield f"    {name}: " + (f"{network.optimizer.type}, {turn}" if network.optimizer else "frozen")


def _course(stage: Stage, origin: str) -> str:
    length = f"to step {stage.train.steps}" if stage.train.steps else f"for {stage.train.epochs:g} epochs"
    return f"{length} in {stage.train.precision}, from {stage.resumed.folder if stage.resumed else origin}"


def _slots(stage: Stage) -> Iterator[str]:
    slots, size = stage.slots, stage.mesh.data_size
    yield f"Slots, for {size} rank{'s' * (size > 1)}; micro-batches per update: {stage.per_update}"
    for slot, (bucket, batch_size) in enumerate(zip(slots.buckets, slots.batch_sizes, strict=True)):
        ranks = [str(rank) for rank in range(slot, size, len(slots))]
        shown = ranks if len(ranks) <= RANKS_SHOWN else [*ranks[:RANKS_SHOWN], "..."]
        where = f"rank{'s' * (len(ranks) > 1)} {', '.join(shown)}"
        batch = "measured at the start" if stage.data.batch_sizes == "auto" else batch_size
        yield f"  {slot}: {bucket}, batch {batch}, {'in turn' if size % len(slots) else where}"


def _memory(stage: Stage, parts: Parts) -> Iterator[str]:
    own, cfg = peak_memory(torch.device("cpu")), stage.recipe
    activations, caveat = _activations(stage, parts)
    device, host = estimate_memory(stage, parts, activations)
    host["Python and libraries"] = own
    if (cfg.device if cfg.device != "auto" else choose_device("auto").type) != "cuda":
        device, host = device | host, {}
    yield f"Memory estimate per rank, with {cfg.parallel.strategy}{caveat}"
    yield from (f"  {name:<26}{value / 1e9:8.2f} GB" for name, value in device.items() if value)
    yield f"  {'peak':<26}{sum(device.values()) / 1e9:8.2f} GB"
    if host:
        yield f"  and {sum(host.values()) / 1e9:.2f} GB on the host, for {' and '.join(host)}"


def _activations(stage: Stage, parts: Parts) -> tuple[int, str]:
    """The most that any slot needs, or why that is not known."""
    slots, most = stage.slots, 0
    try:
        for shape in {
            (b._replace(fps=1.0), n) for b, n in zip(slots.buckets, slots.batch_sizes, strict=True)
        }:
            if (inputs := parts.task.example_inputs(*shape)) is None:
                return 0, " (without activations: the task has no example_inputs)"
            most = max(most, activation_bytes(parts.task.model, inputs, stage.train))
    except (RuntimeError, TypeError) as error:  # a plugin may need real values to run
        return 0, f" (without activations, which need real tensors: {str(error).splitlines()[0]})"
    caveats = ["for batches of one sample"] * (stage.data.batch_sizes == "auto")
    caveats += ["with the activations of one call of the model"] * (len(parts.networks) > 1)
    return most, f" ({', '.join(caveats)})" * bool(caveats)
