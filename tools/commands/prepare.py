"""`cineloom prepare`."""

import logging
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from ...engine.distributed.world import World
from ...engine.launch.launcher import launch_without_recipe
from ...engine.profiling.out_of_memory import advising_on_memory
from ...modules.models.captioners import video_language
from ...utils.config import Config
from ...utils.cores import usable_cores
from ...utils.errors import RunError, Unusable, UserError
from ...utils.files import make_folder, no_space_cause, write_text
from ...utils.media.types import MediaFile
from ..prepare.captions import Asking, Captions
from ..prepare.clips import update_clips
from ..prepare.crew import Crew
from ..prepare.edits import Key
from ..prepare.export import encode
from ..prepare.footage import find_videos
from ..prepare.library import Library
from ..prepare.output import WORK, Output
from ..prepare.review import PAGES
from ..prepare.thresholds import Thresholds

log = logging.getLogger(__name__)

_CLIPS = "clips"


class _Request(NamedTuple):
    raw: Sequence[Path]
    out: Path
    thresholds: Thresholds
    asking: Asking | None
    export: bool
    workers: int | None


def prepare(
    raw: Sequence[Path],
    out: Path,
    captioner: str | None,
    prompt: str | None,
    frames: int | None,
    export: bool,
    workers: int | None,
    **thresholds: float,
) -> None:
    """Find the shots of the videos in `raw`, and write a listing of the good ones into `out`."""
    if workers is not None and workers < 1:
        raise UserError(f"--workers: should be 1 or more, got {workers}")
    _require_apart(raw, out)
    request = _Request(
        raw, out, Thresholds(**thresholds), _asking(captioner, prompt, frames), export, workers
    )
    launch_without_recipe(partial(_job, request), out, "auto" if request.asking else "cpu")


def _job(request: _Request, cfg: Config, world: World) -> None:
    raw, out, thresholds, asking, export, workers = request
    videos = world.on_main(lambda: find_videos(raw))
    captioner = asking and video_language.VideoCaptioner(*asking, device=world.device)
    library, captions = Library(out / WORK, videos, thresholds.splitting), Captions(out / WORK, asking)
    workers = workers or max(1, usable_cores() // world.local_size)
    with _explaining_full_disk(out), _holding(out, world), closing(Crew(world, workers)) as crew:
        output = Output(out, videos, library, captions) if world.is_main else None
        log.info("%s videos, of which %s were decoded now", f"{len(videos):,}", f"{library.update(crew):,}")
        crew.close()  # the memory is the captioner's now
        if output:
            output.select(thresholds)
            output.write()
        if captioner and (shots := world.on_main(lambda: output and _uncaptioned(output, captions))):
            with advising_on_memory("Name a smaller --captioner, or fewer --frames"):
                captions.make(captioner, shots, world)
            if output:
                output.write()
        if export:
            record = out / WORK / "exported.jsonl"
            jobs = world.on_main(lambda: output and update_clips(out / _CLIPS, record, output.kept)) or []
            for (file, _), result in zip(jobs, crew.run("export", "clip", encode, jobs), strict=True):
                if isinstance(result, Unusable):
                    log.warning("Not exported: %s: %s", file, result)
        elif output and (out / _CLIPS).is_dir():
            log.warning("%s is as an earlier call left it. --export brings it up to date", out / _CLIPS)
        if output:
            output.warn()
            print(*output.summary(), sep="\n")


def _uncaptioned(output: Output, captions: Captions) -> list[tuple[Key, MediaFile]]:
    entries = [entry for entry in output.kept if entry.takes_a_caption and not captions.is_current(entry.key)]
    if again := sum(entry.row["captioned_by"] is not None for entry in entries):
        log.info("%s captions were made with another model or prompt, and are made again", f"{again:,}")
    return list({entry.key: entry.file for entry in entries}.items())


def _asking(captioner: str | None, prompt: str | None, frames: int | None) -> Asking | None:
    if captioner is not None and captioner.lower() == "none":
        if prompt is not None or frames is not None:
            raise UserError("--prompt and --frames are for a captioner, but --captioner is none")
        return None
    return Asking(
        video_language.DEFAULT_CAPTIONER if captioner is None else captioner.rstrip("/"),
        video_language.DEFAULT_PROMPT if prompt is None else prompt,
        video_language.DEFAULT_FRAMES if frames is None else frames,
    )


def _require_apart(raw: Sequence[Path], out: Path) -> None:
    real = Path(os.path.realpath(out))
    for path in raw:
        source = Path(os.path.realpath(path))
        if real.is_relative_to(source):
            raise UserError(
                f"--out: {out} is inside {path}, and nothing is written into RAW. Give another folder"
            )
        if any(source.is_relative_to(real / name) for name in (WORK, PAGES, _CLIPS)):
            raise UserError(f"RAW: {path} is where --out keeps its own files. Give another --out")


@contextmanager
def _explaining_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if (cause := no_space_cause(error)) is None:
            raise
        raise RunError(
            f"cannot write to {out}: {cause}. Free some space, and the same command continues"
        ) from error


@contextmanager
def _holding(out: Path, world: World) -> Iterator[None]:
    """Make the folder, keep other calls out of it, and see that all ranks have it. A collective."""
    mark = out / WORK / "call"

    def claim() -> str:
        make_folder(out / WORK, "--out")
        try:
            stack.enter_context(FileLock(out / WORK / "lock", timeout=0))
        except Timeout:
            raise UserError(f"--out: another cineloom prepare is at work in {out}") from None
        write_text(mark, token := uuid.uuid4().hex)
        return token

    with ExitStack() as stack:
        token = world.on_main(claim)
        if not all(world.gather(mark.exists() and mark.read_text() == token)):
            raise UserError(f"--out: the ranks do not all see {out}. Give a folder on a disk that they share")
        yield
