"""Mistakes that would otherwise show only after an autoencoder's fit, or hours into the run."""

import itertools
import logging
import os
import shutil
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from ...utils.config import Config
from ...utils.config.specs import is_built_in
from ...utils.errors import Unfit, Unreadable, UserError, suggest
from ...utils.interfaces.base import implements
from ...utils.interfaces.data import Dataset, row_name
from ...utils.interfaces.training import Task
from ...utils.registry import DATASETS, HOOK
from ..data.loader import Rejection
from ..data.order import SampleOrder, Slots, shuffled_rows
from ..distributed.blocks import repeated_blocks
from ..evaluation.held_out import bucket_names
from ..optim.param_groups import rate_groups
from .lora import target_layers

log = logging.getLogger(__name__)

HOOK_EVENTS = ("before_train", "after_step", "after_log", "after_train", "close")
LOOP_METRICS = ("val_loss", "loss", "grad_norm")
PROBED_VALIDATION_ROWS = 32


def check_validation(cfg: Config, datasets: Mapping[str, Dataset]) -> None:
    if cfg.eval.metrics and not cfg.eval.every:
        log.warning("eval.every is 0, so only `cineloom evaluate` measures eval.metrics")
    if cfg.eval.every and "val" not in datasets:
        advice = "there are no validation rows; give data.val_path or data.val_fraction"
        if cfg.checkpoint.best:
            raise UserError(f"checkpoint.best: {advice}")
        log.warning("Nothing is evaluated, since %s", advice)


def unreadable_rows(cfg: Config, dataset: Dataset) -> list[Rejection]:
    """The bad files among the first few rows. In a small set, one that is held out would never be met."""
    rejections = []
    for bucket, pools in SampleOrder(dataset, Slots(cfg.data), cfg.seed).pools.items():
        for row in itertools.islice(shuffled_rows(pools, cfg.seed), PROBED_VALIDATION_ROWS):
            try:
                dataset.load(row, bucket, np.random.default_rng(cfg.seed))
            except Unreadable as error:
                rejections.append(Rejection(row_name(dataset, row), str(error)))
            except Unfit:
                continue  # it is sound, and belongs to other buckets
    return rejections


def check_task(cfg: Config, task: Task) -> None:
    kind, wanted = type(task.model).__name__, task.dataset_type or cfg.data.dataset.type
    if cfg.data.dataset.type != wanted and is_built_in(DATASETS.target(cfg.data.dataset)):
        raise UserError(f"data.dataset.type: the task '{cfg.task.type}' needs {wanted}")
    if lazy := [name for name, parameter in task.model.named_parameters() if is_lazy(parameter)]:
        raise UserError(f"model: {kind}.{lazy[0]} is lazy. Take in_dim or context_dim as an argument instead")
    for key in ("activation_checkpointing", "compile"):
        if cfg.train[key] not in ("none", False) and not repeated_blocks(task.model):
            raise UserError(f"train.{key}: {kind} needs a repeated_blocks() method for this")
    if cfg.lora and cfg.pretrain is None:  # a strategy may add layers
        target_layers(task.model, cfg.lora.targets)
    if not cfg.lora and cfg.pretrain is None:
        rate_groups(task.model, cfg.optimizer.lr_factors)


def check_best(cfg: Config, task: Task, metrics: Mapping[str, Any]) -> None:
    if not (best := cfg.checkpoint.best):
        return
    parts = [*getattr(task, "loss_part_names", ()), *bucket_names(cfg).values()]
    known = [*LOOP_METRICS, *(f"val_{name}" for name in metrics), *(f"val_loss_{part}" for part in parts)]
    if best not in known and not (cfg.hooks or implements(task.evaluate)):
        raise UserError(f"checkpoint.best: the evaluation gives no '{best}'. {suggest(best, known)}")
    mode = getattr(metrics.get(best.removeprefix("val_")), "best_mode", None) or cfg.checkpoint.best_mode
    if mode != cfg.checkpoint.best_mode:
        raise UserError(f"checkpoint.best: this would keep the worst {best}; set checkpoint.best_mode={mode}")


def check_compiler(cfg: Config, device: torch.device) -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if cfg.train.compile and device.type == "cpu" and not shutil.which(compiler):
        raise UserError(f"train.compile: needs the C++ compiler {compiler}. Install it, or name one in CXX")


def check_hooks(cfg: Config) -> None:
    for index, spec in enumerate(cfg.hooks):
        target = HOOK.target(spec)
        if lacking := [package for package in getattr(target, "requires", ()) if not find_spec(package)]:
            raise UserError(f"hooks[{index}]: {spec.type} needs a package. Run: pip install {lacking[0]}")
        if isinstance(target, type) and not any(hasattr(target, event) for event in HOOK_EVENTS):
            raise UserError(f"hooks[{index}]: {spec.type} has none of the methods {', '.join(HOOK_EVENTS)}")
