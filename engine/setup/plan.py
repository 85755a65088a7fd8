"""The plan: all that is decided about a job before anything is built. Making it writes nothing."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from ...utils.config import Config, schema
from ...utils.config.earlier import FIT_FOLDER, earlier_config
from ...utils.config.parse import read_yaml
from ...utils.errors import UserError, first_sentence
from ...utils.interfaces.data import slot_buckets
from ...utils.weights import diffusers_files, read_state
from ..adapters.files import adapter_files
from ..adapters.matching import Continued
from ..checkpoint.changes import config_changes, encoder_changes, process_changes, shared_argument_changes
from ..checkpoint.locate import local_path, open_stored, read_weights
from ..checkpoint.resume import find_checkpoint
from ..checkpoint.stored import MANIFEST, Checkpoint, Stored, frozen_file
from ..data.order import Slots
from ..distributed.mesh import Mesh
from ..distributed.world import World
from ..mirror.mirror import Mirror
from ..mirror.records import FITTED
from ..run_folder import CONFIG
from .encoders import encoder_specs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """One run of the loop, in a folder of its own."""

    folder: Path
    seed: int
    mesh: Mesh
    data: schema.Data
    train: schema.Train
    checkpoint: schema.Checkpoint
    log: schema.Log
    eval: schema.Eval
    recipe: Config  # what is trained, and by which optimizer
    resumed: Checkpoint | None = None
    mirror: Mirror | None = None

    @classmethod
    def of(cls, cfg: Config, mesh: Mesh, mirror: Mirror | None = None) -> Self:
        """As the config has it, from step 0."""
        kinds = {key: schema.Recipe.model_fields[key].annotation for key in _SECTIONS}
        sections = {key: kind.model_construct(**cfg[key]) for key, kind in kinds.items()}  # type: ignore[union-attr]
        return cls(Path(cfg.run_dir), cfg.seed, mesh, recipe=cfg, mirror=mirror, **sections)

    @cached_property
    def record(self) -> Config:
        """What its `config.yaml` says."""
        sections = {key: dict(vars(self)[key]) for key in _SECTIONS}
        sections["parallel"] = self.recipe.parallel | {"sequence": self.mesh.sequence}
        return Config(self.recipe | sections, run_dir=str(self.folder))

    @property
    def slots(self) -> Slots:
        return Slots(self.data)

    @property
    def accumulation(self) -> int:
        return self.train.grad_accum or 1

    @property
    def per_update(self) -> int:
        """Micro-batches, over all ranks."""
        return self.mesh.data_size * self.accumulation

    def split(self, degree: int) -> Self:
        """The same updates at this multiple of its `parallel.sequence`, and so with more accumulation."""
        mesh = self.mesh.split(degree)
        accumulation = self.train.grad_accum and self.per_update // mesh.data_size
        return replace(self, mesh=mesh).changed(train={"grad_accum": accumulation})

    def changed(self, **sections: Mapping[str, Any]) -> Self:
        """Another stage, with these values in the sections that are named."""
        return replace(self, **{key: vars(self)[key].model_copy(update=new) for key, new in sections.items()})


_SECTIONS = ("data", "train", "checkpoint", "log", "eval")


class Origin(NamedTuple):
    """Where a new model's weights come from. Each source overrides those before it."""

    seed: int
    pretrained: str | None
    pretrain: Config | None
    init_from: str | None
    stored: Stored | None = None  # `init_from`, if it has been opened as a run or an export
    files: Mapping[str, str] = {}  # `model.file` and its like, which replace the pretrained weights
    adapter: str | None = None  # the file or folder whose adapters a new run continues
    continued: Continued | None = None  # those, once there is a model to match them with

    @property
    def adapted(self) -> Stored | None:
        """`stored`, if it is a LoRA run. It is then `adapter`, and the other sources are its base's."""
        return self.stored if self.stored and self.adapter and self.stored.info.get("lora_base") else None

    @classmethod
    def of(cls, cfg: Config) -> Self:
        model = cfg.model or {}
        files = {f"model.{key}": model[key] for key in ("file", "file_high", "file_low") if model.get(key)}
        return cls(cfg.seed, model.get("pretrained"), cfg.pretrain, cfg.init_from, files=files)

    def last_word(self) -> tuple[str, object]:
        """The config key of the last source, and its value."""
        sources = {
            "init_from": self.init_from,
            "pretrain": self.pretrain and self.pretrain.get("resume_checkpoint", self.pretrain.type),
            " and ".join(self.files): " and ".join(map(str, self.files.values())),
            "model.pretrained": self.pretrained,
            "seed": f"seed {self.seed}",
        }
        return next((key, source) for key, source in sources.items() if source)

    def initial_weights(self) -> dict[str, Tensor]:
        """Those of `init_from`."""
        return (
            self.stored.weights() if self.stored and not self.adapted else read_weights(str(self.init_from))
        )


