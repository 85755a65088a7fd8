"""Spans and crops in samples, buckets, masks, splits, the cache and `check`."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import jobs, runs
from support.clips import paint, painted_indices, write_clip
from support.data import opened

from cineloom.engine.data.loader import Rejection
from cineloom.engine.data.rejects import Rejects
from cineloom.engine.distributed.world import World
from cineloom.modules.cache.datasets import CachedMedia
from cineloom.modules.cache.encodings import Encodings
from cineloom.modules.cache.layouts import ByFrame
from cineloom.modules.cache.store import FileStore
from cineloom.modules.datasets.video.inputs import media_files
from cineloom.utils.errors import Unreadable
from cineloom.utils.media.decoder import Decoder

CLIPS = "data={frame_lens: [4], sample_fps: [8], batch_sizes: 3, resolution: [64, 48]}"
WORLD = World(torch.device("cpu"))

pytestmark = pytest.mark.usefixtures("decoding_in_process")


def listed(folder, records):
    path = folder / "clips.jsonl"
    path.write_text("".join(json.dumps({"caption": "x"} | record) + "\n" for record in records))
    return path


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """Six seconds at 8 fps."""
    return str(write_clip(tmp_path_factory.mktemp("long") / "long.mp4", 48))


@pytest.fixture
def thirds(tmp_path, long):
    spans = [{"start": 0, "end": 2}, {"cut": [16, 32]}, {"start": "0:00:04.000"}]
    return listed(tmp_path, [{"path": long, "caption": str(n)} | span for n, span in enumerate(spans)])


def test_every_frame_lies_in_the_span_of_its_caption(tmp_path, thirds):
    seen = set()
    with opened(tmp_path, thirds, CLIPS) as (_, batches):
        for batch in (batches[g].batch for g in range(60)):
            for video, caption in zip(batch["video"].numpy(), batch["caption"], strict=True):
                seen |= {(index, int(caption)) for index in painted_indices(video)}
    assert seen == {(index, index // 16) for index in range(48)}


def test_a_captioner_sees_the_middle_of_each_span(tmp_path, thirds):
    settings = (
        "data={dataset: {type: CaptionDataset}, frame_lens: [1], sample_fps: [8], resolution: [64, 48]}"
    )
    with opened(tmp_path, thirds, settings) as (splits, _):
        dataset, rng = splits["train"], np.random.default_rng(0)
        images = [dataset.load(row, dataset.buckets[0], rng)["image"].numpy() for row in range(3)]
    assert painted_indices(np.stack(images)) == [8, 24, 40]


def test_the_crop_and_not_the_listed_size_chooses_the_bucket(tmp_path, long):
    whole = {"path": long, "width": 64, "height": 48}
    path = listed(tmp_path, [whole, whole | {"crop": [16, 0, 16, 48]}])
    with opened(tmp_path, path, CLIPS, "data.aspect_buckets=[[16, 48]]") as (splits, _):
        dataset = splits["train"]
        wide, tall = dataset.pools(dataset.slots[0])
        assert (list(wide.rows), list(tall.rows), tall.bucket.width) == ([0], [1], 16)
        full, cropped = (
            dataset.load(n, p.bucket, np.random.default_rng(0))["video"] for n, p in enumerate((wide, tall))
        )
    assert (full[:, :, 16:32].float() - cropped).abs().mean() < 3


def test_each_span_has_its_own_length(tmp_path, long):
    path = listed(tmp_path, [{"path": long, "start": 1, "end": 1.25}, {"path": long, "start": 2}])
    with opened(tmp_path, path, CLIPS, "data.shorter_frame_lens=[2]") as (splits, _):
        pools = splits["train"].pools(splits["train"].slots[0])
    assert {pool.bucket.frames: list(pool.rows) for pool in pools} == {2: [0], 4: [1]}


@pytest.mark.parametrize("mask", ["mask.mp4", "mask.png"])
def test_a_span_takes_its_part_of_the_files_mask(tmp_path, long, mask):
    """The masks show what the clip shows, at twice its size."""
    write_clip(tmp_path / "mask.mp4", 48, size=(128, 96))
    Image.fromarray(paint(21, 128, 96)).save(tmp_path / "mask.png")
    record = {"path": long, "start": 21 / 8, "end": 25 / 8, "crop": [0, 0, 32, 24], "mask": mask}
    with opened(tmp_path, listed(tmp_path, [record]), CLIPS) as (_, batches):
        batch = batches[0].batch
    video, found = batch["video"][0].float().mean(-1), batch["loss_mask"][0]
    assert len(found) == (4 if mask == "mask.mp4" else 1) and (video[: len(found)] - found).abs().mean() < 12


@pytest.mark.parametrize(
    ("files", "fraction", "held"),
    [(1, "auto", 0), (1, 0.5, 0), (3, "auto", 0), (2, 0.99, 1), (30, "auto", 1)],
)
def test_a_files_spans_stay_on_one_side_and_some_always_train(tmp_path, files, fraction, held):
    records = [{"path": f"{n}.mp4", "start": s, "end": s + 1} for s in range(30) for n in range(files)]
    with opened(tmp_path, listed(tmp_path, records), f"data.val_fraction={fraction}") as (splits, _):
        sides = {
            key: {rows.row_fields(row)["path"] for row in range(len(rows))} for key, rows in splits.items()
        }
    assert (len(sides["train"]), len(sides.get("val", ()))) == (files - held, held)


def test_files_that_are_cut_already_are_taken_whole_with_a_warning(tmp_path, long, caplog):
    copy = str(shutil.copy(long, tmp_path / "copy.mp4"))
    with opened(tmp_path, listed(tmp_path, [{"path": long}, {"path": copy}])) as (splits, _):
        whole = splits["train"].fingerprint()
    path = listed(
        tmp_path, [{"path": long, "start": 0.5, "end": 6.5}, {"path": copy, "start": 90, "end": 96.2}]
    )
    for spans in (None, False):
        caplog.clear()
        with opened(tmp_path, {"path": path, "spans": spans}) as (splits, _):
            assert splits["train"].fingerprint() == whole and not splits["train"].reading_changes()
        assert ("cut already" in caplog.text) == (spans is None)
    with (
        opened(tmp_path, {"path": path, "spans": True}) as (splits, _),
        pytest.raises(Unreadable, match="'spans: false'"),
    ):
        splits["train"].load(1, splits["train"].buckets[0], np.random.default_rng(0))


def test_one_span_of_each_file_is_not_taken_for_a_cut_set(tmp_path, long):
    with opened(tmp_path, listed(tmp_path, [{"path": long, "start": 3, "end": 6.5}])) as (splits, _):
        assert splits["train"].row_fields(0)["start"] == 3


def test_spans_have_their_own_cache_entries_and_their_file_is_hashed_once(tmp_path, thirds, monkeypatch):
    hashed, digest = [], Decoder.digest
    monkeypatch.setattr(Decoder, "digest", lambda self, file: hashed.append(file) or digest(self, file))
    store = FileStore(tmp_path / "cache", 10**9, {"auto_encoder": "a", "embedder": "e"}, WORLD, print)
    keys = set()
    with opened(tmp_path, thirds, CLIPS) as (splits, _):
        for row in range(3):  # each in another worker
            cached = CachedMedia(splits["train"], Encodings(store, "auto_encoder", ByFrame()), None, False)
            entry = cached.load(row, splits["train"].buckets[0], np.random.default_rng(0))["cached"]
            cached.cache.write_facts(entry.new_facts)
            keys.add(entry.place.key)
    assert len(keys) == 3 and [file.excerpt for file in hashed] == [None]


def test_each_bad_span_is_rejected_once_under_its_plain_path(tmp_path, long):
    path = listed(tmp_path, [{"path": long, "start": start, "end": start + 1} for start in (50, 60)])
    with opened(tmp_path, path) as (splits, _):
        for _ in range(2):  # the second is a resumed run
            rejects = Rejects(tmp_path, 1.0, WORLD)
            rejects.note([Rejection.of(splits["train"], row, Unreadable("bad span")) for row in (0, 1)])
            rejects.publish()
    expected = [{"path": long, "start": start, "end": start + 1, "reason": "bad span"} for start in (50, 60)]
    assert runs.json_lines(tmp_path / "rejected.jsonl") == expected


def test_check_gives_start_and_end_in_seconds(thirds, long):
    out = jobs.run("check", thirds, "--cfg", runs.TINY, "--json", "--workers=1").out
    found = [
        (line["path"], line["start"], line["end"], line["usable"])
        for line in map(json.loads, out.splitlines())
    ]
    assert found == [(long, 0, 2, True), (long, 2, 4, True), (long, 4, None, True)]


def test_spans_read_the_same_from_a_url(tmp_path, long, s3):
    (folder := tmp_path / "data").mkdir()
    shutil.copy(long, folder)
    listed(folder, [{"path": "long.mp4", "start": 4, "end": 4.5, "crop": [0, 0, 32, 48]}])
    videos = []
    for path in (folder, s3.bucket(folder)):
        with opened(tmp_path, path, CLIPS, f"data.download_dir={tmp_path / 'downloads'}") as (_, batches):
            videos.append(batches[0].batch["video"])
    assert torch.equal(*videos)


def test_predict_takes_files_that_are_cut_already_whole(tmp_path, long):
    (file,) = media_files(listed(tmp_path, [{"path": long, "start": 90, "end": 96}]))
    assert file.excerpt is None
