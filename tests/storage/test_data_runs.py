"""Commands and data sets whose data lies in object storage, or whose ranks share no folder."""

import os
import shutil
import signal
import threading
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import jobs, runs
from support.data import PLUGINS, names, opened, verdicts
from support.s3 import SECRET

from cineloom.engine import signals
from cineloom.engine.data.lookahead import Lookahead
from cineloom.engine.data.order import Slots, shuffled_rows
from cineloom.engine.data.splits import open_splits
from cineloom.engine.distributed.world import World
from cineloom.modules.cache.datasets import CachedFeatures
from cineloom.modules.cache.encodings import Facts
from cineloom.modules.datasets.video.verdicts import judge_all
from cineloom.tools import cli
from cineloom.utils.config import load_config
from cineloom.utils.errors import Unfit, UserError
from cineloom.utils.media.decoder import Decoder
from cineloom.utils.media.read import probe
from cineloom.utils.media.types import MediaFile
from cineloom.utils.storage import waiting


def downloaded(s3):
    return {Path(path).name for method, path in s3.requests if method == "GET" and path.endswith(".mp4")}


def tried_first(order):
    """The rows that a run reads before it builds anything, to see that each bucket can be filled."""
    return {next(shuffled_rows(pools, order.seed)) for pools in order.pools.values()}


@pytest.fixture
def late(clips, tmp_path):
    """A number of updates, and a clip that the next one is the first to need."""
    with opened(tmp_path, clips) as (splits, batches):
        order = batches.order
        early = tried_first(order) | {draw.row for draw in order.draws(0)}
        steps, row = next((g, draw.row) for g in range(6) for draw in order.draws(g) if draw.row not in early)
        return steps, names(splits["train"], [row])[0]


def logged_steps(run_dir):
    return path.read_text().count("\n") if (path := run_dir / "metrics.jsonl").exists() else 0


def test_a_run_whose_server_goes_away_ends_as_a_local_one(s3, clips, late, tmp_path):
    url, is_back, run_dir = s3.bucket(clips), threading.Event(), tmp_path / "remote"
    s3.fault = lambda method, path: 503 if path.endswith(late[1]) and not is_back.is_set() else None

    arguments = runs.train_arguments(run_dir, url, "data.num_workers=1")
    job = jobs.start("train", *arguments, f"data.download_dir={tmp_path / 'downloads'}", decoders=False)
    job.wait_until(lambda: logged_steps(run_dir))
    with s3.away():
        is_back.set()
        (tmp_path / "downloads").rename(tmp_path / "gone")  # at once, since the job may still write there
        runs.train(tmp_path / "local", clips)
        assert job.running()
    assert job.wait().code == 0, job.err

    runs.assert_same_state(run_dir, tmp_path / "local")
    assert runs.metrics(run_dir) == runs.metrics(tmp_path / "local")
    assert runs.latest(run_dir).info["listing"] == runs.latest(tmp_path / "local").info["listing"]
    assert not (run_dir / "rejected.jsonl").exists() or not runs.json_lines(run_dir / "rejected.jsonl")
    assert not any(SECRET.encode() in path.read_bytes() for path in run_dir.rglob("*") if path.is_file())


def in_a_hurry(arguments):
    signals.DATA_SECONDS, waiting.SLOW_SECONDS = 0.0, 0.5
    return cli.main(arguments)


def test_a_signal_saves_a_run_that_waits_for_its_server(s3, clips, late, tmp_path):
    url, run_dir, (steps, clip) = s3.bucket(clips), tmp_path / "run", late
    s3.fault = lambda method, path: 503 if path.endswith(clip) else None
    keys = ["data.num_workers=1", f"data.download_dir={tmp_path / 'downloads'}"]
    job = jobs.start("train", *runs.train_arguments(run_dir, url, *keys), decoders=False, main=in_a_hurry)
    job.wait_until(lambda: logged_steps(run_dir) == steps)
    os.kill(job.pids[0], signal.SIGTERM)
    result = job.wait()
    assert result.code == 1 and "the job was asked to stop" in result.err, result.err
    assert runs.saved_steps(run_dir) == [steps]


def test_an_object_that_is_replaced_in_mid_run_does_not_get_the_old_ones_entries(
    s3, clips, tmp_path, monkeypatch
):
    monkeypatch.setattr(Decoder, "_call", jobs.decode_here)
    url, cache = s3.bucket(clips), mock.Mock(obstacle=None, **{"read_clip.return_value": None})
    with opened(tmp_path, url, f"data.download_dir={tmp_path}") as (splits, batches):
        rows, bucket = CachedFeatures(splits["train"], cache, int), batches.order.draws(0)[0].pool.bucket
        for row, facts in enumerate(
            [None, Facts("", "its old hash", probe(MediaFile(f"{clips}/clip01.mp4")))]
        ):
            s3.fs.pipe(rows.name(row), (clips / "clip11.mp4").read_bytes())
            cache.read_facts.return_value = facts
            with pytest.raises(Unfit, match="replaced"):
                rows.load(row, bucket, np.random.default_rng(0))
            assert "video" in rows.load(row, bucket, np.random.default_rng(0))


