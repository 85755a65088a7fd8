"""Brings each video's trace and shots up to date on the disk, and reads them back."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from ...utils.errors import Unusable
from ...utils.files import write_text
from ...utils.media.picture import Pixels
from ...utils.media.types import MediaInfo
from .crew import Crew
from .duplicates import PRINT_SIDE
from .footage import Video
from .scan import Stretch, divide, scan
from .shots import Shot, prints_path, read_shots, write_shots
from .stills import pick_stills
from .thresholds import Splitting
from .traces import Trace

FORMAT = 1
"""Of what lies in `traces/`. With another, the footage is scanned again."""


class _Survey(NamedTuple):
    info: MediaInfo
    starts: list[float]
    """Of each stretch, in seconds."""


class Library:
    """Copies of one file share a folder, and are scanned once."""

    def __init__(self, folder: Path, videos: Sequence[Video], splitting: Splitting) -> None:
        self._root, self._splitting = folder / "traces" / str(FORMAT), splitting
        self._videos = {video.version: video for video in videos if video.fault is None}
        # These hold for one call only, since a timeout or a missing disk may pass.
        self._faults: dict[str, str] = {}
        self._lost: dict[Path, str] = {}
        self._traces: LRUCache[str, Trace] = LRUCache(1)

    def update(self, crew: Crew) -> int:
        """Do what earlier calls left undone, and return how many videos were decoded. A collective."""
        videos, world = self._videos.values(), crew.world
        world.on_main(self._prune)
        new = world.on_main(lambda: [video for video in videos if not self._is_scanned(video)])
        surveys = crew.run("open", "file", divide, [(video.file,) for video in new])
        jobs = world.on_main(
            lambda: [job for pair in zip(new, surveys, strict=True) for job in self._scans(*pair)]
        )
        for job, result in zip(jobs, crew.run("scan", "stretch", scan, jobs), strict=True):
            if isinstance(result, Unusable):
                self._lost[job[-1]] = str(result)
        splits = world.on_main(lambda: dict(filter(None, map(self._split, videos))))
        for version, result in zip(
            splits, crew.run("split", "file", write_shots, [*splits.values()]), strict=True
        ):
            if isinstance(result, Unusable):
                self._faults[version] = str(result)
        return sum(not isinstance(survey, Unusable) for survey in surveys)

    def fault(self, video: Video) -> str | None:
        """Why the video has no shots. Only rank 0 knows."""
        return video.fault or self._faults.get(video.version)

    def info(self, video: Video) -> MediaInfo:
        return self._survey(video).info

    def shots(self, video: Video) -> list[Shot]:
        return list(read_shots(self.shots_path(video)))

    def shots_path(self, video: Video) -> Path:
        lost = [path.name for path in self._lost if path.parent.name == video.version]
        key = hashlib.sha256(repr((self._splitting, sorted(lost))).encode()).hexdigest()[:12]
        return self._root / video.version / f"shots-{key}.json"

    def print_of(self, video: Video, shot: Shot) -> Pixels:
        offset, length = shot.print_at
        pixels = np.fromfile(prints_path(self.shots_path(video)), np.uint8, length, offset=offset)
        return pixels.reshape(-1, PRINT_SIDE**2)

    def stills(self, video: Video, start: float, end: float) -> list[bytes]:
        if video.version not in self._traces:
            paths = [path for _, path in self._stretches(video) if path not in self._lost]
            self._traces[video.version] = Trace(paths)
        return pick_stills(self._traces[video.version], start, end)

    def _prune(self) -> None:
        """Delete the traces of these videos from before they were last touched."""
        identities = {video.identity for video in self._videos.values()}
        for folder in self._root.glob("*-*"):
            if folder.name not in self._videos and folder.name.partition("-")[0] in identities:
                shutil.rmtree(folder)

    def _survey(self, video: Video) -> _Survey:
        info, starts = json.loads((self._root / video.version / "survey.json").read_bytes())
        return _Survey(MediaInfo(*info), starts)

    def _stretches(self, video: Video) -> list[tuple[float, Path]]:
        starts = self._survey(video).starts
        return [(start, self._root / video.version / f"{start:.6f}.parquet") for start in starts]

    def _is_scanned(self, video: Video) -> bool:
        is_surveyed = (self._root / video.version / "survey.json").exists()
        return is_surveyed and all(path.exists() for _, path in self._stretches(video))

    def _scans(self, video: Video, stretches: list[Stretch] | Unusable) -> list[tuple[object, Stretch, Path]]:
        if isinstance(stretches, Unusable):
            self._faults[video.version] = str(stretches)
            return []
        (folder := self._root / video.version).mkdir(parents=True, exist_ok=True)
        for unfinished in folder.glob(".*"):
            unfinished.unlink(missing_ok=True)
        survey = _Survey(stretches[0].timeline.info, [stretch.start for stretch in stretches])
        write_text(folder / "survey.json", json.dumps(survey))
        paths = (path for _, path in self._stretches(video))
        return [(video.file, *job) for job in zip(stretches, paths, strict=True) if not job[1].exists()]

    def _split(self, video: Video) -> tuple[str, tuple[object, ...]] | None:
        """The job that finds the video's shots, unless it has been done with these thresholds."""
        if self.fault(video) or (path := self.shots_path(video)).exists():
            return None
        for outdated in path.parent.glob("*shots-*"):
            outdated.unlink(missing_ok=True)
        traces = [(start, self._lost.get(trace, trace)) for start, trace in self._stretches(video)]
        return video.version, (video.file, self.info(video), traces, self._splitting, path)
