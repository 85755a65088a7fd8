"""Random weights for Wan's networks, made a tensor at a time and about as fast as a file gives them."""

import math
import string
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cineloom import MODEL
from cineloom.modules.families.wan.transformer import WanTransformer
from cineloom.utils.deferred import Deferred, write_safetensors

PERIOD = 65537  # a prime, so that the rows of a matrix differ


def random_state(module: nn.Module) -> dict[str, Tensor]:
    """bf16 values for its parameters, which may be on the meta device. Each is made when it is used."""
    return {
        name: Deferred(parameter.shape, torch.bfloat16, partial(_values, name, parameter.shape))
        for name, parameter in module.named_parameters()
    }


@cache
def _noise() -> Tensor:
    return torch.randn(PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")


def _values(name: str, shape: torch.Size) -> Tensor:
    """One stretch of noise, repeated: a core takes minutes to draw 14 billion numbers."""
    spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.02
    is_gain = len(shape) == 1 and name.endswith("weight")
    period = (_noise().roll(zlib.crc32(name.encode())) * spread + is_gain).bfloat16()
    return period.repeat(math.ceil(shape.numel() / PERIOD))[: shape.numel()].view(shape)


@MODEL.register_class()
class RandomWan(WanTransformer):
    """Its `pretrained` folder needs only a config."""

    rehearsable = True

    def published_weights(self) -> dict[str, Tensor]:
        return random_state(self)


def write_encoders(folder: Path, vae: dict[str, Any], umt5: dict[str, Any]) -> None:
    """The autoencoder and the text encoder, laid out as in a diffusers pipeline."""
    from diffusers import AutoencoderKLWan
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    torch.manual_seed(0)
    AutoencoderKLWan(**vae).save_pretrained(folder / "vae")
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase]
    T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained(folder / "tokenizer")
    (config := UMT5Config(**umt5)).save_pretrained(folder / "text_encoder")
    with torch.device("meta"):
        encoder = UMT5EncoderModel(config)
    write_safetensors(folder / "text_encoder/model.safetensors", random_state(encoder))
