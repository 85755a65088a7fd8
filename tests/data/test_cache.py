import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import jobs, runs
from support.data import PLUGINS, Events, of_kind, write_untidy

from cineloom import AUTO_ENCODER
from cineloom.engine.distributed.world import World
from cineloom.modules.cache.store import BLOCK, FileStore
from cineloom.utils.errors import RunError

LATENT = [PLUGINS, "auto_encoder={type: TinyEncoder}", "embedder={type: TinyEmbedder, dim: 16, max_words: 4}"]
SPOILING = f"{PLUGINS[:-1]}, {Path(runs.__file__).with_name('cache_plugin.py')}]"


class Cache:
    """Runs commands that share one cache, each in a new run folder."""

    def __init__(self, folder, data, *overrides, copy_of=None):
        self.folder, self.data, self.events = folder / "cache", data, Events(folder / "events")
        self._overrides, self._runs = overrides, (folder / f"run{number}" for number in range(99))
        if copy_of is not None:
            shutil.copytree(copy_of.folder, self.folder)

    def run(self, command, *overrides, env=None, **options):
        self.run_dir = next(self._runs)
        overrides = [*LATENT, f"data.cache={self.folder}", *self._overrides, *overrides]
        arguments = runs.train_arguments(self.run_dir, self.data, *overrides)
        self.result = jobs.run(command, *arguments, env=self.events.env | (env or {}), **options)
        self.did = self.events.take()
        return self.run_dir

    def fill(self, *overrides, **options):
        self.run("cache", *overrides, **options)
        return self.result.out.splitlines()[-1]

    def spoilt(self, how, rank=0):
        return [SPOILING, f"hooks=[{{type: Spoil, folder: {self.folder}, how: {how}, on_rank: {rank}}}]"]

    def warnings(self):
        return [line for line in re.findall("warning: .*", self.result.err) if str(self.folder) in line]

    def files(self):
        return sorted(path for path in self.folder.rglob("*") if path.is_file())

    def size(self):
        return sum(-(-path.stat().st_size // 4096) * 4096 for path in self.files())


@pytest.fixture(scope="module")
def full(tmp_path_factory, clips):
    """A full cache, with what filling it said, and a run on it. Tests use copies."""
    cache = Cache(tmp_path_factory.mktemp("full"), clips)
    assert cache.fill() == "encoded 12, reused 0"
    cache.filling = cache.result
    cache.warm_run = cache.run("train")
    return cache


@pytest.fixture
def cold(tmp_path, clips):
    return Cache(tmp_path, clips)


@pytest.fixture
def warm(tmp_path, clips, full):
    return Cache(tmp_path, clips, copy_of=full)


def test_ranks_share_the_filling_and_count_validation_but_no_bad_files(tmp_path):
    listing, bad = write_untidy(tmp_path / "data", good=3)
    cache = Cache(tmp_path, listing, f"data.val_path={runs.write_clips(tmp_path / 'val', 2, seed=1)}")
    assert cache.fill(ranks=2) == "encoded 5, reused 0" == cache.result.out.strip()
    assert sum(map(int, of_kind("encode", cache.did))) == 5 * 8
    assert len(runs.json_lines(cache.run_dir / "rejected.jsonl")) == len(bad)
    assert cache.fill() == "encoded 0, reused 5"


def test_only_an_edited_caption_and_a_replaced_clip_are_encoded_again(tmp_path, clips, warm):
    warm.data = shutil.copytree(clips, tmp_path / "moved")
    clip, other = warm.data / "clip05.mp4", runs.write_clips(tmp_path / "other", 1, seed=9) / "clip00.mp4"
    old, new = (  # a trailing `free` box makes them equally long
        content + (9000 - len(content)).to_bytes(4) + b"free".ljust(9000 - len(content) - 4)
        for content in (clip.read_bytes(), other.read_bytes())
    )
    clip.write_bytes(old)
    assert warm.fill() == "encoded 1, reused 11"
    before = clip.stat()
    clip.write_bytes(new)
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    (warm.data / "clip02.txt").write_text("edited")
    assert warm.fill() == "encoded 2, reused 10"
    assert of_kind("embed", warm.did) == ["edited"] and of_kind("encode", warm.did) == ["4", "4"]
    assert len(set(of_kind("open", warm.did)) - {"clip05.mp4"}) <= 2  # to see that each bucket can be filled


@pytest.mark.parametrize(
    ("override", "env", "clips_again", "texts_again"),
    [
        ("embedder.max_words=5", {}, False, True),
        ("seed=0", {"ENCODER_SEED": 1}, True, False),
        ("train.precision=bf16", {}, True, True),
        ("data.resolution=[16, 8]", {}, True, False),
        ("data.sample_fps=[4, 4]", {}, True, False),
        ("data.dataset.crop=stretch", {}, True, False),
    ],
)
def test_a_change_reuses_nothing_that_it_affects(warm, override, env, clips_again, texts_again):
    assert warm.fill(override, env=env) == "encoded 12, reused 0"
    assert sum(map(int, of_kind("encode", warm.did))) == clips_again * 12 * (4 if "fps" in override else 8)
    assert len(of_kind("embed", warm.did)) == texts_again * 13  # with the null text


def test_cold_half_filled_and_warm_caches_give_one_run_which_agrees_with_no_cache(cold, full):
    runs.assert_same_state(cold.run("train"), full.warm_run)
    for path in cold.files()[::2]:
        path.unlink()
    runs.assert_same_state(cold.run("train"), full.warm_run)
    assert of_kind("encode", cold.did)
    assert runs.losses(cold.run("train", "data.cache=false")) == pytest.approx(
        runs.losses(full.warm_run), abs=1e-5
    )


def test_torn_and_garbled_files_are_encoded_again(warm, full):
    for number, path in enumerate(warm.files()):
        content = path.read_bytes()
        middle = len(content) // 2
        damages = [
            b"",
            content[:middle],
            b"\xff" * len(content),
            content[:middle] + b"?!" + content[middle + 2 :],
        ]
        path.write_bytes(damages[2 if path.parent.name == "usage" else number % 4])
    runs.assert_same_state(warm.run("train"), full.warm_run)
    assert len(warm.warnings()) == 1 and "damaged" in warm.warnings()[0]
    warm.fill()
    assert warm.fill() == "encoded 0, reused 12"


def test_a_cache_that_is_deleted_after_each_step_is_encoded_again_by_offloaded_encoders(cold, full):
    runs.assert_same_state(
        cold.run("train", *cold.spoilt("delete"), "train.offload_encoders=true"), full.warm_run
    )
    assert len(of_kind("embed", cold.did)) > 13 and not cold.warnings()


def test_several_ranks_and_workers_outlast_deletion_and_one_ranks_read_only_disk(cold):
    options, ranks = ["data.num_workers=1", "train.steps=4"], {"ranks": 2}
    deleted = cold.run("train", *options, *cold.spoilt("delete"), **ranks)
    assert not cold.warnings()
    shutil.rmtree(cold.folder, ignore_errors=True)
    runs.assert_same_state(cold.run("train", *options, *cold.spoilt("EROFS", rank=1), **ranks), deleted)
    assert len(cold.warnings()) == 1 and "Read-only" in cold.warnings()[0]


def test_a_full_disk_warns_once_in_training_and_fails_the_filling(cold, full):
    runs.assert_same_state(cold.run("train", *cold.spoilt("ENOSPC")), full.warm_run)
    assert len(cold.warnings()) == 1 and "No space left" in cold.warnings()[0]
    cold.run("train", SPOILING, "train.steps=2", env={"FULL_DISK": cold.folder}, ranks=2)
    assert len(cold.warnings()) == 1
    cold.run("cache", SPOILING, env={"FULL_DISK": cold.folder}, expect=1)
    assert f"error: data.cache: cannot write to {cold.folder}: No space left" in cold.result.err


def test_entries_that_cannot_be_opened_and_a_folder_that_cannot_be_made_cost_one_warning(warm, full):
    for path in warm.files()[::2]:
        path.unlink()
        path.mkdir()
    runs.assert_same_state(warm.run("train"), full.warm_run)
    assert len(warm.warnings()) == 1
    shutil.rmtree(warm.folder)
    warm.folder.touch()
    runs.assert_same_state(warm.run("train"), full.warm_run)
    assert len(warm.warnings()) == 1
    warm.run("cache", expect=2)
    assert "Not a directory" in warm.result.err and not warm.warnings()


def test_a_deleted_cache_has_its_room_again_unless_it_was_being_filled(tmp_path):
    store = FileStore(tmp_path / "cache", 3 * BLOCK, {}, World(torch.device("cpu")))
    for key in "abc":
        store.write(key, [b"value"])
    assert store.is_full and store.read("c") is None
    shutil.rmtree(store.folder)
    store.write("c", [b"value"])
    assert not store.is_full and store.read("c") == [b"value"]
    shutil.rmtree(store.folder)
    store.must_keep = True
    with pytest.raises(RunError, match="was deleted while"):
        store.write("d", [b"value"])


def test_machines_with_a_cache_each_train_as_with_a_shared_one(tmp_path, clips, warm):
    shared = warm.run("train", "train.steps=3", ranks=2)
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": jobs.free_port()}
    machines = []
    for rank, folder in enumerate([warm.folder, tmp_path / "other"]):
        options = [*LATENT, f"data.cache={folder}", "train.steps=3", "train.offload_encoders=true"]
        arguments = runs.train_arguments(tmp_path / "apart", clips, *options)
        machines.append(jobs.start("train", *arguments, env=place | {"RANK": rank}, decoders=False))
    results = [job.wait() for job in machines]
    assert [result.code for result in results] == [0, 0], results
    runs.assert_same_state(tmp_path / "apart", shared)
    assert any((tmp_path / "other").iterdir())


def test_a_kill_in_mid_fill_keeps_what_was_done(cold, full):
    cold.run("cache", env={"KILL_AT_CALL": 11}, expect=-signal.SIGKILL)
    assert cold.fill() == "encoded 8, reused 4"
    runs.assert_same_state(cold.run("train"), full.warm_run)


def test_with_a_full_cache_no_video_and_no_encoder_is_touched_between_previews(cold):
    options = ["data.dataset.flip=true", "data.val_fraction=0.2", "eval.every=2", "hooks=[{type: Steps}]"]
    cold.fill(*options)
    assert "as it is and flipped" in cold.result.err
    assert sum(map(int, of_kind("encode", cold.did))) == 2 * 12 * 8
    cached = cold.run("train", *options, "preview={every: 6, count: 1}")
    between = cold.did[cold.did.index("step 1") : cold.did.index("step 5")]
    assert between == ["step 1", "step 2", "step 3", "step 4"]
    assert of_kind("move", cold.did) == ["TinyEncoder"] and not of_kind("embed", cold.did)
    uncached = cold.run("train", *options, "data.cache=false")
    assert runs.metrics(cached) == [pytest.approx(line, abs=1e-4) for line in runs.metrics(uncached)]


def test_where_latents_cannot_be_kept_the_text_is(cold):
    override, cause = "data.dataset.crop=random", "random crop"
    assert cold.fill(override) == "encoded 12, reused 0"
    assert re.search(f"keeps text alone, since .*{cause}", cold.result.err) and not of_kind(
        "encode", cold.did
    )
    cached = cold.run("train", override)
    assert not of_kind("embed", cold.did)
    runs.assert_same_state(cached, cold.run("train", override, "data.cache=false"))


def test_the_estimate_comes_first_and_is_near_the_truth(full):
    estimate = re.search(r"about ([\d.]+) MB when full", full.filling.err)
    assert estimate.start() < full.filling.err.index("survey")
    assert float(estimate[1]) * 1e6 == pytest.approx(full.size(), rel=0.25)


def test_the_cap_holds_over_ranks_and_runs_and_changes_no_result(cold, full):
    cap = "data.cache_limit_gb=0.0002"
    encoded = int(re.match(r"encoded (\d+)", cold.fill(cap, ranks=2))[1])
    assert encoded < 12 and "data.cache_limit_gb" in cold.result.err
    runs.assert_same_state(cold.run("train", cap), full.warm_run)
    assert 100_000 < cold.size() <= 200_000 < full.size()


def test_bf16_is_kept_as_it_is(cold):
    first = cold.run("train", "train.precision=bf16")
    runs.assert_same_state(cold.run("train", "train.precision=bf16"), first)
    assert not of_kind("encode", cold.did)


def test_forked_workers_fill_the_cache_and_spawned_ones_read_it(cold, full):
    assert cold.fill("data.num_workers=2") == "encoded 12, reused 0"
    runs.assert_same_state(cold.run("train", "data.num_workers=1", env={"SPAWN_WORKERS": 1}), full.warm_run)
    assert not of_kind("encode", cold.did)


def test_short_clips_share_chunks_while_filling(tmp_path):
    data = runs.write_clips(tmp_path / "data", 8, frames=1)
    cache = Cache(tmp_path, data, "data={frame_lens: [1], sample_fps: [8]}")
    assert cache.fill() == "encoded 8, reused 0"
    assert of_kind("encode", cache.did) == ["4", "4"]


def test_an_embedder_need_not_be_a_module(tmp_path, clips):
    runs.train(tmp_path, clips, PLUGINS, "embedder={type: PlainEmbedder}", "data.cache=auto")
    assert runs.saved_steps(tmp_path) == [6]


def test_the_default_recipe_has_the_same_losses_with_and_without_its_cache(tmp_path, clips):
    def losses(name, *overrides):
        short = ["auto_encoder.fit_steps=5", "train.steps=10", "preview.every=0", "log.every=1"]
        small = ["auto_encoder.fit_batch_size=2", "data.batch_sizes={1: 4, 8: 2}", f"data.path={clips}"]
        jobs.run("train", "--cfg", "t2v", f"run_dir={tmp_path / name}", *short, *small, *overrides)
        return runs.losses(tmp_path / name)

    assert losses("cached") == pytest.approx(losses("uncached", "data.cache=false"), abs=1e-3)
    assert (tmp_path / "cached" / "cache").is_dir()


def test_latents_are_sampled_on_the_device_while_the_autoencoder_is_off_it():
    spec = {"type": "AutoencoderKL", "block_out_channels": [4], "norm_num_groups": 2, "layers_per_block": 1}
    assert AUTO_ENCODER.build(spec).sample_latents(torch.empty(1, 8, 1, 2, 2, device="meta")).is_meta
