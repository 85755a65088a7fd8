import json
import shutil

import pytest
from support import jobs, runs
from support.data import names, opened, write_list

from cineloom.utils.errors import UserError

FILES = [f"clip{number:04d}.mp4" for number in range(3000)]


@pytest.fixture
def split(tmp_path):
    def split(path, *overrides):
        with opened(tmp_path / "run", path, *overrides) as (splits, _):
            return {name: set(names(dataset)) for name, dataset in splits.items()}

    return split


def write_msrvtt(path, **splits):
    videos = [
        {"video_id": f"{name}{n}", "split": name} for name, count in splits.items() for n in range(count)
    ]
    sentences = [{"video_id": video["video_id"], "caption": "a caption"} for video in videos]
    path.write_text(json.dumps({"videos": videos, "sentences": sentences}))
    return path


def test_the_hashed_split_outlasts_new_rows_a_new_order_and_a_move(tmp_path, split):
    before = split(write_list(tmp_path / "a" / "list.txt", FILES[:2000]))
    after = split(write_list(tmp_path / "b" / "list.txt", FILES[::-1]))
    assert 25 < len(before["val"]) < 55
    assert before["val"] | before["train"] == set(FILES[:2000])
    assert not after["val"] & after["train"]
    assert before["val"] < after["val"] and before["train"] < after["train"]


def test_absolute_paths_keep_their_split_when_the_folder_moves(tmp_path, split):
    one, other = (
        split(write_list(folder / "list.txt", [folder / file for file in FILES[:500]]))
        for folder in (tmp_path / "a", tmp_path / "b")
    )
    assert one == other


def test_a_file_that_two_sources_name_is_never_on_both_sides(tmp_path, split):
    inner = write_list(tmp_path / "videos" / "list.txt", FILES[:300])
    outer = write_list(tmp_path / "list.txt", [f"videos/{file}" for file in FILES[:300]])
    found = split([inner, outer], "data.val_fraction=0.2")
    assert not found["val"] & found["train"]
    assert found["val"] | found["train"] == set(FILES[:300])


def test_other_files_with_equal_names_are_all_kept(tmp_path):
    sources = [write_list(tmp_path / name / "list.txt", [f"{name}/{f}" for f in FILES[:99]]) for name in "ab"]
    with opened(tmp_path / "run", sources, "data.val_fraction=0.2") as (splits, _):
        assert len(splits["train"]) + len(splits["val"]) == 198


@pytest.mark.parametrize(("rows", "fraction", "held"), [(19, "auto", 0), (20, 1e-9, 1), (100, 0, 0)])
def test_small_sets_and_small_fractions(tmp_path, split, rows, fraction, held):
    found = split(write_list(tmp_path / "list.txt", FILES[:rows]), f"data.val_fraction={fraction}")
    assert (len(found["train"]), len(found.get("val", ()))) == (rows - held, held)


def test_a_source_of_one_row_is_not_lost_to_validation(tmp_path, split):
    sources = [write_list(tmp_path / "big.txt", FILES), write_list(tmp_path / "small.txt", ["only.mp4"])]
    assert "only.mp4" in split(sources, "data.val_fraction=0.01")["train"]


def test_declared_splits_are_followed_and_a_val_path_comes_first(tmp_path, split):
    listing = write_msrvtt(tmp_path / "info.json", train=2, validate=1, test=1)
    declared = {"train": {"train0.mp4", "train1.mp4"}, "val": {"validate0.mp4"}, "test": {"test0.mp4"}}
    assert split(listing) == declared
    other = write_list(tmp_path / "other.txt", ["other.mp4"])
    assert split(listing, f"data.val_path={other}") == declared | {"val": {"other.mp4"}}
    assert split(other, f"data.val_path={listing}")["val"] == declared["val"]


def test_a_listing_with_only_a_test_split_serves_where_it_is_named(tmp_path, split):
    listing, files = write_msrvtt(tmp_path / "info.json", test=2), {"test0.mp4", "test1.mp4"}
    other = write_list(tmp_path / "other.txt", ["other.mp4"])
    assert split(listing) == {"train": files}
    assert split(listing, f"data.val_path={other}") == {"train": files, "val": {"other.mp4"}}
    assert split(other, f"data.val_path={listing}") == {"train": {"other.mp4"}, "val": files}


def test_a_listing_with_several_splits_must_have_the_wanted_one(tmp_path, split):
    with pytest.raises(UserError, match=r"data\.path: .* has no 'train' split"):
        split(write_msrvtt(tmp_path / "info.json", validate=1, test=1))


def test_validation_files_that_training_has_too_are_pointed_out(tmp_path, split, caplog):
    held = write_list(tmp_path / "held.txt", [*FILES[:2], "other.mp4"])
    split(write_list(tmp_path / "list.txt", FILES[:9]), f"data.val_path={held}")
    assert "data.val_path: 2 of its files are in the training data too" in caplog.text


def test_evaluate_repeats_the_validation_loss_of_any_rank_count(tmp_path, clips):
    held = shutil.copytree(clips, tmp_path / "held")
    (held / "clip03.mp4").write_bytes(b"")
    runs.train(tmp_path / "run", clips, f"data.val_path={held}", "eval.every=6", ranks=2)
    result = jobs.run("evaluate", tmp_path / "run", f"data.test_path={held}")
    logged = {name[4:]: value for name, value in runs.metrics(tmp_path / "run")[-1].items() if "val_" in name}
    expected = {f"{split}_{name}": value for split in ("val", "test") for name, value in logged.items()}
    assert json.loads(result.out) == pytest.approx(expected, abs=1e-6)
    assert result.err.count("clip03.mp4: empty") == 1
