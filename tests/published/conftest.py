import pytest
from support import captioners, pretrained


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Small published models, and pictures to train them on. Tests must not change them."""
    folder = tmp_path_factory.mktemp("models")
    pretrained.write_stable_diffusion(folder / "sd")
    captioners.write_vit(folder / "vit")
    captioners.write_gpt2(folder / "gpt2")
    captioners.write_pictures(folder / "pictures", per_colour=1)
    return folder


@pytest.fixture(scope="session")
def brief(models):
    """Overrides for a run that takes a moment."""
    data = {"path": models / "pictures", "resolution": [16, 16], "batch_sizes": 1, "num_workers": 0}
    return {
        "data": data | {"val_fraction": 0},
        "device": "cpu",
        "train": {"grad_accum": 1, "activation_checkpointing": "none"},
        "optimizer.lr": 1e-2,
        "schedule": {"type": "constant", "warmup_steps": 0},
        "log.report": False,
        "eval.every": 0,
        "preview.every": 0,
        "checkpoint.best": None,
    }
