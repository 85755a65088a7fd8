"""Writes captions as the sidecars that training reads."""

import logging
from collections import Counter
from pathlib import Path

from ....utils.errors import UserError
from ....utils.files import no_space_cause
from ....utils.text import read_text
from .files import is_media, split_suffix
from .rows import Options
from .sidecars import Sidecars, captions_in, scan

log = logging.getLogger(__name__)


class SidecarWriter:
    """It never replaces a sidecar, nor hides one behind a name that is preferred."""

    def __init__(self) -> None:
        self.written = self.kept = 0
        self._folders: dict[Path, tuple[Sidecars, Counter[str]]] = {}

    def write(self, media: Path, caption: str) -> None:
        if media.parent not in self._folders:
            files = scan(media.parent).files
            stems = Counter(split_suffix(name)[0].casefold() for name in files if is_media(name))
            self._folders[media.parent] = Sidecars(files), stems
        sidecars, stems = self._folders[media.parent]
        if any(_is_caption_file(media.parent / name) for name in sidecars.of(media.name)):
            self.kept += 1
        elif not caption.strip():
            log.warning("%s: the caption is empty, so no sidecar is written", media)
        else:  # `a.jpg` and `a.mp4` cannot share `a.txt`
            name = media.name if stems[media.stem.casefold()] > 1 or is_media(media.stem) else media.stem
            self._create(media.with_name(f"{name}.txt"), caption.strip() + "\n")

    def _create(self, path: Path, text: str) -> None:
        try:
            file = path.open("x", encoding="utf-8")
        except FileExistsError:
            self.kept += 1
            return
        except OSError as error:
            if no_space_cause(error):
                raise
            raise UserError(f"--write-sidecars: cannot write {path}: {error.strerror}") from error
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()  # an empty sidecar would be kept for ever
            raise
        self.written += 1


def _is_caption_file(path: Path) -> bool:
    """JSON beside a file may be about something else."""
    return path.suffix.lower() != ".json" or captions_in(str(path), read_text(path), Options()) is not None
