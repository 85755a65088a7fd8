from functools import cache

import pytest
from support import families

import cineloom


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A variant's folder."""
    return cache(lambda variant: families.write(variant, tmp_path_factory.mktemp(variant)))


@pytest.fixture(scope="session")
def adapted(tmp_path_factory, published, clips):
    """A variant's LoRA run, whose alpha is not its rank."""

    @cache
    def run(variant):
        folder = tmp_path_factory.mktemp(f"{variant}_run")
        settings = families.scaled_down(folder, clips, published(variant))
        cineloom.train("finetune", settings | {"lora": {"rank": 2, "alpha": 6}})
        return folder

    return run
