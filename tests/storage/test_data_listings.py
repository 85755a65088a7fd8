"""A listing in object storage has the rows of the same files in a folder, and costs few requests."""

import io
import threading
import uuid

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from support.layouts import WRITERS, tar

from cineloom.modules.datasets.listing import read_listing
from cineloom.modules.datasets.video.sources import read_training
from cineloom.utils.errors import Unreadable, UserError
from cineloom.utils.storage.paths import Storage

PAIRS = [("10", "A cat, asleep"), ("2", "Crème brûlée"), ("33", "007")]
CLIPS = {f"videos/{name}.mp4": f"clip {name}" for name, _ in PAIRS}


def parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"path": [f"{i}.mp4" for i, _ in PAIRS], "text": [c for _, c in PAIRS]}), buffer)
    return buffer.getvalue()


SHARDS = {
    "s/000.tar": tar({"a.mp4": b"first", "a.txt": b"One", "a.mask.png": b"its mask"}),
    "s/001.tar": tar({"b.json": b'{"text": "Two", "pad": "%s"}' % (b"x" * 20_000), "b.mp4": b"second"}),
    "s/.hidden.tar": b"junk",
}
SIDECARS = {"b.mp4": "b", "b.txt": "B", "a b/é[1].MP4": "e", "a b/é[1].json": '{"caption": ["x", "y"]}'}
SIDECARS |= {"a b/c/red_fox.jpg": "fox", "a b/._red.jpg": "junk", "a.b/z.png": "z"}

# The files, the layout, and the source's keys as places below the top.
CASES = {key: (CLIPS | write(PAIRS), layout, {"path": ""}) for key, (layout, write) in WRITERS.items()} | {
    "parquet": (CLIPS | {"clips.parquet": parquet()}, "opensora", {"path": "/clips.parquet"}),
    "sidecars": (SIDECARS, "sidecars", {"path": ""}),
    "kohya": ({"3_fox/a.jpg": "a", "3_fox/a-masklabel.png": "mask"}, "kohya", {"path": ""}),
    "one_file": (SIDECARS, "sidecars", {"path": "/b.mp4"}),
    "masks": (SIDECARS | {"m/b.png": "mask"}, "sidecars", {"path": "", "masks": "/m"}),
    "root": (CLIPS | {"l/a.txt": "../videos/./2.mp4|||x"}, "vgen", {"path": "/l/a.txt", "root": "/videos"}),
    "nested": (
        {f"{split}/{name}": text for split in ("train", "test") for name, text in CLIPS.items()}
        | {f"{split}/metadata.csv": "file_name,text\n2.mp4,x" for split in ("train", "test")},
        "huggingface",
        {"path": ""},
    ),
    "shards": (SHARDS, "webdataset", {"path": "", "masks": ""}),
    "shard_glob": (SHARDS, "webdataset", {"path": "/**/*.tar"}),
    "shard_braces": (SHARDS, "webdataset", {"path": "/s/{000..001}.tar"}),
}


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


@pytest.fixture
def in_memory():
    """Writes {name: text or bytes} into a new bucket of fsspec's `memory://`, and gives its URL."""
    fs, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"

    def write(files):
        fs.pipe({f"{url}/{name}": as_bytes(content) for name, content in files.items()})
        return url

    yield write
    for path in fs.find(url):
        fs.rm_file(path)


def content(file):
    if file is None:
        return None
    with file.open() as source:
        return source.read()


def samples(listing):
    rows = range(len(listing))
    return [
        (listing.name(n), listing.captions(n), content(listing.file(n)), content(listing.mask(n)))
        for n in rows
    ]


@pytest.mark.parametrize(
    ("case", "protocol"),
    [*((case, "memory") for case in CASES), *((case, "s3") for case in ("masks", "root", "shard_glob"))],
)
def test_every_layout_gives_the_samples_of_a_local_folder(s3, in_memory, tmp_path, case, protocol):
    files, layout, keys = CASES[case]
    tops = written(tmp_path, files), s3.bucket(tmp_path) if protocol == "s3" else in_memory(files)
    local, remote = (read_listing(**{key: f"{top}{place}" for key, place in keys.items()}) for top in tops)
    assert remote.layout == layout and remote.file(0).path.startswith(f"{protocol}://")
    assert samples(remote) == samples(local)
    assert (remote.fingerprint(), remote.notes, remote.splits) == (
        local.fingerprint(),
        local.notes,
        local.splits,
    )


