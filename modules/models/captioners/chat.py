"""Puts frames and a prompt into the form that a published chat model was trained on."""

from typing import Any

from PIL import Image

from ....utils.errors import Unfit, UserError, first_sentence
from ....utils.libraries import library
from ....utils.media.picture import Pixels
from ...pretrained.hub import Published

_SPLITTING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")  # each family has its own name


class Chat:
    def __init__(self, source: Published) -> None:
        try:
            self._processor = processor = source.load_processor()
        except ImportError as error:
            raise UserError(f"{source}: lacks a package. {' '.join(str(error).split())}") from error
        if not (hasattr(processor, "image_processor") and getattr(processor, "chat_template", None)):
            raise UserError(f"{source}: has no chat template for pictures. Name a model that follows prompts")
        self.tokenizer = processor.tokenizer
        self._switches = (
            {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}
        )
        # Some processors handle videos although their model's template has no place for one.
        self._takes_video = hasattr(processor, "video_processor") and (
            self._text(["video"], "?") != self._text([], "?")
        )

    def inputs(self, prompt: str, frames: Pixels, duration: float) -> Any:
        """The arguments of `generate`. A model without a notion of video gets the frames as pictures."""
        processor = self._processor
        options: dict[str, Any]
        if len(frames) > 1 and self._takes_video:
            shown = ["video"]
            options = {"videos": [[frames]], "video_metadata": [_times(frames, duration)]}
            options["do_sample_frames"] = False
            if hasattr(processor.video_processor, "cap_pixels_per_frame"):  # Qwen's warn until it is set
                options["cap_pixels_per_frame"] = True
        else:
            shown = ["image"] * len(frames)
            whole = {name: False for name in _SPLITTING if hasattr(processor.image_processor, name)}
            options = {"images": [[*map(Image.fromarray, frames)]]} | whole
        text, opening = self._text(shown, prompt), self.tokenizer.bos_token
        options["add_special_tokens"] = not (opening and text.startswith(opening))
        try:
            return processor(text=[text], return_tensors="pt", **options)
        except (
            ValueError,
            IndexError,
            StopIteration,
        ) as error:  # how families refuse a size or a placeholder
            raise Unfit("refused by the captioner", first_sentence(error)) from error

    def _text(self, shown: list[str], prompt: str) -> str:
        content = [*({"type": kind} for kind in shown), {"type": "text", "text": prompt}]
        text: str = self._processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, **self._switches
        )
        return text


def _times(frames: Pixels, duration: float) -> Any:
    """That the frames are the middles of equal parts, as transformers describes it."""
    count, height, width, _ = frames.shape
    return library("transformers.video_utils").VideoMetadata(
        total_num_frames=2 * count,
        fps=2 * count / duration,
        width=width,
        height=height,
        duration=duration,
        frames_indices=list(range(1, 2 * count, 2)),
    )
