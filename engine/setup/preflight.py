"""Mistakes that would otherwise show only after an autoencoder's fit, or hours into the run."""

import itertools
import logging
import os
import shutil
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from torch.nn.parameter import is_lazy

from ...utils.caption_window import overlong_captions
from ...utils.config import Config
from ...utils.config.specs import is_built_in
from ...utils.errors import UserError, suggest
from ...utils.interfaces.base import declared, implements
from ...utils.interfaces.data import Dataset
from ...utils.interfaces.metrics import Metric
from ...utils.interfaces.training import Hook, Task
from ...utils.registry import DATASETS, HOOK
from ..checkpoint.stored import MODEL
from ..data.loader import Rejection, usable_samples
from ..data.order import SampleOrder, by_length, shuffled_rows
from ..distributed.sequence.degrees import require_degree
from ..distributed.sequence.splitter import split_of
from ..evaluation.held_out import bucket_names
from ..evaluation.scoring import measures_training_captions
from .assembly import Parts
from .plan import Stage

log = logging.getLogger(__name__)

HOOK_EVENTS = ("before_train", "after_step", "after_log", "before_save", "after_train", "close")
LOOP_METRICS = ("val_loss", "loss", "grad_norm")
PROBED_VALIDATION_ROWS = 32
MEASURED_CAPTION_ROWS = 10_000


def check_validation(stage: Stage, datasets: Mapping[str, Dataset]) -> None:
    if stage.eval.metrics and not stage.eval.every:
        log.warning("eval.every is 0, so only `cineloom evaluate` measures eval.metrics")
    if stage.eval.every and "val" not in datasets:
        advice = "there are no validation rows; give data.val_path or data.val_fraction"
        if stage.checkpoint.best:
            raise UserError(f"checkpoint.best: {advice}")
        if measures_training_captions(stage):
            log.info("No held-out loss is measured, since %s", advice)
        else:
            log.warning("Nothing is evaluated, since %s", advice)


def unreadable_rows(stage: Stage, dataset: Dataset) -> list[Rejection]:
    """The bad files among the first few rows. In a small set, one that is held out would never be met."""
    rejected: list[Rejection] = []
    for slot, pools in SampleOrder(dataset, stage.slots, stage.seed).pools.items():
        for frames, own in by_length(pools).items():
            rows = itertools.islice(shuffled_rows(own, stage.seed), PROBED_VALIDATION_ROWS)
            bucket = slot._replace(frames=frames)
            deque(usable_samples(dataset, rows, bucket, lambda row: stage.seed, rejected), maxlen=0)
    return rejected


