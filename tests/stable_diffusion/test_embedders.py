"""T5 and CLIP through transformers."""

import shutil

import pytest
import torch
from support import pretrained

import cineloom
from cineloom import UserError

TEXTS = ["a red square", "", "a much longer caption, which has to be cut " * 9, "odd \ud800 text"]


def build(kind, source, **arguments):
    return cineloom.EMBEDDER.build({"type": kind, "pretrained": str(source), **arguments})


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    for part, name in zip(pretrained.clip(), ("text_encoder", "tokenizer"), strict=True):
        part.save_pretrained(root / "clip" / name)
    pretrained.write_t5(root / "t5")
    pretrained.write_t5(root / "umt5", "umt5", pipeline=True)
    return root


@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_t5_gives_the_states_of_the_unpadded_text_and_then_zeros(folders, kind):
    encoder, tokenizer = pretrained.t5(kind)
    expected = encoder(tokenizer("a cat", return_tensors="pt").input_ids).last_hidden_state[0]
    tokens, mask = build("T5Embedder", folders / kind, max_length=12)(["a cat"])
    assert tokens.shape == (1, 12, pretrained.TEXT_DIM) and mask[0].tolist() == [True] * 7 + [False] * 5
    torch.testing.assert_close(tokens[0, :7], expected)
    assert not tokens[0, 7:].any()


def test_clip_attends_to_all_positions_unless_masked(folders):
    encoder, tokenizer = pretrained.clip()
    ids = tokenizer(["a cat"], padding="max_length", return_tensors="pt").input_ids
    plain, masked = (build("CLIPEmbedder", folders / "clip", mask=mask)(["a cat"]) for mask in (False, True))
    torch.testing.assert_close(plain.tokens, encoder(ids).last_hidden_state)
    assert plain.mask is None and masked.mask[0].tolist() == [True] * 6 + [False] * 71
    torch.testing.assert_close(masked.tokens[:, :6], plain.tokens[:, :6])


@pytest.mark.parametrize(
    ("kind", "place"), [("T5Embedder", "t5"), ("T5Embedder", "umt5"), ("CLIPEmbedder", "clip/text_encoder")]
)
def test_an_embedding_depends_on_neither_its_batch_nor_a_copy_of_the_weights(folders, tmp_path, kind, place):
    embedder = build(kind, folders / place)
    copy = build(kind, embedder.save_weights(tmp_path))
    torch.testing.assert_close(embedder(TEXTS).tokens, torch.cat([copy([text]).tokens for text in TEXTS]))


def test_a_whole_clip_model_gives_its_text_tower(tmp_path):
    from transformers import CLIPConfig, CLIPModel

    encoder, tokenizer = pretrained.clip()
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 32}
    model = CLIPModel(CLIPConfig(text_config=encoder.config.to_dict(), vision_config=vision)).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids = tokenizer(["a cat"], padding="max_length", return_tensors="pt").input_ids
    tokens = build("CLIPEmbedder", tmp_path)(["a cat"]).tokens
    torch.testing.assert_close(tokens, model.text_model(ids).last_hidden_state)


def test_half_precision_weights_give_float32_embeddings(folders):
    half, full = (build("T5Embedder", folders / "umt5", dtype=dtype) for dtype in ("bf16", "fp32"))
    assert {parameter.dtype for parameter in half.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(half(TEXTS).tokens, full(TEXTS).tokens, atol=0.2, rtol=0)


def test_text_is_cleaned_only_on_request(folders):
    for clean in (True, False):
        tokens = build("T5Embedder", folders / "t5", clean_text=clean)([" a &amp;amp;\n b", "a & b"]).tokens
        assert torch.allclose(*tokens, atol=1e-5) == clean


def test_a_dry_run_reads_a_folders_config_and_assumes_dim_for_a_hub_name(folders):
    with torch.device("meta"):
        assert build("T5Embedder", folders / "umt5", dim=64).dim == pretrained.TEXT_DIM
        assert build("CLIPEmbedder", folders / "clip").dim == pretrained.TEXT_DIM
        assumed = build("T5Embedder", "someone/t5-xxl", dim=4096)
        assert assumed(["a"]).tokens.shape == (1, 128, 4096)
        assert sum(p.numel() for p in assumed.parameters()) == pytest.approx(5.68e9, rel=0.01)  # UMT5
        with pytest.raises(UserError, match=r"embedder\.dim"):
            build("T5Embedder", "someone/t5-xxl")(["a"])


def test_a_folder_of_another_kind_or_without_a_tokenizer_is_refused(folders, tmp_path):
    with pytest.raises(UserError, match="reads t5 or umt5 models, and this is clip_text_model"):
        build("T5Embedder", folders / "clip")
    shutil.copytree(folders / "umt5/text_encoder", tmp_path / "text_encoder")
    with pytest.raises(UserError, match="has no tokenizer"):
        build("T5Embedder", tmp_path)


def test_the_real_t5_small_by_its_hub_name():
    from transformers import AutoTokenizer, T5EncoderModel

    name = "google-t5/t5-small"
    try:
        embedder = build("T5Embedder", name, max_length=16)
    except UserError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    texts = ["a dog runs on the beach", "a puppy is running by the sea", "quarterly tax forms are due"]
    tokens, mask = embedder(texts)
    ids = AutoTokenizer.from_pretrained(name)(texts[0], return_tensors="pt").input_ids
    expected = T5EncoderModel.from_pretrained(name)(ids).last_hidden_state[0]
    torch.testing.assert_close(tokens[0, mask[0]], expected, atol=1e-4, rtol=0)
    dog, puppy, tax = torch.nn.functional.normalize(tokens.sum(1))
    assert dog @ puppy > dog @ tax + 0.1
