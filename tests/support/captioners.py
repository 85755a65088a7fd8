"""Small random captioning models, written by transformers in its real format."""

import json
import string

import torch

SIZE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SIZE | {"image_size": 24, "patch_size": 8, "initializer_range": 0.2}
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
CAPTIONS = {"red": "a red wall", "green": "green", "blue": "a very very blue sky"}


def write_pictures(folder, per_colour=2):
    import numpy as np
    from PIL import Image

    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for number in range(per_colour):
            pixels = (colour + rng.integers(-20, 20, (24, 32, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{name}{number}.png")
            (folder / f"{name}{number}.txt").write_text(CAPTIONS[name])
    return folder


def _word_pieces(folder):
    from transformers import BertTokenizer

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"-'s",
        *dict.fromkeys(" ".join(CAPTIONS.values()).split()),
    ]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    torch.manual_seed(0)
    return len(words)


def write_blip(folder):
    from transformers import BlipConfig, BlipForConditionalGeneration

    count = _word_pieces(folder)  # as published, the opening token lies beyond the tokenizer's
    text = SIZE | {"vocab_size": count + 1, "bos_token_id": count, "sep_token_id": 3, "pad_token_id": 0}
    BlipForConditionalGeneration(BlipConfig(text_config=text, vision_config=VISION)).save_pretrained(folder)
    return folder


def write_git(folder):
    from transformers import GitConfig, GitForCausalLM

    text = SIZE | {"vocab_size": _word_pieces(folder), "bos_token_id": 2, "eos_token_id": 3}
    GitForCausalLM(GitConfig(vision_config=VISION, **text)).save_pretrained(folder)
    return folder


def write_vit(folder):
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    ViTForImageClassification(ViTConfig(**VISION)).save_pretrained(folder)
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))
    return folder


def write_gpt2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    tokens = ["<|endoftext|>", "Ġ", *string.ascii_lowercase]
    GPT2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=len(tokens), n_embd=24, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder
