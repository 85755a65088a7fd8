"""What is stored does not depend on the names that a release of transformers has in memory."""

import hashlib
import shutil
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import captioners, pretrained, runs
from torch import nn

import cineloom
from cineloom.tools.cli import main
from cineloom.tools.commands.train import cache
from cineloom.utils.published_names import from_published, to_published
from cineloom.utils.weights import state_digest

QUERY = "encoder.encoder.layer.0.attention.attention.query"


def as_the_first_release():
    """It took every name from memory."""
    return mock.patch("cineloom.utils.published_names._networks", return_value=())


def digest_of(state):
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def write_gated_dino(folder):
    """Later releases split one of its tensors in two."""
    config = transformers.Dinov2Config(**pretrained.VISION, image_size=28, use_swiglu_ffn=True)
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "write", "prefix"),
    [
        ("ViTForImageClassification", captioners.write_vit, ""),
        ("DepthAnythingForDepthEstimation", pretrained.write_depth_model, ""),
        ("Dinov2Model", write_gated_dino, ""),
        ("CLIPModel", pretrained.write_clip, ""),
        ("CLIPTextModel", pretrained.write_clip, "text_model."),
    ],
)
def test_the_hash_is_that_of_the_published_file(tmp_path, kind, write, prefix):
    file = load_file(write(tmp_path) / "model.safetensors")
    expected = digest_of({f"part.{name}": t for name, t in file.items() if name.startswith(prefix)})
    module = nn.ModuleDict({"part": getattr(transformers, kind).from_pretrained(tmp_path)})
    assert state_digest(module) == expected
    module.part.__class__ = type("Sharded", (type(module.part),), {})
    assert state_digest(module) == expected
    own = dict.fromkeys(module.state_dict())
    assert from_published(module, to_published(module, own)) == from_published(module, own) == own


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_trained_vit_is_stored_under_published_names_and_the_first_releases_opens(
    models, brief, tmp_path, lora
):
    own = {"embedder": None, "model.encoder": models / "vit", "model.pretrained": models / "gpt2"}
    settings = (
        brief
        | own
        | {"lora": lora, "ema.decay": 0.5, "data.cache": False, "checkpoint": {"every": 1, "keep": 0}}
    )

    def train(name, steps):
        return cineloom.train(
            "caption_vit_gpt2", settings | {"run_dir": tmp_path / name, "train.steps": steps}
        )

    with as_the_first_release():
        train("old", 1)
    stored = runs.tensors(train("new", 2))
    name = f"{QUERY}.lora_B.default.weight" if lora else f"{QUERY}.weight"
    assert {f"model/{name}", f"ema/{name}", f"optimizer/{name}/exp_avg"} <= stored.keys()

    exported = []
    for run in (tmp_path / "old", tmp_path / "new/checkpoints/step_00000001"):
        out = tmp_path / f"{run.name}.export"
        assert main(["export", str(run), "--out", str(out)]) == 0
        exported.append(load_file(out / "model.safetensors"))
    assert f"{QUERY}.weight" in exported[0]
    torch.testing.assert_close(*exported, rtol=0, atol=0)
    weights = from_published(model := cineloom.load(out).model, exported[0])
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)

    shutil.rmtree(tmp_path / "new/checkpoints/step_00000002")
    for run in ("old", "new"):
        torch.testing.assert_close(runs.tensors(train(run, 2)), stored, rtol=0, atol=0)


def test_the_first_releases_hash_is_accepted_and_its_cache_stays_in_use(models, brief, tmp_path, capsys):
    frozen = {"embedder.pretrained": models / "vit", "model.pretrained": models / "gpt2"}
    settings = brief | frozen | {"run_dir": tmp_path, "train.steps": 1}
    with as_the_first_release(), mock.patch("cineloom.utils.resident.Resident.signature", return_value=None):
        cache("caption_vit_gpt2", settings)
        cineloom.train("caption_vit_gpt2", settings)
    cineloom.train("caption_vit_gpt2", settings | {"train.steps": 2})
    embedder = cineloom.EMBEDDER.build({"type": "ViTEmbedder", "pretrained": str(models / "vit")})
    assert runs.latest(tmp_path).info["frozen"] == {"embedder": state_digest(embedder)}
    cache("caption_vit_gpt2", settings)
    assert capsys.readouterr().out.splitlines()[-1] == "encoded 0, reused 3"
