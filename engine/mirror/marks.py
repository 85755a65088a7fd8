"""`mirror.json`, by which a run folder and a mirror know each other."""

import json
from pathlib import Path
from typing import NamedTuple, Self

from ...utils.errors import UserError
from ...utils.files import write_text
from ...utils.storage.remote import Remote

MARK = "mirror.json"


class Mark(NamedTuple):
    run: str = ""  # a random name
    job: str = ""  # the last one that changed the mirror, as far as this place knows
    # Only a folder has the rest.
    next_job: str = ""  # the last one that ran here, and may have changed the mirror since
    has_records: bool = False  # it was rank 0's
    url: str = ""

    @classmethod
    def read(cls, place: Path | Remote) -> Self:
        try:
            return cls(**json.loads((place / MARK).read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (ValueError, TypeError):
            raise UserError(f"{place / MARK}: is damaged, or no run wrote it. Remove it") from None

    def write(self, place: Path | Remote) -> None:
        text = json.dumps(self._asdict()) + "\n"
        if isinstance(place, Path):
            write_text(place / MARK, text)
        else:
            (place / MARK).write_bytes(text.encode())

    def follows(self, mirror: "Mark") -> bool:
        """Whether no job has changed that mirror without this folder."""
        return self.run == mirror.run and mirror.job in (self.job, self.next_job)


def source_of(checkpoint: Path) -> Remote | None:
    """Where a checkpoint's other parts are, if its run folder has a mirror."""
    folder = checkpoint.resolve()
    url = folder.parent.name == "checkpoints" and Mark.read(folder.parent.parent).url
    return Remote(url) / "checkpoints" / folder.name if url else None
