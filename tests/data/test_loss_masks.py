"""Loss masks in batches, and the bad ones."""

import json
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import jobs, runs
from support.clips import paint, write_clip
from support.data import PLUGINS, names, opened, verdicts

from cineloom.engine.data.loader import MicroBatches
from cineloom.engine.distributed.world import World
from cineloom.modules.cache.datasets import CachedMedia
from cineloom.modules.cache.encodings import Encodings
from cineloom.modules.cache.layouts import ByFrame
from cineloom.modules.cache.store import FileStore
from cineloom.modules.cache.writer import ClipWriter
from cineloom.modules.pixels import to_pixels
from cineloom.utils.config import load_config

CLIPS = "data={frame_lens: [4], sample_fps: [6], batch_sizes: 3}"
BAD = {"empty": "empty", "short": "too short", "slow": "other frame rate", "square": "other proportions"}

pytestmark = pytest.mark.usefixtures("decoding_in_process")


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """Two masks show what their clips show, so any difference in window or framing is seen."""
    folder = tmp_path_factory.mktemp("masked")
    (folder / "masks").mkdir()
    shutil.copy(write_clip(folder / "moving.mp4"), folder / "masks")
    write_clip(folder / "still.mp4", [paint(5)] * 24)
    Image.fromarray(paint(5)).resize((128, 96), Image.Resampling.NEAREST).save(folder / "masks/still.png")
    write_clip(folder / "bare.mp4")
    return {"path": folder, "masks": folder / "masks"}


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    folder = runs.write_clips(tmp_path_factory.mktemp("spoilt"), 5)
    (masks := folder / "masks").mkdir()
    for name in BAD:
        shutil.copy(write_clip(folder / "good.mp4", 8), folder / f"{name}.mp4")
    (masks / "empty.png").touch()
    write_clip(masks / "short.mp4", 6)
    write_clip(masks / "slow.mp4", 8, fps=4)
    Image.new("L", (48, 48)).save(masks / "square.png")
    for name in ("good", "lost"):
        Image.new("L", (33, 24), 128).save(masks / f"{name}.png")
    return json.dumps({"path": str(folder), "masks": str(masks)}), masks


def test_a_mask_has_its_clips_window_crop_flip_and_size(tmp_path, masked):
    with opened(tmp_path, masked, CLIPS, "data.dataset={crop: random, flip: true}") as (splits, batches):
        for micro in map(batches.__getitem__, range(6)):
            masks, videos = micro.batch["loss_mask"], micro.batch["video"]
            assert masks.dtype == torch.uint8 and masks.shape == (3, 4, 16, 16)
            errors = (masks - videos.float().mean(-1)).abs().flatten(1).mean(1).tolist()
            found = dict(
                zip(names(splits["train"], micro.rows), zip(masks, errors, strict=True), strict=True)
            )
            assert found["moving.mp4"][1] < 1 and found["still.mp4"][1] < 6
            assert found["bare.mp4"][0].min() == 255


def test_still_masks_have_one_frame_and_a_batch_without_masks_has_none(tmp_path, masked):
    with opened(tmp_path, masked, CLIPS, "data.batch_sizes=1") as (splits, batches):
        found = {names(splits["train"], batches[g].rows)[0]: batches[g].batch for g in range(3)}
    assert "loss_mask" not in found["bare.mp4"] and found["still.mp4"]["loss_mask"].shape == (1, 1, 16, 16)


def test_a_mask_that_ends_a_moment_early_holds_its_last_frame(tmp_path):
    (tmp_path / "data/masks").mkdir(parents=True)
    write_clip(tmp_path / "data/a.mp4", 4, fps=Fraction(29, 5))
    write_clip(tmp_path / "data/masks/a.mp4", 4, fps=6)
    source = {"path": tmp_path / "data", "masks": tmp_path / "data/masks"}
    with opened(tmp_path, source, CLIPS, "data.frame_lens=[5]") as (_, batches):
        mask = batches[0].batch["loss_mask"][0]
    assert len(mask) == 5 and torch.equal(mask[3], mask[4]) and not torch.equal(mask[2], mask[3])


def test_a_full_cache_gives_the_same_masks_without_decoding_a_clip(tmp_path, masked):
    with opened(tmp_path, masked, CLIPS, "data.dataset.flip=true") as (splits, batches):
        cpu = torch.device("cpu")
        store = FileStore(tmp_path / "cache", 10**9, {"auto_encoder": "", "embedder": ""}, World(cpu))
        cache = Encodings(store, "auto_encoder", ByFrame(), None)
        cached, writer = (
            CachedMedia(splits["train"], cache, None, False),
            ClipWriter(cache, to_pixels, 4, cpu),
        )
        writer.store(item for row in range(3) for item in cached.examine(row))
        writer.store(item for row in range(3) for item in cached.missing(row) if "clip" in item)
        for g in range(4):
            batch = MicroBatches(cached, batches.order)[g].batch
            assert "video" not in batch and torch.equal(batch["loss_mask"], batches[g].batch["loss_mask"])


def test_training_and_check_name_the_same_bad_masks(tmp_path, spoilt):
    source, masks = spoilt
    found = verdicts(source, decoders=False)
    reasons = {line["path"]: line["reason"] for line in found.values() if not line["usable"]}
    assert {Path(path).stem: reason.split(": ")[2] for path, reason in reasons.items()} == BAD
    assert found["short.mp4"]["reason"].startswith(f"bad mask: {masks / 'short.mp4'}: ")
    summary = jobs.run("check", source, "--cfg", runs.TINY, decoders=False).out
    assert "4 bad mask" in summary and f"1 masks match no sample\n    {masks / 'lost.png'}" in summary

    runs.train(tmp_path, source, PLUGINS, "auto_encoder.type=TinyEncoder", "data.cache=auto", "train.steps=8")
    rejected = {line["path"]: line["reason"] for line in runs.json_lines(tmp_path / "rejected.jsonl")}
    assert rejected.pop(str(masks / "lost.png")).startswith("no sample") and rejected == reasons


def test_a_mask_of_a_validation_row_is_no_stray(tmp_path, masked):
    train, val = (masked | {"path": masked["path"] / name} for name in ("moving.mp4", "still.mp4"))
    with opened(tmp_path, train, f"data.val_path={json.dumps(val, default=str)}") as (splits, _):
        assert splits["train"].stray_files() == {}
        assert "loss_mask" in splits["val"].load(0, splits["val"].buckets[1], np.random.default_rng(0))


@pytest.mark.parametrize("masks", [None, False])
def test_without_the_key_masks_stay_samples_with_a_warning(tmp_path, masked, caplog, masks):
    with opened(tmp_path, masked | {"masks": masks}) as (splits, _):
        assert len(splits["train"]) == 5
    assert ("2 files, such as masks/moving.mp4" in caplog.text) == (masks is None)


def test_a_source_without_masks_is_stored_as_the_first_release_stored_it():
    (source,) = load_config(runs.TINY, ["data.path=[{path: /clips}]"]).data.path
    assert source.keys() == {"path", "weight", "root", "layout", "caption_column"}
