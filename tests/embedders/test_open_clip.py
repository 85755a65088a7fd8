import json

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from cineloom.modules.embedders.open_clip import FrozenOpenCLIPEmbedder, FrozenOpenCLIPTextVisualEmbedder
from cineloom.utils.errors import UserError
from cineloom.utils.registry import EMBEDDER
from cineloom.utils.weights import state_digest

TINY = {
    "embed_dim": 12,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 16, "head_width": 8, "layers": 1},
    "text_cfg": {"width": 16, "heads": 2, "layers": 3},
}
TEXTS = ["a red ball rolls left", "", "très long " * 100]


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def refuse(record):
        raise ConnectionError("no route\nto the hub")

    monkeypatch.setattr(open_clip, "download_pretrained", refuse)


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(1)
    return open_clip.CLIP(**TINY).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def weights(reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "open_clip_pytorch_model.bin"
    torch.save(reference.state_dict(), path)
    return path


@pytest.fixture(scope="module")
def embedder(weights):
    return EMBEDDER.build({"type": "FrozenOpenCLIPEmbedder", "arch": TINY, "pretrained": str(weights)})


def test_pooled_output_of_the_last_layer_equals_encode_text(reference, weights):
    pooled = FrozenOpenCLIPEmbedder(TINY, weights, layer="last").pooled(TEXTS)
    torch.testing.assert_close(pooled, reference.encode_text(open_clip.tokenize(TEXTS)))


def test_tokens_are_the_penultimate_block_after_the_final_norm(reference, embedder):
    outputs = reference.forward_intermediates(text=open_clip.tokenize(TEXTS))
    tokens, mask = embedder(TEXTS)
    assert tokens.shape == (3, 77, embedder.dim)
    assert mask is None
    torch.testing.assert_close(tokens, reference.ln_final(outputs["text_intermediates"][-2]))


def test_an_embedding_does_not_depend_on_its_batch(embedder):
    alone = torch.cat([embedder([text]).tokens for text in TEXTS])
    torch.testing.assert_close(embedder(TEXTS).tokens, alone)


def test_it_is_frozen_and_has_no_vision_tower(embedder):
    assert not embedder.training
    assert not any(p.requires_grad or "visual" in name for name, p in embedder.named_parameters())


def test_image_embedding_equals_encode_image_on_the_normalised_centre(reference, weights):
    embedder = FrozenOpenCLIPTextVisualEmbedder(TINY, weights)
    image = torch.rand(2, 3, 16, 24)
    mean, std = torch.tensor([open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD]).view(2, 3, 1, 1)
    expected = reference.encode_image((image[..., 4:20] - mean) / std)
    torch.testing.assert_close(embedder.encode_image(2 * image - 1), expected)
    assert embedder.encode_image(torch.zeros(1, 3, 45, 7)).shape == (1, 12)


@pytest.mark.parametrize("config", [TINY, {"model_cfg": TINY}])
def test_arch_may_be_a_json_file(config, weights, embedder, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(config))
    assert state_digest(FrozenOpenCLIPEmbedder(str(tmp_path / "tiny.json"), weights)) == state_digest(
        embedder
    )


@pytest.mark.parametrize("kind", [FrozenOpenCLIPEmbedder, FrozenOpenCLIPTextVisualEmbedder])
def test_saved_weights_alone_rebuild_the_embedder(kind, weights, tmp_path):
    original = kind({**TINY, "quick_gelu": True}, weights)
    rebuilt = kind(pretrained=original.save_weights(tmp_path / "export"))
    assert state_digest(rebuilt) == state_digest(original)
    assert torch.equal(rebuilt(TEXTS).tokens, original(TEXTS).tokens)


def test_a_tag_is_downloaded_and_brings_its_activation(reference, tmp_path, monkeypatch):
    save_file(reference.state_dict(), tmp_path / "open_clip_model.safetensors")
    monkeypatch.setattr(open_clip, "get_model_config", lambda name: TINY)
    monkeypatch.setattr(open_clip, "download_pretrained", lambda _: tmp_path / "open_clip_model.safetensors")
    quick = open_clip.CLIP(**TINY, quick_gelu=True).eval()
    quick.load_state_dict(reference.state_dict())
    pooled = FrozenOpenCLIPEmbedder("ViT-B-32", "openai", layer="last").pooled(TEXTS)
    torch.testing.assert_close(pooled, quick.encode_text(open_clip.tokenize(TEXTS)))


def test_random_weights_warn_repeat_and_leave_the_global_generator_alone(caplog):
    first = FrozenOpenCLIPEmbedder(TINY, None)
    before = torch.manual_seed(5).get_state()
    assert state_digest(FrozenOpenCLIPEmbedder(TINY, None)) == state_digest(first)
    assert torch.equal(torch.get_rng_state(), before)
    assert "random weights" in caplog.text


@pytest.mark.parametrize("arguments", [{}, {"pretrained": "models/absent.bin"}])
def test_on_meta_it_needs_no_weights(arguments):
    with torch.device("meta"):
        embedder = FrozenOpenCLIPEmbedder(**arguments)
    assert embedder.dim == 1024
    assert all(p.is_meta for p in embedder.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"^embedder.pretrained: cannot download ViT-H-14[^\n]*laion/CLIP-ViT-H-14[^\n]*that file$"),
        ({"arch": "ViT-H14"}, "embedder.arch.*Did you mean 'ViT-H-14'"),
        ({"pretrained": "laion2b_s32b"}, "embedder.pretrained.*Did you mean 'laion2b_s32b_b79k'"),
        ({"pretrained": "models/absent.bin"}, "absent.bin: no such weights file"),
        ({"arch": TINY}, "Give a weights file, or null"),
        ({"arch": "absent.json"}, "cannot read absent.json"),
        ({"arch": {"width": 3}, "pretrained": None}, "has embed_dim, vision_cfg and text_cfg"),
        ({"arch": {**TINY, "text_cfg": {"widht": 8}}, "pretrained": None}, "widht"),
        ({"arch": "roberta-ViT-B-32", "pretrained": None}, "CLIP's own text tower"),
    ],
)
def test_mistakes_name_their_cause(arguments, message):
    with pytest.raises(UserError, match=message):
        FrozenOpenCLIPEmbedder(**arguments)


def test_weights_of_another_architecture_are_reported_by_name(weights):
    with pytest.raises(UserError, match=r"misshapen: text_projection is \[16, 12\]"):
        FrozenOpenCLIPEmbedder({**TINY, "embed_dim": 8}, weights)
