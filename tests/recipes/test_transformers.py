"""The full-size transformer recipes, scaled down."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import gradients, jobs, pretrained, runs

import cineloom
from cineloom.engine.setup.assembly import assemble
from cineloom.utils.config import load_config

SMALL_1B = {
    "model": {
        "dim": 32,
        "depth": 1,
        "num_heads": 2,
        "patch_size": [2, 4, 4],
        "context_dim": 16,
        "text_depth": 1,
    },
    "data": {
        "resolution": [16, 16],
        "frame_lens": [4],
        "batch_sizes": {4: 2},
        "num_workers": 0,
        "val_fraction": 0.2,
    },
    "train": {"epochs": 3, "grad_accum": 2},
    "optimizer.lr": 3e-3,
    "embedder.max_length": 16,
    "device": "cpu",
}


@pytest.fixture(scope="module")
def id_map(tmp_path_factory, clips):
    folder = tmp_path_factory.mktemp("id_map")
    for clip in clips.glob("*.mp4"):
        shutil.copy(clip, folder)
    captions = {path.stem: {"caption": path.read_text()} for path in clips.glob("*.txt")}
    (folder / "captions.json").write_text(json.dumps(captions))
    return folder / "captions.json"


def write_tokenizer(folder, words):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(["?", "end", *words])}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="end").save_pretrained(folder)
    return folder


def test_the_1b_recipe_trains_its_text_encoder_by_epochs_and_keeps_the_best(tmp_path, id_map):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", ["clip", "number"])
    settings = {"run_dir": tmp_path / "run", "data.path": id_map, "embedder.pretrained": tokenizer}
    run = cineloom.train("t2v_dit_1b", SMALL_1B | settings)

    evaluated = [line for line in runs.metrics(run) if "val_loss" in line]
    assert len(evaluated) == 3 and evaluated[-1]["lr"] < 0.2 * 3e-3
    best = min(evaluated, key=lambda line: line["val_loss"])
    assert cineloom.load(run).stored.info["progress"]["step"] == best["step"]
    assert runs.tensors(run)["optimizer/text_encoder.embed.weight/exp_avg"][:4].abs().sum(1).min() > 0

    expected = cineloom.load(run).generate("clip number", steps=3)
    jobs.run("export", run, "--out", tmp_path / "export")
    write_tokenizer(tokenizer, ["number", "clip"])
    assert np.array_equal(cineloom.load(tmp_path / "export").generate("clip number", steps=3), expected)
    with pytest.raises(cineloom.UserError, match="embedder: the weights from"):
        cineloom.load(run)


def test_a_trained_text_encoder_is_sharded_like_the_rest(tmp_path, clips):
    settings = ["embedder={type: ByteTokenizer, max_length: 16}", "model={context_dim: 24, text_depth: 1}"]
    settings = [*gradients.shaken_start(tmp_path, clips, *settings), gradients.SGD]
    runs.train(tmp_path / "one", clips, *settings, "train.grad_accum=2", "data.cache=auto")
    runs.train(tmp_path / "two", clips, *settings, "parallel.strategy=fsdp", ranks=2)
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", 1e-5)
    gradients.assert_same(tmp_path / "two", tmp_path / "one", 1e-3)


def test_bytes_are_padded_masked_and_cut():
    ids, mask = cineloom.EMBEDDER.build({"type": "ByteTokenizer", "max_length": 4})(["é", "", "abcdef"])
    assert ids[..., 0].tolist() == [[256, 195, 169, 0], [256, 0, 0, 0], [256, 97, 98, 99]]
    assert mask.sum(dim=1).tolist() == [3, 1, 4]


def test_a_model_without_a_text_encoder_refuses_token_ids(tmp_path, clips):
    result = runs.train(tmp_path, clips, *runs.UNET, "embedder.type=ByteTokenizer", expect=2)
    assert "UNet3D has no text encoder" in result.err


def test_padding_does_not_reach_the_prediction():
    torch.manual_seed(0)
    spec = {"type": "VideoDiT", "dim": 16, "depth": 1, "num_heads": 1, "context_dim": 16, "vocab_size": 9}
    model = cineloom.MODEL.build(spec)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, t, mask = torch.randn(1, 4, 1, 2, 2), torch.ones(1), torch.tensor([[True, True, False]])
    one, padded, other = (
        model(x, t, torch.tensor([ids])[..., None], y_mask=mask) for ids in ([1, 2, 0], [1, 2, 5], [2, 1, 0])
    )
    assert torch.equal(one, padded) and not torch.allclose(one, other)


def test_the_base_recipe_trains_with_pretrained_encoders(tmp_path, clips):
    pretrained.vae().save_pretrained(tmp_path / "vae")
    settings = {
        "run_dir": tmp_path / "run",
        "device": "cpu",
        "auto_encoder.pretrained": tmp_path / "vae",
        "embedder.pretrained": pretrained.write_t5(tmp_path / "t5"),
        "model": {"dim": 24, "depth": 1, "num_heads": 2},
        "data": {"path": clips, "val_path": clips, "resolution": [8, 8], "num_workers": 0},
        "data.frame_lens": [1, 4, 4, 4],
        "data.batch_sizes": {1: 4, 4: 2},
        "diffusion.sample_steps": 2,
        "train.steps": 4,
    }
    run = cineloom.train("t2v_base", settings)
    assert runs.metrics(run)[-1].keys() >= {"loss", "val_loss"}
    assert cineloom.load(run).generate("a clip").shape == (1, 4, 8, 8, 3)


def test_a_folder_without_a_vocabulary_is_no_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(cineloom.UserError, match="has no tokenizer"):
        cineloom.EMBEDDER.build({"type": "Tokenizer", "pretrained": str(tmp_path)})


def test_a_rehearsal_does_not_hold_an_assumed_width_against_the_model():
    cfg = load_config("t2v_base", ["embedder.pretrained=google-t5/t5-small", "model.context_dim=512"])
    with torch.device("meta"):
        assert assemble(cfg, torch.device("meta")).task.model.context_dim == 512
