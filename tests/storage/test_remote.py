import pickle
import threading
from itertools import chain, repeat

import pytest
from support.s3 import SECRET

import cineloom.tools.api  # noqa: F401  (registers the built-in components)
from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError
from cineloom.utils.storage.failures import LocalFault, Unreachable
from cineloom.utils.storage.remote import Remote
from cineloom.utils.storage.urls import without_secrets


@pytest.fixture(params=["s3", "file", "memory"])
def folder(request, tmp_path):
    if request.param == "s3":
        return Remote(request.getfixturevalue("s3").bucket()) / "top"
    return Remote(f"{request.param}://{tmp_path}/top")


def test_files_are_written_listed_read_and_removed(folder, tmp_path):
    assert folder.files() == {}
    (tmp_path / "up").write_bytes(b"0123456789")
    (folder / "a b/[é]*.bin").upload(tmp_path / "up")
    (folder / "z").write_bytes(b"z")
    (folder.parent / "top2/other").write_bytes(b"other")
    (folder / "z").copy_to(folder / "new/z")
    assert {name: entry.size for name, entry in folder.files().items()} == {
        "a b/[é]*.bin": 10,
        "new/z": 1,
        "z": 1,
    }
    assert (folder / "a b").info().is_folder
    assert {name: entry.is_folder for name, entry in folder.children().items()} == {
        "a b": 1,
        "new": 1,
        "z": 0,
    }
    assert folder.children()["z"] == folder.files()["z"] == (folder / "z").info()
    assert (folder / "a b/[é]*.bin").read_bytes(2, 5) == b"234"
    pickle.loads(pickle.dumps(folder / "a b/[é]*.bin")).download(tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == b"0123456789"
    folder.remove(["z", "never there"])
    with pytest.raises(FileNotFoundError, match="top/z"):
        (folder / "z").download(tmp_path / "gone")
    assert not list(tmp_path.glob("*gone"))


def test_only_the_first_to_create_a_file_has_it(folder):
    assert [(folder / "lock").create(text) for text in (b"first", b"second")] == [True, False]
    assert (folder / "lock").read_bytes() == b"first"


def test_a_missing_local_folder_is_not_taken_for_a_missing_object(s3, tmp_path):
    (file := Remote(s3.bucket()) / "a").write_bytes(b"a")
    with pytest.raises(LocalFault):
        file.download(tmp_path / "no folder" / "a")


@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, "cut"])
def test_passing_failures_are_waited_out(s3, tmp_path, fault):
    (file := Remote(s3.bucket()) / "a").write_bytes(content := bytes(range(256)) * 100)
    faults = chain([fault] * 2, repeat(None))
    s3.fault = lambda method, path: next(faults)
    file.download(tmp_path / "a")
    assert (tmp_path / "a").read_bytes() == content


def test_a_server_that_is_away_is_waited_for_and_never_means_a_missing_file(s3):
    (file := Remote(s3.bucket()) / "a").write_bytes(b"a")
    with s3.away(), pytest.raises(Unreachable, match="no answer within"):
        Remote(file.url, 0.1).info()
    s3.stop()
    threading.Timer(0.5, s3.start).start()
    assert file.read_bytes() == b"a"


def test_a_refusal_is_not_tried_again(s3):
    file = Remote(s3.bucket()) / "a"
    s3.fault = lambda method, path: 403
    s3.requests.clear()
    with pytest.raises(UserError, match="cannot be written"):
        file.write_bytes(b"a")
    assert len([request for request in s3.requests if request[0] == "PUT"]) == 1


@pytest.mark.parametrize("key", ["data.path", "checkpoint.mirror", "init_from", "run_dir", "data.cache"])
@pytest.mark.parametrize("url", ["s3://name:hunter2/x@b/c", "https://127.0.0.1/c?X-Amz-Signature=hunter2"])
def test_credentials_in_a_url_are_refused_without_being_repeated(key, url):
    with pytest.raises(UserError, match=f"^{key}: ") as refusal:
        load_config("t2v", [f"{key}={url}"])
    assert "hunter2" not in str(refusal.value)


def test_urls_stay_urls_or_are_refused():
    assert load_config("t2v", ["data.path=s3://b/x/"]).data.path == "s3://b/x"
    with pytest.raises(UserError, match=r"unknown protocol\. Did you mean 's3"):
        load_config("t2v", ["data.path=S3://b/x"])
    with pytest.raises(UserError, match=r"run_dir: should be a local path.*checkpoint\.mirror"):
        load_config("t2v", ["run_dir=s3://b/x"])


def test_messages_lose_the_secrets_of_the_environment(s3):
    assert without_secrets(f"{SECRET} at http://127.0.0.1:9000/a@b") == "*** at http://127.0.0.1:9000/a@b"
