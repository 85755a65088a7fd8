"""The small recipe, the character language model, and the prefix model that starts from it."""

import re
import shutil

import numpy as np
import pytest
import torch
from support import captioners, jobs, runs, text_runs
from support.captioners import CAPTIONS, COLOURS

import cineloom
from cineloom.modules.datasets.listing import read_listing
from cineloom.tools.cli import main
from cineloom.utils.media.write import write_video

SMALL = ["model={dim: 32, depth: 1, num_heads: 2, max_length: 32}", "device=cpu", "data.num_workers=0"]


def arguments(recipe, run_dir, pictures):
    data = [f"data.path={pictures}", f"data.val_path={pictures}", "data.resolution=[24, 24]"]
    return ["--cfg", recipe, f"run_dir={run_dir}", *SMALL, *data, "model.hidden_dim=32", "task.max_tokens=24"]


@pytest.fixture
def train(pictures):
    def train(run_dir, *overrides, **options):
        brief = ["data.batch_sizes=1", "train.steps=4", "eval.every=2", "log.every=1", "model.dropout=0.1"]
        return jobs.run("train", *arguments("caption", run_dir, pictures), *brief, *overrides, **options)

    return train


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pictures):
    folder = tmp_path_factory.mktemp("caption")
    quick = ["train.steps=120", "data.batch_sizes=6", "optimizer.lr=5e-3"]
    jobs.run("train", *arguments("caption", folder, pictures), *quick)
    return folder


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("char_lm")
    (folder / "text.txt").write_text("Grüße aus Köln. " * 200)
    quick = ["train.steps=100", "data.dataset.length=32", "data.batch_sizes=8", "optimizer.lr=1e-2"]
    jobs.run("train", "--cfg", "char_lm", f"run_dir={folder / 'run'}", f"data.path={folder}", *SMALL, *quick)
    return folder / "run"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_with_unequal_token_counts_equal_one_process(train, tmp_path, strategy):
    text_runs.assert_ranks_equal_one_process(train, tmp_path, strategy)


def test_resume_is_exact_with_the_best_score(train, tmp_path):
    text_runs.assert_resume_is_exact(train, tmp_path)


def test_without_data_the_small_recipe_writes_its_own(tmp_path):
    jobs.run("train", "--cfg", "caption", f"run_dir={tmp_path}", *SMALL, "train.steps=1", "task.max_tokens=2")
    assert {"val_loss", "val_cider", "val_bleu4"} <= runs.metrics(tmp_path)[-1].keys()
    assert read_listing(tmp_path / "sample_data").splits == {"train", "val", "test"}


def test_a_small_set_holds_out_enough_pictures_to_score(train, tmp_path):
    data = captioners.write_pictures(tmp_path / "data", per_colour=15)
    result = train(
        tmp_path / "run", f"data.path={data}", "data.val_path=null", "model.max_length=8", "task.max_tokens=8"
    )
    assert 5 <= int(re.search(r"(\d+) rows are held out", result.err)[1]) <= 15
    assert result.err.count("Some captions are longer") == 1


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.dataset.type=TextDataset", "needs CaptionDataset"),
        ("task.max_tokens=33", "32 text positions"),
        ("optimizer.lr_factors.decoder.blocks.7=2", "the part 'decoder.blocks.7'"),
    ],
)
def test_a_mistake_exits_2(train, tmp_path, override, cause):
    assert cause in train(tmp_path, override, expect=2).err


def test_a_video_is_captioned_by_its_middle_frame(trained, tmp_path):
    colours = [COLOURS["red"]] * 5 + [COLOURS["blue"]] * 3 + [COLOURS["green"]] * 5
    write_video(tmp_path / "a.mp4", np.broadcast_to(np.uint8(colours)[:, None, None], (13, 24, 24, 3)), 4)
    found = text_runs.lines(jobs.run("predict", trained, tmp_path / "a.mp4"))
    assert found == [{"input": str(tmp_path / "a.mp4"), "output": CAPTIONS["blue"]}]


