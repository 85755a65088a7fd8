"""The adapters alone at every save, as files that outlive the checkpoints."""

import itertools
import logging
import shutil
from pathlib import Path

from ...utils.errors import RunError
from ...utils.files import no_space_cause, replacing, sync
from ...utils.interfaces.training import Hook, Training
from ..adapters.writing import write_named

log = logging.getLogger(__name__)

FOLDER = "adapters"


class AdapterSnapshots(Hook):
    """Writes `adapters/step_N/`, whole or not at all. It precedes its checkpoint, so a kill loses none."""

    def before_train(self, training: Training) -> None:
        if training.cfg.conditions:
            log.warning("The adapter snapshots hold the conditions' encoders, which only init_from can use")
        training.world.on_main(lambda: _tidy(training.run_dir / FOLDER, training.step))

    def before_save(self, training: Training) -> None:
        trained, step, run_dir = training.trained_weights(), training.step, training.run_dir

        def write() -> None:
            final = run_dir / FOLDER / f"step_{step:08d}"
            try:
                with replacing(final) as folder:
                    folder.mkdir(parents=True)
                    stem = f"{run_dir.resolve().name.lstrip('.')}_{step:08d}"
                    write_named(folder, stem, training.task.model, trained, training.cfg, step)
                    for path in (*folder.iterdir(), folder):
                        sync(path)
                sync(final.parent)
            except OSError as error:
                if (cause := no_space_cause(error)) is None:
                    raise
                raise RunError(f"cannot write {final}: {cause}. Free some space and run again") from error

        training.world.on_main(write)


def _tidy(folder: Path, step: int) -> None:
    """Remove what a kill left unfinished, and rename the snapshots of steps that are trained again."""
    for unfinished in folder.glob(".*.step_*"):
        shutil.rmtree(unfinished)
    for path in sorted(folder.glob("step_*")):
        if (number := path.name.removeprefix("step_")).isdecimal() and int(number) > step:
            names = (path.with_name(f"set_aside_{n}_{path.name}") for n in itertools.count(1))
            log.warning("%s is kept as %s", path, path.rename(next(n for n in names if not n.exists())).name)
