"""Has a model caption the shots, and remembers every caption that one has made."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...engine.distributed.world import World
from ...modules.models.captioners.video_language import VideoCaptioner
from ...utils.errors import Unusable
from ...utils.logs import FROM_ANY_RANK, progress_bar
from ...utils.media.types import MediaFile
from .crew import stop_if_asked
from .edits import Key
from .json_lines import line, read_rows

log = logging.getLogger(__name__)


class Asking(NamedTuple):
    """What decides a caption, beside the shot."""

    model: str
    prompt: str
    frames: int


class Captions:
    """Each rank of each call appends to a file of its own, so that a kill loses one caption at most."""

    def __init__(self, folder: Path, asking: Asking | None) -> None:
        self._folder, self._asking = folder / "captions", asking
        self._best: dict[Key, tuple[str, Asking]] = {}

    def read(self) -> None:
        for row in (row for path in sorted(self._folder.glob("*.jsonl")) for row in read_rows(path)):
            key: Key = tuple(row["span"])
            if not self.is_current(key):
                self._best[key] = row["caption"], Asking(*row["asking"])

    def get(self, key: Key) -> tuple[str, Asking] | None:
        """The caption that was asked for in this way, or else the latest."""
        return self._best.get(key)

    def is_current(self, key: Key) -> bool:
        return key in self._best and self._best[key][1] == self._asking

    def make(self, captioner: VideoCaptioner, shots: Sequence[tuple[Key, MediaFile]], world: World) -> None:
        """A collective, for which all ranks give the same shots."""
        own = shots[world.rank :: world.size]
        self._folder.mkdir(exist_ok=True)
        with (
            (self._folder / f"{time.time_ns()}-{world.rank}.jsonl").open("xb") as journal,
            progress_bar("caption", len(own), "shot", show=world.is_main) as bar,
        ):
            for (key, file), caption in zip(own, captioner.captions(file for _, file in own), strict=True):
                if isinstance(caption, Unusable):
                    log.warning("No caption for %s: %s", file, caption, extra={FROM_ANY_RANK: True})
                else:
                    journal.write(line({"span": key, "asking": self._asking, "caption": caption}))
                    journal.flush()
                bar.update()
                stop_if_asked()
        world.gather(None)
