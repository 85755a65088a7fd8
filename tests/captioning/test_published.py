"""BLIP, GIT and ViT-GPT2, as small models of the real classes."""

import shutil

import numpy as np
import pytest
import torch
from support import captioners, runs
from support.captioners import CAPTIONS

import cineloom
from cineloom.engine.distributed.world import World
from cineloom.tools.cli import main

KINDS = ["blip", "git", "vit_gpt2", "vit_gpt2 with a trained encoder"]


def overrides(kind, folder, pictures):
    found = {"data.path": pictures, "data.val_path": pictures, "data.resolution": [24, 24], "device": "cpu"}
    found |= {"data.batch_sizes": 6, "data.num_workers": 0, "train.grad_accum": 1, "optimizer.lr": 1e-2}
    if kind in ("blip", "git"):
        return found | {"model.pretrained": getattr(captioners, f"write_{kind}")(folder / "published")}
    vit = captioners.write_vit(folder / "vit")
    encoder = {"embedder": None, "model.encoder": vit} if "trained" in kind else {"embedder.pretrained": vit}
    return found | encoder | {"model.pretrained": captioners.write_gpt2(folder / "published")}


@pytest.fixture(scope="module", params=KINDS)
def trained(request, tmp_path_factory, pictures):
    folder, kind = tmp_path_factory.mktemp("captioner"), request.param
    brief = {"train.steps": 120, "eval.every": 120, "checkpoint.every": 0, "run_dir": folder / "run"}
    brief["train.activation_checkpointing"] = "none"
    cineloom.train(f"caption_{kind.split()[0]}", overrides(kind, folder, pictures) | brief)
    shutil.rmtree(folder / "published")
    return folder


def test_it_trains_saves_reloads_and_generates(trained, pictures):
    files = [pictures / f"{name}1.png" for name in CAPTIONS]
    assert main(["export", str(trained / "run"), "--out", str(trained / "export")]) == 0
    for run, beams in {"run": 4, "export": 1}.items():
        assert cineloom.load(trained / run).predict(files, beams=beams) == list(CAPTIONS.values())
    assert runs.metrics(trained / "run")[-1]["val_cider"] > 5


def test_generation_never_sees_the_reference(trained, pictures):
    pipeline = cineloom.load(trained / "run")
    images = torch.from_numpy(
        np.concatenate([cineloom.read_clip(pictures / f"{c}0.png", 1, 1) for c in CAPTIONS])
    )
    right = list(CAPTIONS.values())
    wrong = [*right[1:], right[0]]

    def score(given, references):
        batch = {"image": images, "caption": given, "references": [[text] for text in references]}
        with torch.no_grad():
            return pipeline.task.evaluate(pipeline.model, [batch], World(pipeline.device))["cider"]

    assert score(wrong, right) == score(right, right) > 5
    assert score(wrong, wrong) < 1


@pytest.mark.parametrize("kind", KINDS[:3])
def test_greedy_generation_follows_the_logits_that_are_trained(kind, tmp_path, pictures):
    config = overrides(kind, tmp_path, pictures) | {"train.steps": 1, "run_dir": tmp_path / "run"}
    model = cineloom.load(cineloom.train(f"caption_{kind}", config | {"task.max_tokens": 2})).model
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # large weights, so that any slip changes a token
        parameter += 0.5 * torch.randn(parameter.shape, generator=generator)
    seen = torch.randn(4, 10, 16) if kind == "vit_gpt2" else torch.randint(256, (4, 24, 24, 3)).byte()
    start, end = model.tokenise("")
    written = torch.full((4, 1), start)
    for _ in range(6):
        written = torch.cat([written, model(seen, written)[:, -1:].argmax(2)], dim=1)
    rows = [[*row, end] for row in written[:, 1:].tolist()]
    assert model.caption(seen, 1, 6, 1.0) == [model.text(r[: r.index(end)]) for r in rows]


def test_blip_sees_nothing_of_hidden_patches_at_any_patch_count(tmp_path):
    model = cineloom.MODEL.build(
        {"type": "BlipCaptioner", "pretrained": str(captioners.write_blip(tmp_path))}
    )
    one = torch.randint(256, (1, 24, 24, 3)).byte()
    other = one.clone()
    other[:, :, 16:] = 0
    mask = torch.ones(60, 60)
    mask[:, 40:] = 0
    assert model._see(one, mask).shape[1] == 1 + 6
    assert torch.equal(model._see(one, mask), model._see(other, mask))
    assert not torch.allclose(model._see(one), model._see(other))
    assert model.text(model.tokenise("A red-blue wall's sky")) == "a red-blue wall's sky"
    assert model.tokenise("[SEP]").count(model.tokenise("")[-1]) == 1


def test_only_blip_takes_a_mask(trained, pictures):
    pipeline = cineloom.load(trained / "run")
    if pipeline.cfg.model.type != "BlipCaptioner":
        with pytest.raises(cineloom.UserError, match="cannot hide patches"):
            pipeline.predict(pictures, mask=np.ones((3, 3)))
        return
    assert pipeline.predict(pictures, mask=np.ones((3, 3))) == pipeline.predict(pictures)
    assert len(set(pipeline.predict(pictures, mask=np.zeros((3, 3))))) == 1


def test_blip_trains_sharded_like_one_process(tmp_path, pictures):
    from support import jobs, text_runs

    config = overrides("blip", tmp_path, pictures) | {
        "data.batch_sizes": 1,
        "train.steps": 2,
        "task.max_tokens": 3,
    }
    given = [f"{key}={value}" for key, value in config.items()]

    def train(run_dir, *more, **options):
        jobs.run("train", "--cfg", "caption_blip", f"run_dir={run_dir}", *given, *more, **options)

    text_runs.assert_ranks_equal_one_process(train, tmp_path, "fsdp")


def test_another_kind_of_model_is_refused(vit):
    with pytest.raises(cineloom.UserError, match="should be a git model, and is vit"):
        cineloom.MODEL.build({"type": "GitCaptioner", "pretrained": str(vit)})
