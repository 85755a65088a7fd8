"""Previews with the EMA weights, drawn by all ranks and written by rank 0."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.files import write_text
from ...utils.interfaces.data import Bucket, Dataset
from ...utils.interfaces.training import Picture, Task, Training, Visual
from ...utils.media.write import write_image, write_video
from ...utils.pictures import captioned, contact_sheet
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import MicroBatches
from ..data.order import SampleOrder, Slots
from ..precision import autocast
from ..run_folder import CAPTIONS, preview_folder
from ..signals import stop_requested


class Previews:
    """Writes `samples/step_N/`: one file per picture, their captions, and `sheet.png` with all of them."""

    def __init__(self, cfg: Config, task: Task, dataset: Dataset) -> None:
        self._cfg = cfg
        longest = int(np.argmax(cfg.data.frame_lens))
        one_slot = {key: [cfg.data[key][longest]] for key in ("frame_lens", "sample_fps")}
        data = Config(cfg.data | one_slot | {"batch_sizes": dict.fromkeys(cfg.data.batch_sizes, 1)})
        self._examples = MicroBatches(
            dataset, SampleOrder(dataset, Slots(data), derive_seed(cfg.seed, "preview"))
        )
        offered = {"task": task, "prompts": cfg.preview.prompts, "examples": self._example, "seed": cfg.seed}
        self._visual: Visual = build("preview", cfg.preview, **offered)

    def _example(self, index: int) -> tuple[Any, Bucket]:
        """A batch of one training sample from the longest slot, the same at every preview."""
        micro = self._examples[index]
        return micro.batch, micro.bucket

    def after_step(self, training: Training) -> None:
        world = training.world
        # A stopping job may have only seconds left, and needs them for its checkpoint.
        if not (training.step == 1 or training.due(self._cfg.preview.every)) or any(
            world.gather(stop_requested())
        ):
            return
        mine = {}
        with training.inference_model() as model, autocast(self._cfg.train.precision, world.device):
            for index in range(world.rank, len(self._visual), world.size):
                seed_globally(derive_seed(self._cfg.seed, "preview", index), world.device)
                mine[index] = Picture(*self._visual.render(model, index))
        training.task.release()
        pictures = {index: picture for found in world.gather(mine) for index, picture in found.items()}
        if world.is_main and pictures:
            folder = preview_folder(training.run_dir, training.step)
            _write([pictures[index] for index in sorted(pictures)], folder)


def _write(pictures: list[Picture], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    captions = {}
    for index, (frames, fps, caption) in enumerate(pictures):
        path = folder / f"{index:04d}.{'png' if len(frames) == 1 else 'mp4'}"
        if len(frames) == 1:
            write_image(path, captioned(frames, caption)[0])
        else:
            write_video(path, captioned(frames, caption), fps)
        captions[path.name] = caption
    write_image(folder / "sheet.png", contact_sheet([(p.frames, p.caption) for p in pictures]))
    write_text(folder / CAPTIONS, json.dumps(captions, indent=1) + "\n")
