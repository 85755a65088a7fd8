"""What is particular to one kind of listing file."""

import json
from pathlib import Path

import pytest

from cineloom.modules.datasets.listing import read_listing
from cineloom.utils.errors import UserError

TWO = [("a.mp4", ["x"]), ("b.mp4", ["y"])]
DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'path, text\na.mp4, "x" \n"b.mp4" , y\n'),
        ("a.csv", "path,text,,\na.mp4,x,,\nb.mp4,y\n"),
        ("a.csv", "path,text,fps\na.mp4,x,24\nb.mp4,y\nTotal,,24\n"),
        ("a.csv", "path,text\na.mp4,x\n# second batch\npath,text\nb.mp4,y\n"),
        ("a.csv", ",File Name,label\n0,a.mp4,x\n1,b.mp4,y\n"),
        ("a.csv", "a.mp4,x\nb.mp4,y\n"),
        ("a.txt", "video\tcaption\na.mp4\tx\nb.mp4\ty\n"),
        ("a.txt", 'My clips\npath|||caption\n./a.mp4 ||| x\n# more\n"b.mp4"|||y\n'),
        ("a.jsonl", '{"path": "a.mp4", "cap": "x"}\n{"video_path": "b.mp4", "caption": ["y", " "]}\n'),
        ("a.jsonl", '{\n "path": "a.mp4",\n "cap": "x"\n}\n{\n "path": "b.mp4",\n "cap": "y"\n}\n'),
        ("a.json", '{"version": 2, "data": [{"path": "a.mp4", "cap": "x"}, {"path": "b.mp4", "cap": "y"}]}'),
        ("a.json", '{"a.mp4": "x", "b": {"Caption": "y"}}'),
    ],
)
def test_untidy_listings_give_the_right_samples(write, samples, name, text):
    assert samples(write({name: text}) / name) == TWO


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'path,text\na.mp4,"x\ny"\nb.mp4,a cat, asleep\n', "line 4: expected 2 cells, but found 3"),
        ("a.csv", "path,text\na.mp4,x\nand more\n", "line 3: expected 2 cells, but found 1"),
        ("a.csv", 'path,text\na.mp4,"x\nb.mp4,y\n', "line 2: a double quote"),
        ("a.csv", 'path,text\na.mp4,"x\nb.mp4,"y"\n', "line 2: a double quote"),
        ("a.csv", 'Title\npath,text\n\na.mp4,"x\ny"\n,z\n', "line 6: this caption has no file name"),
        ("a.csv", "path,text,text\na.mp4,x,y\n", "two columns are named 'text'"),
        (
            "a.csv",
            "path,fps,score\na.mp4,1,2\n",
            "no caption column among 'path', 'fps', 'score'.*caption_column",
        ),
        ("a.csv", "videoid,name\n1.07E+09,x\n", "line 2: the id .* was formatted as a number"),
        ("a.csv", "path,text\n", "has no samples"),
        ("a.csv", "", "has no samples"),
        ("a.txt", "a.mp4|||x\n\nb.mp4 y\n", r"line 3: expected 'file\|\|\|caption'"),
        ("a.txt", "a.mp4 x\nb.mp4|||y\n", "line 1: expected"),
        ("a.jsonl", '{"path": "a.mp4", "cap": "x"}\n\n{"path": "b.mp4", "ca', "line 3: not valid JSON"),
        (
            "a.jsonl",
            '{"path": "a.mp4", "cap": "x"}\n{"id": 3, "cap": "y"}\n',
            "line 2: this record has no 'path'",
        ),
        (
            "a.jsonl",
            '{"path": "a.mp4", "cap": "x"}\n{"path": "b.mp4", "cap": {}}\n',
            "line 2: a caption must be text",
        ),
        ("a.json", '[{"path": "a.mp4", "cap": "x"},\n3]', "line 2: expected a record"),
        ("a.json", '[{"path": "a.mp4", "cap": "x"},\n', "line 2: not valid JSON"),
        ("a.json", '{"path": ["a.mp4"], "caption": ["x"]}', "expected records"),
        ("a.json", "[]", "has no samples"),
        pytest.param("a.json", DEEP, "nested too deeply", id="deep list"),
        pytest.param("a.json", '{"a": ' * 100_000, "nested too deeply", id="deep object"),
        ("a.xlsx", "PK", "Save it as CSV"),
        ("a.csv.gz", "x", "Unpack"),
    ],
)
def test_a_broken_listing_is_refused_with_its_place(write, name, text, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_listing(write({name: text}) / name)


@pytest.mark.parametrize(
    ("cell", "caption"),
    [
        ('"Hi" she said', '"Hi" she said'),
        ('a 5" disk', 'a 5" disk'),
        (r'"say \"hi\", twice"', 'say "hi", twice'),
    ],
)
def test_quotes_that_break_the_csv_rules_stay_in_the_caption(write, samples, cell, caption):
    assert samples(write({"a.csv": f"path,text\na.mp4,{cell}\n"})) == [("a.mp4", [caption])]


def test_a_vgen_list_loses_only_the_quotes_that_a_csv_writer_added(write, samples):
    folder = write({"list.txt": 'a.mp4|||"a ""red"" sofa"\nb.mp4|||"Hello"\n'})
    assert samples(folder) == [("a.mp4", ['a "red" sofa']), ("b.mp4", ['"Hello"'])]


def test_webvid_keeps_leading_zeros_and_allows_an_empty_folder(write, samples):
    folder = write({"a.csv": "videoid,contentUrl,duration,page_dir,name\n12,u,1,000051,x\n13.0,u,1,,y\n"})
    assert samples(folder) == [("000051/12.mp4", ["x"]), ("13.mp4", ["y"])]


def test_two_caption_columns_need_a_choice(write, samples):
    folder = write({"a.csv": "path,caption,Text\na.mp4,x,y\n"})
    with pytest.raises(UserError, match=r"'caption', 'Text'.*'caption_column'"):
        samples(folder)
    assert samples(folder, caption_column="text") == [("a.mp4", ["y"])]
    with pytest.raises(UserError, match="Did you mean 'caption'"):
        samples(folder, caption_column="captoin")


def test_two_file_columns_need_a_choice(write, samples):
    folder = write({"a.csv": "path,file_name,text\nfull/a.mp4,a.mp4,x\n"})
    with pytest.raises(UserError, match=r"layout: huggingface.*layout: opensora"):
        samples(folder)
    assert samples(folder, layout="opensora") == [("full/a.mp4", ["x"])]


def test_a_key_that_does_not_apply_is_refused(write):
    path = write({"list.txt": "a.mp4|||x\n"}) / "list.txt"
    with pytest.raises(UserError, match="Did you mean 'webvid'"):
        read_listing(path, layout="webvids")
    with pytest.raises(UserError, match="has the vgen layout, but 'layout' is webvid"):
        read_listing(path, layout="webvid")
    with pytest.raises(UserError, match="Remove 'caption_column'"):
        read_listing(path, caption_column="text")
    with pytest.raises(UserError, match=r"'root'.*not a folder"):
        read_listing(path, root=path)


def test_repeated_files_merge_in_first_seen_order(write, samples):
    folder = write(
        {"a.csv": "path,text,width,height\nb.mp4,1,4,2\na.mp4,2,n/a,3\nb.mp4,3,4,2\nc.mp4,4,8.0,6\n"}
    )
    listing = read_listing(folder)
    assert samples(folder) == [("b.mp4", ["1", "3"]), ("a.mp4", ["2"]), ("c.mp4", ["4"])]
    assert listing.sizes.tolist() == [[4, 2], [0, 0], [8, 6]]
    assert any("merged" in note for note in listing.notes)


def test_json_numbers_stay_as_typed_and_gaps_are_empty_captions(write, samples):
    lines = ['{"path": "a.mp4"}', '{"path": "b.mp4", "cap": 1.50}', '{"path": "c.mp4", "cap": NaN}']
    assert samples(write({"a.jsonl": "\n".join(lines)})) == [
        ("a.mp4", []),
        ("b.mp4", ["1.50"]),
        ("c.mp4", []),
    ]


@pytest.mark.parametrize("half", [r"\ud83d", r"\udc08"])
def test_half_an_emoji_becomes_a_replacement_character(write, samples, half):
    assert samples(write({"a.jsonl": f'{{"path": "a.mp4", "cap": "x{half}"}}\n'})) == [("a.mp4", ["x\ufffd"])]


def test_uniform_json_lines_are_not_parsed_one_by_one(write, monkeypatch):
    folder = write({"a.jsonl": "".join(f'{{"path": "{n}.mp4", "cap": "x"}}\n' for n in range(500))})
    parsed, parse = [], json.JSONDecoder.raw_decode
    monkeypatch.setattr(
        json.JSONDecoder, "raw_decode", lambda *args, **kw: parsed.append(1) or parse(*args, **kw)
    )
    assert len(read_listing(folder)) == 500
    assert len(parsed) < 10


def test_two_files_must_pair(write):
    with pytest.raises(UserError, match=r"videos\.txt has 2 paths, but captions\.txt has 1 captions"):
        read_listing(write({"videos.txt": "a.mp4\nb.mp4\n", "captions.txt": "x\n"}))


def test_two_caption_files_need_a_choice(write, samples):
    folder = write({"videos.txt": "a.mp4\nb.mp4\n", "prompts.txt": "x\ny\n", "caption.txt": "p\nq\n"})
    with pytest.raises(UserError, match=r"caption\.txt or prompts\.txt"):
        samples(folder)
    assert samples(folder / "prompts.txt") == TWO


def test_msrvtt_selects_by_its_own_splits(write, samples):
    sentences = [{"video_id": v, "caption": c} for v, c in ["bx", "ay", "bz", "qw"]]
    videos = [{"video_id": "a", "split": "train"}, {"video_id": "b", "split": "validate"}]
    folder = write({"a.json": json.dumps({"sentences": sentences, "videos": videos})})
    assert samples(folder) == [("a.mp4", ["y"]), ("b.mp4", ["x", "z"])]
    assert samples(folder, split="val") == [("b.mp4", ["x", "z"])]
    listing = read_listing(folder, split="train")
    assert (len(listing), listing.splits) == (1, {"train", "val"})
    assert "Sentences skipped whose video is not in 'videos': 1." in listing.notes
    with pytest.raises(UserError, match="no 'test' split"):
        samples(folder, split="test")


def test_split_is_ignored_where_none_is_declared(write):
    listing = read_listing(write({"train.txt": "a.mp4|||x\n"}), split="val")
    assert (len(listing), listing.splits) == (1, frozenset())


def test_files_resolve_from_the_listing_then_its_subfolders_unless_a_root_is_given(write, monkeypatch):
    folder = write(
        dict.fromkeys(["a.mp4", "videos/a.mp4", "images/b.jpg", "far/a.mp4", "far/images/b.jpg"], "")
    )
    write({"list.txt": f"a.mp4|||x\nb.jpg|||x\n{folder}/far/a.mp4|||x\nhttps://example.com/c.mp4|||x\n"})
    monkeypatch.chdir(folder)
    near, far = (read_listing(Path("list.txt"), root=root) for root in (None, folder / "far"))
    assert [near.file(row).path for row in range(3)] == [
        f"{folder}/{n}" for n in ("a.mp4", "images/b.jpg", "far/a.mp4")
    ]
    assert [far.file(row).path for row in range(2)] == [f"{folder}/far/a.mp4", f"{folder}/far/b.jpg"]
    assert near.file(3).path.startswith(f"{folder}/")
    assert any("URL" in note for note in near.notes)


def test_an_id_finds_a_video_in_another_container(write):
    folder = write({"a.json": '{"v1.2": ["x"]}', "videos/v1.2.webm": ""})
    assert read_listing(folder).file(0).path == f"{folder}/videos/v1.2.webm"


def test_a_deep_field_that_is_not_read_is_passed_over_or_named(write):
    """Which it is depends on pyarrow's version."""
    text = f'{{"path": "a.mp4", "cap": "x"}}\n{{"path": "b.mp4", "cap": "y", "z": {DEEP}}}\n'
    try:
        outcome = len(read_listing(write({"a.jsonl": text}) / "a.jsonl"))
    except UserError as error:
        outcome = str(error)
    assert outcome == 2 or "line 2: the JSON is nested too deeply" in outcome
