import pytest
import torch

from cineloom.modules.models.dit.video_dit import VideoDiT, from_patches, to_patches
from cineloom.modules.models.layers.positions import rotary_table, rotate


@pytest.mark.parametrize("head_dim", [6, 32])
def test_rotary_scores_depend_on_the_offset_along_each_axis_alone(head_dim):
    torch.manual_seed(0)
    table = rotary_table((3, 3, 3), head_dim, 100.0, torch.device("cpu"))
    q, k = (rotate(torch.randn(head_dim).expand(1, 27, 1, -1), table).view(27, -1) for _ in range(2))
    scores = (q @ k.T).view(3, 3, 3, 3, 3, 3)
    torch.testing.assert_close(scores[:2, :2, :2, :2, :2, :2], scores[1:, 1:, 1:, 1:, 1:, 1:])
    neighbours = scores[1, 1, 1].flatten()[[4, 22, 10, 16, 12, 14]]
    assert torch.pdist(neighbours[:, None]).min() > 1e-3


@pytest.mark.parametrize("frames", [1, 3, 4])
def test_patches_fold_back_into_the_clip_with_its_last_frame_repeated(frames):
    x = torch.randn(2, 3, frames, 4, 6)
    folded = from_patches(to_patches(x, (3, 2, 3)), (3, 2, 3))
    assert torch.equal(folded, x[:, :, torch.arange(folded.shape[2]).clamp(max=frames - 1)])


def test_unequal_patch_sides_need_a_common_multiple():
    assert VideoDiT(dim=12, depth=1, num_heads=1, patch_size=(1, 4, 6)).spatial_multiple == 12


@pytest.mark.parametrize("absolute", [True, False])
def test_only_absolute_positions_tell_equal_patches_apart(absolute):
    model = VideoDiT(dim=12, depth=1, num_heads=1, patch_size=(1, 1, 1), absolute_positions=absolute)
    torch.nn.init.normal_(model.out.weight)
    out = model(torch.ones(1, 4, 2, 2, 2), torch.zeros(1)).flatten(2)
    assert (out.std(dim=2).max() > 1e-3) == absolute


def test_from_pure_noise_it_learns_the_motion_that_the_text_names():
    torch.manual_seed(0)
    model = VideoDiT(in_dim=1, context_dim=4, dim=24, depth=1, num_heads=1, patch_size=(1, 1, 1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    rightwards = torch.eye(3).view(1, 1, 3, 1, 3)  # a dot that crosses three pixels in three frames
    clips = torch.cat([rightwards, rightwards.flip(-1)]).repeat(4, 1, 1, 1, 1)
    text, t = torch.randn(2, 1, 4).repeat(4, 1, 1), torch.full((8,), 999)
    for _ in range(150):
        optimizer.zero_grad()
        (model(torch.randn_like(clips), t, text) - clips).square().mean().backward()
        optimizer.step()
    assert torch.equal(model(torch.randn_like(clips), t, text).argmax(dim=-1), clips.argmax(dim=-1))


def test_with_pad_any_size_gives_what_its_repeated_edges_give():
    model = VideoDiT(dim=12, depth=1, num_heads=1, patch_size=(1, 2, 4), pad=True)
    torch.nn.init.normal_(model.out.weight)
    x, t = torch.randn(1, 4, 2, 3, 5), torch.zeros(1)
    padded = torch.nn.functional.pad(x, (0, 3, 0, 1, 0, 0), mode="replicate")
    assert model.spatial_multiple == 1
    torch.testing.assert_close(model(x, t), model(padded, t)[..., :3, :5])
