"""How a preference run's data differs from that of the run or the pipeline that it starts from."""

from collections.abc import Mapping
from typing import Any

from ....utils.storage.paths import Storage
from ...datasets.prompts import is_prompt_list

MEDIA = {"type": "MediaDataset"}
SLOTS = ("frame_lens", "sample_fps")


def suited_data(inherited: Mapping[str, Any], given: Mapping[str, Any], has_reward: bool) -> dict[str, Any]:
    """The defaults of the `data` section. `given` is the recipe's own, which has not been validated yet."""
    data = dict(inherited)
    if given.get("path") and not has_reward and data.get("dataset", MEDIA)["type"] != MEDIA["type"]:
        data["dataset"] = dict(MEDIA)  # the run's own plugin knows nothing of pairs
    lengths = data.get("frame_lens", [1])
    # That one clip is better than another says little about any one of their frames.
    if max(lengths) > 1 and given.keys().isdisjoint(SLOTS):
        data |= {
            key: [v for v, frames in zip(data[key], lengths, strict=True) if frames > 1] for key in SLOTS
        }
    paths = path if isinstance(path := given.get("path"), list) else [path]
    if paths and all(isinstance(path, str) and is_prompt_list(Storage().locate(path)) for path in paths):
        data |= {"dataset": {"type": "PromptDataset"}, "aspect_buckets": [], "shorter_frame_lens": []}
    return data