@dataclass(frozen=True)
class Plan:
    """What needs built parts waits for them: `auto` batch sizes and savings, and whether a task can cache."""

    training: Stage
    origin: Origin
    fit: Stage | None = None  # of the autoencoder, before the training
    encoder_files: Mapping[str, Path] = field(default_factory=dict)  # from `init_from`, or a finished fit

    @property
    def cache(self) -> Path | None:
        setting = self.training.data.cache
        return self.training.folder / "cache" if setting == "auto" else Path(setting) if setting else None


def make_plan(cfg: Config, mesh: Mesh, world: World, mirror: Mirror | None = None) -> Plan:
    """A collective, whose ranks share the checking of a checkpoint. They need not be those of `mesh`."""
    checkpoint = find_checkpoint(cfg, world, mirror)
    before = (
        checkpoint.config if checkpoint else world.on_main(lambda: earlier_config(cfg, with_mirror=False))
    )
    cfg = _as_begun(cfg, before)
    if checkpoint:
        if cfg.lora:  # it builds its base again. A resume need not repeat these, and later checkpoints do
            cfg = Config(cfg, **{k: cfg[k] or checkpoint.config.get(k) for k in ("init_from", "pretrain")})
        return Plan(_continuing(Stage.of(cfg, mesh, mirror), checkpoint), Origin.of(cfg))

    training, origin = (
        _continuing(Stage.of(cfg, mesh, mirror), None),
        _opened(_with_adapter(Origin.of(cfg), cfg), cfg),
    )
    files = _inherited_encoders(origin.stored, cfg) if origin.stored else {}
    settings, fitted = cfg.auto_encoder, training.folder / FIT_FOLDER / FITTED
    needs_fit = settings and settings.fit_steps and not settings.get("pretrained")
    if not needs_fit or "auto_encoder" in files or cfg.task.type == "auto_encoder":
        return Plan(training, origin, None, files)
    if world.on_main(lambda: _is_sound(fitted)):
        return Plan(training, origin, None, files | {"auto_encoder": _fitted(fitted, cfg)})
    fit = _fit_stage(Stage.of(cfg, mesh, mirror), settings)
    fit = _continuing(fit, find_checkpoint(fit.record, world, fit.mirror))
    # A fit that is resumed on another number of ranks sets the run's update.
    accumulation = max(1, fit.per_update // mesh.data_size)
    return Plan(training.changed(train={"grad_accum": accumulation}), origin, fit, files)


def _as_begun(cfg: Config, before: Mapping[str, Any]) -> Config:
    """What `cfg` leaves open is as it was at the run's last start, which may have left no checkpoint."""
    warmup = cfg.ema.warmup if cfg.ema.warmup != "auto" else not before or before["ema"]["warmup"]
    return Config(cfg, ema=cfg.ema | {"warmup": warmup}, recipes=cfg.recipes or before.get("recipes"))


def _continuing(stage: Stage, checkpoint: Checkpoint | None) -> Stage:
    """With an unset `train.grad_accum` and `auto` settings as they keep a resumed run the same."""
    if checkpoint and stage.recipe.parallel.sequence == "auto":
        stage = stage.split(math.gcd(checkpoint.config["parallel"]["sequence"], stage.mesh.size))
    ranks = stage.mesh.data_size
    before = checkpoint.info["micro_batches_per_update"] if checkpoint else ranks
    accumulation = stage.train.grad_accum or max(1, round(before / ranks))
    stage = replace(stage, resumed=checkpoint).changed(train={"grad_accum": accumulation})
    if checkpoint and stage.per_update != before:
        log.warning(
            "An update had %d micro-batches and now has %d (%d ranks x train.grad_accum %d), "
            "so this run will differ from an unbroken one",
            *(before, stage.per_update, ranks, accumulation),
        )
    if checkpoint and (dataset := stage.recipe.data.dataset).get("window_stride") == "auto":
        stride = checkpoint.config["data"]["dataset"].get("window_stride", 1)  # the first release had none
        stage = stage.changed(data={"dataset": dataset | {"window_stride": stride}})
    if not checkpoint or stage.data.batch_sizes != "auto":
        return stage
    sizes = checkpoint.info["batch_sizes"]  # measured again, they would change the order of the samples
    if new := [frames for frames in stage.data.frame_lens if str(frames) not in sizes]:
        raise UserError(
            f"data.batch_sizes: a resume does not measure again, and the run has no size for {new[0]} "
            f"frames. Give the whole table; so far it is {sizes}"
        )
    return stage.changed(data={"batch_sizes": sizes})


def _with_adapter(origin: Origin, cfg: Config) -> Origin:
    """`init_from` may name adapters. A diffusers export has weights beside them, and means those."""
    given, path = cfg.lora and cfg.lora.init_from, origin.init_from and local_path(origin.init_from)
    if path and not diffusers_files(path) and adapter_files(path):
        if given and given != origin.init_from:
            raise UserError("init_from and lora.init_from both name adapters. Set one of them to null")
        return origin._replace(init_from=None, adapter=origin.init_from)
    if given and not adapter_files(local_path(given)):
        problem = (
            "is no adapter file, nor a folder of them" if local_path(given).exists() else "does not exist"
        )
        raise UserError(f"lora.init_from: {given} {problem}")
    return origin._replace(adapter=given)


def _opened(origin: Origin, cfg: Config) -> Origin:
    if origin.init_from is None:
        return origin
    if not (path := local_path(origin.init_from)).exists():
        raise UserError(f"init_from: no such file or folder: {path}")
    stored = None if path.is_file() or diffusers_files(path) else open_stored(path)
    before = stored.config if stored else _known_settings(path, cfg)
    if changes := shared_argument_changes(before, cfg) + process_changes(before, cfg):
        log.warning("init_from was trained with other settings (%s)", ", ".join(map(str, changes)))
    if stored and stored.info.get("lora_base") and (cfg.lora or cfg.inherited) and not origin.adapter:
        pretrain = before["pretrain"] and Config(before["pretrain"])
        base = {"init_from": before["init_from"], "pretrain": pretrain}
        origin = origin._replace(adapter=origin.init_from, **base)
    return origin._replace(stored=stored)


def _known_settings(path: Path, cfg: Config) -> dict[str, Any]:
    """What lies beside bare weights: an export's config, or a pipeline's scheduler, for its process."""
    if path.is_file() and all(path.with_name(name).is_file() for name in (MANIFEST, CONFIG)):
        return read_yaml(path.with_name(CONFIG))
    folder = (path.parent if path.is_file() else path).absolute()
    files = (pipeline / "scheduler" / "scheduler_config.json" for pipeline in (folder, folder.parent))
    if (file := next(filter(Path.is_file, files), None)) is None:
        return {}
    try:
        scheduler = dict(json.loads(file.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"init_from: cannot read {file} ({first_sentence(error)})") from error
    is_flow = "flow" in f"{scheduler.get('_class_name')} {scheduler.get('prediction_type')}".lower()
    kind, other = ("FlowMatching", "GaussianDiffusion") if is_flow else ("GaussianDiffusion", "FlowMatching")
    return {"diffusion": {"type": kind}} if cfg.diffusion and cfg.diffusion.type == other else {}


def _inherited_encoders(stored: Stored, cfg: Config) -> dict[str, Path]:
    """Weights that were trained on one autoencoder's latents mean nothing with a newly fitted one."""
    files = {}
    for name, spec in encoder_specs(cfg).items():
        if not spec.get("pretrained") and (path := frozen_file(stored.folder, name)).is_file():
            if changes := encoder_changes(stored.config, cfg, name):
                log.warning("init_from was trained with another %s (%s)", name, changes)
            else:
                files[name] = path
    return files


def _is_sound(fitted: Path) -> bool:
    if not fitted.exists():
        return False
    try:
        read_state(fitted)
    except UserError as fault:
        log.warning("%s. It is made again, from the fit's last checkpoint if there is one", fault)
        return False
    return True


def _fitted(file: Path, cfg: Config) -> Path:
    """`file`, if the finished fit that wrote it was of this autoencoder."""
    stored = read_yaml(file.with_name(CONFIG))
    if changes := encoder_changes(stored, cfg, "auto_encoder"):
        raise UserError(f"{file.parent} holds another autoencoder ({changes}). Choose another run_dir")
    log.info("Using the autoencoder that was fitted into %s", file.parent)
    for change in config_changes(stored, cfg):
        if change.key.startswith("auto_encoder.fit_"):
            log.warning("%s has no effect: delete that folder to fit again", change)
    return file


def _fit_stage(training: Stage, settings: Config) -> Stage:
    """It reads the training's data and seed, and takes all else from the `fit_` keys."""
    absent = dict.fromkeys(("model", "embedder", "diffusion", "pretrain", "init_from", "lora", "profile"))
    adamw = {"type": "AdamW", "betas": [0.9, 0.95], "lr_factors": {}}
    recipe = Config(
        training.recipe | absent,
        task={
            "type": "auto_encoder",
            "kl_weight": settings.fit_kl_weight,
            "edge_weight": settings.fit_edge_weight,
        },
        optimizer={**(settings.fit_optimizer or adamw), "lr": settings.fit_lr},
        schedule={"type": "cosine", "warmup_steps": settings.fit_steps // 20},
        ema=training.recipe.ema | {"decay": None},
        parallel=training.recipe.parallel | {"strategy": "ddp"},
        preview=training.recipe.preview | {"every": 0},
        resume="auto",
        hooks=[],
        conditions=[],
    )
    mesh = Mesh(training.mesh.data_size, 1, training.mesh.sequence)
    folder, mirror = training.folder / FIT_FOLDER, training.mirror and training.mirror / FIT_FOLDER
    fit = replace(training, folder=folder, mirror=mirror, mesh=mesh, recipe=recipe, eval=schema.Eval())
    plain = schema.NO_SAVINGS | {"precision": "fp32", "memory_gb": None, "compile": False, "clip_value": None}
    return fit.changed(
        train=plain | {"steps": settings.fit_steps, "epochs": None, "clip_norm": 1.0},
        checkpoint={"keep": 2, "best": None},
        data={"cache": False, "batch_sizes": {}, "slot_repeats": {}},
    )


def on_shortest_clips(fit: Stage, temporal_compression: int) -> Stage:
    """The fit's slots: the shortest clips that show motion to its autoencoder."""
    slots = dict.fromkeys((min(b.frames, 1 + temporal_compression), b.fps) for b in slot_buckets(fit.data))
    lengths, rates = map(list, zip(*slots, strict=True))
    sizes = {str(frames): max(1, fit.recipe.auto_encoder.fit_batch_size // frames) for frames in lengths}
    return fit.changed(data={"frame_lens": lengths, "sample_fps": rates, "batch_sizes": sizes})
