"""The base of captioners whose decoder and tokenizer come from the transformers library."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....utils.errors import UserError
from ....utils.finite import note_unless
from ....utils.interfaces.components import Model
from ....utils.weights import on_meta
from ...pretrained.hub import Published, library_class
from ...pretrained.vision import Opened


class PublishedCaptioner(Model):
    """Checkpoints and exports keep `network_config`, which has the tokenizer too, and hand it back to the
    constructor. So a run does not depend on the folders that it started from.
    """

    fixed_calls = True
    generates_with_cache = True

    def __init__(self, decoder: Opened, text_config: Any, start: int | None = None) -> None:
        """`start` is the token that opens a caption, if that is not the tokenizer's own."""
        super().__init__()
        settings = decoder.settings
        if decoder.source and not on_meta():
            settings = settings | _tokens(decoder.source, text_config.vocab_size, start)
        self.network_config = {"decoder": settings}
        self.max_length: int = text_config.max_position_embeddings
        self._tokenizer = _parse(settings) if "tokenizer" in settings else None
        for module in decoder.network.modules():  # a folder's own settings would be lost in a checkpoint
            if isinstance(module, library_class("transformers", "GenerationMixin")):
                module.generation_config = library_class("transformers", "GenerationConfig")()

    def repeated_blocks(self) -> list[nn.Module]:
        layer_class = library_class("transformers", "GradientCheckpointingLayer")
        return [module for module in self.modules() if isinstance(module, layer_class)]

    def tokenise(self, caption: str) -> list[int]:
        assert self._tokenizer is not None
        start, end = self.network_config["decoder"]["marks"]
        ids = self._tokenizer.encode(caption, add_special_tokens=False).ids
        return [start, *ids, end][: self.max_length + 1]

    def _generate(
        self, decoder: Any, beams: int, max_tokens: int, length_penalty: float, **pictures: Tensor
    ) -> list[str]:
        """The prompt is the opening token alone."""
        start, end = self.network_config["decoder"]["marks"]
        like = next(iter(pictures.values()))
        prompt = torch.full((len(like), 1), start, device=like.device)
        config = library_class("transformers", "GenerationConfig")(
            num_beams=beams,
            max_new_tokens=min(max_tokens, self.max_length - 1),
            do_sample=False,
            use_cache=self.generates_with_cache,
            bos_token_id=start,
            eos_token_id=end,
            pad_token_id=end,
            **({"length_penalty": length_penalty} if beams > 1 else {}),
        )
        watching = library_class("transformers", "LogitsProcessorList")([_noting_overflow])
        found = decoder.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            generation_config=config,
            logits_processor=watching,
            **pictures,
        )
        rows = [[*row, end] for row in found[:, 1:].tolist()]
        return [self.text(row[: row.index(end)]) for row in rows]

    def text(self, ids: Sequence[int]) -> str:
        assert self._tokenizer is not None
        text: str = self._tokenizer.decode(ids).strip()
        if type(self._tokenizer.model).__name__ == "WordPiece":  # it splits at all punctuation
            return re.sub(r"(?<=\w) (['-]) (?=\w)", r"\1", text)
        return text


def _noting_overflow(written: Tensor, scores: Tensor) -> Tensor:
    note_unless(scores < torch.inf, "scores")  # minus infinity is a token that is ruled out
    return scores


def _tokens(source: Published, vocab_size: int, start: int | None) -> dict[str, Any]:
    tokenizer = source.load_tokenizer()
    if len(tokenizer) > vocab_size:
        raise UserError(f"{source}: its tokenizer has {len(tokenizer)} ids, and the model {vocab_size}")
    ends = [i for i in (tokenizer.sep_token_id, tokenizer.eos_token_id) if i is not None]
    starts = [i for i in (start, tokenizer.cls_token_id, *ends) if i is not None and i < vocab_size]
    if not ends:
        raise UserError(f"{source}: its tokenizer has no token that ends a text")
    return {"tokenizer": tokenizer.backend_tokenizer.to_str(), "marks": [starts[0], ends[0]]}


def _parse(settings: Mapping[str, Any]) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(settings["tokenizer"])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a caption is text
    return tokenizer
