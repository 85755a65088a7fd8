"""Previews with the EMA weights, drawn by all ranks and written by rank 0."""

import json
from pathlib import Path
from typing import Any

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.files import write_text
from ...utils.interfaces.data import Bucket, Dataset
from ...utils.interfaces.training import Hook, LabelledPicture, Picture, Task, Training, Visual
from ...utils.media.write import write_image, write_video
from ...utils.pictures import captioned, contact_sheet, labelled
from ...utils.seeding import derive_seed, seed_globally
from ..data.loader import MicroBatches
from ..data.order import SampleOrder
from ..precision import autocast, reporting_overflow
from ..run_folder import CAPTIONS, preview_folder
from ..setup.plan import Stage
from ..signals import stop_requested


class Previews(Hook):
    """Writes `samples/step_N/`: one file per picture, their captions, and `sheet.png` with all of them."""

    def __init__(self, settings: Config, task: Task, dataset: Dataset, stage: Stage) -> None:
        self._every, self._seed, self._precision = settings.every, stage.seed, stage.train.precision
        longest = max(stage.slots.buckets, key=lambda bucket: bucket.frames)
        slot = {"frame_lens": [longest.frames], "sample_fps": [longest.fps], "batch_sizes": 1}
        order = SampleOrder(dataset, stage.changed(data=slot).slots, derive_seed(stage.seed, "preview"))
        self._examples = MicroBatches(dataset, order)
        offered = {"task": task, "prompts": settings.prompts, "examples": self._example, "seed": stage.seed}
        self._visual: Visual = build("preview", settings, **offered)

    def _example(self, index: int) -> tuple[Any, Bucket]:
        """A batch of one training sample from the longest slot, the same at every preview."""
        micro = self._examples[index]
        return micro.batch, micro.bucket

    def after_step(self, training: Training) -> None:
        world = training.world
        # A stopping job may have only seconds left, and needs them for its checkpoint.
        if not (training.step == 1 or training.due(self._every)) or any(world.gather(stop_requested())):
            return
        mine = {}
        watching = reporting_overflow(f"The previews of step {training.step}", self._precision, world)
        with watching, training.inference_task() as model, autocast(self._precision, world.device):
            for index in range(world.rank, len(self._visual), world.size):
                seed_globally(derive_seed(self._seed, "preview", index), world.device)
                mine[index] = _with_labels(self._visual.render(model, index))
        training.task.release()
        pictures = {index: picture for found in world.gather(mine) for index, picture in found.items()}
        if world.is_main and pictures:
            folder = preview_folder(training.run_dir, training.step)
            _write([pictures[index] for index in sorted(pictures)], folder)


def _with_labels(picture: Picture) -> Picture:
    frames, fps, caption = picture
    columns = picture.columns if isinstance(picture, LabelledPicture) else ()
    return Picture(labelled(frames, columns) if columns else frames, fps, caption)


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