def test_a_complete_latent_cache_downloads_no_clip_to_train_on(s3, clips, tmp_path):
    url = s3.bucket(clips)
    keys = [PLUGINS, "auto_encoder={type: TinyEncoder}", f"data.cache={tmp_path / 'cache'}", "train.steps=2"]
    jobs.run("cache", *runs.train_arguments(tmp_path / "run", url, *keys))
    assert len(downloaded(s3)) == 12
    s3.requests.clear()
    runs.train(tmp_path / "run", url, *keys, f"data.download_dir={tmp_path / 'empty'}")
    with opened(tmp_path, clips) as (splits, batches):
        assert downloaded(s3) <= set(names(splits["train"], tried_first(batches.order)))


def test_check_names_missing_and_damaged_objects_as_it_does_files(s3, clips, tmp_path):
    shutil.copy(clips / "clip00.mp4", tmp_path)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<!DOCTYPE html><html><body>404 Not Found</body></html>")
    (tmp_path / "list.txt").write_text("".join(f"{n}.mp4|||x\n" for n in ("clip00", "empty", "page", "gone")))
    found = verdicts(url := s3.bucket(tmp_path), decoders=False)
    kinds = {name: line["reason"] and line["reason"].partition(":")[0] for name, line in found.items()}
    assert kinds == {
        "clip00.mp4": None,
        "empty.mp4": "empty",
        "page.mp4": "not a video",
        "gone.mp4": "missing",
    }
    assert found["gone.mp4"]["path"] == f"{url}/gone.mp4"


def test_check_keeps_no_finding_on_an_object_that_went_or_changed_after_the_listing(
    s3, clips, tmp_path, monkeypatch
):
    monkeypatch.setattr(Decoder, "_call", jobs.decode_here)
    with opened(tmp_path, s3.bucket(clips), f"data.download_dir={tmp_path}") as (splits, _):
        rows = splits["train"]
        s3.fs.rm(rows.name(0)), s3.fs.pipe(rows.name(1), b"junk")
        with closing(judge_all(rows, 1)) as found:
            assert [verdict.probe is None for verdict in islice(found, 3)] == [True, True, False]


def test_a_loader_downloads_the_rows_of_its_own_next_batches(s3, clips, tmp_path, monkeypatch):
    monkeypatch.setattr("cineloom.modules.datasets.video.clips.in_background", lambda work: work())
    monkeypatch.setattr("cineloom.engine.data.loader.EXPECTED_BATCHES", 2)
    keys = ["data.batch_sizes={1: 1, 4: 1}", f"data.download_dir={tmp_path}"]
    with opened(tmp_path, s3.bucket(clips), *keys) as (splits, batches):
        batches.produce(1), batches.produce(5)
        rows = [draw.row for g in (1, 5, 9, 13) for draw in batches.order.draws(g)]
        assert downloaded(s3) == set(names(splits["train"], rows)) and len(rows) == 4


def test_each_key_is_foreseen_once():
    ahead = Lookahead(2)
    assert [ahead.reach(key) for key in (3, 7, 11, 12, 0)] == [[3], [7, 11, 15], [19], [12, 13, 14], [0]]


@pytest.mark.parametrize(
    ("kind", "files", "inner"),
    [
        ("TextDataset", {"b.txt": "two " * 99, "a/z.TXT": "one", "a.b/y.txt": "more", ".x.txt": "no"}, ""),
        ("InflectionDataset", {"de-train": "go\twent\tV;PST\n", "de-dev": "see\tsaw\tV;PST\n"}, ""),
        ("InflectionDataset", {"a.src": "<PST> g o\n", "a.TGT": "w e n t\n"}, "/a"),
    ],
)
def test_data_sets_of_text_have_the_rows_of_a_local_folder(s3, tmp_path, kind, files, inner):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def fingerprints(top):
        with opened(tmp_path, f"{top}{inner}", f"data.dataset={{type: {kind}}}") as (splits, _):
            return {split: dataset.fingerprint() for split, dataset in splits.items()}

    assert fingerprints(s3.bucket(tmp_path)) == fingerprints(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        ["data.dataset={type: InflectionDataset, sample_set: made_up_language}"],
        ["data.path=CLIPS", "data.aspect_buckets=[[32, 16]]", "data.shorter_frame_lens=[2]"],
    ],
)
def test_a_rank_needs_nothing_from_rank_zeros_folder(clips, tmp_path, monkeypatch, keys):
    cfg = load_config(runs.TINY, [key.replace("CLIPS", str(clips)) for key in keys])

    def rows(folder, on_main):
        monkeypatch.setattr(World, "on_main", on_main)
        with open_splits(cfg.data, folder, cfg.seed, World(torch.device("cpu"))) as splits:
            pools = splits["train"].pools(Slots(cfg.data).buckets[1])
            return splits["train"].fingerprint(), [list(pool.rows) for pool in pools]

    said = []
    rows(tmp_path / "first", lambda _, action: action())  # an earlier start has left its files
    expected = rows(tmp_path / "first", lambda _, action: said.append(action()) or said[-1])
    shutil.rmtree(tmp_path / "first")
    assert rows(tmp_path / "second", lambda _, action: said.pop(0)) == expected


def test_a_url_stays_a_url_and_names_the_run():
    cfg = load_config(runs.TINY, ["data.path=s3://bucket/set/list.csv"])
    assert (cfg.data.path, Path(cfg.run_dir).name) == ("s3://bucket/set/list.csv", "tiny-set-list")
    with pytest.raises(UserError, match="run_dir: should be a local path"):
        load_config({"TASK_TYPE": "train_t2v_entrance", "log_dir": "s3://bucket/logs"})
