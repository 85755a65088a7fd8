"""Each embedder knows, without its weights, which texts it cuts off."""

import pytest
import torch
from support import families, pretrained, runs

import cineloom

CLIP = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 8, "patch_size": 8, "width": 8, "head_width": 8, "layers": 1},
    "text_cfg": {"width": 8, "heads": 1, "layers": 2, "context_length": 9},
}


def write_clip_pipeline(folder):
    for part, name in zip(pretrained.clip(), ("text_encoder", "tokenizer"), strict=True):
        part.save_pretrained(folder / name)


def write_tokenizer(folder):
    families.word_tokenizer().save_pretrained(folder)


@pytest.mark.parametrize(
    ("spec", "write"),
    [
        ({"type": "HashEmbedder", "max_words": 5}, None),
        ({"type": "ByteTokenizer", "max_length": 10}, None),
        ({"type": "FrozenOpenCLIPEmbedder", "arch": CLIP, "pretrained": None}, None),
        ({"type": "Tokenizer", "max_length": 6}, write_tokenizer),
        ({"type": "T5Embedder", "max_length": 12}, pretrained.write_t5),
        ({"type": "CLIPEmbedder"}, write_clip_pipeline),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_a_text_exceeds_the_window_when_its_last_word_no_longer_counts(tmp_path, spec, write):
    if write is not None:
        write(tmp_path)
        spec = spec | {"pretrained": str(tmp_path)}
    embedder = cineloom.EMBEDDER.build(spec)
    with torch.device("meta"):
        empty = cineloom.EMBEDDER.build(spec)
    texts, others = (["a " * count + last for count in range(80)] for last in ("a", "."))
    tokens, other_tokens = (embedder(own).tokens for own in (texts, others))
    unseen = [torch.equal(one, other) for one, other in zip(tokens, other_tokens, strict=True)]
    assert embedder.exceeds_window(texts) == empty.exceeds_window(texts) == unseen and len(set(unseen)) == 2


def test_a_pair_of_encoders_counts_from_the_end_of_its_template(tmp_path):
    source = str(families.write("hunyuan", tmp_path))
    with torch.device("meta"):
        empty = cineloom.EMBEDDER.build(
            {"type": "HunyuanVideoEmbedder", "pretrained": source, "max_length": 3}
        )
    assert empty.exceeds_window(["a red cat", "a red cat video"]) == [False, True]


def test_training_counts_them_with_the_prefix(tmp_path, clips):
    result = runs.train(tmp_path, clips, "train.steps=1", "data.caption_prefix=my zxq")
    assert "embedder's window, whose ends it never sees: 12 of 12" in result.err
