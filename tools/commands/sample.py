"""`cineloom sample`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...engine.checkpoint.locate import open_stored
from ...engine.checkpoint.stored import Stored, Weights
from ...utils.errors import UserError, suggest
from ...utils.files import make_folder
from ...utils.logs import print_result, progress_bar
from ...utils.media.write import write_image, write_video
from ...utils.text import read_text
from ..pipeline import Pipeline, check_options, with_first_frame


def sample(
    run: str,
    out: Path,
    prompts: Path | None,
    prompt: Sequence[str] | None,
    seed: int,
    weights: Weights | None,
    overrides: Sequence[str],
    first_frame: Path | None,
    conditions: Sequence[tuple[str, Path]],
    **options: Any,
) -> None:
    """Write `0000.mp4`, `0001.mp4`, ... in prompt order, and print their paths. One frame gives a PNG."""
    named = with_first_frame(dict(conditions), first_frame)
    if len(dict(conditions)) < len(conditions):
        raise UserError("--condition: a name is given twice")
    if not (prompts or prompt or named):
        raise UserError("give --prompt or --prompts, or a condition")
    texts = read_prompts(prompts) if prompts else list(prompt or ())
    _check_conditions(named, stored := open_stored(run))
    check_options(texts or [""], options)
    pipeline = Pipeline(stored, weights, overrides, (options["frames"], options["size"], options["fps"]))
    texts = texts or [pipeline.task.negative_prompt]  # what a dropped caption became
    make_folder(out, "--out")
    with progress_bar("sample", len(texts), "clip") as bar:
        for index, (clip, fps) in enumerate(pipeline.clips(texts, seed, conditions=named, **options)):
            path = out / f"{index:04d}.{'png' if len(clip) == 1 else 'mp4'}"
            if len(clip) == 1:
                write_image(path, clip[0])
            else:
                write_video(path, clip, fps)
            print_result(str(path))
            bar.update()


def _check_conditions(named: Mapping[str, Path], stored: Stored) -> None:
    """The likely mistakes, before a large model has loaded. The task finds the others."""
    known = [spec["name"] for spec in stored.config.get("conditions", ())]
    for key, file in named.items():
        if key.partition(".")[0] not in (*known, "first_frame"):  # a model may take that one itself
            advice = suggest(key, known) if known else "It was trained without any."
            raise UserError(f"condition {key}: the model has no such condition. {advice}")
        if not file.exists():
            raise UserError(f"condition {key}: {file}: missing")


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that is not blank."""
    if prompts := [line.strip() for line in read_text(path).split("\n") if line.strip()]:
        return prompts
    raise UserError(f"{path}: holds no prompts")
