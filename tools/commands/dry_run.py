"""`cineloom train --dry-run`: the plan that training would use, without data and without weights."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ... import modules  # noqa: F401  (registers the built-in components)
from ...engine.checkpoint.stored import MODEL
from ...engine.distributed.mesh import Mesh
from ...engine.distributed.world import World, choose_device
from ...engine.launch import planned_layout
from ...engine.memory.budget import Budget
from ...engine.memory.planner import MemoryPlan
from ...engine.memory.training import Training, following, plan_training
from ...engine.mirror.mirror import Mirror
from ...engine.optim.hidden import describe_split
from ...engine.setup.assembly import assemble
from ...engine.setup.continuing import settle_lora
from ...engine.setup.lora import trained_parameters
from ...engine.setup.plan import Origin, Plan, Stage, make_plan
from ...engine.setup.preflight import check_split
from ...utils.config import Config, dump_config, load_config, load_run_config
from ...utils.errors import RunError, UserError

log = logging.getLogger(__name__)

RANKS_SHOWN = 8


def dry_run(cfg: str, overrides: Sequence[str]) -> None:
    with TemporaryDirectory() as scratch:
        _show(*_planned(cfg, overrides, Path(scratch)))


def _planned(cfg: str, overrides: Sequence[str], scratch: Path) -> tuple[Config, Plan]:
    config = None
    try:
        config = load_run_config(cfg, overrides)
        mirror = Mirror.glance(url, scratch) if (url := config.checkpoint.mirror) else None
        return config, make_plan(config, _mesh(config), World(torch.device("cpu")), mirror)
    except (UserError, RunError) as error:  # the job may be meant for another machine, and still has a size
        refusal = error
    config = config or load_config(cfg, overrides)  # a mistake in the config itself ends the command here
    plan = Plan(Stage.of(config, _mesh(config)), Origin.of(config))
    log.warning("Training would be refused here, so this plan is for a new run without weights. %s", refusal)
    return config, plan


def _mesh(config: Config) -> Mesh:
    size, local_size, _ = planned_layout(config)
    return Mesh.of(config.parallel, size, local_size)


def _show(config: Config, plan: Plan) -> None:
    stage, local_size = plan.training, planned_layout(config).local_size
    try:
        with torch.device("meta"):
            parts = assemble(config, torch.device("meta"), stage.resumed)
    except RuntimeError as error:
        if "meta tensor" not in str(error):
            raise
        raise UserError(f"--dry-run builds on the meta device, where a component failed: {error}") from error
    check_split(stage, parts)
    plan = settle_lora(plan, parts.task.model)
    stage = plan.training
    parts.encoders.check_tiles(stage.train.tile_size)
    memory = plan_training(stage, parts, _budget(stage, local_size))
    plan = replace(plan, training=(stage := following(stage, memory)))
    estimator = Training(stage, parts, memory.budget.on_cuda, traces_plugins=True)
    model = estimator.sketches[MODEL].stored_as("fp32")

    print(dump_config({key: value for key, value in stage.record.items() if key != "recipes"}))
    for lines in (_stages(plan, estimator), _slots(stage), _memory(stage, memory, estimator)):
        print(*lines, "", sep="\n")
    if config.lora:
        print(f"trained by LoRA: {trained_parameters(model)}")
    print(f"parameters: {sum(p.numel() for p in model.parameters())}")
    if memory.budget.is_named:
        memory.require_fit("Training")
    elif memory.excess > 1:
        log.warning("On this machine, training %s. %s", memory.shortfall(), memory.advice)


def _budget(stage: Stage, local_size: int) -> Budget:
    """`device=cuda`, or a `train.memory_gb` without a device, plans for a card even where there is none."""
    name, memory_gb = stage.recipe.device, stage.train.memory_gb
    if (name == "cuda" or (name == "auto" and memory_gb)) and not torch.cuda.is_available():
        return Budget.elsewhere(memory_gb)
    return Budget.of(
        memory_gb, choose_device(name) if name in ("auto", "cuda") else torch.device(name), local_size
    )


def _stages(plan: Plan, estimator: Training) -> Iterator[str]:
    training, (key, source) = plan.training, plan.origin.last_word()
    yield f"Plan, on the mesh {training.mesh.describe()}"
    for name, file in plan.encoder_files.items():
        yield f"  load the {name} from {file}"
    if plan.fit:
        yield f"  fit the autoencoder {_course(plan.fit, 'its initial weights')}"
    if plan.cache:
        yield f"  fill the cache in {plan.cache} as rows are met, if the task can"
    yield f"  train {_course(training, str(source) if key == 'seed' else f'{key} {source}')}"
    if plan.origin.adapter:
        yield f"    with the adapters of {plan.origin.adapter}"
    for name, sketch in estimator.sketches.items():
        network = sketch.network
        turn = "at every update" if network.every == 1 else f"at one update in {network.every}"
        yield f"    {name}: " + (f"{network.optimizer.type}, {turn}" if network.optimizer else "frozen")
        if network.optimizer and (split := describe_split(network.optimizer, sketch.stored_as("fp32"))):
            yield f"      of its trained parameters, {split}"


def _course(stage: Stage, origin: str) -> str:
    length = f"to step {stage.train.steps}" if stage.train.steps else f"for {stage.train.epochs:g} epochs"
    start = stage.resumed.source or stage.resumed.folder if stage.resumed else origin
    return f"{length} in {stage.train.precision}, from {start}"


def _slots(stage: Stage) -> Iterator[str]:
    slots, size = stage.slots, stage.mesh.data_size
    unit = "rank" if stage.mesh.sequence == 1 else "sequence group"
    yield f"Slots, for {size} {unit}{'s' * (size > 1)}; micro-batches per update: {stage.per_update}"
    for slot, (bucket, batch_size) in enumerate(zip(slots.buckets, slots.batch_sizes, strict=True)):
        ranks = [str(rank) for rank in range(slot, size, len(slots))]
        shown = ranks if len(ranks) <= RANKS_SHOWN else [*ranks[:RANKS_SHOWN], "..."]
        where = f"{unit}{'s' * (len(ranks) > 1)} {', '.join(shown)}"
        batch = "measured at the start" if stage.data.batch_sizes == "auto" else batch_size
        yield f"  {slot}: {bucket}, batch {batch}, {'in turn' if size % len(slots) else where}"
        if shorter := sorted({frames for frames in stage.data.shorter_frame_lens if frames < bucket.frames}):
            yield f"     and shorter rows at these frame counts: {', '.join(map(str, shorter))}"


def _memory(stage: Stage, plan: MemoryPlan, estimator: Training) -> Iterator[str]:
    if plan.estimate and not plan.caveats:
        (device, host), caveats = plan.estimate, {}
    else:  # nothing runs after this, so plugins are traced too
        (device, host), caveats = estimator.estimate(stage.train), estimator.caveats
    where = "a CUDA device" if plan.budget.on_cuda else "the host"
    caveat = f" ({', '.join(caveats)})" * bool(caveats)
    yield f"Memory estimate per rank, on {where}, with {stage.recipe.parallel.strategy}{caveat}"
    yield from (f"  {name:<26}{_gigabytes(size):>8} GB" for name, size in device.items())
    yield f"  {'peak':<26}{_gigabytes(sum(device.values())):>8} GB"
    if host:
        shares = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in host.items())
        yield f"  and {sum(host.values()) / 1e9:.2f} GB on the host, for {shares}"
    if savings := plan.savings():
        yield f"  with {savings}"


def _gigabytes(size: float) -> str:
    """To three figures, for a model of any size."""
    return f"{size / 1e9:.{max(2, 11 - math.floor(math.log10(size)))}f}"
