"""What each condition computes, from clips and from users' files."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import pretrained

from cineloom import CONDITION, UserError
from cineloom.modules.filters import optical_flow
from cineloom.modules.tasks.diffusion.conditioning import Conditioning
from cineloom.utils.interfaces.conditions import Chosen
from cineloom.utils.interfaces.data import Bucket
from cineloom.utils.media.write import write_video

BUCKET = Bucket(6, 8.0, 16, 16)


def conditioning(*names, p_drop=0.5):
    chosen = {name: Chosen(CONDITION.build({"type": name}), p_drop) for name in names}
    return Conditioning(chosen, encode=None, device=torch.device("cpu"))


def panning(dx, dy, side):
    torch.manual_seed(0)
    layers = (F.interpolate(torch.randn(1, 3, n, n), 2 * side, mode="bicubic") for n in (8, 24))
    picture = 0.3 * sum(layers)
    return torch.stack(
        [picture.roll((dy * k, dx * k), (2, 3))[..., 20:, 20:][..., :side, :side] for k in range(3)], 2
    )


@pytest.mark.parametrize(("dx", "dy", "side"), [(0, 0, 32), (2, 0, 32), (-1, 2, 32), (7, -5, 128)])
def test_the_flow_of_a_pan_is_its_speed(dx, dy, side):
    inner = optical_flow(panning(dx, dy, side))[0, :, :, side // 4 : -side // 4, side // 4 : -side // 4]
    assert (inner - torch.tensor([dx, dy]).view(2, 1, 1, 1)).abs().mean() < 0.15


def test_edges_outline_a_shape_whatever_its_colour():
    clips = torch.full((2, 3, 1, 16, 16), -0.8)
    clips[0, 0, :, 4:12, 4:12] = clips[1, 2, :, 4:12, 4:12] = 0.8
    red, blue = CONDITION.build({"type": "edges"})(clips)[:, 0, 0]
    assert torch.equal(red, blue)
    assert red[8].tolist() == [0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0]


def test_the_first_frame_tells_nothing_of_later_ones():
    condition, latents = (
        CONDITION.build({"type": "first_frame"}, latent_channels=2),
        torch.randn(1, 2, 3, 4, 4),
    )
    other = torch.cat([latents[:, :, :1], torch.randn(1, 2, 2, 4, 4)], dim=2)
    assert torch.equal(condition(latents), condition(other))


def test_a_masked_video_hides_its_pixels_in_space_or_in_time():
    random.seed(0)
    values = CONDITION.build({"type": "masked_video"})(torch.ones(60, 3, 6, 16, 16))
    visible = values[:, 3]
    assert torch.equal(values[:, :3], visible[:, None].expand(-1, 3, -1, -1, -1))
    assert all(0 < mask.mean() < 1 for mask in visible)
    assert any(mask[0].all() and not mask[-1].any() for mask in visible)
    assert any(mask[-1].any() and torch.equal(mask[0], mask[-1]) for mask in visible)


def numbered(frames):
    return np.arange(20, 20 * frames + 1, 20, np.uint8)[:, None, None, None] + np.zeros((16, 16, 3), np.uint8)


@pytest.mark.parametrize(("frames", "shown"), [(10, [160, 180, 200]), (2, [20, 40]), (1, [20])])
def test_without_a_mask_a_video_is_continued_from_its_end(frames, shown, tmp_path):
    write_video(tmp_path / "clip.mp4", numbered(frames), 8)
    value = conditioning("masked_video").of_files({"masked_video": tmp_path / "clip.mp4"}, BUCKET)[
        "masked_video"
    ]
    assert value[0, 3, :, 0, 0].tolist() == [1] * len(shown) + [0] * (6 - len(shown))
    assert ((value[0, 0, : len(shown), 0, 0] + 1) * 127.5).tolist() == pytest.approx(shown, abs=2)


def test_with_a_mask_what_is_white_is_repainted(tmp_path):
    mask = np.zeros((64, 64), bool)
    mask[:, 32:] = True
    Image.fromarray(mask).save(tmp_path / "mask.png")
    named = {"masked_video": numbered(6), "masked_video.mask": tmp_path / "mask.png"}
    value = conditioning("masked_video").of_files(named, BUCKET)["masked_video"]
    assert value[0, 3, :, :, :8].all()
    assert not value[..., 8:].any()


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"edge": numbered(6)}, "no such condition. Did you mean 'edges'"),
        ({"masked_video.mask": numbered(1)}, "needs masked_video beside it"),
        ({"masked_video": numbered(6), "masked_video.mask": numbered(1) // 20}, "marks nothing"),
        ({"masked_video": numbered(6), "masked_video.mask": numbered(1) * 12}, "marks everything"),
        ({"motion": numbered(1)}, "condition motion: the array is one picture"),
        ({"edges": numbered(3)}, "has 3 frames at 8 fps, and the clip to sample has 6"),
        ({"edges": numbered(6) / 255}, "should be uint8"),
        ({"edges": "absent.mp4"}, "condition edges: absent.mp4: missing"),
        ({"edges": 3}, "should be a path or a NumPy array"),
    ],
)
def test_a_file_that_cannot_serve_is_refused_by_name(named, message):
    with pytest.raises(UserError, match=message):
        conditioning("edges", "motion", "masked_video").of_files(named, BUCKET)


def test_conditions_drop_independently_or_all_together():
    random.seed(0)
    kept = conditioning("edges", "motion", p_drop=0.75).draw(20000, 8, p_drop_all=0.2, p_keep_all=0.1)
    edges, motion = set(kept["edges"]), set(kept["motion"])
    shares = [len(rows) / 20000 for rows in (edges & motion, edges - motion, motion - edges)]
    assert shares == pytest.approx([0.1 + 0.7 / 16, 0.7 * 3 / 16, 0.7 * 3 / 16], abs=0.01)
    assert conditioning("edges", "motion", p_drop=0).draw(2, 1, 0, 0) == {"edges": [0, 1]}


def test_style_is_clips_own_embedding_of_the_middle_frame(tmp_path):
    from transformers import CLIPImageProcessor, CLIPModel

    folder = pretrained.write_clip(tmp_path)
    frames = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
    pixels = CLIPImageProcessor.from_pretrained(folder)(Image.fromarray(frames[1]), return_tensors="pt")
    expected = CLIPModel.from_pretrained(folder).get_image_features(**pixels).pooler_output
    style = CONDITION.build({"type": "style", "pretrained": str(folder)})
    found = style(torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1)
    torch.testing.assert_close(F.normalize(found), F.normalize(expected), atol=1e-4, rtol=0)


def test_depth_is_the_named_models_scaled_over_the_clip(tmp_path):
    from transformers import AutoImageProcessor, AutoModelForDepthEstimation

    folder = pretrained.write_depth_model(tmp_path / "depth")
    frames = np.random.default_rng(0).integers(0, 256, (2, 28, 28, 3), np.uint8)
    inputs = AutoImageProcessor.from_pretrained(folder)(list(frames), return_tensors="pt")
    depth = AutoModelForDepthEstimation.from_pretrained(folder)(**inputs).predicted_depth
    condition = CONDITION.build({"type": "depth", "pretrained": str(folder)})
    found = condition(torch.from_numpy(frames).permute(3, 0, 1, 2)[None] / 127.5 - 1)[0, 0]
    torch.testing.assert_close(
        found, 2 * (depth - depth.min()) / (depth.max() - depth.min()) - 1, atol=5e-3, rtol=0
    )
    with pytest.raises(UserError, match="should be a depth estimation model, and is dinov2"):
        CONDITION.build({"type": "depth", "pretrained": str(pretrained.write_dino(tmp_path / "dino"))})
