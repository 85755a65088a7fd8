"""The first release's recipes and seed give its losses."""

import shutil

import pytest
import torch
from support import jobs
from support.first_release import RECORDED, assert_same_curves


def train_and_compare(work, name):
    jobs.run("train", "--cfg", f"{name}.yaml", cwd=work)
    assert_same_curves(work / "runs" / name, RECORDED["repeated"][name]["curves"])


def test_t2v_and_compose_give_the_releases_losses(work):
    train_and_compare(work, "t2v_curve")
    for same in ("sample_data", "auto_encoder"):  # making them is most of the time
        shutil.copytree(work / "runs/t2v_curve" / same, work / "runs/compose_curve" / same)
    train_and_compare(work, "compose_curve")


def test_caption_gives_the_releases_losses(work):
    train_and_compare(work, "caption_curve")


@pytest.mark.skipif(
    not torch.backends.mkl.is_available(), reason="without MKL, torch draws other dropout masks"
)
@pytest.mark.parametrize("name", ["inflection_curve", "unet", "dropout"])
def test_a_recipe_with_dropout_gives_the_releases_losses(work, name):
    train_and_compare(work, name)
