"""Sets the loop up for one task in one run folder, and runs it."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.interfaces.data import Dataset
from ...utils.interfaces.training import Hook, Start
from ...utils.weights import match_start
from ..checkpoint.resume import announce, require_same_finished_run, set_aside_later
from ..checkpoint.stored import Checkpoint
from ..data.caching import open_cache, through_cache
from ..data.loader import MicroBatches
from ..data.order import SampleOrder, Slots
from ..data.rejects import Rejects
from ..data.splits import fingerprint
from ..distributed.parallel import ParallelModel
from ..distributed.shards import assign_weights
from ..distributed.world import World
from ..evaluation.held_out import Evaluation
from ..evaluation.scoring import Scoring
from ..hooks.metrics import MetricsWriter, ProgressBar
from ..hooks.previews import Previews
from ..hooks.profiler import Profiler
from ..hooks.report import Report
from ..loop.trainer import Trainer
from ..loop.update import Updater
from ..optim.param_groups import freeze_unrated
from ..profiling.batch_sizes import choose_batch_sizes
from ..run_folder import write_config
from .assembly import Parts
from .lora import adapt
from .pretraining import run_strategy

log = logging.getLogger(__name__)


def build_trainer(
    cfg: Config,
    world: World,
    parts: Parts,
    datasets: Mapping[str, Dataset],
    rejects: Rejects,
    start: Checkpoint | Mapping[str, Tensor] | None,
    metrics: Mapping[str, Any] | None = None,
) -> Trainer:
    """A trainer that is ready to run. `start` is a checkpoint to continue, or weights to begin from."""
    task, read = parts.task, datasets
    weights, factors = _prepare_model(cfg, task.model, start)
    freeze_unrated(task.model, cfg.optimizer.lr_factors)
    model_name = type(task.model).__name__  # sharding renames the class
    model = ParallelModel(task.model, cfg, world, getattr(task, "fixed_shapes", False))
    assign_weights(model.module, weights)
    if cfg.data.cache:  # the task fetches the encoders when the cache lacks something
        read = through_cache(task, datasets, open_cache(cfg, parts, world), cfg, world)
    else:
        parts.frozen.to(world.device)

    updater = Updater(task, model, cfg, world, factors)
    if cfg.data.batch_sizes == "auto":
        cfg.data.batch_sizes = choose_batch_sizes(updater, read["train"])
    source = MicroBatches(read["train"], SampleOrder(read["train"], Slots(cfg.data), cfg.seed))
    trainer = Trainer(cfg, world, parts, updater, source, rejects)
    if cfg.eval.every and "val" in read:
        scoring = Scoring(metrics, datasets["val"], cfg, world) if metrics else None
        trainer.hooks["evaluation"] = Evaluation("val", read["val"], rejects, cfg, world, scoring)
    if cfg.preview.every:
        trainer.hooks["previews"] = Previews(cfg, task, datasets["train"])
    if cfg.profile:
        trainer.hooks["profile"] = Profiler(cfg.profile)
    trainer.hooks |= _configured_hooks(cfg)
    if cfg.log.report:
        trainer.hooks["report"] = Report()
    trainer.hooks |= {"metrics": MetricsWriter(trainer.hooks), "progress": ProgressBar(cfg.task.type)}

    trainer.hooks |= {name: Hook.adapt(hook) for name, hook in trainer.hooks.items()}
    checkpoint = start if isinstance(start, Checkpoint) else None
    if checkpoint:
        trainer.restore(checkpoint)
        if trainer.step >= trainer.total_steps:
            require_same_finished_run(cfg, checkpoint, fingerprint(datasets["train"]))
            return trainer
        announce(cfg, checkpoint, fingerprint(datasets["train"]))
    world.gather(None)  # every rank has read the checkpoint, and none has failed
    if world.is_main:
        set_aside_later(Path(cfg.run_dir), checkpoint)
        write_config(cfg, Path(cfg.run_dir))
    log.info(
        "Training %s (%s parameters) to step %d, on %d x %s, with %d micro-batches per update",
        *(model_name, f"{sum(p.numel() for p in model.parameters):,}", trainer.total_steps),
        *(world.size, world.device.type, world.size * cfg.train.grad_accum),
    )
    return trainer


def _prepare_model(cfg: Config, model: nn.Module, start: Checkpoint | Mapping[str, Tensor] | None) -> Start:
    """Change the model as `lora` or `pretrain` ask, and return what is to be applied once it is sharded."""
    if cfg.lora:
        adapt(model, cfg, start)
        return Start()
    begun = run_strategy(cfg, model, has_weights=start is not None)
    if isinstance(start, Mapping):
        return begun._replace(weights=match_start(model, start, f"init_from: {cfg.init_from}"))
    return begun


def _configured_hooks(cfg: Config) -> dict[str, Any]:
    """Keyed by type, so that a hook finds its stored state again after others are added or removed."""
    seen: Counter[str] = Counter()
    hooks = {}
    for spec in cfg.hooks:
        seen[spec.type] += 1
        hooks[f"{spec.type} {seen[spec.type]}"] = build("hooks", spec)
    return hooks
