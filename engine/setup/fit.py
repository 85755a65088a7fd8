"""Fits an autoencoder that has no pretrained weights, through the same loop, once per run folder."""

import logging
from pathlib import Path

import torch
from safetensors.torch import save_file

from ...utils.config import Config
from ...utils.config.parse import read_yaml
from ...utils.config.specs import frozen_section
from ...utils.errors import UserError
from ...utils.files import replacing, sync
from ...utils.interfaces.data import Dataset, slot_buckets
from ...utils.seeding import derive_seed, seed_globally
from ..checkpoint.changes import breaks_resume, config_changes
from ..checkpoint.resume import find_checkpoint, settle_accumulation
from ..data.loader import MicroBatches
from ..data.order import SampleOrder, Slots
from ..data.rejects import Rejects
from ..distributed.world import World
from ..run_folder import CONFIG
from .assembly import assemble
from .encoders import for_saving
from .session import build_trainer

log = logging.getLogger(__name__)

CALIBRATION_BATCHES = 32


def fit_auto_encoder(
    cfg: Config, temporal_compression: int, dataset: Dataset, rejects: Rejects, world: World
) -> Path | None:
    """The file with the fitted weights, or None if a signal stopped the fit."""
    folder = Path(cfg.run_dir, "auto_encoder")
    fitted = folder / "weights.safetensors"
    if world.on_main(fitted.exists):
        stored = read_yaml(folder / CONFIG)
        if changes := encoder_changes(stored, cfg, "auto_encoder"):
            raise UserError(f"{folder} holds another autoencoder ({changes}). Choose another run_dir")
        log.info("Using the autoencoder that was fitted into %s", folder)
        for change in config_changes(
            {"auto_encoder": stored["auto_encoder"]}, {"auto_encoder": cfg.auto_encoder}
        ):
            if change.key.startswith("auto_encoder.fit_"):
                log.warning("%s has no effect: delete that folder to fit again", change)
        return fitted

    fit = _fit_config(cfg, folder, temporal_compression)
    checkpoint = find_checkpoint(fit, world)
    settle_accumulation(fit, checkpoint, world)
    cfg.train.grad_accum = fit.train.grad_accum  # a fit resumed on another world size sets the run's update
    parts = assemble(fit, world.device)
    world.on_main(lambda: folder.mkdir(exist_ok=True))
    trainer = build_trainer(fit, world, parts, {"train": dataset}, rejects, checkpoint)
    trainer.run()
    if trainer.stopping:
        return None

    def calibrate() -> None:
        source = MicroBatches(dataset, SampleOrder(dataset, Slots(fit.data), derive_seed(cfg.seed, "scale")))
        batches = [source[g].on(world.device) for g in range(CALIBRATION_BATCHES)]
        seed_globally(derive_seed(cfg.seed, "scale"), world.device)
        with torch.no_grad():
            parts.task.calibrate(batches)  # type: ignore[attr-defined]
        with replacing(fitted) as temporary:
            save_file(for_saving(parts.task.model.state_dict()), temporary)
            sync(temporary)

    world.on_main(calibrate)
    return fitted


def encoder_changes(stored: dict[str, object], cfg: Config, name: str) -> str:
    """The changes that make `cfg`'s encoder another one than that of a stored config."""
    key = name.partition(".")[0]
    old, new = (frozen_section(config, name) for config in (stored, cfg))
    changes = config_changes(*({key: spec if key == name else [spec]} for spec in (old, new)))
    return ", ".join(str(change) for change in changes if breaks_resume(change, cfg))


def _fit_config(cfg: Config, folder: Path, temporal_compression: int) -> Config:
    """The run's config, with the autoencoder as what is trained, on the shortest clips that show motion."""
    settings = cfg.auto_encoder
    slots = list(
        dict.fromkeys((min(b.frames, 1 + temporal_compression), b.fps) for b in slot_buckets(cfg.data))
    )
    data = {
        "frame_lens": [frames for frames, _ in slots],
        "sample_fps": [fps for _, fps in slots],
        "batch_sizes": {str(frames): max(1, settings.fit_batch_size // frames) for frames, _ in slots},
        "cache": False,
    }
    train = {"steps": settings.fit_steps, "epochs": None, "clip_norm": 1.0, "clip_value": None}
    train |= {"precision": "fp32", "activation_checkpointing": "none", "compile": False}
    return Config(
        cfg
        | dict.fromkeys(("model", "embedder", "diffusion", "pretrain", "init_from", "lora", "profile"))
        | {
            "run_dir": str(folder),
            "resume": "auto",
            "task": {"type": "auto_encoder", "kl_weight": settings.fit_kl_weight},
            "optimizer": {"type": "AdamW", "lr": settings.fit_lr, "betas": [0.9, 0.95], "lr_factors": {}},
            "schedule": {"type": "cosine", "warmup_steps": settings.fit_steps // 20},
            "hooks": [],
            "conditions": [],
            "data": cfg.data | data,
            "train": cfg.train | train,
            "parallel": cfg.parallel | {"strategy": "ddp"},
            "ema": {"decay": None},
            "checkpoint": cfg.checkpoint | {"keep": 2, "best": None},
            "eval": cfg.eval | {"every": 0, "metrics": []},
            "preview": cfg.preview | {"every": 0},
        }
    )
