from functools import cache

import pytest
from support import families, pretrained, runs

import cineloom


@pytest.fixture(scope="session")
def source_run(tmp_path_factory, clips):
    """A finished run of the tiny recipe, in which no gate is zero. Tests must not change it."""
    settings = {"run_dir": tmp_path_factory.mktemp("sources") / "source", "data.path": clips}
    settings |= {"diffusion.eta": 1, "diffusion.sample_steps": 3, "task.negative_prompt": "dull"}
    settings |= {"optimizer.lr": 0.03, "train.steps": 4, "ema.decay": 0, "log.report": False}
    return cineloom.train(runs.TINY, settings | {"task.guidance_rescale": 0.5})


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    """That of `stable_diffusion`, `modelscope` or one of the families' variants."""
    writers = {
        "stable_diffusion": pretrained.write_stable_diffusion,
        "modelscope": pretrained.write_modelscope,
    }

    @cache
    def folder(name):
        place = tmp_path_factory.mktemp("pipelines") / name
        writers[name](place) if name in writers else families.write(name, place)
        return place

    return folder