def check_captions(parts: Parts, dataset: Dataset) -> None:
    """Count the captions that the embedder cuts off: of a large set, those of evenly spread rows."""
    embedder = parts.embedder
    if embedder is None or not (implements(embedder.exceeds_window) and implements(dataset.captions_of)):
        return
    rows = range(0, len(dataset), -(-len(dataset) // MEASURED_CAPTION_ROWS))
    if found := overlong_captions(embedder, dataset, rows):
        sample = f" (of one row in {rows.step:,}; `cineloom check` counts all)" * (rows.step > 1)
        log.warning("%s%s", found, sample)


def check_task(stage: Stage, parts: Parts) -> None:
    task, dataset = parts.task, stage.recipe.data.dataset
    if task.dataset_type not in (None, dataset.type) and is_built_in(DATASETS.target(dataset)):
        raise UserError(f"data.dataset.type: the task '{stage.recipe.task.type}' needs {task.dataset_type}")
    for name, network in parts.networks.items():
        if lazy := [key for key, parameter in network.module.named_parameters() if is_lazy(parameter)]:
            where = f"{name}: {type(network.module).__name__}.{lazy[0]}"
            raise UserError(f"{where} is lazy. Take in_dim or context_dim as an argument instead")
    has_blocks = any(network.module.repeated_blocks() for network in parts.networks.values())
    for key in () if has_blocks else ("activation_checkpointing", "compile"):
        if stage.recipe.train[key] not in ("auto", "none", False):
            raise UserError(f"train.{key}: {type(task.model).__name__} needs a repeated_blocks() method")
    if stage.recipe.lora and not parts.networks[MODEL].is_trained:
        raise UserError("lora: the task keeps its model frozen, so there is nothing to adapt")
    check_split(stage, parts)


def check_split(stage: Stage, parts: Parts, may_be_assumed: bool = False) -> None:
    """With `may_be_assumed`, the heads of a model from the hub are not held against the degree."""
    degree, source = stage.recipe.parallel.sequence, (stage.recipe.model or {}).get("pretrained")
    is_assumed = may_be_assumed and source and not Path(source).exists()
    if degree != "auto" and not (is_assumed and split_of(parts.networks[MODEL].module)):
        require_degree(degree, parts.networks, stage.mesh.size)


def check_gradient_hooks(stage: Stage, parts: Parts) -> None:
    strategy = stage.recipe.parallel.strategy
    for name, network in parts.networks.items() if strategy != "ddp" else ():
        if network.is_trained and any(p._backward_hooks for p in network.module.parameters()):
            raise UserError(
                f"parallel.strategy: sharding would lose the gradient hooks on the weights of the {name}. "
                "Return Start(gradient_factors=...) from a pretrain function instead, or use ddp"
            )


def check_best(stage: Stage, task: Task, metrics: Mapping[str, Metric]) -> None:
    if not (best := stage.checkpoint.best):
        return
    parts = [*task.loss_part_names, *bucket_names(stage.data).values()]
    known = [*LOOP_METRICS, *(f"val_{name}" for name in metrics), *(f"val_loss_{part}" for part in parts)]
    known += [f"val_{name}" for name in task.loss_term_names]
    may_give_more = stage.recipe.hooks or implements(task.evaluate) or not is_built_in(task.loss)
    if best not in known and not may_give_more:
        raise UserError(f"checkpoint.best: the evaluation gives no '{best}'. {suggest(best, known)}")
    mode = metrics.get(best.removeprefix("val_"), Metric).best_mode
    if mode not in (None, stage.checkpoint.best_mode):
        raise UserError(f"checkpoint.best: this would keep the worst {best}; set checkpoint.best_mode={mode}")


def check_commits(of_ranks: Sequence[Mapping[str, str]]) -> None:
    """A branch may move while the ranks start, and machines without a network have their own caches."""
    for name, commit in of_ranks[0].items():
        if others := {found.get(name, commit) for found in of_ranks} - {commit}:
            raise UserError(
                f"{name}: the ranks found different commits of it, {commit} and {min(others)}. "
                f"Choose one, as in {name.partition('@')[0]}@{commit}"
            )


def check_compiler(stage: Stage, device: torch.device) -> None:
    """torch compiles C++ for the CPU. For CUDA it uses Triton, which builds its launchers from C."""
    if not stage.train.compile or device.type not in ("cpu", "cuda"):
        return
    if device.type == "cpu":
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    else:
        language, variable, usual = "C", "CC", ["gcc", "clang"]
        if not find_spec("triton"):
            raise UserError("train.compile: on CUDA it needs a package. Run: pip install triton")
    compilers = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, compilers)):
        raise UserError(
            f"train.compile: needs the {language} compiler {' or '.join(compilers)}. "
            f"Install it, or name one in {variable}"
        )


def check_hooks(specs: Sequence[Config]) -> None:
    for index, spec in enumerate(specs):
        target = HOOK.target(spec)
        if lacking := [package for package in declared(target, Hook, "requires") if not find_spec(package)]:
            raise UserError(f"hooks[{index}]: {spec.type} needs a package. Run: pip install {lacking[0]}")
        if isinstance(target, type) and not any(implements(declared(target, Hook, e)) for e in HOOK_EVENTS):
            raise UserError(f"hooks[{index}]: {spec.type} has none of the methods {', '.join(HOOK_EVENTS)}")