@pytest.mark.parametrize("place", ["", "/walk"])
def test_a_frame_folder_is_one_clip(in_memory, place):
    url = in_memory({"walk/0.png": "0", "walk/1.png": "1", "walk.txt": "walks"})
    listing = read_listing(url + place)
    assert (listing.captions(0), listing.file(0).path, listing.file(0).length()) == (
        ["walks"],
        f"{url}/walk",
        2,
    )


def test_a_tree_of_over_a_thousand_files_is_listed_in_a_few_requests(s3):
    url = s3.bucket()
    for number in range(1100):  # a request for each would take many seconds
        s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(url[5:], f"{number // 2}/{number}.mp4", b"clip")
    s3.requests.clear()
    listing = read_listing(url)
    assert len({listing.file(row).signature() for row in range(len(listing))}) == 1100
    assert len(s3.requests) == 3  # the top folder, and two pages of everything


def test_sidecars_are_fetched_side_by_side_and_only_once(s3, tmp_path):
    url = s3.bucket(written(tmp_path, {f"{n}.{kind}": str(n) for n in range(4) for kind in ("mp4", "txt")}))
    together = threading.Barrier(4, timeout=60)

    def wait_for_the_others(method, path):
        if path.endswith(".txt"):
            together.wait()

    s3.fault = wait_for_the_others
    first = read_listing(url)
    s3.requests.clear()
    assert read_listing(url).fingerprint() == first.fingerprint() and not together.broken
    assert s3.requests == [("GET", url[4:])]


def test_a_shard_is_skimmed_once_and_its_members_are_fetched_alone(s3, tmp_path):
    members = {
        f"{n}.{kind}": bytes([65 + n]) * size for n in range(4) for kind, size in (("mp4", 10**6), ("txt", 3))
    }
    url = s3.bucket(written(tmp_path / "data", {"a.tar": tar(members)}))
    folder = tmp_path / "downloads"
    listing = read_listing(url, storage=Storage(str(folder)))
    assert s3.requests.count(("GET", f"{url[4:]}/a.tar")) == 5  # a piece at each end of each clip
    assert content(listing.file(2)) == members["2.mp4"]
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 1.1e6

    s3.requests.clear()
    again = read_listing(url, storage=Storage(str(folder)))
    assert (again.captions(2), content(again.file(2))) == (["CCC"], members["2.mp4"])
    assert s3.requests == [("GET", url[4:])]


def test_a_listing_may_name_objects_and_local_files_but_no_web_page(in_memory, tmp_path):
    url, local = in_memory({"far/a.MP4": "far"}), written(tmp_path, {"b.mp4": "near"}) / "b.mp4"
    rows = (
        f"path,text\n{url}/far/a.mp4,A\n{local},B\n{url}/gone.mp4,C\nhttp://me:hunter2@127.0.0.1:9/d.mp4,D\n"
    )
    written(tmp_path, {"train/metadata.csv": rows}), in_memory({"list.csv": rows})
    for listing in map(read_listing, (tmp_path / "train", f"{url}/list.csv")):
        assert [content(listing.file(row)) for row in (0, 1)] == [b"far", b"near"]
        for row in (2, 3):
            with pytest.raises(Unreadable, match="missing"):
                listing.file(row).signature()
        assert "hunter2" not in str(listing.file(3))


def test_rows_with_whole_urls_are_held_out_as_those_with_whole_paths(in_memory, tmp_path):
    def held_out(top):
        _, rows = read_training(top, Storage(), 0.3)
        return rows.parts[0].rows.tolist()

    def listing(top):
        return {"list.txt": "".join(f"{top}/{number}.mp4|||x\n" for number in range(30))}

    url = in_memory(listing(in_memory({"0.mp4": "clip"})))
    assert held_out(url) == held_out(str(written(tmp_path, listing(tmp_path) | {"0.mp4": "clip"})))


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"a.mp4": "a"}, "/clips", "/clips does not exist"),
        ({"a.tar": "junk" * 200}, "", "a.tar is cut off"),
        ({"0.tar": ""}, "/{0..1}.tar", r"1.tar is missing"),
        (
            {"a.csv": "path,text\ns3://me:hunter2@b/a.mp4,x"},
            "/a.csv",
            r"s3://\*\*\*@b/a.mp4 holds credentials",
        ),
    ],
)
def test_mistakes_are_named(in_memory, files, path, message):
    with pytest.raises(UserError, match=message):
        read_listing(in_memory(files) + path)
