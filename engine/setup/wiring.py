"""The last step of start-up: from a stage's parts to a trainer that is ready to run."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.interfaces.data import Dataset, all_buckets
from ...utils.interfaces.training import Hook
from ..checkpoint.resume import announce, require_same_finished_run, set_aside_later, tell_of_new_reading
from ..checkpoint.snapshot import RunState
from ..checkpoint.stored import MODEL
from ..data.loader import MicroBatches, Rejection
from ..data.order import SampleOrder
from ..data.rejects import Rejects
from ..distributed.inference import Copies
from ..distributed.parallel import Parallel
from ..distributed.sequence.group import SequenceGroup
from ..distributed.sequence.splitter import Splitter
from ..distributed.world import World
from ..evaluation.held_out import Evaluation
from ..evaluation.scoring import Scoring
from ..hooks.changes import ChangeRecord
from ..hooks.metrics import MetricsWriter, ProgressBar
from ..hooks.previews import Previews
from ..hooks.profiler import Profiler
from ..hooks.report import Report
from ..hooks.snapshots import AdapterSnapshots
from ..loop.trainer import Trainer
from ..loop.update import Updater
from ..memory.savings import Savings
from ..optim.optimization import Optimization
from ..profiling.batch_sizes import choose_batch_sizes
from ..profiling.trials import Trials
from ..run_folder import write_config
from .assembly import Parts
from .plan import Stage
from .starting_weights import Beginning

log = logging.getLogger(__name__)


def build_trainer(
    stage: Stage,
    world: World,
    parts: Parts,
    datasets: Mapping[str, Dataset],
    rejects: Rejects,
    beginning: Beginning | None = None,
    cached: Mapping[str, Dataset] | None = None,
    scoring: Scoring | None = None,
) -> Trainer:
    """`cached` are the `datasets` as the loss reads them, if that is through a cache."""
    beginning, read = beginning or Beginning(), cached or datasets
    savings = Savings(stage.train, world.device)
    for network in parts.networks.values():
        if network.is_frozen(stage.recipe.lora):
            savings.offload(network.module)
    spread = {name: network.module for name, network in parts.networks.items() if network.is_spread}
    copies = Copies(parts.task, spread, savings.wrap_for_inference)
    updater = _build_updater(stage, world, parts, beginning, savings)
    if stage.data.batch_sizes == "auto":
        sizes = choose_batch_sizes(Trials(updater, read["train"], stage), stage.data.max_batch_size)
        stage = stage.changed(data={"batch_sizes": sizes})

    hooks: dict[str, Hook] = {}
    recipe, listing = stage.recipe, datasets["train"].fingerprint()
    hooks["changes"] = ChangeRecord(stage, str(listing))
    if stage.eval.every and ("val" in read or scoring):
        hooks["evaluation"] = Evaluation("val", read.get("val"), rejects, stage, world, scoring)
    if recipe.preview.every:
        hooks["previews"] = Previews(recipe.preview, parts.task, datasets["train"], stage)
    if recipe.profile:
        leaders = range(0, world.size, stage.mesh.sequence)  # a group's ranks have the same slot
        hooks["profile"] = Profiler(recipe.profile.after, recipe.profile.steps, leaders[: len(stage.slots)])
    if recipe.lora and recipe.lora.snapshots:
        hooks["snapshots"] = AdapterSnapshots()
    hooks |= _configured_hooks(recipe.hooks)
    if stage.log.report:
        hooks["report"] = Report(recipe.preview.every)
    hooks["metrics"] = MetricsWriter(stage.log.every, hooks.values())
    hooks["progress"] = ProgressBar(recipe.task.type)

    state = RunState(stage, updater, parts.encoders, hooks, str(listing), beginning.lora_base, parts.commits)
    source = MicroBatches(read["train"], SampleOrder(read["train"], stage.slots, stage.seed))
    trainer = Trainer(stage, updater, state, copies, source, rejects)
    if resumed := stage.resumed:
        is_read_anew = tell_of_new_reading(resumed, datasets.values())
        has_other_rows = resumed.info["listing"] != state.listing
        if trainer.step >= trainer.total_steps:
            require_same_finished_run(stage.record, resumed, has_other_rows and not is_read_anew)
            return trainer
        announce(stage.record, resumed, has_other_rows)
    world.gather(None)  # every rank has read the checkpoint, and none has failed
    set_aside_later(stage.folder, trainer.step, stage.mirror, world)
    if world.is_main:
        write_config(stage.record, stage.folder)
    rejects.note([Rejection(*stray) for stray in world.on_main(datasets["train"].stray_files).items()])
    trained = " and ".join(own.describe() for own in updater.optimizations.values())
    log.info(
        "Training %s to step %d, on %d x %s, with %d micro-batches per update",
        *(trained, trainer.total_steps, world.size, world.device.type, stage.per_update),
    )
    return trainer


def _build_updater(
    stage: Stage, world: World, parts: Parts, beginning: Beginning, savings: Savings
) -> Updater:
    train, networks = stage.train, parts.networks
    shapes = len(all_buckets(stage.data)), parts.task.fixed_shapes
    splitter = Splitter(SequenceGroup.connect(stage.mesh, world))
    for network in networks.values():
        splitter.wrap(network.module)
        savings.wrap(network.module, *shapes)
    parallel = Parallel(networks, stage.mesh, world, stage.seed, type(parts.task), train.precision, splitter)
    optimizations = {
        name: Optimization(
            network,
            parallel.device_mesh,
            beginning.gradient_factors if name == MODEL else {},
            train.precision,
        )
        for name, network in networks.items()
        if network.is_trained
    }
    return Updater(parts.task, parallel, optimizations, train, stage.seed)


def _configured_hooks(specs: Sequence[Config]) -> dict[str, Hook]:
    """Keyed by type, so that a hook finds its stored state again after others are added or removed."""
    seen: Counter[str] = Counter()
    hooks = {}
    for spec in specs:
        seen[spec.type] += 1
        hooks[f"{spec.type} {seen[spec.type]}"] = build("hooks", spec)
    return hooks
