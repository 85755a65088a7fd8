import gc
import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side and start several ranks each; threads would only fight over the cores.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or every new process would compile the source again
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, every job would inherit its being ignored

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking torch's objects, while they are imported and afterwards."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """A test of minutes starts first, or the other workers would end up waiting for it."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(scope="session", autouse=True)
def private_cache_home(tmp_path_factory):
    """Keeps what `check` finds out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache_home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def decoding_here():
    """Spares the runs in this process their decoders' start. Gives the method that it replaces."""
    from support.jobs import decode_here

    from cineloom.utils.media.decoder import Decoder

    with pytest.MonkeyPatch.context() as patch:
        real = Decoder._call
        patch.setattr(Decoder, "_call", decode_here)
        yield real


@pytest.fixture(autouse=True)
def decoder_processes(request, decoding_here, monkeypatch):
    """The tests of reading media and data have real decoders."""
    if request.path.parent.name in ("media", "data"):
        monkeypatch.setattr("cineloom.utils.media.decoder.Decoder._call", decoding_here)


@pytest.fixture(scope="session")
def outside_data():
    """The folder of public test data that the project does not ship."""
    folder = os.environ.get("CINELOOM_TEST_DATA")
    if not folder:
        pytest.skip("CINELOOM_TEST_DATA does not name a folder of outside test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Twelve captioned one-second clips. Tests must not change them."""
    from support.runs import write_clips

    return write_clips(tmp_path_factory.mktemp("clips"), 12)


@pytest.fixture(scope="session")
def s3_server():
    from support.s3 import Server

    yield (server := Server())
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An S3 server on loopback, at which this process and the jobs that it starts are aimed."""
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    s3_server.requests.clear()
    yield s3_server
    s3_server.fault = None


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not on PATH")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)
