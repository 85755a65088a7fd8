"""Weights & Biases, as an optional logger."""

import uuid
from collections.abc import Mapping
from typing import Any, Literal

from ...utils.config.merge import plain
from ...utils.errors import UserError
from ...utils.interfaces.training import Hook, Training
from ...utils.registry import HOOK
from ..run_folder import preview_folder, read_previews, settings_of


@HOOK.register_class("wandb")
class WeightsAndBiases(Hook):
    """Logs the config, each line of the metrics, and the previews. A resumed run continues the same one.

    Args:
        project, entity, name, tags: as `wandb.init` takes them. The default name is the run folder's.
        mode: `offline` keeps all in `run_dir/wandb`, for `wandb sync`. Unset, `WANDB_MODE` decides.
    """

    requires = ("wandb",)

    def __init__(
        self,
        project: str = "cineloom",
        entity: str | None = None,
        name: str | None = None,
        tags: tuple[str, ...] = (),
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self._options: dict[str, Any] = {"project": project, "entity": entity, "tags": tags, "mode": mode}
        self._name = name
        self._id = uuid.uuid4().hex[:12]
        self._folder: str | None = None  # of the run that has this id
        self._run: Any = None
        self._ended_well = False

    def before_train(self, training: Training) -> None:
        import wandb

        if not training.world.is_main or training.step >= training.total_steps:
            return
        folder, mirror = str(training.run_dir), training.cfg.checkpoint.mirror
        if self._folder not in (None, folder, mirror):  # a branch from another run's checkpoint
            self._id = uuid.uuid4().hex[:12]
        self._folder = mirror or folder
        try:
            self._run = wandb.init(
                id=self._id,
                resume="allow",
                name=self._name or training.run_dir.name,
                dir=str(training.run_dir),
                config=settings_of(plain(training.cfg)),
                settings=wandb.Settings(console="off", quiet=True),
                **self._options,
            )
        except wandb.errors.Error as error:
            raise UserError(
                f"hooks: wandb cannot start ({error}). Log in, or set its mode to offline"
            ) from error
        # Its own step may never go back, and a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def after_step(self, training: Training) -> None:
        if self._run is None or not (
            previews := read_previews(preview_folder(training.run_dir, training.step))
        ):
            return
        import wandb

        media = {
            f"preview/{path.stem}": wandb.Image(str(path), caption=caption)
            if path.suffix == ".png"
            else wandb.Video(str(path), caption=caption, format="mp4")
            for path, caption in previews
        }
        self._run.log({"step": training.step} | media)

    def after_log(self, training: Training, values: Mapping[str, float]) -> None:
        self._run.log({"step": training.step, **values})

    def after_train(self, training: Training) -> None:
        self._ended_well = True

    def close(self) -> None:
        if self._run is not None:
            self._run.finish(exit_code=0 if self._ended_well else 1)

    def state_dict(self) -> dict[str, str | None]:
        return {"id": self._id, "folder": self._folder}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id, self._folder = state["id"], state["folder"]
