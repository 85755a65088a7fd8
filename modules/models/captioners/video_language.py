"""Captions from a published chat model that sees videos or pictures, through transformers."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....utils.errors import RunError, Unfit, Unusable, UserError
from ....utils.libraries import library
from ....utils.media.decoder import Decoder
from ....utils.media.picture import Pixels
from ....utils.media.types import MediaFile
from ...pretrained.hub import Published, find, library_class
from .answers import caption_from
from .chat import Chat

DEFAULT_CAPTIONER = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
DEFAULT_PROMPT = (
    "Write a one-sentence caption for this video: the main subject, what it is doing, and the setting."
)
DEFAULT_FRAMES = 4

_KEY = "--captioner"
_MAX_TOKENS = 160
_MAX_PIXELS = 512 * 512  # a model that takes any size would spend thousands of tokens on an HD frame
_CPU = torch.device("cpu")


def require_captioner(name: str, prompt: str = DEFAULT_PROMPT) -> None:
    """Raise `UserError` unless `VideoCaptioner` can use this hub name or folder. No weights are fetched."""
    VideoCaptioner(name, prompt)


class VideoCaptioner:
    """Asks a model for a caption of each file, showing it `frames` evenly spread frames.

    Files are captioned one at a time, since padding in a batch would make a caption depend on its neighbours.
    """

    def __init__(
        self,
        name: str | Published,
        prompt: str = DEFAULT_PROMPT,
        frames: int = DEFAULT_FRAMES,
        device: torch.device = _CPU,
    ) -> None:
        source = find(_KEY, name, "") if isinstance(name, str) else name
        assert source is not None  # only on the meta device
        self._source, self._prompt, self._frames, self._device = source, prompt, frames, device
        self._class, self._chat = _model_class(source), Chat(source)
        self._require(prompt, frames)

    @cached_property
    def model(self) -> Any:
        """Its weights are fetched when the first caption needs them."""
        model = self._source.load(self._class, _dtype(self._device)).to(self._device).eval()
        model.generation_config = _greedy(model.generation_config, self._chat.tokenizer)
        return model

    def captions(
        self,
        files: Iterable[MediaFile],
        *,
        prompt: str | None = None,
        frames: int | None = None,
        beams: int = 1,
    ) -> Iterator[str | Unusable]:
        """Each file's caption as soon as it is made, or why it has none."""
        prompt, frames = (
            self._prompt if prompt is None else prompt,
            self._frames if frames is None else frames,
        )
        self._require(prompt, frames)
        with Decoder() as decoder:
            for file in files:
                try:
                    inputs = self._chat.inputs(prompt, *read_spread(decoder, file, frames))
                except Unusable as error:
                    yield error
                else:
                    yield self._caption(inputs, beams)

    def _require(self, prompt: str, frames: int) -> None:
        """Try the prompt on blank frames, so that whatever fails later is a file's fault."""
        if frames < 1:
            raise UserError(f"frames: should be 1 or more, got {frames}")
        if not prompt.strip():
            raise UserError("prompt: is empty")
        try:
            for count in (1, frames):
                self._chat.inputs(prompt, np.zeros((count, 224, 224, 3), np.uint8), 1.0)
        except Unfit as error:
            raise UserError(
                f"{self._source}: cannot take frames with this prompt ({error.detail})"
            ) from error

    @torch.inference_mode()
    def _caption(self, inputs: Any, beams: int) -> str:
        model = self.model
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]

        def stop_in_loop(written: Tensor, scores: Tensor, **unused: object) -> Tensor:
            return torch.tensor([_loops(row) for row in written[:, start:].tolist()], device=written.device)

        def refuse_overflow(written: Tensor, scores: Tensor) -> Tensor:
            if not (scores < torch.inf).all():
                raise RunError(f"{self._source}: its scores are not finite in {model.dtype}")
            return scores

        written = model.generate(
            **inputs.to(device=model.device, dtype=model.dtype),
            num_beams=beams,
            stopping_criteria=library_class("transformers", "StoppingCriteriaList")([stop_in_loop]),
            logits_processor=library_class("transformers", "LogitsProcessorList")([refuse_overflow]),
        )[0, start:].tolist()
        ends = [at for at, token in enumerate(written) if token in model.generation_config.eos_token_id]
        answer = self._chat.tokenizer.decode(written[: min(ends, default=None)], skip_special_tokens=True)
        return caption_from(answer, is_cut=not ends)


def read_spread(decoder: Decoder, file: MediaFile, frames: int) -> tuple[Pixels, float]:
    """The middles of `frames` equal parts of a video, or a photo's one frame; and the duration."""
    info = decoder.probe(file)
    scale = min(1.0, math.sqrt(_MAX_PIXELS / (info.width * info.height)))
    size = max(1, round(info.width * scale)), max(1, round(info.height * scale))
    count = max(1, min(frames, round(info.duration * info.fps)))
    # One read of them all would decode the whole of a long shot, where each of these seeks.
    read = [decoder.read(file, 1, 0, info.duration * (part + 0.5) / count, size) for part in range(count)]
    return np.concatenate(read), info.duration


def _model_class(source: Published) -> Any:
    names = library("transformers.models.auto.modeling_auto").MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if source.model_type not in names:
        raise source.mismatch("a video- or image-language model that this release of transformers has")
    return library_class("transformers", names[source.model_type])


def _dtype(device: torch.device) -> torch.dtype:
    """Half precision wherever the hardware multiplies in it. Emulated, it would be slower than float32."""
    if device.type == "cpu":
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
        return torch.bfloat16 if is_native else torch.float32
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def _greedy(published: Any, tokenizer: Any) -> Any:
    """Of the published settings, only the special tokens stay."""
    listed = published.eos_token_id if isinstance(published.eos_token_id, list) else [published.eos_token_id]
    ends = [token for token in dict.fromkeys([*listed, tokenizer.eos_token_id]) if token is not None]
    return library_class("transformers", "GenerationConfig")(
        do_sample=False,
        use_cache=True,
        max_new_tokens=_MAX_TOKENS,
        bos_token_id=published.bos_token_id,
        decoder_start_token_id=published.decoder_start_token_id,
        eos_token_id=ends,
        pad_token_id=ends[0] if ends else None,
    )


def _loops(tokens: list[int]) -> bool:
    """Whether they end in the same tokens three times over, and at least twelve in all."""
    return any(
        tokens[-period:] == tokens[-2 * period : -period] == tokens[-3 * period : -2 * period]
        for period in range(4, len(tokens) // 3 + 1)
    )
