import io
import json
import shutil
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from support import layouts, runs
from support.clips import paint, painted_indices, write_clip
from support.data import PLUGINS, Events, names, of_kind, opened, write_list

from cineloom import read_clip
from cineloom.modules.datasets.video.clips import Clips
from cineloom.utils.interfaces.data import Bucket

CLIPS = ["data.frame_lens=[4]", "data.sample_fps=[8]"]
FRAMES = ["data.frame_lens=[1]", "data.sample_fps=[8]"]
ASPECTS = "data.aspect_buckets=[[32, 16], [16, 32]]"
SHAPES = {"square": (16, 16), "wide": (32, 16), "tall": (16, 32)}


def seen(batches, numbers):
    return Counter(name for g in numbers for name in names(batches.dataset, batches[g].rows))


def write_images(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        Image.fromarray(paint(number)).save(folder / f"image{number}.png")
    return folder


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shaped")
    for name, count, size in [("square", 2, (24, 24)), ("wide", 6, (56, 24)), ("tall", 4, (24, 40))]:
        runs.write_clips(folder, count, size=size, prefix=name)
    return folder


def test_one_pass_loads_each_clip_once_with_its_caption(tmp_path, clips):
    with opened(tmp_path, clips, *CLIPS) as (_, batches):
        assert seen(batches, range(6)) == {f"clip{n:02d}.mp4": 1 for n in range(12)}
        assert batches[0].batch["caption"] == [f"clip number {row}" for row in batches[0].rows]


@pytest.mark.parametrize(("weights", "expected"), [((1, 3), 36), ((None, None), 12)])
def test_sources_are_drawn_by_weight_or_else_by_rows(tmp_path, clips, weights, expected):
    small = runs.write_clips(tmp_path / "small", 4, prefix="small")
    sources = [{"path": path, "weight": w} for path, w in zip((clips, small), weights, strict=True)]
    with opened(tmp_path, sources, *CLIPS) as (_, batches):
        counts = seen(batches, range(24))
    assert [counts[f"small{n:02d}.mp4"] for n in range(4)] == [expected // 4] * 4


def test_a_source_that_is_partly_downloaded_keeps_its_weight(tmp_path, clips):
    shutil.copy(clips / "clip00.mp4", tmp_path / "7.mp4")
    file, pairs = "OpenVid.csv", [(number, "a caption") for number in range(100)]
    (tmp_path / file).write_text(layouts.WRITERS["openvid"][1](pairs)[file])
    sources = [{"path": path, "weight": 1} for path in (clips, tmp_path / file)]
    with opened(tmp_path, sources, *CLIPS, "data.val_fraction=0") as (_, batches):
        assert seen(batches, range(10))["7.mp4"] == 10


def test_every_caption_and_every_window_gets_used(tmp_path):
    write_clip(tmp_path / "a.mp4", frames=12, fps=16)
    (tmp_path / "a.json").write_text(json.dumps({"caption": ["one", "two", "three"]}))
    with opened(tmp_path, tmp_path, *CLIPS, "data.resolution=[64, 48]") as (_, batches):
        loaded = [batches[g].batch for g in range(20)]
    assert {caption for batch in loaded for caption in batch["caption"]} == {"one", "two", "three"}
    windows = {tuple(painted_indices(clip.numpy())) for batch in loaded for clip in batch["video"]}
    assert windows == {(0, 2, 4, 6), (2, 4, 6, 8), (4, 6, 8, 10)}


def test_a_short_clip_is_replaced_in_long_buckets_only_and_is_no_failure(tmp_path):
    runs.write_clips(runs.write_clips(tmp_path, 2), 1, frames=3, prefix="short")
    with opened(tmp_path, tmp_path) as (_, batches):
        assert "short00.mp4" in seen(batches, [0])
        assert set(seen(batches, range(1, 12, 2))) == {"clip00.mp4", "clip01.mp4"}
        assert not any(batches[g].rejected or batches[g].failures for g in range(12))


def test_in_a_mixed_folder_frames_come_from_all_and_clips_from_videos(tmp_path):
    with opened(tmp_path, write_images(runs.write_clips(tmp_path, 2), 1)) as (_, batches):
        assert set(seen(batches, [0])) == {"clip00.mp4", "clip01.mp4", "image0.png"}
        assert set(seen(batches, [1, 3])) == {"clip00.mp4", "clip01.mp4"}


def test_a_source_of_images_feeds_the_one_frame_slots_unless_videos_would_go_unused(tmp_path, clips):
    sources = [clips, write_images(tmp_path / "images", 3)]
    with opened(tmp_path, sources) as (_, batches):
        assert seen(batches, [0, 2]) == {f"image{n}.png": 2 for n in range(3)}
        assert all(name.endswith(".mp4") for name in seen(batches, [1, 3]))
    with opened(tmp_path, sources, *FRAMES) as (_, batches):
        assert len(seen(batches, range(5))) == 15


def test_images_that_no_slot_takes_are_pointed_out(tmp_path, clips, caplog):
    with opened(tmp_path, [clips, write_images(tmp_path / "images", 3)], *CLIPS):
        assert "3 images are left out" in caplog.text


def test_crops_and_flips(tmp_path):
    ramp = np.broadcast_to(np.arange(0, 256, 4, np.uint8)[:, None], (16, 64, 3))
    Image.fromarray(ramp.copy()).save(tmp_path / "ramp.png")

    def edges(*overrides):
        with opened(tmp_path, tmp_path, *FRAMES, *overrides) as (_, batches):
            return {tuple(c[0, 0, [0, -1], 0].tolist()) for g in range(8) for c in batches[g].batch["video"]}

    assert edges() == {(96, 156)}
    assert edges("data.dataset.flip=true") == {(96, 156), (156, 96)}
    ((left, right),) = edges("data.dataset.crop=stretch")
    assert left < 12 and right > 240
    anywhere = edges("data.dataset.crop=random")
    assert len(anywhere) > 10 and {right - left for left, right in anywhere} == {60}


def test_decord_gives_the_samples_that_pyav_does(tmp_path, clips):
    with opened(tmp_path, clips) as (_, av), opened(tmp_path, clips, "data.backend=decord") as (_, decord):
        assert decord.dataset.decoder.backend == "decord"
        assert all(torch.equal(av[g].batch["video"], decord[g].batch["video"]) for g in range(4))


@pytest.mark.parametrize("layout", [*layouts.WRITERS, "sidecars", "webdataset"])
def test_each_layout_reaches_training(tmp_path, clips, layout):
    files = {"a.mp4": (clips / "clip00.mp4").read_bytes(), "a.txt": b"a caption"}
    if layout == "webdataset":
        with tarfile.open(tmp_path / "0.tar", "w") as tar:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
        files = {}
    elif layout != "sidecars":
        del files["a.txt"]
        files |= {
            name: text.encode() for name, text in layouts.WRITERS[layout][1]([("a", "a caption")]).items()
        }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with opened(
        tmp_path / "run", tmp_path, "data={frame_lens: [8], sample_fps: [8], batch_sizes: 1}"
    ) as both:
        batch = both[1][0].batch
    assert batch["caption"] == ["a caption"]
    assert np.array_equal(batch["video"][0], read_clip(clips / "clip00.mp4", 8, 8))


def test_aspect_buckets_show_each_clip_once_at_the_nearest_size(tmp_path, shaped):
    with opened(tmp_path, shaped, *CLIPS, ASPECTS) as (_, batches):
        assert list(seen(batches, range(6)).values()) == [1] * 12
        for micro in map(batches.__getitem__, range(6)):
            ((width, height),) = {SHAPES[caption.split()[0]] for caption in micro.batch["caption"]}
            assert micro.batch["video"].shape == (2, 4, height, width, 3)


def test_listed_sizes_need_no_file_and_no_index(tmp_path):
    rows = [["a.mp4", "a", 640, 360], ["b.mp4", "b", 360, 640], ["c.mp4", "c", 50, 48]]
    (tmp_path / "list.csv").write_text(layouts.table(["path", "text", "width", "height"], rows))
    with opened(tmp_path / "run", tmp_path / "list.csv", *CLIPS, ASPECTS) as (_, batches):
        drawn = {draw.row: draw.pool.bucket[2:] for g in range(3) for draw in batches.order.draws(g)}
    assert drawn == {0: (32, 16), 1: (16, 32), 2: (16, 16)}
    assert not (tmp_path / "run").exists()


def test_missing_files_do_not_force_clips_into_another_shape(tmp_path, shaped):
    listing = write_list(tmp_path / "list.txt", [*shaped.glob("wide*.mp4"), "gone1.mp4", "gone2.mp4"])
    with opened(tmp_path / "run", listing, *CLIPS, ASPECTS) as (_, batches):
        assert {batches[g].bucket[2:] for g in range(8)} == {(32, 16)}


def test_aspect_buckets_keep_their_order_over_ranks_and_a_resume(tmp_path, shaped):
    events, common = (
        Events(tmp_path / "events"),
        [PLUGINS, "task.type=Watched", ASPECTS, "train.grad_accum=2"],
    )
    runs.train(tmp_path / "one", shaped, *common, env=events.env)
    unbroken = of_kind("sample", events.take())
    runs.train(tmp_path / "two", shaped, *common, "train={steps: 3, grad_accum: 1}", ranks=2, env=events.env)
    resumed = runs.train(tmp_path / "two", shaped, *common, env=events.env)
    assert "measured once" not in resumed.err
    assert sorted(of_kind("sample", events.take())) == sorted(unbroken)
    assert runs.losses(tmp_path / "two") == pytest.approx(runs.losses(tmp_path / "one"), abs=1e-5)


@pytest.mark.parametrize(("room", "decoded"), [(2, [0, 1, 2, 1]), (0.5, [0, 1, 0, 2, 0, 1])])
def test_decoded_clips_are_forgotten_by_last_use_and_need_not_fit(
    tmp_path, clips, monkeypatch, room, decoded
):
    monkeypatch.setattr(Clips, "decode", lambda self, window: calls.append(window) or torch.zeros(10**5))
    monkeypatch.setattr(Clips, "_whole_clip", lambda self, window: None)
    monkeypatch.setattr(f"{Clips.__module__}.REMEMBERED_BYTES", room * 410_000)
    calls = []
    with opened(tmp_path, clips, *CLIPS) as (splits, _):
        for window in (0, 1, 0, 2, 0, 1):
            assert len(splits["train"].read(window)) == 10**5
    assert calls == decoded


def test_a_short_clip_of_a_small_set_is_decoded_once_for_all_its_windows(tmp_path, clips, monkeypatch):
    decode, calls = Clips.decode, []
    monkeypatch.setattr(Clips, "decode", lambda self, window: calls.append(window) or decode(self, window))
    with opened(tmp_path, clips, *CLIPS) as (splits, _):
        dataset, bucket = splits["train"], Bucket(4, 8, 16, 16)
        windows = {dataset.draw(0, bucket, np.random.default_rng(n), dataset.info)[0] for n in range(20)}
        assert len(windows) > 2
        assert all(torch.equal(dataset.read(window), decode(dataset, window)) for window in windows)
    assert len(calls) == 1


def test_a_repeated_slot_is_as_if_it_were_listed_so_often(tmp_path, clips):
    runs.train(tmp_path / "repeated", clips, "data.slot_repeats={4: 2, 9: 5}")
    runs.train(tmp_path / "listed", clips, "data.frame_lens=[1, 4, 4]", "data.sample_fps=[8, 8, 8]")
    assert runs.losses(tmp_path / "repeated") == runs.losses(tmp_path / "listed")
