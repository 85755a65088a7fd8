import numpy as np
import pytest
from PIL import Image
from support import pretrained


@pytest.fixture(scope="session")
def stable_diffusion(tmp_path_factory):
    """Tests must not change it."""
    return pretrained.write_stable_diffusion(tmp_path_factory.mktemp("stable_diffusion"))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Six images of several shapes. All but `green_field` have a caption file."""
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number, name in enumerate(["a", "b", "c", "d", "e", "green_field"]):
        Image.fromarray(rng.integers(0, 256, (20, 16 + 3 * number, 3), np.uint8)).save(folder / f"{name}.png")
        if len(name) == 1:
            (folder / f"{name}.txt").write_text(f"picture {name}")
    return folder
