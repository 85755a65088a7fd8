import re

import pytest

from cineloom.tools.cli import main
from cineloom.utils.config.merge import RECIPES

#: The least and the most parameters of each recipe, in millions.
SIZES = {
    "caption": (0.1, 2),
    "caption_blip": (220, 250),
    "caption_git": (170, 180),
    "caption_prefix": (15, 17),
    "caption_prefix_small": (3, 4),
    "caption_vit_gpt2": (150, 155),
    "char_lm": (14, 15),
    "char_lm_small": (1, 2),
    "compose": (0.6, 1.5),
    "inflection": (0.4, 0.5),
    "inflection_base": (7.3, 7.5),
    "t2i": (800, 900),
    "t2i_small": (0.1, 5),
    "t2v": (0.6, 0.7),
    "t2v_1.4b": (1411.23386, 1411.23386),
    "t2v_64": (1, 1.5),
    "t2v_base": (140, 160),
    "t2v_dit_1b": (900, 1100),
    "t2v_flow": (0.6, 0.7),
    "t2v_modelscope": (1411.23386, 1411.23386),
    "t2v_unet": (1, 5),
    "wan_14b_lora": (14_300, 14_400),
    "wan_lora": (1, 1500),
}
NEED_A_MODEL = {"finetune", "distill", "preference"}


@pytest.mark.parametrize("recipe", sorted({path.stem for path in RECIPES.glob("*.yaml")} - NEED_A_MODEL))
def test_every_recipe_passes_a_dry_run_without_a_connection(recipe, capsys, monkeypatch):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("a dry run went online"))
    # For a card without a limit: a plan for a machine that is too small takes long to give up.
    assert main(["train", "--cfg", recipe, "--dry-run", "device=cuda"]) == 0
    plan = capsys.readouterr().out
    least, most = SIZES[recipe]
    assert least <= int(re.search(r"^parameters: (\d+)$", plan, re.M)[1]) / 1e6 <= most
    assert "without activations" not in plan or "type: diffusion" not in plan
