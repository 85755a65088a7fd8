"""Captions from published chat models, and `predict` with them."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import chat_models, hub
from support.clips import paint, painted_indices, write_clip

import cineloom
from cineloom.modules.models.captioners import video_language
from cineloom.modules.models.captioners.answers import caption_from
from cineloom.modules.models.captioners.video_language import VideoCaptioner, read_spread, require_captioner
from cineloom.tools.cli import main
from cineloom.utils.errors import RunError, UserError
from cineloom.utils.media.decoder import Decoder
from cineloom.utils.media.types import Box, Excerpt, MediaFile

REAL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
RED, BLUE = (np.full((48, 64, 3), colour, np.uint8) for colour in ((220, 30, 30), (30, 30, 220)))


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(video_language, "_MAX_TOKENS", 24)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(chat_models.write("smolvlm", tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """`both.mkv` is `red.mkv` and then `blue.mkv`, a second each and without loss."""
    folder = tmp_path_factory.mktemp("footage")
    for name, frames in {"red": [RED] * 8, "blue": [BLUE] * 8, "both": [RED] * 8 + [BLUE] * 8}.items():
        write_clip(folder / f"{name}.mkv", frames, codec="ffv1", pix_fmt="bgr0")
    Image.fromarray(paint(5)).save(folder / "photo.png")
    rows = [{"path": "both.mkv", "start": start, "end": start + 1, "caption": "old"} for start in (0, 1)]
    rows[1]["crop"] = [8, 0, 32, 48]
    (folder / "spans.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def files(folder, *names):
    return [MediaFile(str(folder / name)) for name in names]


def predicted(capsys, *arguments):
    assert main(["predict", *map(str, arguments)]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("kind", chat_models.KINDS)
def test_each_family_sees_videos_and_photos_and_answers_alike_in_any_company(kind, footage, tmp_path):
    captioner = VideoCaptioner(str(chat_models.write(kind, tmp_path)))
    scores = []
    captioner.model.lm_head.register_forward_hook(lambda *call: scores.append(call[2][0, -1]))

    def alone(file):
        scores.clear()
        return next(captioner.captions([file])), scores[0]

    given = files(footage, "red.mkv", "both.mkv", "photo.png")
    captions, firsts = zip(*map(alone, given), strict=True)
    assert all(isinstance(caption, str) for caption in captions)
    assert not torch.allclose(firsts[0], firsts[1]), "they differ only in their second halves"
    assert tuple(captioner.captions(given[::-1])) == captions[::-1]


@pytest.mark.parametrize(
    ("device", "has_bf16", "dtype"),
    [
        ("cuda", True, "bfloat16"),
        ("cuda", False, "float16"),
        ("cpu", True, "bfloat16"),
        ("cpu", False, "float32"),
    ],
)
def test_it_computes_in_the_half_precision_that_the_hardware_has(
    device, has_bf16, dtype, model, footage, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    chosen = video_language._dtype(torch.device(device))
    monkeypatch.setattr(video_language, "_dtype", lambda device: chosen)
    captioner = VideoCaptioner(model)
    assert all(captioner.captions(files(footage, "red.mkv"))) and captioner.model.dtype == getattr(
        torch, dtype
    )


def test_frames_are_spread_over_the_excerpt_and_not_split(model, tmp_path):
    clip = MediaFile(str(write_clip(tmp_path / "a.mp4", 40)))
    with Decoder() as decoder:
        for excerpt, indices in {
            None: [5, 15, 25, 35],
            Excerpt(2, 4): [18, 22, 26, 30],
            Excerpt(1, 1.25): [8, 9],
        }.items():
            assert painted_indices(read_spread(decoder, clip._replace(excerpt=excerpt), 4)[0]) == indices
        Image.new("RGB", (2048, 512)).save(tmp_path / "wide.png")
        assert read_spread(decoder, *files(tmp_path, "wide.png"), 4)[0].shape == (1, 256, 1024, 3)

    captioner, seen = VideoCaptioner(model, frames=3), []
    captioner.model.model.vision_model.embeddings.patch_embedding.register_forward_hook(
        lambda *call: seen.append(len(call[2]))
    )
    list(captioner.captions([clip, *files(tmp_path, "wide.png")]))
    assert seen == [3, 1]


def test_files_are_taken_one_at_a_time_and_a_bad_one_costs_only_itself(model, footage):
    beyond = MediaFile(str(footage / "red.mkv"), excerpt=Excerpt(box=Box(60, 0, 32, 32)))
    given = iter([*files(footage, "gone.mp4", "red.mkv"), beyond, *files(footage, "blue.mkv")])
    captions = VideoCaptioner(model).captions(given)
    assert next(captions).kind == "missing" and isinstance(next(captions), str)
    assert next(captions).kind == "bad crop" and list(given) == files(footage, "blue.mkv")


def test_a_model_that_loops_is_stopped_and_one_that_overflows_is_refused(model, footage):
    captioner, steps = VideoCaptioner(model), []

    def repeating(module, arguments, scores):
        steps.append((7, 0, 26 + 1, 1)[len(steps) % 4])  # "ha b"
        return torch.zeros_like(scores).index_fill(-1, torch.tensor(steps[-1]), 9)

    hook = captioner.model.lm_head.register_forward_hook(repeating)
    assert list(captioner.captions(files(footage, "red.mkv"))) == ["ha b."] and len(steps) == 12
    hook.remove()
    captioner.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(RunError, match="scores are not finite"):
        list(captioner.captions(files(footage, "red.mkv")))


@pytest.mark.parametrize(
    ("answer", "is_cut", "caption"),
    [
        (" The video shows a dog.\n\nIt runs.", False, "A dog. It runs."),
        ("In this video, we can see two cats. The scene features a mat.", False, "Two cats. A mat."),
        ('Sure! Here is a caption: "A **red** car turns."', False, "A red car turns."),
        ("<think>A bird?</think> This is a video of a bird", False, "A bird"),
        ("The video game ends. The scene is dark.", False, "The video game ends. The scene is dark."),
        ("The picture frames hang on a wall.", False, "The picture frames hang on a wall."),
        ("In the frame of a door stands a man.", False, "In the frame of a door stands a man."),
        ("A very very very old man.", False, "A very very very old man."),
        ("A man waves. He is tall. He is tall. He wears a", True, "A man waves. He is tall."),
        ("A 2.5 m wave hits Mr. Li, who stands in the", True, "A 2.5 m wave hits Mr. Li."),
        ("A cat with a hat and a bat and a bat and a bat and", True, "A cat with a hat and a bat."),
        ("\u732b\u5728\u8dd1\u3002\u72d7\u5728", True, "\u732b\u5728\u8dd1\u3002"),
        ("A very very very old man sits on the", True, "A very very very old man sits."),
        ("", True, ""),
    ],
)
def test_an_answer_becomes_a_caption(answer, is_cut, caption):
    assert caption_from(answer, is_cut) == caption


def test_a_hub_name_is_checked_without_its_weights_and_then_works_offline(model, footage, tmp_path):
    given = files(footage, "red.mkv")
    with hub.serving(tmp_path) as server:
        name = f"{server.NAME}@{server.push(Path(model))}"
        require_captioner(name)
        assert server.sent and not any("safetensors" in path for path in server.sent)
        expected = list(VideoCaptioner(model).captions(given))
        assert list(VideoCaptioner(name).captions(given)) == expected
        server.refusals[""] = 503, None
        shutil.rmtree(next(tmp_path.glob("*/.no_exist")))  # as in a cache that another program has filled
        assert cineloom.load(name).predict(footage / "red.mkv") == expected


def test_a_name_that_cannot_be_had_is_refused_with_the_cause(tmp_path):
    with hub.serving(tmp_path) as server:
        with pytest.raises(
            UserError, match="--captioner: 'tiny/typo' is no folder here, and cannot be downloaded"
        ):
            require_captioner("tiny/typo")
        with pytest.raises(UserError, match=r"^out/typo: does not exist; give a run folder"):
            cineloom.load("out/typo")
        for refusal, cause in {(403, "GatedRepo"): "is gated", (503, None): "cannot be downloaded"}.items():
            server.refusals["config.json"] = refusal
            with pytest.raises(UserError, match=cause):
                require_captioner(server.NAME)


def test_a_model_that_cannot_caption_is_refused_with_the_cause(model, vit, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"should be a video- or image-language model.* and is vit"):
        require_captioner(str(vit))
    for lost, cause in {"chat_template.jinja": "no chat template", "tokenizer.json": "no tokenizer"}.items():
        copy = shutil.copytree(model, tmp_path / lost, ignore=shutil.ignore_patterns(lost))
        with pytest.raises(UserError, match=cause):
            require_captioner(str(copy))
    for prompt, cause in {
        " ": "prompt: is empty",
        "what is <image>?": "cannot take frames with this prompt",
    }.items():
        with pytest.raises(UserError, match=cause):
            require_captioner(model, prompt)
    monkeypatch.setattr(sys.modules["transformers.models.smolvlm.processing_smolvlm"], "num2words", None)
    with pytest.raises(UserError, match=r"lacks a package.*pip install num2words"):
        require_captioner(model)


def test_predict_captions_each_span_as_it_would_that_clip_alone(model, footage, capsys):
    red, blue = cineloom.load(model).predict([footage / "red.mkv", footage / "blue.mkv"])
    path = str(footage / "both.mkv")
    assert red != blue and predicted(capsys, model, footage / "spans.jsonl") == [
        {"input": path, "start": 0, "end": 1, "output": red},
        {"input": path, "start": 1, "end": 2, "crop": [8, 0, 32, 48], "output": blue},
    ]
    assert main(["predict", model, str(footage / "spans.jsonl"), "--write-sidecars"]) == 2
    assert "a sidecar captions a whole file" in capsys.readouterr().err and not [*footage.glob("*.txt")]


def test_a_run_of_our_own_captions_spans_too(pictures, footage, tmp_path, capsys):
    settings = {"data.path": pictures, "data.val_path": pictures, "data.num_workers": 0, "train.steps": 1}
    cineloom.train("caption", settings | {"run_dir": tmp_path, "device": "cpu", "task.max_tokens": 2})
    pipeline, seen = cineloom.load(tmp_path), []
    pipeline.model.caption = lambda pixels, *options: [seen.append(one) or "x" for one in pixels]
    assert pipeline.predict(footage / "spans.jsonl") == ["x", "x"]
    assert [picture[0, 0].argmax() for picture in seen] == [0, 2]
    with pytest.raises(UserError, match="prompt: the task 'captioning' has no such option"):
        pipeline.predict(footage / "red.mkv", prompt="what?")


def test_predicts_options_reach_the_model_or_are_refused(model, footage, tmp_path, capsys):
    clip = shutil.copy(footage / "both.mkv", tmp_path)
    options = [
        ["--write-sidecars", "device=cpu"],
        ["--prompt", "what is it?"],
        ["--beams", 3],
        ["--frames", 1],
    ]
    captions = [predicted(capsys, model, clip, *option)[0]["output"] for option in options]
    assert len(set(captions)) == 4 and (tmp_path / "both.txt").read_text() == captions[0] + "\n"
    for option in ("--mask=a.png", "--weights=ema", "--frames=0", "--beams=0", "seed=1", "device=tpu"):
        assert main(["predict", model, clip, option]) == 2
        assert f"error: {option.strip('-').partition('=')[0]}: " in capsys.readouterr().err


def test_predict_reads_urls(model, footage, s3):
    url = s3.bucket(footage)
    captioner = cineloom.load(model)
    assert captioner.predict(f"{url}/spans.jsonl") == captioner.predict(footage / "spans.jsonl")


@pytest.mark.parametrize("name", ["runs/typo", "out/typo", "typo", "./a/typo", "a/b/typo"])
def test_a_mistyped_run_is_not_looked_for_on_the_hub(name, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)
    with hub.serving(tmp_path / "cache"), pytest.raises(UserError, match=r"does not exist; .* or an export$"):
        cineloom.load(name)


def test_the_real_model_names_what_it_sees(tmp_path):
    try:
        captioner = VideoCaptioner(REAL, "What colour is the square?", frames=2)
        assert captioner.model is not None
    except UserError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(f"the published model cannot be had: {error}")
    frames = np.full((8, 96, 96, 3), 255, np.uint8)
    for index, frame in enumerate(frames):
        frame[24:72, 4 * index + 8 : 4 * index + 56] = 220, 0, 0
    (caption,) = captioner.captions([MediaFile(str(write_clip(tmp_path / "a.mp4", list(frames))))])
    assert "red" in caption.lower().replace(".", "").split()
