"""Opens a run: its folder, its plan, its data and its parts, with the cheap checks first."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...utils.commits import pinning
from ...utils.config import Config
from ...utils.errors import UserError
from ...utils.interfaces.base import implements
from ...utils.interfaces.data import Dataset
from ...utils.interfaces.metrics import Metric
from ...utils.logs import file_logging
from ...utils.weights import first_few
from ..checkpoint.stored import Stored
from ..data.loader import require_fillable
from ..data.order import SampleOrder
from ..data.rejects import Rejects
from ..data.splits import open_splits
from ..distributed.mesh import Mesh
from ..distributed.world import World
from ..evaluation.scoring import build_metrics
from ..memory.budget import Budget
from ..memory.planner import MemoryPlan
from ..memory.training import following, plan_training
from . import preflight
from .assembly import Parts, assemble, rehearse
from .continuing import settle_lora
from .fit import fit_auto_encoder
from .plan import Plan, make_plan
from .run_dirs import holding_run_dir
from .starting_weights import run_strategy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    plan: Plan
    world: World
    datasets: Mapping[str, Dataset]
    parts: Parts
    metrics: Mapping[str, Metric]
    rejects: Rejects
    memory: MemoryPlan

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Until this is entered, a refusal leaves no trace in the run folder."""
        stage = self.plan.training
        with ExitStack() as stack:
            if self.world.is_main:
                stack.enter_context(file_logging(stage.folder / "log.txt"))
            if description := self.datasets["train"].describe():
                log.info("%s", description)
            if summary := self.memory.describe():
                log.info("%s", summary)
            self.world.on_main(lambda: preflight.check_captions(self.parts, self.datasets["train"]))
            if "val" in self.datasets and not (stage.resumed or stage.eval.every or stage.data.val_path):
                held_out = self.datasets["val"]
                self.rejects.note(self.world.on_main(lambda: preflight.unreadable_rows(stage, held_out)))
            yield

    def ready_encoders(self) -> bool:
        """Give the encoders their weights. False if a signal stopped the autoencoder's fit."""
        plan, encoders = self.plan, self.parts.encoders
        if plan.training.resumed:
            encoders.restore(plan.training.resumed)
            return True
        encoders.load(plan.encoder_files)
        if "auto_encoder" not in encoders.modules.keys() - encoders.pretrained - plan.encoder_files.keys():
            return True
        if plan.fit:
            return fit_auto_encoder(plan.fit, encoders, self.datasets["train"], self.rejects, self.world)
        if implements(encoders.modules["auto_encoder"].calibrate):
            log.warning("The autoencoder keeps random weights: it has no 'pretrained' and no 'fit_steps'")
        return True


@contextmanager
def open_run(cfg: Config, world: World, saves: bool = True) -> Iterator[Run]:
    """`saves` says that the job will write checkpoints."""
    mesh = Mesh.of(cfg.parallel, world.size, world.local_size)
    with ExitStack() as stack:
        plan = make_plan(cfg, mesh, world, stack.enter_context(holding_run_dir(cfg, world, saves)))
        stage, stored = plan.training, plan.training.resumed or plan.origin.stored

        datasets = stack.enter_context(open_splits(stage.record.data, stage.folder, stage.seed, world, "val"))
        order = SampleOrder(datasets["train"], stage.slots, stage.seed)
        world.on_main(lambda: require_fillable(datasets["train"], order))
        preflight.check_validation(stage, datasets)
        preflight.check_hooks(cfg.hooks)
        preflight.check_compiler(stage, world.device)

        if rehearsal := rehearse(cfg, stage.resumed):
            preflight.check_split(stage, rehearsal, may_be_assumed=True)
            rehearsal.task.check_data(datasets["train"])
            with torch.device("meta"):
                run_strategy(rehearsal.task.model, plan.origin, bool(stage.resumed or cfg.init_from))
        vocabulary = _vocabulary(stored, datasets["train"])
        parts = assemble(
            stage.recipe, world.device, stage.resumed, vocabulary, stored.commits if stored else None
        )
        preflight.check_task(stage, parts)
        parts.task.check_data(datasets["train"])
        with pinning(commits := dict(parts.commits)):
            metrics = build_metrics(stage, parts.task) if stage.eval.every else {}
        parts = parts._replace(commits=commits)
        preflight.check_commits(world.gather(commits))
        preflight.check_best(stage, parts.task, metrics)
        if plan.cache and not parts.task.can_cache(datasets["train"]):
            reason = f"the task '{cfg.task.type}' cannot cache {cfg.data.dataset.type}"
            if stage.data.cache != "auto":
                raise UserError(f"data.cache: {reason}; set data.cache=false")
            log.info("Nothing is cached, since %s", reason)
            plan = replace(plan, training=stage.changed(data={"cache": False}))
        plan = settle_lora(plan, parts.task.model)
        parts.encoders.check_tiles(stage.train.tile_size)
        budget = min(world.gather(Budget.of(stage.train.memory_gb, world.device, world.local_size)))
        memory = world.on_main(lambda: plan_training(plan.training, parts, budget))
        rejects = Rejects(stage.folder, stage.data.max_failure_rate, world)
        yield Run(
            replace(plan, training=following(plan.training, memory)),
            world,
            datasets,
            parts,
            metrics,
            rejects,
            memory,
        )


def _vocabulary(start: Stored | None, dataset: Dataset) -> Any:
    """Stored weights have their meaning only with their own vocabulary. New ones take the training data's."""
    own = dataset.vocabulary()
    if not (start and (stored := start.info.get("vocabulary"))):
        return own
    if lacking := sorted(map(repr, set(tree_leaves(own or ())) - set(tree_leaves(stored)))):
        log.warning(
            "The model keeps the vocabulary of %s, and so cannot learn %d entries of the training data: %s",
            *(start.folder, len(lacking), first_few(lacking)),
        )
    return stored
