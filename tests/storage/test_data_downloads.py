"""The folder of downloads, and objects read through it."""

import errno
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support.clips import write_clip

from cineloom import read_clip
from cineloom.modules.datasets.listing.files import media_file
from cineloom.modules.datasets.video.findings import in_parallel
from cineloom.utils.errors import RunError, Unreadable
from cineloom.utils.media.decoder import Decoder
from cineloom.utils.media.read import probe
from cineloom.utils.media.types import MediaFile
from cineloom.utils.storage import downloads, objects, waiting
from cineloom.utils.storage.downloads import Downloads
from cineloom.utils.storage.paths import Storage

SIZE = 4096
FORK = multiprocessing.get_context("fork")


def body(key, size=SIZE):
    return key.encode().ljust(size, b".")


def fetch(store, key, fetched, size=SIZE):
    """The open entry. `fetched` gains the key if it had to be written."""
    return store.open(key, size, lambda file: (fetched.append(key), file.write(body(key, size))))


def held(folder):
    return sum(path.stat().st_size for path in folder.glob("v1/??/*"))


def test_the_least_recently_used_go_first_but_never_one_in_use(tmp_path):
    store, fetched = Downloads(tmp_path, 5 * SIZE), []
    with fetch(store, "in use", fetched) as kept:
        os.utime(kept.name, (0, 0))
        for number in range(20):
            with fetch(store, "favourite", fetched), fetch(store, str(number), fetched) as other:
                os.utime(other.name, (1, 1 + number))  # the clock may be too coarse to order them
            assert held(tmp_path) <= 5 * SIZE
        assert Path(kept.name).read_bytes() == body("in use")
    assert fetched.count("favourite") == 1


def test_a_file_above_the_limit_is_read_and_evicts_nothing(tmp_path):
    store, fetched = Downloads(tmp_path, 2 * SIZE), []
    fetch(store, "small", fetched).close()
    for _ in range(2):
        with fetch(store, str(tmp_path), fetched, 3 * SIZE) as file:
            assert Path(file.name).read_bytes() == body(str(tmp_path), 3 * SIZE)
    assert held(tmp_path) == SIZE and len(fetched) == 2


def test_files_in_use_never_take_the_folder_beyond_its_limit(tmp_path):
    store, keys = Downloads(tmp_path, 2 * SIZE), [f"{tmp_path}/{number}" for number in range(4)]
    with ExitStack() as stack:
        files = [stack.enter_context(fetch(store, key, [])) for key in keys]
        store.prepare("ahead", SIZE, lambda file: pytest.fail("there is no room to keep it"))
        assert [Path(file.name).read_bytes() for file in files] == [*map(body, keys)]
        assert held(tmp_path) == 2 * SIZE


def test_what_was_remembered_is_made_again_if_it_is_damaged(tmp_path):
    store, versions = Downloads(tmp_path, 10**6), iter([b"first", b"second", b"third"])

    def remembered():
        return store.remembered("index", lambda _: next(versions))

    assert remembered() == remembered() == b"first"
    os.truncate(next(tmp_path.glob("v1/??/*")), 6)
    assert [remembered() for _ in range(3)] == [b"second", b"third", b"third"]


def test_it_leaves_half_of_the_free_space(tmp_path, monkeypatch):
    real = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: real._replace(free=8 * SIZE - held(tmp_path)))
    for number in range(10):
        fetch(Downloads(tmp_path, 10**9), str(number), []).close()
    assert 0 < held(tmp_path) <= 4 * SIZE


def _read_many(folder, seed):
    store = Downloads(folder, 6 * SIZE)
    for key in map(str, np.random.default_rng(seed).integers(16, size=60)):
        with fetch(store, key, []) as file:
            assert file.name.startswith(str(folder)) and Path(file.name).read_bytes() == body(key)


def test_processes_that_evict_each_others_files_all_read_whole_ones(tmp_path):
    readers = [FORK.Process(target=_read_many, args=(tmp_path, seed)) for seed in range(4)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0] * 4 and held(tmp_path) <= 6 * SIZE


def test_readers_that_come_together_share_one_download(tmp_path):
    store, fetched, start = Downloads(tmp_path, 10**6), [], threading.Barrier(8)

    def read(_):
        start.wait()
        with fetch(store, "a", fetched) as file:
            return file.readall()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read, range(8))) == {body("a")} and fetched == ["a"]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_suspended_download_neither_counts_nor_blocks(tmp_path, monkeypatch, blow):
    def half(file):
        file.write(b"half"), file.flush()
        os.kill(os.getpid(), blow)

    monkeypatch.setattr(downloads, "STALLED_SECONDS", 0.05)
    store, key = Downloads(tmp_path, 10**6), str(tmp_path)
    (writer := FORK.Process(target=store.open, args=(key, SIZE, half))).start()
    try:
        os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        with fetch(store, key, []) as file:
            assert file.readall() == body(key)
    finally:
        writer.kill(), writer.join()
    fetch(Downloads(tmp_path, SIZE), "another", []).close()
    assert not list(tmp_path.rglob("*.part"))


