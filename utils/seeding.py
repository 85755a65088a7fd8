"""Seeds that follow from the run's seed and a purpose, so that no draw depends on an earlier one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | float | str) -> int:
    """A 63-bit seed that depends on `parts` alone, on any machine and library version."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_globally(seed: int, device: torch.device | None = None) -> None:
    """Seed Python's, NumPy's and torch's global generators, with that of `device`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    # torch.manual_seed also visits every absent accelerator, which shows at small step times.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Put the global CPU generators back afterwards, for code that runs inside a user's program."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
