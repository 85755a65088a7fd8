"""VGen's per-rank EMA files: file r of n holds every n-th tensor, from the r-th on."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from torch import Tensor

from ..errors import UserError

_NAME = re.compile(r"(?P<prefix>.*ema_\d+_rank)(?P<rank>\d{1,6})(?P<suffix>\.pth)")
FILES_SHOWN = 8

State = Mapping[str, Tensor]


def is_rank_file(path: Path) -> bool:
    return path.is_file() and _NAME.fullmatch(path.name) is not None


class RankSet(dict[str, Tensor]):
    """The tensors of the whole set that `member` belongs to, in the model's order."""

    def __init__(self, member: Path, read: Callable[[Path], State]) -> None:
        self._member = member
        ranks = {
            int(match["rank"])
            for file in member.parent.iterdir()
            if (match := _NAME.fullmatch(file.name)) and file == self._file(int(match["rank"]))
        }
        self._files = max(ranks) + 1
        self._refuse_missing([rank for rank in range(self._files) if rank not in ranks])

        parts = [read(self._file(rank)) for rank in range(self._files)]
        super().__init__(filter(None, chain.from_iterable(zip_longest(*(part.items() for part in parts)))))
        sizes = [len(part) for part in parts]
        if len(self) < sum(sizes) or sizes != sorted(sizes, reverse=True) or sizes[0] > sizes[-1] + 1:
            raise UserError(
                f"{member}: its EMA files of ranks 0 to {self._files - 1} overlap or differ in length, "
                "so they are not one set. Move those of other runs away"
            )

    def require_whole(self, names: Iterable[str], expected: Iterable[str]) -> None:
        """Refuse a set whose last files are missing. `names` are its tensors' in the model's spelling.

        No file says how many there are. But then the model has further tensors after every round of
        the ranks, whereas a model that merely differs has them here and there.
        """
        place = {name: index for index, name in enumerate(expected)}
        places = [place.get(name) for name in names]
        rounds = zip(places[self._files - 1 :: self._files], places[self._files :: self._files], strict=False)
        gaps = [first - last - 1 for last, first in rounds if last is not None and first is not None]
        self._refuse_missing(range(self._files, self._files + min(gaps, default=0)))

    def _file(self, rank: int) -> Path:
        match = _NAME.fullmatch(self._member.name)
        assert match is not None
        return self._member.with_name(f"{match['prefix']}{rank:0{len(match['rank'])}d}{match['suffix']}")

    def _refuse_missing(self, ranks: Sequence[int]) -> None:
        if ranks:
            names = ", ".join(self._file(rank).name for rank in ranks[:FILES_SHOWN])
            more = f" and {len(ranks) - FILES_SHOWN} more" * (len(ranks) > FILES_SHOWN)
            raise UserError(f"{self._member}: this set of EMA files is incomplete. It lacks {names}{more}")
