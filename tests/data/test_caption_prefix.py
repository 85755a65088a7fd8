"""`data.caption_prefix`."""

import shutil
from pathlib import Path

import pytest
from support import runs
from support.data import PLUGINS, Events, of_kind, opened, verdicts

from cineloom import DATASETS, Dataset
from cineloom.utils.caption_prefix import prefixed
from cineloom.utils.config import load_config
from cineloom.utils.errors import UserError

PREFIX = "data.caption_prefix=zxq"
CAPTIONS = {"clip00.mp4": "zxq clip number 0", "empty.mp4": "zxq", "IMG_7.mp4": "zxq"}
VGEN = f"imports=[{Path(__file__).parents[1] / 'support/vgen_plugins.py'}]"

pytestmark = pytest.mark.usefixtures("decoding_in_process")


@DATASETS.register_class()
class Worded(Dataset):
    def __init__(self, key: str = "caption"):
        self.key = key

    def __len__(self):
        return 2

    def load(self, row, bucket, rng):
        return {self.key: "a cat"}

    def held_out(self, split):
        return self


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = runs.write_clips(tmp_path_factory.mktemp("prefixed"), 1)
    for name in ("empty.mp4", "IMG_7.mp4"):
        shutil.copy(folder / "clip00.mp4", folder / name)
    (folder / "empty.txt").touch()
    return folder


@pytest.mark.parametrize(
    ("prefix", "caption", "expected"),
    [("a,", "b", "a, b"), ("a ", "b", "a b"), ("a\n", "b", "a\nb"), ("a ", "", "a"), (None, "b", "b")],
)
def test_a_space_is_added_unless_there_is_one(prefix, caption, expected):
    assert prefixed(prefix, caption) == expected


def test_training_validation_and_check_have_the_same_captions(tmp_path, folder):
    with opened(tmp_path, folder, PREFIX, f"data.val_path={folder}") as (splits, batches):
        assert sorted(batches[0].batch["caption"]) == sorted(CAPTIONS.values())
        assert sorted(splits["val"].captions(row)[0] for row in range(3)) == sorted(CAPTIONS.values())
    found = verdicts(folder, PREFIX, decoders=False)
    assert {name: line["captions"][0] for name, line in found.items() if line["usable"]} == CAPTIONS


def test_the_cache_has_it_and_prompts_and_the_null_text_do_not(tmp_path, folder):
    events = Events(tmp_path / "events")
    settings = PLUGINS, "embedder.type=TinyEmbedder", "data.cache=auto", "train.steps=1"
    previews = "preview={every: 1, count: 0, prompts: [a cat]}"
    runs.train(tmp_path / "run", folder, PREFIX, *settings, previews, env=events.env, decoders=False)
    assert set(of_kind("embed", events.take())) == {"", "a cat", *CAPTIONS.values()}


def test_a_plugins_captions_get_it_and_one_without_captions_is_refused(tmp_path):
    with opened(tmp_path, None, PREFIX, "data.dataset.type=Worded") as (splits, batches):
        assert batches[1].batch["caption"] == ["zxq a cat"] * 2
        assert splits["val"].load(0, None, None) == {"caption": "zxq a cat"}
    with (
        opened(tmp_path, None, PREFIX, "data.dataset={type: Worded, key: text}") as (_, batches),
        pytest.raises(UserError, match=r"data\.caption_prefix: .* no text under 'caption'"),
    ):
        batches[0]


def test_each_part_of_a_vgen_data_set_gets_it_once(tmp_path, folder):
    parts = (
        "data.dataset={type: VGenDataset, video: {type: GreyClips, count: 2}, image: {type: MediaDataset}}"
    )
    with opened(tmp_path, folder, PREFIX, VGEN, parts) as (_, batches):
        assert sorted(batches[0].batch["caption"]) == sorted(CAPTIONS.values())
        assert batches[1].batch["caption"] == ["zxq 4 frames at 8, [16, 16]"] * 2


def test_a_blank_prefix_is_refused():
    with pytest.raises(UserError, match="more than white space"):
        load_config(runs.TINY, {"data.caption_prefix": " "})
