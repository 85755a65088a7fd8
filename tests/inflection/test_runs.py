import json
import shutil

import pytest
import torch
from support import jobs, runs, text_runs

import cineloom
from cineloom.modules.datasets.inflection.sample_language import inflect, write_sample_language

SMALL = ["model={dim: 48, hidden_dim: 96, encoder_layers: 1, decoder_layers: 1}", "device=cpu"]


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    return write_sample_language(tmp_path_factory.mktemp("language") / "data")


@pytest.fixture
def train(language, tmp_path):
    (tmp_path / "dev").write_text("taka\ttakalaЖ\tN;PL;NEW\nsymy\tsymyn\tV;PRS\nhu\thutu\tV;PST\n")

    def train(run_dir, *overrides, recipe="inflection", **options):
        data = [f"data.path={language}", f"data.val_path={tmp_path / 'dev'}", "data.batch_sizes=2"]
        brief = ["train.steps=4", "eval.every=2", "log.every=1", "task.max_length=6", "data.num_workers=0"]
        return jobs.run(
            "train", "--cfg", recipe, f"run_dir={run_dir}", *SMALL, *data, *brief, *overrides, **options
        )

    return train


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inflection") / "run"
    quick = [
        "train.steps=200",
        "data.batch_sizes=24",
        "model.dropout=0",
        "optimizer.lr=8e-3",
        "ema.decay=0.9",
    ]
    jobs.run("train", "--cfg", "inflection", f"run_dir={folder}", *SMALL, *quick, "task.unseen_rate=0.15")
    return folder


def test_the_small_recipe_learns_its_sample_language(trained):
    metrics = json.loads(jobs.run("evaluate", trained).out)
    assert min(metrics["val_accuracy"], metrics["test_accuracy"]) > 0.85
    assert 1 - metrics["test_accuracy"] <= metrics["test_edit_distance"] + 1e-9 < 0.3
    assert "18 characters and 9 tags" in (trained / "log.txt").read_text()


@pytest.mark.parametrize(
    ("name", "line", "output"),
    [
        ("pairs.tsv", "tolasu\tN;PL", "tolasular"),
        ("table", "tolasu\twrong\tN;PL", "tolasular"),
        ("words.src", "t o l a s u <N> <PL>", "t o l a s u l a r"),
    ],
)
def test_predict_reads_each_layout(trained, tmp_path, name, line, output):
    (tmp_path / name).write_text(f"{line}\n\n{line}\n")
    assert (
        text_runs.lines(jobs.run("predict", trained, tmp_path / name))
        == [{"input": line, "output": output}] * 2
    )


def test_an_unseen_character_is_copied_and_named(trained, tmp_path):
    (tmp_path / "input").write_text("tolasu\tN;PL\ntoЖasu\tN;PL;DUAL\n")
    result = jobs.run("predict", trained, tmp_path / "input")
    assert text_runs.lines(result)[1]["output"] == "toЖasular"
    assert "line 2: the character 'Ж' was never seen in training, and is copied" in result.err
    assert "line 2: the tag 'DUAL' was never seen" in result.err


def test_an_export_has_the_vocabulary_and_needs_no_data(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run", symlinks=True, ignore=shutil.ignore_patterns("sample_data"))
    jobs.run("export", tmp_path / "run", "--out", tmp_path / "export")
    shutil.rmtree(tmp_path / "run")
    found = cineloom.load(tmp_path / "export").predict(["myla\u0308\tV;PST", "rasolu\tV;PRS"], beams=1)
    assert found == [inflect("mylä", "V;PST"), inflect("rasolu", "V;PRS")]


def test_an_export_keeps_the_training_examples_and_no_others(trained, language, tmp_path):
    jobs.run("export", trained, "--out", tmp_path / "export")
    kept = json.loads(cineloom.load(tmp_path / "export").task.state_dict()["examples"])
    lines = [line.split("\t") for line in (language / "train.tsv").read_text().splitlines()]
    assert [["".join(lemma), "".join(form)] for lemma, _, form in kept] == [line[:2] for line in lines]
    jobs.run("export", trained, "--out", tmp_path / "without", "task.analogy=0")
    assert torch.load(tmp_path / "without/state.pt") == {}


def test_the_model_also_predicts_without_analogy(trained):
    result = jobs.run("predict", trained, "tolasu\tN;PL", "task.analogy=0")
    assert text_runs.lines(result)[0]["output"] == "tolasular"


def test_the_full_size_recipe_trains_and_reports_what_it_cannot_copy(train, tmp_path):
    train(tmp_path / "run", recipe="inflection_base")
    vocabulary = runs.latest(tmp_path / "run").info["vocabulary"]
    assert "Ж" not in vocabulary["characters"] and "NEW" not in vocabulary["tags"]
    result = jobs.run("predict", tmp_path / "run", "toЖa\tN;PL")
    assert "'Ж' was never seen in training, and is missing from the output" in result.err


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_with_unequal_token_counts_equal_one_process(train, tmp_path, strategy):
    text_runs.assert_ranks_equal_one_process(train, tmp_path, strategy)


def test_resume_is_exact_with_the_best_score(train, tmp_path):
    text_runs.assert_resume_is_exact(train, tmp_path)


def test_a_resume_keeps_its_vocabulary_when_the_data_changes(train, tmp_path):
    train(tmp_path / "run")
    before = runs.latest(tmp_path / "run").info["vocabulary"]
    result = train(tmp_path / "run", f"data.path={tmp_path / 'dev'}", "train.steps=5")
    assert "cannot learn 2 entries of the training data: 'NEW', 'Ж'" in result.err
    assert "Held-out characters or tags that training never saw: 'NEW' 'Ж'" in result.err
    assert runs.latest(tmp_path / "run").info["vocabulary"] == before
    assert (tmp_path / "run/best").resolve().name == "step_00000005"  # of equal scores, the later


def test_a_malformed_line_exits_2_before_training(train, tmp_path):
    (tmp_path / "bad").write_text("a\tb\tN\nbroken\n")
    result = train(tmp_path / "run", f"data.path={tmp_path / 'bad'}", expect=2)
    assert f"data.path: {tmp_path / 'bad'}, line 2" in result.err
