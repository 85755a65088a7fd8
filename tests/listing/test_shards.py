import gzip

import pytest
from support.layouts import tar

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils.errors import UserError


def shard(number):
    return tar({f"{number}.mp4": b"video", f"{number}.txt": b"x"})


def test_members_with_one_stem_are_a_sample_read_in_place(write, samples):
    long = "é" * 80
    members = {
        "./a.txt": "Crème\r\n".encode("utf-16"),
        "./._a.mp4": b"junk",
        "__MACOSX/a.mp4": b"junk",
        "./a.jpg": b"thumbnail",
        "./a.MP4": b"first",
        "./a.json": b'{"caption": "unused"}',
        f"{long}/b.v1.png": b"second",
        f"{long}/b.json": b'{"text": "007"}',
        "c.mp4": b"third",
        "c.json": b'{"fps": 24}',
    }
    path = write({"s.tar": tar(members)}) / "s.tar"
    assert samples(path) == [
        ("s.tar/a.MP4", ["Crème"]),
        (f"s.tar/{long}/b.v1.png", ["007"]),
        ("s.tar/c.mp4", []),
    ]
    listing = read_listing(path)
    for row, content in enumerate([b"first", b"second", b"third"]):
        with listing.file(row).open() as member:
            assert member.read() == content
    assert (listing.file(0).member, listing.is_image.tolist()) == ("a.MP4", [False, True, False])


def test_a_key_ends_at_the_first_dot_unless_the_whole_stem_has_a_caption(write, samples):
    texts = {"002.txt": b"two", "003.caption.txt": b"three", "22.txt": b"a", "22.05.txt": b"b", "4.txt": b"c"}
    pictures = ["002.mask.png", "002.depth.png", "002.jpg", "003.jpg", "22.jpg", "22.05.jpg", "4.image.jpg"]
    folder = write({"s.tar": tar(texts | dict.fromkeys([*pictures, "4.mask.png"], b""))})
    assert [(name[6:], caption) for name, (caption,) in samples(folder)] == [
        ("002.jpg", "two"),
        ("003.jpg", "three"),
        ("22.jpg", "a"),
        ("22.05.jpg", "b"),
        ("4.image.jpg", "c"),
    ]
    listing = read_listing(folder)
    assert [listing.mask(row).member for row in (0, 4)] == ["002.mask.png", "4.mask.png"]
    assert [warning.rpartition(" ")[2] for warning in listing.warnings] == ["s.tar/002.depth.png"]


def test_caption_column_reads_the_json_member(write, samples):
    folder = write({"s.tar": tar({"a.mp4": b"", "a.txt": b"x", "a.json": b'{"long": "y"}'})})
    assert samples(folder, caption_column="long") == [("s.tar/a.mp4", ["y"])]


@pytest.mark.parametrize("pattern", ["", "*.tar", "{008..010}.tar", "{008,009,010}.tar"])
def test_a_folder_a_glob_and_a_range_give_the_same_rows(write, samples, pattern):
    extras = {"008.parquet": b"PAR1", "008_stats.json": '{"count": 1}', "._008.tar": b"junk"}
    folder = write({f"{number:03}.tar": shard(number) for number in (10, 9, 8)} | extras)
    assert samples(folder / pattern) == [(f"{number:03}.tar/{number}.mp4", ["x"]) for number in (8, 9, 10)]
    assert read_listing(folder / pattern).file(2).path == str(folder / "010.tar")


def test_a_gap_in_a_range_is_named(write):
    with pytest.raises(UserError, match=r"001\.tar is missing"):
        read_listing(write({"000.tar": shard(0)}) / "{000..999999999}.tar")


@pytest.mark.parametrize("length", [0, 100, 514, 1024, 1100, 2048])
def test_a_cut_off_shard_is_named(write, length):
    with pytest.raises(UserError, match=r"1\.tar is cut off"):
        read_listing(write({"0.tar": shard(0), "1.tar": shard(1)[:length]}))


@pytest.mark.parametrize("name", ["s.tar.gz", "s.tar"])
def test_a_compressed_shard_is_refused(write, name):
    with pytest.raises(UserError, match="compressed, so its members cannot be read in place"):
        read_listing(write({name: gzip.compress(shard(0))}))


def test_shards_beside_loose_media_need_a_choice(write, samples):
    folder = write({"s.tar": shard(0), "a.mp4": ""})
    with pytest.raises(UserError, match=r"layout: webdataset.*layout: sidecars"):
        samples(folder)
    assert samples(folder, layout="webdataset") == [("s.tar/0.mp4", ["x"])]
    assert samples(folder, layout="sidecars") == [("a.mp4", ["a"])]
