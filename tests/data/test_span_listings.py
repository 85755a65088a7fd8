"""How listings give spans and crops. No media file is needed."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils.media.types import Box, Excerpt


def write(folder, kind, records):
    path = folder / f"clips.{kind}"
    if kind == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif kind == "json":
        path.write_text(json.dumps(records))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        rows = [records[0], *(record.values() for record in records)]
        quoted = (
            ",".join("" if c is None else '"' + str(c).replace('"', '""') + '"' for c in r) for r in rows
        )
        path.write_text("\n".join(quoted) + "\n")
    return path


def rows_of(listing):
    return [(listing.file(row).excerpt, *listing.captions(row)) for row in range(len(listing))]


def read(folder, text, name="clips.csv", **options):
    (folder / name).write_text(text)
    return read_listing(folder / name, **options)


every_kind = pytest.mark.parametrize("kind", ["csv", "parquet", "json", "jsonl"])


@every_kind
@pytest.mark.parametrize(
    ("start", "end"), [("start", "end"), ("Start Time", "endTime"), ("start_timestamp", "end_timestamp")]
)
def test_each_span_is_a_row_and_only_equal_ones_merge(tmp_path, kind, start, end):
    times = [(0.0, 2.5, "a"), (2.5, 4.0, "b"), (None, 1.0, "c"), (3.0, None, "d"), (None, None, "e")]
    times += [(2.5, 4.0, "b again"), (0.0, None, "e again")]
    records = [{"path": "long.mp4", start: s, end: e, "caption": text} for s, e, text in times]
    listing = read_listing(write(tmp_path, kind, records))
    assert rows_of(listing) == [
        (Excerpt(0, 2.5), "a"),
        (Excerpt(2.5, 4), "b", "b again"),
        (Excerpt(0, 1), "c"),
        (Excerpt(3, None), "d"),
        (None, "e", "e again"),
    ]
    assert listing.differences and not listing.warnings


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        *[("1:02:03.250", 3723.25), ("00:00:01,500", 1.5), ("2:05", 125), (" 2,25 ", 2.25), ("1e1", 10)],
        *[
            ("1.234,5", 1234.5),
            ("1,234.5", 1234.5),
            ("1 234,5", 1234.5),
            ("7 s", 7),
            ("\uff11\uff12", 12),
            ("NaN", 0),
            (".5", 0.5),
        ],
    ],
)
def test_a_time_is_seconds_or_a_clock(tmp_path, cell, seconds):
    listing = read(tmp_path, f"path;start;end;text\na.mp4;{cell};9999;x\n")
    assert rows_of(listing) == [(Excerpt(seconds, 9999), "x")] and not listing.warnings


def test_a_comma_that_might_mark_thousands_is_warned_of(tmp_path):
    listing = read(tmp_path, "path;start;end;text\na.mp4;1,500;9;x\n")
    assert (
        listing.excerpt(0).start == 1.5 and "might mark thousands: 1, such as '1,500'" in listing.warnings[0]
    )


def test_parquet_has_types_for_times(tmp_path):
    record = {
        "path": "a.mp4",
        "start": datetime.time(0, 1, 2, 500000),
        "end": datetime.timedelta(seconds=70.25),
    }
    assert rows_of(read_listing(write(tmp_path, "parquet", [record | {"text": "x"}]))) == [
        (Excerpt(62.5, 70.25), "x")
    ]


@pytest.mark.parametrize(
    "cells", ["soon,later,", "3,2,", "-1,2,", "0:00:01:12,5,", '0,2,"[1, 2, 3]"', '0,2,"[4, 4, 0, 0]"']
)
def test_a_bad_span_or_crop_spoils_its_row_alone(tmp_path, cells):
    listing = read(tmp_path, f'path,start,end,crop,text\na.mp4,0,2,"[0,0,8,8]",good\na.mp4,{cells},bad\n')
    assert listing.fault(0) is None and listing.captions(0) == ["good"]
    assert listing.fault(1).kind == ("bad crop" if "[" in cells else "bad span")
    assert "line 3" in listing.fault(1).detail or "[4, 4, 0, 0]" in listing.fault(1).detail


def test_columns_about_something_else_are_warned_of_and_change_nothing(tmp_path):
    plain = read(tmp_path, "path,text\na.mp4,x\n")
    listing = read(
        tmp_path, "path,text,start_time,timestamp,cut,crop\na.mp4,x,2024-05-01 10:00,1714557600,ideal,wheat\n"
    )
    assert listing.fingerprint() == plain.fingerprint() and not listing.differences
    assert listing.fault(0) is None and len(listing.warnings) == 4


def test_a_duration_ends_a_span_that_has_only_a_start(tmp_path):
    assert rows_of(read(tmp_path, "path,start,duration,text\na.mp4,2,1.5,x\n")) == [(Excerpt(2, 3.5), "x")]
    assert rows_of(read(tmp_path, "path,duration,text\na.mp4,1.5,x\n")) == [(None, "x")]


def test_a_photo_among_clips_has_no_span(tmp_path):
    listing = read(tmp_path, "path,start,end,text\na.jpg,0,0,x\nb.mp4,0,0,y\n")
    assert (listing.excerpt(0), listing.fault(0), listing.fault(1).kind) == (None, None, "bad span")


@every_kind
def test_open_sora_plan_counts_frames_and_lists_edges(tmp_path, kind):
    records = [
        {"path": "a.mp4", "cap": c, "cut": [n, n + 16], "crop": [4, 60, 8, 56]}
        for n, c in ((0, "x"), (16, "y"))
    ]
    listing, box = read_listing(write(tmp_path, kind, records)), Box(4, 8, 56, 48)
    assert rows_of(listing) == [(Excerpt(0, 16, box, "frames"), "x"), (Excerpt(16, 32, box, "frames"), "y")]
    assert not listing.warnings


@every_kind
def test_panda_has_a_caption_for_each_span(tmp_path, kind):
    spans = [["0:00:00.000", "0:00:02.000"], ["0:00:02.000", "0:01:04.500"]]
    records = [
        {"videoID": "long", "url": "none", "timestamp": spans, "caption": ["it's red", 'a "green", wall']},
        {"videoID": "odd", "url": "none", "timestamp": spans, "caption": ["1", "2", "3"]},
        {"videoID": "bare", "url": "none", "timestamp": [], "caption": []},
    ]
    listing = read_listing(path := write(tmp_path, kind, records))
    assert rows_of(listing)[:2] == [(Excerpt(0, 2), "it's red"), (Excerpt(2, 64.5), 'a "green", wall')]
    assert listing.name(0) == "long.mp4" and "2 spans and 3 captions" in listing.fault(2).detail
    assert rows_of(listing)[3] == (None,)
    assert rows_of(read_listing(path, spans=False))[0] == (None, "it's red", 'a "green", wall')


@pytest.mark.parametrize(
    ("crop", "more", "options", "box", "is_unclear"),
    [
        ([0, 8, 64, 48], {}, {}, (0, 8, 64, 48), False),
        ([0, 64, 0, 48], {}, {}, (0, 0, 64, 48), False),
        ([4, 60, 8, 56], {"width": 64, "height": 64}, {}, (4, 8, 56, 48), False),
        ([4, 8, 40, 48], {"captioned_by": None}, {}, (4, 8, 40, 48), False),
        ([4, 8, 40, 48], {}, {}, (4, 8, 40, 48), True),
        ([4, 8, 40, 48], {}, {"crops": "xywh"}, (4, 8, 40, 48), False),
        ([4, 8, 40, 48], {}, {"crops": "xxyy"}, (4, 40, 4, 8), False),
        ([4, 8, 40, 48], {}, {"crops": False}, None, False),
    ],
)
def test_the_form_of_a_crop_is_never_guessed_in_silence(tmp_path, crop, more, options, box, is_unclear):
    path = write(tmp_path, "jsonl", [{"path": "a.mp4", "caption": "x", "crop": crop} | more])
    listing = read_listing(path, **options)
    assert listing.excerpt(0) == (box and Excerpt(box=Box(*box)))
    assert ["'crops: xxyy'" in warning for warning in listing.warnings] == [True] * is_unclear


def test_the_fingerprint_follows_spans_and_crops_unless_they_are_switched_off(tmp_path):
    def fingerprint(options=None, **cells):
        path = write(tmp_path, "jsonl", [{"path": "a.mp4", "caption": "x"} | cells])
        return read_listing(path, **options or {}).fingerprint()

    parts = [{}, {"end": 2}, {"end": 3}, {"start": 1, "end": 3}, {"cut": [1, 3]}, {"crop": [0, 0, 8, 8]}]
    assert len({fingerprint(**cells) for cells in parts}) == len(parts)
    assert {fingerprint({"spans": False, "crops": False}, **cells) for cells in parts} == {fingerprint()}


@pytest.mark.parametrize("kind", ["json", "jsonl"])
def test_a_later_record_may_bring_a_span_or_an_unknown_key(tmp_path, kind):
    records = [
        {"path": "a.mp4", "caption": "x"},
        {"path": "a.mp4", "caption": "y", "start_time": "0:02", "rotate": 90},
    ]
    listing = read_listing(write(tmp_path, kind, records))
    assert rows_of(listing) == [(None, "x"), (Excerpt(2), "y")] and "1 ('rotate')" in listing.warnings[0]


def test_an_id_map_has_spans_too(tmp_path):
    entry = {"duration": 9, "timestamps": [[0, 2.5], [2, 9]], "sentences": ["x", "y"]}
    listing = read(tmp_path, json.dumps({"v_1": entry}), "clips.json")
    assert rows_of(listing) == [(Excerpt(0, 2.5), "x"), (Excerpt(2, 9), "y")]


@every_kind
def test_unread_columns_that_may_change_a_row_are_named(tmp_path, kind):
    harmless = dict.fromkeys(
        ("gender", "aesthetic score", "num_frames", "captioned_by", "motion", "url"), "1"
    )
    telling = dict.fromkeys(("startFrame", "clip_end", "bbox", "short_caption"), "1")
    listing = read_listing(write(tmp_path, kind, [{"path": "a.mp4", "text": "x"} | harmless | telling]))
    (warning,) = listing.warnings
    assert warning.endswith("means: 4 ('startFrame', 'clip_end', 'bbox', 'short_caption')")
    assert listing.notes[-1].endswith("not read: 4 ('gender', 'aesthetic score', 'num_frames', 'url')")


@pytest.mark.parametrize("tail", ["", "d.mp4,untidy,\n"])
def test_a_caption_that_swallowed_rows_is_warned_of(tmp_path, tail):
    listing = read(
        tmp_path, f'path,text\nz.mp4,"two\nlines"\na.mp4,"a sign\nb.mp4,a cat\nc.mp4,6 ft 2"\n{tail}'
    )
    (warning,) = listing.warnings
    assert "other rows" in warning and ": 1, such as" in warning and "line 4" in warning


def test_no_break_spaces_may_part_the_items_of_a_list(tmp_path):
    text = """path;timestamp;caption;crop\na.mp4;[[0, 1], [1, 2]];['x', 'y'];[0, 0, 8, 8]\n""".replace(
        " ", "\xa0"
    )
    box = Box(0, 0, 8, 8)
    assert rows_of(read(tmp_path, text)) == [(Excerpt(0, 1, box), "x"), (Excerpt(1, 2, box), "y")]


def test_one_text_for_several_spans_is_warned_of(tmp_path):
    listing = read(tmp_path, "path;timestamp;caption\na.mp4;[(0, 1), (1, 2)];x\n")
    assert rows_of(listing) == [(Excerpt(0, 1), "x"), (Excerpt(1, 2), "x")]
    assert "share a caption" in listing.warnings[0]
