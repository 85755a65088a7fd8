"""Listings of pairs, and lists of prompts."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import clips as painted
from support import data, jobs, runs

from cineloom import Unfit, Unreadable, UserError
from cineloom.modules.datasets.listing import read_listing
from cineloom.modules.post_training.preference.data import suited_data
from cineloom.utils.interfaces.data import Bucket

PAIRS = [
    ("a cat, asleep", "a.mp4", "b.mp4"),
    ("a cat, asleep", "a.mp4", "c.mp4"),
    ("a dog", "d/e.mp4", "a.mp4"),
]
RECORDS = [dict(zip(("caption", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS]
FILES = {
    "pairs.jsonl": "".join(f"{json.dumps(record)}\n" for record in RECORDS),
    "list.json": json.dumps([{"id": n} | record for n, record in enumerate(RECORDS)]),
    "nested.json": json.dumps({"pairs": RECORDS}, indent=1),
    "pairs.csv": "caption,chosen,rejected\n" + "".join('"{}",{},{}\n'.format(*pair) for pair in PAIRS),
    "untidy.csv": "\ufeffOur votes\r\nRejected Video; Prompt ;Chosen Video\r\n\r\n"
    + "".join(f"./{c};{a}; {b}\r\n".replace("d/", "d\\") for a, b, c in PAIRS),
}
BUCKET = Bucket(4, 8.0, 64, 48)


def write_pairs(path, pairs):
    path.write_text(
        "".join(f"{json.dumps({'caption': 'x', 'chosen': a, 'rejected': b})}\n" for a, b in pairs)
    )
    return path


@pytest.mark.parametrize("name", [*FILES, "pairs.parquet"])
def test_each_format_gives_the_same_pairs(name, tmp_path):
    if name in FILES:
        (tmp_path / name).write_text(FILES[name])
    else:
        pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / name)
    for source in (tmp_path / name, tmp_path):
        listing = read_listing(source)
        found = [
            (*listing.captions(row), *(f.path for f in listing.files(row))) for row in range(len(listing))
        ]
        assert found == [(caption, str(tmp_path / a), str(tmp_path / b)) for caption, a, b in PAIRS]
        assert listing.layout == "pairs"


def test_the_rejected_file_is_part_of_the_fingerprint(tmp_path):
    prints = {read_listing(write_pairs(tmp_path / "p.jsonl", [("a.mp4", b)])).fingerprint() for b in "bc"}
    assert len(prints) == 2


def test_beside_a_file_column_the_names_are_no_pair_unless_the_layout_says_so(tmp_path):
    (path := tmp_path / "votes.csv").write_text("image,caption,chosen,rejected\nfirst.png,x,a.mp4,b.mp4\n")
    assert [file.path for file in read_listing(path).files(0)] == [str(tmp_path / "first.png")]
    assert read_listing(path, layout="pairs").rejected(0).path == str(tmp_path / "b.mp4")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "caption,chosen,loser\nx,a.mp4,b.mp4\n", "needs a 'rejected' file"),
        ("a.csv", "chosen,rejected\na.mp4,b.mp4\n", "no caption column"),
        ("a.csv", "caption,chosen,chosen_path,rejected\nx,a.mp4,a.mp4,b.mp4\n", "could be the chosen file"),
        ("a.jsonl", FILES["pairs.jsonl"] + '{"caption": "x", "path": "a.mp4"}\n', "line 4"),
        ("a.jsonl", '{"caption": "x", "path": "a.mp4"}\n' + FILES["pairs.jsonl"], "line 2"),
    ],
)
def test_a_listing_that_is_no_pairs_names_the_cause(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_listing(tmp_path / name)


@pytest.fixture(scope="module")
def untidy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    for name, frames in {"long": 16, "copy": 16, "short": 8, "tiny": 2}.items():
        painted.write_clip(folder / f"{name}.mp4", frames)
    (folder / "empty.mp4").touch()
    others = ["copy.mp4", "short.mp4", "tiny.mp4", "empty.mp4", "gone.mp4", "long.mp4", None]
    return write_pairs(folder / "pairs.jsonl", [("long.mp4", other) for other in others])


def test_both_clips_share_their_window_crop_and_flip(untidy, tmp_path):
    with data.opened(tmp_path, untidy, "data.dataset={crop: random, flip: true}") as (splits, _):
        narrow = BUCKET._replace(width=16)
        samples = [splits["train"].load(0, narrow, np.random.default_rng(seed)) for seed in range(6)]
        batch = splits["train"].collate(samples)
    assert torch.equal(batch["video"], batch["rejected"]["video"]) and len(batch["video"].unique(dim=0)) == 6


def test_a_pair_ends_with_its_shorter_clip(untidy, tmp_path):
    with data.opened(tmp_path, untidy, "data.shorter_frame_lens=[2]") as (splits, _):
        samples = [splits["train"].load(1, BUCKET, np.random.default_rng(seed)) for seed in range(12)]
        pools = splits["train"].pools(Bucket(4, 8.0, 16, 16))
        with pytest.raises(Unfit):
            splits["train"].load(2, BUCKET, np.random.default_rng(0))
        with pytest.raises(Unreadable, match=r"bad rejected clip.*gone\.mp4"):
            splits["train"].load(4, BUCKET, np.random.default_rng(0))
    shown = [[[*painted.painted_indices(s["video"].numpy())] for s in (p, p["rejected"])] for p in samples]
    assert all(a == b for a, b in shown) and max(a[-1] for a, _ in shown) == 7
    assert [pool.bucket.frames for pool in pools if 2 in pool.rows] == [2]


def test_check_judges_both_clips(untidy):
    out = jobs.run("check", untidy, "--cfg", runs.TINY, "--json", "--workers=1").out
    lines = [json.loads(line) for line in out.splitlines()]
    kinds = [line["reason"] and line["reason"].partition(":")[0] for line in lines]
    assert kinds == [None] * 3 + ["bad rejected clip"] * 3 + ["no rejected clip"]
    assert lines[1]["rejected"] == str(untidy.with_name("short.mp4"))


def test_pairs_with_one_chosen_clip_are_held_out_together(tmp_path):
    pairs = [(f"{n // 3}.mp4", f"other{n}.mp4") for n in range(90)]
    with data.opened(tmp_path, write_pairs(tmp_path / "p.jsonl", pairs), "data.val_fraction=0.2") as (
        sets,
        _,
    ):
        train, val = (data.names(sets[split]) for split in ("train", "val"))
    assert val and set(val).isdisjoint(train) and len(train) + len(val) == 90


def test_a_list_of_prompts_is_told_from_a_listing_and_split(tmp_path):
    prompts = [f"prompt {n}, of a cat" for n in range(29)] + ["IMG_1.jpg, a snapshot"]
    (path := tmp_path / "list.txt").write_text("\r\n\r\n".join(prompts))
    inherited = {"frame_lens": [1, 8, 4], "sample_fps": [1, 8, 2], "dataset": {"type": "MediaDataset"}}
    assert suited_data(inherited, {"path": str(path)}, True)["dataset"] == {"type": "PromptDataset"}
    assert suited_data({"dataset": {"type": "Own"}}, {"path": "a.csv"}, False) == {
        "dataset": {"type": "MediaDataset"}
    }
    listing = data.write_list(tmp_path / "clips.txt", ["a.mp4"])
    assert suited_data(inherited, {"path": str(listing)}, True) == inherited | {
        "frame_lens": [8, 4],
        "sample_fps": [8, 2],
    }

    with data.opened(tmp_path, path, "data={dataset: {type: PromptDataset}, caption_prefix: TOK}") as (
        sets,
        _,
    ):
        train, val = (
            [own.captions_of(row)[0] for row in range(len(own))] for own in (sets["train"], sets["val"])
        )
    assert len(val) == 1 and sorted(train + val) == sorted(f"TOK {prompt}" for prompt in prompts)