def test_with_every_disk_full_a_download_stays_in_memory(tmp_path, monkeypatch, caplog):
    def full(*arguments, **named):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full), monkeypatch.setattr(tempfile, "TemporaryFile", full)
    store = Downloads(tmp_path, 10**6)
    for key in (f"{tmp_path}/a", f"{tmp_path}/b"):
        with fetch(store, key, []) as file:
            assert Path(file.name).read_bytes() == body(key)
    assert held(tmp_path) == 0 and caplog.text.count("No space left") == 1
    with pytest.raises(RunError, match="no room for a download"):
        store.open("c", SIZE, full)


@pytest.fixture
def clip(s3, tmp_path):
    """A local clip, and what gives its copy in a bucket to a new job."""
    (tmp_path / "data").mkdir()
    path = write_clip(tmp_path / "data" / "a.mp4", 8)
    url = f"{s3.bucket(path.parent)}/a.mp4"
    return MediaFile(str(path)), lambda **keys: media_file(Storage(str(tmp_path / "downloads"), **keys), url)


def test_a_warm_read_makes_no_request_and_a_changed_object_is_fetched_again(s3, clip):
    local, remote = clip
    file = remote()
    assert file.digest() == local.digest()
    s3.requests.clear()
    assert probe(file) == probe(local) and not s3.requests
    assert np.array_equal(read_clip(file.path, 2, 8), read_clip(local.path, 2, 8))
    s3.fs.pipe(file.path, b"x" * local.length())
    assert remote().signature() != file.signature() and remote().open().read() == b"x" * local.length()


@pytest.mark.parametrize("size", [0, 10, 10**5])
def test_an_object_replaced_in_mid_download_is_never_a_mixture(s3, clip, monkeypatch, size):
    local, remote = clip
    file, old, gets = remote(), local.open().read(), []

    def replace(method, path):
        if method == "GET" and not gets.append(path) and len(gets) == 2:
            s3.fs.pipe(file.path, b"x" * size)

    monkeypatch.setattr(objects, "CHUNK_BYTES", len(old) // 2 + 1 if size < 10**5 else len(old) - 1)
    s3.fault = replace
    with file.local_copy() as copy:
        assert Path(copy.path).read_bytes() == b"x" * size
    s3.fs.pipe(file.path, old)
    assert remote().open().read() == old


def test_failures_that_pass_are_no_fault_of_the_file_and_do_not_time_out(
    s3, clip, decoding_here, monkeypatch
):
    monkeypatch.setattr(Decoder, "_call", decoding_here)
    local, remote = clip
    faults = [503, "cut", 500, 429]

    def fault(method, path):
        if method == "GET" and faults:
            time.sleep(0.55)  # together, they outlast the timeout
            return faults.pop()
        return None

    s3.fault = fault
    with Decoder(timeout=2) as decoder:
        assert np.array_equal(decoder.read(remote(), 2, 8), read_clip(local, 2, 8))
    assert not faults


def test_a_copy_that_is_deleted_under_the_decoder_is_fetched_again(
    clip, tmp_path, decoding_here, monkeypatch
):
    def delete_first(decoder, *request):
        shutil.rmtree(tmp_path / "downloads", ignore_errors=True)
        return decoding_here(decoder, *request)

    monkeypatch.setattr(Decoder, "_call", delete_first)
    local, remote = clip
    with Decoder() as decoder:
        assert decoder.digest(remote()) == local.digest()


def test_the_threads_of_a_check_that_ends_do_not_wait_for_their_server(s3, clip, monkeypatch):
    monkeypatch.setattr(waiting, "SLOW_SECONDS", 0.01)
    (file := clip[1]()).signature()
    asked, over, answered = threading.Event(), threading.Event(), []
    s3.fault = lambda *_: asked.set() or answered.append(over.wait(30))
    results = in_parallel(
        lambda _, is_slow: file.digest() if is_slow else asked.wait(30), [False, True], 2, 1
    )
    assert next(results)
    results.close()
    assert not answered
    over.set()


def test_an_object_that_is_gone_is_missing_but_a_server_that_is_gone_ends_the_run(s3, clip):
    _, remote = clip
    (file := remote(patience=0.1)).signature()
    with s3.away(), pytest.raises(RunError, match="no answer"):
        probe(file)
    s3.fs.rm(file.path)
    with pytest.raises(Unreadable, match="missing"):
        probe(file)
