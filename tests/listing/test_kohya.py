"""Folders whose names give repeats and a caption."""

import pytest

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils.errors import UserError


def test_a_folder_gives_repeats_and_captions_the_files_without_one(write, samples):
    names = [
        "10_zxq robot/a.jpg",
        "10_zxq robot/b.jpg",
        "10_zxq robot/more/c.jpg",
        "1_1girl/0.png",
        "x/d.jpg",
    ]
    folder = write({f"img/{name}": "" for name in names} | {"img/10_zxq robot/b.txt": "on a table"})
    assert [captions for _, (captions,) in samples(folder)] == [
        "zxq robot",
        "on a table",
        "zxq robot",
        "1girl",
        "d",
    ]
    listing = read_listing(folder)
    assert (listing.layout, listing.repeats.tolist()) == ("kohya", [10, 10, 10, 1, 1])
    assert "'zxq robot' x 10" in listing.notes[0] and "layout: sidecars" in listing.notes[0]
    assert len(listing.differences) == 2
    assert read_listing(folder / "img/10_zxq robot").repeats.tolist() == [10, 10, 10]
    plain = read_listing(folder, layout="sidecars")
    assert (plain.repeats, plain.captions(0), plain.differences) == (None, ["a"], [])


@pytest.mark.parametrize(
    "names",
    [
        ["2024_holiday"],
        ["01_intro"],
        ["09_credits", "10_outro"],
        ["1_intro", "2_middle", "3_end"],
        ["12_05_2024 beach"],
        ["100_PANA"],
        ["720_clips"],
    ],
)
def test_dates_and_serial_numbers_are_no_repeats_unless_the_layout_says_so(write, names):
    folder = write({f"{name}/a.jpg": "" for name in names})
    listing = read_listing(folder)
    assert (listing.layout, listing.repeats, listing.captions(0)) == ("sidecars", None, ["a"])
    assert names[0] in listing.notes[0] and "layout: kohya" in listing.notes[0]
    forced = read_listing(folder, layout="kohya")
    assert forced.captions(0) == [names[0].partition("_")[2]]
    assert (1 if forced.repeats is None else forced.repeats[-1]) == int(names[-1].partition("_")[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [("plain", "no media in folders such as"), ("0_x", "from 1"), ("20240101_x", "from 1")],
)
def test_the_layout_is_refused_where_it_cannot_hold(write, name, message):
    with pytest.raises(UserError, match=message):
        read_listing(write({f"{name}/a.jpg": ""}), layout="kohya")