def test_sidecars_are_written_for_training_and_never_overwritten(trained, pictures, tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("deep/new.png", "kept.png", "other.png", "twin.png", "noted.png", "kept.png.png"):
        shutil.copy(pictures / "red0.png", tmp_path / name)
    write_video(tmp_path / "twin.mp4", np.broadcast_to(np.uint8(COLOURS["green"]), (2, 24, 24, 3)), 4)
    before = {"kept.TXT": "mine", "other.json": '{"caption": "mine too"}', "noted.json": '{"width": 3}'}
    for name, text in (before | {"broken.jpg": "<html>"}).items():
        (tmp_path / name).write_text(text)

    result = jobs.run("predict", trained, tmp_path, "--write-sidecars", expect=2)
    assert len(text_runs.lines(result)) == 7
    assert "1 of 8 inputs could not be read" in result.err and "broken.jpg" in result.err
    assert {name: (tmp_path / name).read_text() for name in before} == before
    listing = read_listing(tmp_path)
    assert {listing.name(row): listing.captions(row)[0] for row in range(len(listing))} == {
        **dict.fromkeys(("deep/new.png", "twin.png", "noted.png", "kept.png.png"), CAPTIONS["red"]),
        "twin.mp4": "green",
        "kept.png": "mine",
        "other.png": "mine too",
        "broken.jpg": "broken",
    }


def test_the_language_model_learns_any_text(language_model):
    assert runs.metrics(language_model)[-1]["val_loss"] < 0.5
    (text,) = cineloom.load(language_model, overrides=["task.max_tokens=12"]).predict("Grüße ")
    assert text == "aus Köln. G"


def prefix_arguments(run_dir, pictures, vit, language_model, *overrides):
    given = [
        f"embedder.pretrained={vit}",
        f"init_from={language_model}",
        "train.grad_accum=1",
        "train.steps=3",
    ]
    brief = ["data.batch_sizes=2", "log.every=1", "model.grid=2", "schedule.warmup_ratio=0"]
    return [*arguments("caption_prefix", run_dir, pictures), *given, *brief, *overrides]


@pytest.mark.parametrize("factor", [0.5, 0])
def test_the_decoder_starts_from_the_language_model_at_its_own_rate(
    tmp_path, pictures, vit, language_model, factor
):
    rates = [f"optimizer.lr_factors.decoder={factor}", "optimizer.weight_decay=0", "optimizer.lr=0.01"]
    assert (
        main(["train", *prefix_arguments(tmp_path, pictures, vit, language_model, *rates, "train.steps=1")])
        == 0
    )
    before, after = runs.latest(language_model).weights(), runs.latest(tmp_path).weights()
    # Adam's first step moves a weight by its rate.
    assert max((after[name] - before[name]).abs().max() for name in before) == pytest.approx(
        0.01 * factor, 1e-3
    )
    assert runs.metrics(tmp_path)[0]["lr"] == 0.01
    assert any(key.startswith("optimizer/decoder") for key in runs.latest(tmp_path).tensors) == bool(factor)


def test_a_decoder_of_another_size_is_refused(tmp_path, pictures, vit, language_model, capsys):
    assert main(["train", *prefix_arguments(tmp_path, pictures, vit, language_model, "model.depth=2")]) == 2
    assert "missing: decoder.blocks.1" in capsys.readouterr().err
    assert (
        main(["train", *prefix_arguments(tmp_path, pictures, vit, language_model, "model.num_heads=4")]) == 0
    )
    assert "model.num_heads: 2 -> 4" in capsys.readouterr().err


def test_cached_features_give_the_same_run_and_are_never_stale(tmp_path, vit, language_model, capsys):
    pictures = captioners.write_pictures(tmp_path / "pictures")

    def run(command, name, *overrides):
        given = [
            f"data.cache={tmp_path / 'cache'}",
            "data.val_path=null",
            "data.val_fraction=0.2",
            *overrides,
        ]
        assert main([command, *prefix_arguments(tmp_path / name, pictures, vit, language_model, *given)]) == 0
        return capsys.readouterr().out.strip()

    run("train", "plain", "data.cache=false")
    run("train", "filling")
    run("cache", "other")
    run("train", "warm", "data.num_workers=1")
    assert runs.losses(tmp_path / "filling") == runs.losses(tmp_path / "warm")
    assert runs.losses(tmp_path / "plain") == pytest.approx(runs.losses(tmp_path / "warm"), abs=1e-4)

    write_video(tmp_path / "new.mp4", np.zeros((1, 24, 24, 3), np.uint8), 1)
    (tmp_path / "new.mp4").replace(pictures / "red0.png")
    assert run("cache", "other") == "encoded 1, reused 5"
    shutil.copytree(vit, tmp_path / "vit")
    (tmp_path / "vit/preprocessor_config.json").write_text('{"image_mean": [0, 0, 0]}')
    assert run("cache", "other", f"embedder.pretrained={tmp_path / 'vit'}") == "encoded 6, reused 0"


def test_cached_decoding_equals_the_whole_forward_pass():
    torch.manual_seed(1)
    model = cineloom.MODEL.build({"type": "PrefixCaptioner", "context_dim": 8, "dim": 16, "depth": 2}).eval()
    model.decoder.head[1].bias.data[128:] = -100  # only bytes that are characters
    features, written = torch.randn(3, 5, 8), torch.full((3, 1), 256)
    for _ in range(8):
        written = torch.cat([written, model(features, written)[:, -1:].argmax(2)], dim=1)
    assert model.caption(features, 1, 8, 1.0) == [
        bytes(row).decode().strip() for row in written[:, 1:].tolist()
    ]
