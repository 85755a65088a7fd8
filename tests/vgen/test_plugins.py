"""Plugins as VGen's users write them, reference frames, and previews."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import jobs, runs, vgen

import cineloom
from cineloom import DATASETS, VISUAL
from cineloom.engine.distributed.world import World
from cineloom.utils.config import load_config
from cineloom.utils.errors import Unfit, Unreadable, UserError
from cineloom.utils.interfaces.data import Bucket

PLUGINS = Path(__file__).parents[1] / "support/vgen_plugins.py"
RECIPE = {
    "TASK_TYPE": "train_t2v_entrance",
    "imports": [str(PLUGINS)],
    "frame_lens": [1, 2, 4],
    "sample_fps": [8],
    "batch_sizes": {"1": 2, "2": 2, "4": 1},
    "resolution": [16, 8],
    "vit_resolution": [6, 6],
    "vid_dataset": {"type": "GreyClips", "count": 5},
    "embedder": {"type": "HashEmbedder", "dim": 16},
    "auto_encoder": None,
    "UNet": {"type": "VGenStyleNet", "in_dim": 3, "gain": 2},
    "num_steps": 3,
    "num_workers": 0,
    "viz_interval": 0,
    "use_fp16": False,
}
CLIP, FRAME = Bucket(4, 8.0, 16, 8), Bucket(1, 8.0, 16, 8)


def dataset_of(recipe, **overrides):
    cfg = load_config(recipe, overrides)
    world = World(torch.device("cpu"), 0, 1, 1)
    return DATASETS.build_offering(cfg.data.dataset, data=cfg.data, run_dir=Path(cfg.run_dir), world=world)


def sample(dataset, bucket, position=0):
    row = int(dataset.pools(bucket)[0].rows[position])
    return dataset.load(row, bucket, np.random.default_rng(0))


@pytest.fixture
def lists(tmp_path):
    vgen.write_data(tmp_path)
    data = tmp_path / "data"
    return {
        "vid_dataset": {"data_list": [data / "vid_list.txt"], "data_dir_list": [data / "videos"]},
        "img_dataset": {"data_list": [data / "img_list.txt"], "data_dir_list": [data / "images"]},
    }


def test_a_data_set_without_a_fingerprint_is_known_by_its_length_as_in_stored_runs():
    assert dataset_of(RECIPE).fingerprint() == "5"


def test_a_data_set_is_built_for_each_bucket_and_its_pixels_come_through_unchanged():
    dataset = dataset_of(RECIPE)
    for bucket in (CLIP, FRAME):
        found = sample(dataset, bucket, 3)
        assert found["caption"] == f"{bucket.frames} frames at 8, [16, 8]"
        assert found["video"].shape == (bucket.frames, 8, 16, 3) and found.keys() == {
            "video",
            "caption",
            "fps",
        }
        assert found["video"][:, 0, 0, 0].tolist() == [120, 121, 122, 123][: bucket.frames]


def test_a_plugin_for_clips_works_beside_a_list_of_images(lists):
    dataset = dataset_of(RECIPE | {"img_dataset": lists["img_dataset"]})
    assert len(dataset) == 5 + 3
    assert [sample(dataset, FRAME, n)["caption"] for n in range(3)] == ["picture 0", "picture 1", "picture 2"]
    assert sample(dataset, CLIP)["caption"].startswith("4 frames")
    dataset.close()


@pytest.mark.parametrize(("fault", "error"), [("blank", Unreadable), ("padded", Unfit), ("shape", UserError)])
def test_zeros_in_place_of_frames_are_never_trained_on(fault, error):
    with pytest.raises(UserError) as raised:
        sample(dataset_of(RECIPE, **{"vid_dataset.fault": fault}), CLIP)
    assert raised.type is error


def test_plugins_train_alike_on_any_number_of_ranks_and_workers(tmp_path):
    recipe = RECIPE | {"vid_dataset": {"type": "GreyClips", "count": 5, "jitter": 30}}
    one = cineloom.train(recipe, {"run_dir": tmp_path / "one", "train.grad_accum": 2})
    (tmp_path / "vgen.yaml").write_text(repr(recipe).replace("None", "null"))
    jobs.run("train", "--cfg", tmp_path / "vgen.yaml", "log_dir", tmp_path, "num_workers", "1", ranks=2)
    runs.assert_same_state(one, tmp_path / "vgen", tolerance=1e-6)
    model = cineloom.load(one).model
    assert model.arguments | {"gain": 2, "dim": 320, "use_checkpoint": True} == model.arguments


def test_a_vgen_data_set_serves_a_recipe_of_ours(tmp_path):
    settings = {"imports": [PLUGINS], "data.dataset": {"type": "GreyClips", "count": 3}, "run_dir": tmp_path}
    assert len(runs.losses(cineloom.train(runs.TINY, settings))) == 6


def test_gradient_hooks_of_a_pretrain_plugin_act_under_ddp_and_are_refused_under_fsdp(tmp_path):
    recipe = RECIPE | {"Pretrain": {"type": "hook_gradients", "grad_scale": 0}}
    weights = cineloom.load(cineloom.train(recipe, {"run_dir": tmp_path / "ddp"}), weights="raw").model.mix
    assert (weights.weight == 0.5).all() and (weights.bias != 0.5).all()
    with pytest.raises(UserError, match="sharding would lose the gradient hooks"):
        cineloom.train(recipe, {"run_dir": tmp_path / "fsdp", "use_fsdp": True})


@pytest.mark.parametrize(("first", "index"), [(True, 0), (False, 2)])
def test_a_task_plugin_gets_the_reference_frame_and_its_clip_view(lists, first, index):
    lists["vid_dataset"]["get_first_frame"] = first
    recipe = {key: value for key, value in RECIPE.items() if key != "vit_resolution"} | lists
    dataset = dataset_of(recipe | {"task": {"type": "ReadsReferences"}, "resolution": [16, 16]})
    found = sample(dataset, CLIP._replace(height=16))
    dataset.close()
    pixels = found["video"][index].permute(2, 0, 1) / 255
    torch.testing.assert_close(found["ref_frame"], pixels * 2 - 1)
    assert found["vit_frame"].shape == (3, 224, 224)
    mean, std = torch.tensor([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]])
    torch.testing.assert_close(
        found["vit_frame"].mean((1, 2)), (pixels.mean((1, 2)) - mean) / std, rtol=0, atol=0.01
    )
    assert load_config(recipe).data.dataset.type == "MediaDataset"  # no other run pays for them


def test_previews_give_the_model_only_the_named_inputs_and_offset_noise(tmp_path):
    pipeline = cineloom.load(cineloom.train(RECIPE, {"run_dir": tmp_path, "num_steps": 1}))
    calls = []

    def model(x, t, y, fps=None):
        calls.append((x, y, fps))
        return x

    def render(**options):
        spec = {"type": "SideBySide", "steps": 1, "guide_scale": 1} | options
        visual = VISUAL.build(spec, task=pipeline.task, prompts=["a cat"], examples=None, seed=0)
        return visual.render(model, 0).frames

    assert render().shape == (4, 8, 16, 3)
    assert render(inputs=[["y"], ["fps"]], noise_offset=0.5).shape == (4, 8, 32, 3)
    (noise, text, fps), only_text, only_fps = calls
    assert fps.tolist() == only_fps[2].tolist() == [8] and only_text[2] is None
    assert torch.equal(only_text[1], text)
    assert torch.equal(only_fps[1], pipeline.task.encoders.null_text.tokens)
    offset = only_text[0] - noise
    assert offset.flatten(3).std(3).max() < 1e-6 and len(offset[..., 0, 0].unique()) == 3 * 4


def test_rescaled_timesteps_reach_the_model_in_training_and_in_sampling():
    spec = {"type": "GaussianDiffusion", "num_timesteps": 100, "rescale_timesteps": True}
    diffusion, x, seen = cineloom.DIFFUSION.build(spec), torch.ones(1, 1, 1, 2, 2), []

    def denoise(x, t):
        seen.append(t.item())
        return x

    diffusion.loss(denoise, x, t=torch.tensor([7]))
    diffusion.sample(denoise, x, steps=2)
    assert seen == [70, 990, 490]
