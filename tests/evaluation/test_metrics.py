"""Each metric's value, on inputs whose answer is known."""

import numpy as np
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from PIL import Image
from support import pretrained

import cineloom
from cineloom import METRIC, UserError
from cineloom.modules.metrics.frechet import frechet_distance
from cineloom.modules.metrics.i3d import I3dNetwork
from cineloom.modules.pixels import to_pixels


def with_scipy(a, b):
    cov_a, cov_b = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    root = scipy.linalg.sqrtm(cov_a @ cov_b).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b - 2 * root)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(("counts", "dim", "tolerance"), [((200, 150), 16, 1e-10), ((12, 9), 40, 1e-5)])
def test_the_frechet_formula_agrees_with_scipy(counts, dim, tolerance):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=(n, dim)) @ rng.normal(size=(dim, dim)) + rng.normal(size=dim) for n in counts)
    assert frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(
        with_scipy(a, b), rel=tolerance
    )
    assert frechet_distance(torch.tensor(a), torch.tensor(a)) == pytest.approx(0, abs=1e-8)


def blurred(clips, factor):
    small = F.avg_pool3d(clips, (1, factor, factor))
    return F.interpolate(small, clips.shape[2:], mode="trilinear")


def test_blurring_real_clips_makes_the_distance_worse(outside_data):
    try:
        metric = METRIC.build({"type": "frechet"})
    except UserError as error:
        pytest.skip(str(error))
    files = sorted((outside_data / "video/actions").rglob("*.mp4"))[::6]
    clips = to_pixels(torch.stack([torch.from_numpy(cineloom.read_clip(file, 2, 8)) for file in files]))
    real, others = metric.features(clips[::2]), clips[1::2]
    distances = [frechet_distance(real, metric.features(blurred(others, factor))) for factor in (1, 2, 8)]
    assert distances == sorted(distances)
    assert metric.extractor == "facebook/dinov2-small"
    assert "224x224" in metric.preprocessing
    assert metric.label is None


def test_only_the_i3d_weights_make_it_fvd(tmp_path):
    state = {name: t for name, t in I3dNetwork().state_dict().items() if "num_batches" not in name}
    assert state["Mixed_4f.b2b.conv3d.weight"].shape == (128, 32, 3, 3, 3)
    assert state["logits.conv3d.weight"].shape == (400, 1024, 1, 1, 1)
    torch.save(state, tmp_path / "i3d.pt")
    metric = METRIC.build({"type": "frechet", "i3d": str(tmp_path / "i3d.pt")})
    with torch.no_grad():
        assert metric.features(torch.zeros(1, 3, metric.min_frames, 16, 24)).shape == (1, 400)
    assert (metric.label, metric.extractor[:11]) == ("fvd", "I3D, i3d.pt")

    torch.save({"other": torch.ones(1)}, tmp_path / "other.pt")
    with pytest.raises(UserError, match="do not fit I3dNetwork"):
        METRIC.build({"type": "frechet", "i3d": str(tmp_path / "other.pt")})


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_unread(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(tmp_path / "i3d_torchscript.pt")
    with pytest.raises(UserError, match="is TorchScript, which runs code"):
        METRIC.build({"type": "frechet", "i3d": str(tmp_path / "i3d_torchscript.pt")})


def test_clip_similarity_is_the_models_own_cosine(tmp_path):
    from transformers import CLIPModel, CLIPProcessor

    folder, captions = pretrained.write_clip(tmp_path), ["a dog", "two cats on a mat " * 20]
    frames = np.random.default_rng(0).integers(0, 256, (2, 1, 16, 16, 3), np.uint8)
    pictures = [Image.fromarray(clip[0]) for clip in frames]
    options = {"padding": True, "truncation": True, "return_tensors": "pt"}
    out = CLIPModel.from_pretrained(folder)(
        **CLIPProcessor.from_pretrained(folder)(pictures, captions, **options)
    )
    metric = METRIC.build({"type": "clip_similarity", "pretrained": str(folder)})
    found = metric.measure(to_pixels(torch.from_numpy(frames)), captions)
    torch.testing.assert_close(found, (out.image_embeds * out.text_embeds).sum(-1), atol=1e-4, rtol=0)


def test_a_still_clip_is_consistent_and_has_no_motion(tmp_path):
    torch.manual_seed(0)
    picture = 0.4 * F.interpolate(torch.randn(1, 3, 12, 12), 64, mode="bicubic")
    still, moving = (
        torch.stack([picture.roll(speed * k, 3)[..., 16:48, 16:48] for k in range(4)], 2) for speed in (0, 1)
    )
    clips = torch.cat([still, moving])
    consistency = METRIC.build(
        {"type": "temporal_consistency", "pretrained": str(pretrained.write_dino(tmp_path))}
    )
    found = consistency.measure(clips)
    assert found[1] < found[0] == pytest.approx(1)
    assert METRIC.build({"type": "motion"}).measure(clips).tolist() == pytest.approx([0, 1], abs=0.1)


def test_a_network_without_a_class_token_gives_its_mean_and_one_for_videos_is_refused(tmp_path):
    from transformers import SiglipVisionConfig, SiglipVisionModel, VideoMAEConfig, VideoMAEModel

    network = SiglipVisionModel(SiglipVisionConfig(**pretrained.VISION, image_size=32)).eval()
    network.save_pretrained(tmp_path / "pictures")
    clip = torch.rand(1, 3, 1, 32, 32)
    found = METRIC.build({"type": "frechet", "pretrained": str(tmp_path / "pictures")}).features(clip)
    torch.testing.assert_close(found, network(clip[:, :, 0]).last_hidden_state.mean(dim=1), atol=1e-4, rtol=0)
    VideoMAEModel(VideoMAEConfig(**pretrained.VISION, image_size=32)).save_pretrained(tmp_path / "videos")
    with pytest.raises(UserError, match="does not describe single pictures"):
        METRIC.build({"type": "frechet", "pretrained": str(tmp_path / "videos")})


def test_psnr_is_in_decibels_of_the_full_range():
    real = torch.zeros(2, 3, 2, 4, 4)
    off = torch.tensor([0.2, 0.0]).view(2, 1, 1, 1, 1)
    assert METRIC.build({"type": "psnr"}).measure(real, real + off).tolist() == pytest.approx([20, 100])
