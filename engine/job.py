"""The kinds of job: training, and filling the cache ahead of it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..utils.config import Config
from ..utils.config.specs import build
from ..utils.errors import RunError, UserError
from ..utils.interfaces.base import implements
from ..utils.interfaces.data import Dataset
from ..utils.logs import file_logging
from ..utils.registry import ENGINE
from ..utils.weights import diffusers_files, first_few, match_start, read_state
from .checkpoint.changes import shared_argument_changes
from .checkpoint.locate import open_stored
from .checkpoint.resume import find_checkpoint, keep_batch_sizes, settle_accumulation
from .checkpoint.stored import Checkpoint, Stored, frozen_file
from .data.caching import fill_cache, open_cache, settle_cache, through_cache
from .data.loader import require_fillable
from .data.order import SampleOrder, Slots
from .data.rejects import Rejects
from .data.splits import open_splits
from .distributed.parallel import shard_count
from .distributed.world import World
from .evaluation.scoring import build_metrics
from .run_folder import lock_run
from .setup.assembly import Parts, assemble, rehearse
from .setup.fit import encoder_changes, fit_auto_encoder
from .setup.preflight import (
    check_best,
    check_compiler,
    check_hooks,
    check_task,
    check_validation,
    unreadable_rows,
)
from .setup.session import build_trainer
from .signals import stop_requested

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    parts: Parts
    datasets: Mapping[str, Dataset]
    rejects: Rejects
    start: Checkpoint | Mapping[str, Tensor] | None
    metrics: Mapping[str, Any]


def run_engine(cfg: Config, world: World) -> None:
    """The job that `engine` selects."""
    build("engine", cfg.engine, cfg=cfg, world=world)


@ENGINE.register_function()
def train(cfg: Config, world: World) -> None:
    """Train `task`, or continue to."""
    with _prepare(cfg, world) as prepared:
        if prepared is None:
            log.info("Stopped while fitting the autoencoder. The same command continues")
            return
        trainer = build_trainer(cfg, world, *prepared)
        if isinstance(prepared.start, dict):
            prepared.start.clear()  # or each rank would keep init_from's whole weights to the end
        first_step = trainer.step
        trainer.run()
        if trainer.step == first_step >= trainer.total_steps:
            log.info("Nothing to train: %s is finished, at step %d", cfg.run_dir, trainer.step)
        elif trainer.step < trainer.total_steps:
            log.info("Stopped and saved at step %d. The same command continues", trainer.step)
        else:
            log.info("Finished at step %d. The run is in %s", trainer.step, cfg.run_dir)


@ENGINE.register_function()
def cache(cfg: Config, world: World) -> None:
    """Fill `data.cache` with the training and validation rows."""
    if not cfg.data.cache:
        raise UserError("data.cache: is off; set it to auto or to a folder")
    with _prepare(cfg, world) as prepared:
        if not cfg.data.cache:
            raise UserError("data.cache: this task and data set have nothing to cache")
        if prepared is not None:
            store = open_cache(cfg, prepared.parts, world)
            datasets = through_cache(prepared.parts.task, prepared.datasets, store, cfg, world)
            encoded, reused = fill_cache(prepared.parts.task, datasets, store, cfg, world)
        if prepared is None or any(world.gather(stop_requested())):
            raise RunError("stopped before the cache was full. The same command continues")
        if any(world.gather(store.is_full)):
            log.warning("Filling stopped at data.cache_limit_gb; the last samples encoded may not be kept")
        if world.is_main:
            print(f"encoded {encoded}, reused {reused}", flush=True)


@contextmanager
def _prepare(cfg: Config, world: World) -> Iterator[Prepared | None]:
    """Claim the run folder and ready the data and the encoders, the cheap checks first."""
    run_dir = Path(cfg.run_dir)
    shard_count(cfg.parallel, world.size, world.local_size)
    with ExitStack() as stack:
        world.on_main(lambda: bool(stack.enter_context(lock_run(run_dir))))
        checkpoint = find_checkpoint(cfg, world)
        source = _initial_weights(cfg) if checkpoint is None else None
        datasets = stack.enter_context(open_splits(cfg, world, "val"))
        order = SampleOrder(datasets["train"], Slots(cfg.data), cfg.seed)
        world.on_main(lambda: require_fillable(datasets["train"], order))
        check_validation(cfg, datasets)
        check_hooks(cfg)
        check_compiler(cfg, world.device)
        rehearse(cfg, checkpoint)
        parts = assemble(cfg, world.device, checkpoint, _vocabulary(checkpoint or source, datasets["train"]))
        check_task(cfg, parts.task)
        metrics = build_metrics(cfg, parts.task) if cfg.eval.every else {}
        check_best(cfg, parts.task, metrics)
        settle_cache(cfg, parts.task, datasets["train"])
        start = checkpoint or (source.weights() if isinstance(source, Stored) else source)
        if isinstance(start, Mapping) and not cfg.lora and cfg.pretrain is None:  # those change the model
            match_start(parts.task.model, start, f"init_from: {cfg.init_from}")
        if world.is_main:
            stack.enter_context(file_logging(run_dir / "log.txt"))
        if description := datasets["train"].describe():
            log.info("%s", description)
        if isinstance(source, Stored) and (changes := shared_argument_changes(source.config, cfg)):
            log.warning("init_from was trained with other settings (%s)", ", ".join(map(str, changes)))

        rejects = Rejects(run_dir, cfg.data.max_failure_rate, world)
        if checkpoint is None and "val" in datasets and not (cfg.eval.every or cfg.data.val_path):
            rejects.note(world.on_main(lambda: unreadable_rows(cfg, datasets["val"])))
        if checkpoint is not None:
            parts.frozen.restore(checkpoint)
        elif not _start_encoders(cfg, parts, source, datasets["train"], rejects, world):
            yield None
            return
        settle_accumulation(cfg, checkpoint, world)
        keep_batch_sizes(cfg, checkpoint)
        yield Prepared(parts, datasets, rejects, start, metrics)


def _initial_weights(cfg: Config) -> Stored | Mapping[str, Tensor] | None:
    if cfg.init_from is None:
        return None
    path = Path(cfg.init_from)
    if not path.exists():
        raise UserError(f"init_from: no such file or folder: {path}")
    return read_state(path) if path.is_file() or diffusers_files(path) else open_stored(path)


def _vocabulary(start: object, dataset: Dataset) -> Any:
    """Stored weights have their meaning only with their own vocabulary. New ones take the training data's."""
    own = dataset.vocabulary() if hasattr(dataset, "vocabulary") else None
    if not (isinstance(start, Stored) and (stored := start.info.get("vocabulary"))):
        return own
    if lacking := sorted(map(repr, set(tree_leaves(own or ())) - set(tree_leaves(stored)))):
        log.warning(
            "The model keeps the vocabulary of %s, and so cannot learn %d entries of the training data: %s",
            *(start.folder, len(lacking), first_few(lacking)),
        )
    return stored


