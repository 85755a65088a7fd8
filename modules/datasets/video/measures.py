"""The shapes and durations that sort rows into buckets. They are measured once, and kept with the run."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ....utils.errors import Unreadable
from ....utils.files import replacing
from ....utils.interfaces.training import Ranks
from ....utils.logs import progress_bar
from ....utils.media.decoder import Decoder
from .findings import Findings, in_parallel
from .sources import Rows

log = logging.getLogger(__name__)


@dataclass
class Measures:
    """Its methods are collectives, in which the ranks share the files."""

    rows: Rows
    findings: Findings
    run_dir: Path
    workers: int
    timeout: float
    world: Ranks

    def shapes(self) -> np.ndarray:
        """Each row's width and height, `[rows, 2]`; zeros for an unreadable one."""
        shapes = np.concatenate([part.listing.shapes(part.rows) for part in self.rows.parts])
        unknown = np.flatnonzero(shapes.min(axis=1) <= 0)
        if not len(unknown):
            return shapes
        if (stored := self._load(".npy")) is not None:
            return stored
        shapes[unknown] = self._probe(unknown, "Aspect buckets need the sizes")[:, :2]
        self._save(".npy", shapes)
        return shapes

    def durations(self) -> np.ndarray:
        """Each row's seconds: 0 for an image, and NaN for an unreadable video.

        A file that has grown or shrunk is measured again. One that has gone keeps its place in the order.
        """
        is_image = np.concatenate([part.listing.is_image[part.rows] for part in self.rows.parts])
        if (table := self._load(".durations.npy")) is None:  # the seconds, and the bytes that were measured
            table = np.stack([np.where(is_image, 0.0, np.nan), np.full(len(is_image), -1.0)], axis=1)
        videos, world = np.flatnonzero(~is_image), self.world
        sizes = np.zeros(len(videos))
        mine = np.fromiter(map(self._bytes, videos[world.rank :: world.size]), float)
        for rank, found in enumerate(world.gather(mine)):
            sizes[rank :: world.size] = found
        if (is_new := (sizes >= 0) & (sizes != table[videos, 1])).any():
            seconds = self._probe(videos[is_new], "data.shorter_frame_lens needs the lengths")[:, 2]
            table[videos[is_new]] = np.stack([seconds, sizes[is_new]], axis=1)
            self._save(".durations.npy", table)
        return table[:, 0]

    def _bytes(self, row: int) -> int:
        listing, number = self.rows[row]
        try:
            return sum(file.size or file.length() for file in listing.files(number))
        except Unreadable:
            return -1  # training names the row

    @cached_property
    def _probed(self) -> np.ndarray:
        return np.full((len(self.rows), 3), -1.0)

    def _probe(self, rows: np.ndarray, need: str) -> np.ndarray:
        """The width, height and duration of these rows. No file is opened twice."""
        world, new = self.world, rows[self._probed[rows, 0] < 0]
        if len(new):
            log.info("%s of %s files, which are measured once", need, f"{len(new):,}")
            mine = new[world.rank :: world.size]
            measured = np.zeros((len(mine), 3))
            results = in_parallel(self._measure, map(int, mine), max(1, self.workers), self.timeout)
            with progress_bar("sizes", len(mine), "file", show=world.is_main) as bar:
                for position, result in enumerate(results):
                    measured[position] = result
                    bar.update()
            for rank, found in enumerate(world.gather(measured)):
                self._probed[new[rank :: world.size]] = found
        return np.asarray(self._probed[rows])

    def _measure(self, decoder: Decoder, row: int) -> tuple[int, int, float]:
        """A pair has its chosen clip's size, and the shorter one's duration."""
        listing, number = self.rows[row]
        try:
            found = [self.findings.get(f.signature()) or decoder.probe(f) for f in listing.files(number)]
        except Unreadable as error:
            found = [error]
        infos = [info for info in found if not isinstance(info, Unreadable)]
        if len(infos) < len(found):
            return 0, 0, np.nan  # training names those
        return infos[0].width, infos[0].height, min(info.duration for info in infos)

    def _index(self, suffix: str) -> Path:
        return self.run_dir / "sizes" / f"{self.rows.fingerprint[:32]}{suffix}"

    def _load(self, suffix: str) -> np.ndarray | None:
        """From rank 0's run folder, which other machines may not see."""
        path = self._index(suffix)
        return self.world.on_main(lambda: np.load(path) if path.exists() else None)

    def _save(self, suffix: str, values: np.ndarray) -> None:
        if self.world.is_main:
            self._index(suffix).parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._index(suffix)) as temporary:
                np.save(temporary, values)
