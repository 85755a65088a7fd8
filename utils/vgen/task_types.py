"""VGen's task types: the two that are translated, and what to use in place of the others."""

from typing import Any

from ..errors import UserError

T2V, VIDEO_LCM = "train_t2v_entrance", "train_videolcm_t2v_entrance"

_PREFERENCE = (
    "To tune a model on a reward, run: cineloom train --cfg preference init_from=RUN task.reward=NAME "
    "(docs/preference.md)"
)
_SAMPLE = 'To sample a run or an export, use: cineloom sample RUN --out DIR --prompt "..."'
_INSTEAD = {
    "t2v_instructvideo_entrance": f"InstructVideo is not translated. {_PREFERENCE}",
    "train_dreamvideo_entrance": (
        "DreamVideo is not translated. To teach a model a subject or a motion, train a LoRA with a trigger "
        "word: cineloom train --cfg finetune model.pretrained=NAME data.path=DIR data.caption_prefix=WORD "
        "(docs/finetuning.md)"
    ),
    "train_i2v_vs_img_text_entrance": (
        "I2VGen-XL is not translated. For clips that start from a picture, add conditions=[first_frame] to a "
        f"config of {T2V} (docs/conditions.md), or fine-tune an image-to-video model with --cfg finetune"
    ),
    "train_t2v_higen_entrance": (
        f"HiGen is not translated. For text-to-video, use TASK_TYPE: {T2V} with UNet.type: UNetSD_T2VBase, "
        "or --cfg t2v_1.4b"
    ),
}
#: By a part of an inference type's name, what it needs beyond `sample`.
_BESIDE_SAMPLE = {
    "sr600": ". Cineloom has no model that upscales; --size sets the size that is sampled",
    "vcomposer": ". A model that was trained with --cfg compose takes conditions (docs/conditions.md)",
    "i2vgen": " --first-frame PICTURE",
}


def require_translatable(kind: Any) -> None:
    """None passes, since the check of the keys names what is missing."""
    if kind in (None, T2V, VIDEO_LCM):
        return
    name = str(kind)
    if name.startswith("inference_"):
        more = next((text for part, text in _BESIDE_SAMPLE.items() if part in name), "")
        raise UserError(f"TASK_TYPE: {name} samples, and trains nothing. {_SAMPLE}{more}")
    if name in _INSTEAD:
        raise UserError(f"TASK_TYPE: {_INSTEAD[name]}")
    if "instructvideo" in name:  # VGen's file for it has another name than its type
        raise UserError(f"TASK_TYPE: {_INSTEAD['t2v_instructvideo_entrance']}")
    raise UserError(
        f"TASK_TYPE: only {T2V} and {VIDEO_LCM} can be translated, got {kind!r}. "
        "An entrance of your own becomes a task (docs/tasks.md)"
    )