def _start_encoders(
    cfg: Config, parts: Parts, source: object, dataset: Dataset, rejects: Rejects, world: World
) -> bool:
    """Give a new run's encoders their weights. False if a signal stopped the autoencoder's fit."""
    inherited = set()
    for name in parts.frozen.modules.keys() - parts.frozen.pretrained.keys():
        # Weights that were trained on one autoencoder's latents mean nothing with a newly fitted one.
        if isinstance(source, Stored) and (path := frozen_file(source.folder, name)).is_file():
            if changes := encoder_changes(source.config, cfg, name):
                log.warning("init_from was trained with another %s (%s)", name, changes)
            else:
                parts.frozen.load(name, path)
                inherited.add(name)

    auto_encoder = parts.frozen.modules.get("auto_encoder")
    if auto_encoder is None or "auto_encoder" in (*inherited, *parts.frozen.pretrained):
        return True
    if not cfg.auto_encoder.fit_steps:
        if implements(auto_encoder.calibrate):
            log.warning("The autoencoder keeps random weights: it has no 'pretrained' and no 'fit_steps'")
        return True
    fitted = fit_auto_encoder(cfg, getattr(auto_encoder, "temporal_compression", 1), dataset, rejects, world)
    if fitted is not None:
        parts.frozen.load("auto_encoder", fitted)
    return fitted is not None
