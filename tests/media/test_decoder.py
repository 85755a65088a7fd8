"""A `Decoder` contains hangs and crashes, and its child never outlives it."""

import hashlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.clips import painted_indices, write_clip

import cineloom
from cineloom.utils.errors import RunError, Unfit, Unreadable
from cineloom.utils.media import decord_backend
from cineloom.utils.media.decoder import Decoder
from cineloom.utils.media.read import probe, read_clip
from cineloom.utils.media.types import Crop, MediaFile

IMPORT = f"import sys; sys.path.insert(0, {str(Path(cineloom.__file__).parent.parent)!r})\n"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return MediaFile(str(write_clip(tmp_path_factory.mktemp("clip") / "a.mp4", 16)))


@pytest.fixture
def decoder():
    with Decoder() as decoder:
        yield decoder


@pytest.fixture
def endless(tmp_path):
    """A sparse file that takes minutes to hash."""
    with (tmp_path / "endless").open("wb") as file:
        file.truncate(1 << 38)
    yield MediaFile(file.name)
    Path(file.name).unlink()


def ends(pid):
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_the_child_gives_the_same_answers_and_errors(decoder, clip, tmp_path, monkeypatch):
    assert decoder.pid is None
    assert decoder.probe(clip) == decoder.verify(clip) == probe(clip)
    assert decoder.digest(clip) == hashlib.sha256(Path(clip.path).read_bytes()).hexdigest()
    pixels = decoder.read(clip, 4, 8, 0.5, (400, 240), Crop(flip=True))
    assert np.array_equal(pixels, read_clip(clip, 4, 8, 0.5, (400, 240), crop=Crop(flip=True)))
    assert pixels.flags.writeable
    pid = decoder.pid
    with pytest.raises(Unfit, match="too short"):
        decoder.read(clip, 99, 8)
    with pytest.raises(Unreadable, match="missing"):
        decoder.probe(MediaFile(str(tmp_path / "gone.mp4")))
    monkeypatch.chdir(Path(clip.path).parent)
    assert decoder.probe(MediaFile("a.mp4")) == probe(clip)
    assert decoder.pid == pid
    assert not any("libtorch" in area.path for area in psutil.Process(pid).memory_maps())


def test_a_hang_times_out_and_the_next_call_works(clip):
    with Decoder(timeout=1) as decoder:
        decoder.probe(clip)
        pid = decoder.pid
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(Unreadable, match="timed out"):
            decoder.read(clip, 2, 8)
        assert ends(pid)
        assert painted_indices(decoder.read(clip, 2, 8)) == [0, 1]


def test_long_work_outlasts_the_timeout_and_a_crash_costs_only_that_call(clip, endless):
    with Decoder(timeout=1) as decoder:
        decoder.probe(clip)
        threading.Timer(1.5, os.kill, (decoder.pid, signal.SIGKILL)).start()
        with pytest.raises(Unreadable, match="decoder crashed: signal 9"):
            decoder.digest(endless)
        assert decoder.probe(clip).duration == 2


def test_a_child_that_died_between_calls_is_no_fault_of_the_next_file(decoder, clip):
    decoder.probe(clip)
    os.kill(decoder.pid, signal.SIGKILL)
    assert ends(decoder.pid)
    assert decoder.probe(clip).duration == 2


def test_the_child_outlasts_the_signals_that_end_training_gently(decoder, clip):
    decoder.probe(clip)
    pid = decoder.pid
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        os.kill(pid, number)
    assert (decoder.probe(clip).duration, decoder.pid) == (2, pid)


def use_copy(decoder, clip, results):
    results.put((painted_indices(decoder.read(clip, 2, 8)), decoder.pid))
    decoder.close()


def test_forked_and_pickled_copies_have_children_of_their_own(decoder, clip):
    decoder.probe(clip)
    pid = decoder.pid
    assert pickle.loads(pickle.dumps(decoder)).pid is None
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    worker = context.Process(target=use_copy, args=(decoder, clip, results), daemon=True)
    worker.start()
    indices, other = results.get(timeout=60)
    worker.join()
    assert indices == [0, 1]
    assert other != pid
    assert (decoder.probe(clip).duration, decoder.pid) == (2, pid)


def test_a_dropped_decoder_ends_its_child(clip):
    decoder = Decoder()
    decoder.probe(clip)
    pid = decoder.pid
    del decoder
    assert ends(pid)


@pytest.mark.parametrize(
    "work", ["time.sleep(600)", "decoder.digest(endless)", "decoder.read(clip, Spin(), 8)"]
)
def test_the_child_ends_when_its_owner_is_killed(clip, endless, tmp_path, work):
    # A frame count that spins in native code when the child looks at it, as a stuck decoder does.
    (tmp_path / "spin.py").write_text("class Spin(int):\n    def __int__(self): return sum(range(10**13))\n")
    script = f"""{IMPORT}import time
from spin import Spin
from cineloom.utils.media.decoder import Decoder, MediaFile
decoder, clip, endless = Decoder(timeout=1), {clip!r}, {endless!r}
decoder.probe(clip)
print(decoder.pid, flush=True)
{work}"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as owner:
        pid = int(owner.stdout.readline())
        time.sleep(0.2)
        owner.kill()
    assert owner.returncode == -signal.SIGKILL
    assert ends(pid)


@pytest.mark.parametrize("executable", ["/bin/false", "/no/such/python"])
def test_a_child_that_cannot_start_stops_the_run(decoder, clip, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(RunError, match="cannot start"):
        decoder.probe(clip)


def test_decord_reads_a_plain_file_and_hands_over_a_scaled_one(clip, monkeypatch):
    pytest.importorskip("decord")
    read_clip(clip, 1, 8, backend="decord")
    calls, decode = [], decord_backend._decode
    monkeypatch.setattr(decord_backend, "_decode", lambda *args: calls.append(args[1]) or decode(*args))
    for size in (None, (48, 48), (32, 24)):
        assert np.array_equal(
            read_clip(clip, 3, 4, 1, size, backend="decord"), read_clip(clip, 3, 4, 1, size)
        )
    assert calls == [[8, 10, 12]] * 2


def test_without_decord_pyav_reads_and_a_warning_says_so(clip):
    script = f"""{IMPORT}sys.modules["decord"] = None
from cineloom.utils.media.read import read_clip
print(read_clip({clip.path!r}, 2, 8, backend="decord").shape, "torch" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "(2, 48, 64, 3) False\n"
    assert "decord cannot be loaded" in result.stderr
