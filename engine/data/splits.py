"""Opens a run's data sets."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.errors import UserError
from ...utils.interfaces.data import Dataset
from ...utils.seeding import derive_seed, seed_globally
from ..distributed.world import World


@contextmanager
def open_splits(cfg: Config, world: World, *held_out: str) -> Iterator[dict[str, Dataset]]:
    """The "train" data set, and those of the `held_out` splits ("val", "test") that have rows."""
    seed_globally(derive_seed(cfg.seed, "dataset"))
    train = build("data.dataset", cfg.data.dataset, data=cfg.data, run_dir=Path(cfg.run_dir), world=world)
    datasets = {"train": train}
    try:
        if not isinstance(train, Sized):
            raise UserError(
                f"data.dataset: {cfg.data.dataset.type} needs __len__() and load(row, bucket, rng)"
            )
        if len(train) == 0:
            raise UserError(f"data.dataset: {cfg.data.dataset.type} has no rows")
        for split in held_out:
            if dataset := train.held_out(split):
                datasets[split] = Dataset.adapt(dataset)
        yield datasets
    finally:
        for dataset in datasets.values():
            dataset.close()


def fingerprint(dataset: Dataset) -> str:
    return str(dataset.fingerprint())
