"""`data.shorter_frame_lens`."""

import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import jobs, runs
from support.clips import paint, write_clip
from support.data import PLUGINS, names, opened

from cineloom.engine.data.loader import require_fillable
from cineloom.modules.datasets.video.bucketing import longest_filled
from cineloom.modules.pixels import NoAutoEncoder, check_buckets
from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError
from cineloom.utils.interfaces.data import Bucket, all_buckets, bucket_to_sample
from cineloom.utils.media.types import MediaInfo

SLOT = ["data={frame_lens: [9], sample_fps: [8], batch_sizes: 2, shorter_frame_lens: [5, 1, 3, 17]}"]
LENGTHS = {"12.mp4": 9, "9.mp4": 9, "8.mp4": 5, "5.mp4": 5, "4.mp4": 3, "2.mp4": 1, "a.png": 1, "b.png": 1}

pytestmark = pytest.mark.usefixtures("decoding_in_process")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Each clip is named for its frames."""
    folder = tmp_path_factory.mktemp("mixed")
    for name in LENGTHS:
        if name.endswith(".png"):
            Image.fromarray(paint(0, 48, 64)).save(folder / name)
        else:
            write_clip(folder / name, int(name.removesuffix(".mp4")))
    return folder


def only(mixed, folder, *files):
    folder.mkdir()
    for name in files:
        shutil.copy(mixed / name, folder)
    return folder


def drawn(batches, count):
    """How often each file trains at each length."""
    require_fillable(batches.dataset, batches.order)
    micros = [batches[g] for g in range(count)]
    assert all(micro.batch["video"].shape[:2] == (2, micro.bucket.frames) for micro in micros)
    return Counter((name, m.bucket.frames) for m in micros for name in names(batches.dataset, m.rows))


@given(st.integers(0, 100), st.sampled_from([8, 16, 23.976, 30]), st.sampled_from([8, 16, 29.97]))
def test_a_row_gets_the_longest_length_that_has_a_window(frames, own_fps, fps):
    info, lengths = MediaInfo(8, 8, frames / own_fps, own_fps), [5, 17, 33]
    expected = max((n for n in lengths if info.windows(n, fps)), default=0)
    assert longest_filled(np.array([info.duration]), lengths, fps).item() == expected


@pytest.mark.parametrize("sizes", ["[]", "[[24, 16], [16, 24]]"])
def test_every_file_trains_equally_often_at_its_own_length(tmp_path, mixed, sizes):
    with opened(tmp_path, mixed, *SLOT, f"data.aspect_buckets={sizes}") as (_, batches):
        assert drawn(batches, 24) == dict.fromkeys(LENGTHS.items(), 6)


@pytest.mark.parametrize("files", [["a.png", "b.png"], ["12.mp4"], ["4.mp4", "5.mp4"]])
def test_a_folder_may_lack_any_of_the_lengths(tmp_path, mixed, files):
    with opened(tmp_path, only(mixed, tmp_path / "data", *files), *SLOT) as (_, batches):
        assert set(drawn(batches, 4)) == {(name, LENGTHS[name]) for name in files}


def test_sources_keep_their_weights(tmp_path, mixed):
    sources = [
        {"path": mixed / "a.png", "weight": 3},
        {"path": only(mixed, tmp_path / "d", "9.mp4", "5.mp4")},
    ]
    with opened(tmp_path, sources, *SLOT) as (_, batches):
        assert drawn(batches, 8) == {("a.png", 1): 12, ("9.mp4", 9): 2, ("5.mp4", 5): 2}


def test_rows_too_short_for_all_are_counted_and_alone_stop_the_run(tmp_path, mixed):
    with opened(tmp_path, mixed, *SLOT, "data.shorter_frame_lens=[5]") as (splits, _):
        assert splits["train"].describe().endswith("2 at 9, 2 at 5, 4 too short for any")
    with (
        opened(tmp_path, mixed / "4.mp4", *SLOT, "data.shorter_frame_lens=[5]") as (_, batches),
        pytest.raises(UserError, match="5 frames at 8 fps need more than"),
    ):
        drawn(batches, 1)


def test_bad_files_are_named_even_if_one_is_the_only_long_clip(tmp_path, mixed):
    data = only(mixed, tmp_path / "data", "9.mp4", "4.mp4", "a.png")
    (data / "9.txt").touch()
    (data / "empty.mp4").touch()
    with opened(tmp_path, data, *SLOT) as (_, batches):
        assert set(drawn(batches, 8)) == {("4.mp4", 3), ("a.png", 1)}
        rejected = {rejection[:2] for g in range(8) for rejection in batches[g].rejected}
    assert rejected == {(str(data / "9.mp4"), "no caption"), (str(data / "empty.mp4"), "empty")}


def test_only_a_changed_file_is_measured_again(tmp_path, mixed):
    data = only(mixed, tmp_path / "data", "4.mp4", "5.mp4")

    def lengths():
        with opened(tmp_path, data, *SLOT) as (splits, batches):
            (pools,) = batches.order.pools.values()
            return {name: pool.bucket.frames for pool in pools for name in names(splits["train"], pool.rows)}

    assert lengths() == {"4.mp4": 3, "5.mp4": 5}
    shutil.copy(mixed / "9.mp4", data / "4.mp4")
    (data / "5.mp4").write_bytes(bytes((data / "5.mp4").stat().st_size))
    assert lengths() == {"4.mp4": 9, "5.mp4": 5}


def test_sampling_takes_the_longest_and_a_bad_length_is_refused_under_its_key():
    buckets = all_buckets(load_config(runs.TINY, SLOT).data)
    assert [bucket.frames for bucket in buckets] == [9, 5, 3, 1]
    assert bucket_to_sample(buckets, None, None, None) == Bucket(9, 8, 16, 16)
    auto_encoder = NoAutoEncoder()
    auto_encoder.temporal_compression = 4
    with pytest.raises(UserError, match=r"data\.shorter_frame_lens: .* 4k\+1 frames, which 3 is not"):
        check_buckets(auto_encoder, None, buckets)


def test_a_data_set_that_cannot_sort_by_length_refuses(tmp_path, mixed):
    captioning = "data={dataset: {type: CaptionDataset}, frame_lens: [1]}"
    with pytest.raises(UserError, match="cannot sort"), opened(tmp_path, mixed, *SLOT, captioning):
        pass


def test_check_counts_each_row_at_its_length(mixed):
    out = jobs.run("check", mixed, "--cfg", runs.TINY, "--workers=1", *SLOT, decoders=False).out
    assert "8 usable" in out and "3 frames at 8 fps, 16x16: 1 clips, 1 batches of 2" in out
    assert (
        "would stop" not in jobs.run("check", mixed / "a.png", "--cfg", runs.TINY, *SLOT, decoders=False).out
    )


def test_a_cached_run_validates_each_length_and_resumes_on_two_ranks(tmp_path, mixed):
    settings = [
        *SLOT,
        PLUGINS,
        "auto_encoder={type: TinyEncoder, per_frame: false}",
        f"data.val_path={mixed}",
    ]
    settings += [f"data.cache={tmp_path / 'cache'}", "train.steps=4", "eval.every=4", "checkpoint.every=2"]
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    jobs.run("cache", *runs.train_arguments(whole, mixed, *settings))
    filled = set((tmp_path / "cache").rglob("*/??/*"))
    runs.train(whole, mixed, *settings, "train.grad_accum=2")
    assert filled and set((tmp_path / "cache").rglob("*/??/*")) == filled
    assert {f"val_loss_{n}f_8fps_16x16" for n in (1, 3, 5, 9)} <= runs.metrics(whole)[-1].keys()
    runs.train(halves, mixed, *settings, f"resume={whole / 'checkpoints' / 'step_00000002'}", ranks=2)
    runs.assert_same_state(whole, halves, 1e-5)


def test_measured_sizes_previews_and_metrics_work_without_a_full_clip(tmp_path, mixed):
    data = only(mixed, tmp_path / "data", "5.mp4", "8.mp4", "a.png")
    measured = "data={batch_sizes: auto, max_batch_size: 2}", f"data.val_path={data}", "train.steps=1"
    runs.train(
        tmp_path / "run", data, *SLOT, *measured, "preview.every=1", "eval={every: 1, metrics: motion}"
    )
    assert runs.latest(tmp_path / "run").info["batch_sizes"].keys() == {"9"}
    assert runs.json_lines(tmp_path / "run" / "scores.jsonl")[0]["clips"] == "5 frames at 8 fps, 16x16"
    assert {path.suffix for path in (tmp_path / "run").glob("samples/*/0*")} == {".mp4", ".png"}
