"""Sampling and exports, against diffusers' own pipelines."""

import numpy as np
import pytest
from support import jobs
from support.families import EITHER, SIDE, VARIANTS, call_stock, open_stock

import cineloom

PROMPT = 'a red  sign "cat"'
PICTURE = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)


@pytest.mark.parametrize("variant", VARIANTS)
def test_samples_equal_those_of_the_stock_pipeline(variant, adapted, published, tmp_path):
    jobs.run("export", adapted(variant), "--format", "diffusers", "--out", tmp_path)
    ours = cineloom.load(adapted(variant))
    noise = ours.starting_noise(1, seed=3)
    for picture in [None] * ("picture" not in variant) + [PICTURE] * (
        "picture" in variant or variant in EITHER
    ):
        expected = ours.generate(PROMPT, seed=3, as_float=True, first_frame=picture)
        exported, base = (open_stock(variant, f, picture is not None) for f in (tmp_path, published(variant)))
        assert exported.scheduler.__class__ is base.scheduler.__class__
        np.testing.assert_allclose(call_stock(exported, PROMPT, noise, picture), expected, atol=1e-4, rtol=0)

        assert np.abs(call_stock(base, PROMPT, noise, picture) - expected).max() > 2e-3
        for name in ("transformer", "transformer_2")[
            : 1 + ("transformer_2" in base.config and bool(base.config.boundary_ratio))
        ]:
            setattr(base, name, getattr(exported, name))
        np.testing.assert_allclose(call_stock(base, PROMPT, noise, picture), expected, atol=1e-4, rtol=0)
