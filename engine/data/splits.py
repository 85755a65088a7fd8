"""Opens a run's data sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.errors import UserError
from ...utils.interfaces.data import Bucket, Dataset
from ...utils.seeding import derive_seed, seed_globally
from ..distributed.world import World


@dataclass
class _Indexed:
    """A plain torch data set. Its random draws repeat, since the loader seeds the global generators."""

    items: Any

    def __len__(self) -> int:
        return len(self.items)

    def load(self, row: int, bucket: Bucket, rng: object) -> Any:
        return self.items[row]


@contextmanager
def open_splits(cfg: Config, world: World, *held_out: str) -> Iterator[dict[str, Dataset]]:
    """The "train" data set, and those of the `held_out` splits ("val", "test") that have rows."""
    seed_globally(derive_seed(cfg.seed, "dataset"))
    train = build("data.dataset", cfg.data.dataset, data=cfg.data, run_dir=Path(cfg.run_dir), world=world)
    if hasattr(train, "__getitem__") and hasattr(train, "__len__") and not hasattr(train, "load"):
        train = _Indexed(train)
    datasets = {"train": train}
    try:
        if not (hasattr(train, "load") and hasattr(train, "__len__")):
            raise UserError(
                f"data.dataset: {cfg.data.dataset.type} needs __len__() and load(row, bucket, rng)"
            )
        if len(train) == 0:
            raise UserError(f"data.dataset: {cfg.data.dataset.type} has no rows")
        for split in held_out if hasattr(train, "held_out") else ():
            if dataset := train.held_out(split):
                datasets[split] = dataset
        yield datasets
    finally:
        for dataset in datasets.values():
            if hasattr(dataset, "close"):
                dataset.close()


def fingerprint(dataset: Dataset) -> str:
    return str(dataset.fingerprint()) if hasattr(dataset, "fingerprint") else f"{len(dataset)} rows"
