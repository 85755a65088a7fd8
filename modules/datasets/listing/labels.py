"""Pictures whose names make them a part of the sample beside them, such as its loss mask."""

import re
from collections.abc import Iterable

from .files import is_media, split_suffix
from .sidecars import Sidecars, fold_name

MASK_LABEL = r"(?i)(-masklabel|\.mask)(\.\w+)$"  # OneTrainer's name for a mask, and WebDataset's
_LABEL = re.compile(r"(?i)(-masklabel|-condlabel|\.mask)\.\w+$")


def is_label(name: str) -> bool:
    return bool(_LABEL.search(name))


def sort_media(files: Iterable[str]) -> tuple[list[str], list[str]]:
    """The samples and the loss masks among one folder's or shard's files.

    `gas.mask.jpg` is a sample if it has a caption file and nothing is called `gas`. OneTrainer's conditioning
    images are neither.
    """
    files = list(files)
    media = [name for name in files if is_media(name)]
    if not (labels := {name for name in media if is_label(name)}):
        return media, []
    sidecars = Sidecars(files)
    stems = {fold_name(split_suffix(name)[0]) for name in media}
    for name in [name for name in labels if split_suffix(name)[0].lower().endswith(".mask")]:
        if sidecars.of(name) and fold_name(re.sub(MASK_LABEL, "", name)) not in stems:
            labels.remove(name)
    masks = [name for name in media if name in labels and re.search(MASK_LABEL, name)]
    return [name for name in media if name not in labels], masks
