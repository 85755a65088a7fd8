"""From `vid_dataset` and `img_dataset` to our sources and data set."""

from typing import Any

from ..config.schema import Spec
from ..config.specs import is_built_in
from ..errors import UserError
from ..registry import TASK
from . import keys as vgen
from .file import VGenFile, at, checked


def data_keys(file: VGenFile, frame_lens: Any) -> Spec:
    """The `dataset` and `path` for the slots that the run ends up with."""
    sections = [key for key in ("vid_dataset", "img_dataset") if at(file.given, key) is not None]
    lists = {k: _lists(file, k) for k in sections if file.is_stock(k)}
    if len(sections) == 2 and isinstance(frame_lens, list):
        unused = "img_dataset" if 1 not in frame_lens else "vid_dataset" if set(frame_lens) == {1} else ""
        file.ignore(unused)
        sections = [key for key in sections if key != unused]
    lists = {key: section for key, section in lists.items() if key in sections}

    # Only a plugin can have a use for the reference frames.
    task = at(file.ours, "task.type")
    reads_references = not file.is_stock("visual_train") or (
        isinstance(task, str) and task in TASK and not is_built_in(TASK.target({"type": task}))
    )
    view = file.keys.model_dump(include={"vit_resolution", "vit_mean", "vit_std"})
    dataset: Spec = {"type": "MediaDataset"}
    if reads_references:
        first = at(file.given, "vid_dataset.get_first_frame")
        dataset = {"type": "ReferenceDataset", "frame": "first" if first else "middle", **view}
    elif len(lists) == len(sections):
        file.ignore("vit_resolution", "vit_mean", "vit_std")
    for key, section in lists.items():
        file.ignore(f"{key}.max_words")  # VGen stores it and never reads it
        if not reads_references:
            file.ignore(f"{key}.get_first_frame")
        if not reads_references or section.vit_resolution != file.keys.vit_resolution:
            file.ignore(f"{key}.vit_resolution")
        if section.resolution != file.keys.resolution:
            file.ignore(f"{key}.resolution")

    if len(lists) < len(sections):
        parts = {k: dataset if k in lists else file.component(k, {"max_words": 1000}) for k in sections}
        dataset = {"type": "VGenDataset", "reference_frames": reads_references, **view}
        dataset |= {"video": parts.get("vid_dataset"), "image": parts.get("img_dataset")}
    pairs = (pair for s in lists.values() for pair in zip(s.data_list, s.data_dir_list, strict=True))
    return {"dataset": dataset, "path": [{"path": path, "root": root} for path, root in pairs] or None}


def _lists(file: VGenFile, key: str) -> vgen.Lists:
    section = checked(vgen.Lists, file.given[key], key)
    if len(section.data_list) != len(section.data_dir_list):
        raise UserError(
            f"{key}.data_dir_list: should have a folder for each of the {len(section.data_list)} "
            f"entries of data_list, but has {len(section.data_dir_list)}"
        )
    return section
