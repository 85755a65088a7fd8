"""Opens a run's data sets."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ...utils.caption_prefix import with_caption_prefix
from ...utils.config import Config
from ...utils.config.specs import build
from ...utils.errors import UserError
from ...utils.interfaces.data import Dataset
from ...utils.seeding import derive_seed, seed_globally
from ..distributed.world import World


@contextmanager
def open_splits(
    data: Config, run_dir: Path, seed: int, world: World, *held_out: Literal["val", "test"]
) -> Iterator[dict[str, Dataset]]:
    """The "train" data set, and those of the `held_out` splits ("val", "test") that have rows."""
    seed_globally(derive_seed(seed, "dataset"))
    train = build("data.dataset", data.dataset, data=data, run_dir=run_dir, world=world)
    datasets = {"train": train}
    try:
        if not issubclass(type(train), Sized):
            raise UserError(f"data.dataset: {data.dataset.type} needs __len__() and load(row, bucket, rng)")
        if len(train) == 0:
            raise UserError(f"data.dataset: {data.dataset.type} has no rows")
        if data.shorter_frame_lens and "shorter_frame_lens" not in train.applied_keys:
            raise UserError(
                f"data.shorter_frame_lens: {data.dataset.type} cannot sort its rows by length. Set it to []"
            )
        datasets["train"] = train = with_caption_prefix(train, data.caption_prefix)
        for split in held_out:
            if dataset := train.held_out(split):
                datasets[split] = Dataset.adapt(dataset)
        yield datasets
    finally:
        for dataset in datasets.values():
            dataset.close()
