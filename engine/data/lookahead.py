"""Tells a data set of the rows that are coming, so that it can download them meanwhile."""

from dataclasses import dataclass


@dataclass
class Lookahead:
    """Foresees a process's keys. Ranks and workers take turns, so those are evenly spaced."""

    depth: int
    _last: int | None = None
    _foreseen: range = range(0)

    def reach(self, key: int) -> list[int]:
        """Those of `key` and the `depth` keys after it that no earlier call gave."""
        step = 0 if self._last is None else max(0, key - self._last)
        known, self._last = self._foreseen, key
        self._foreseen = range(key, key + self.depth * step + 1, step or 1)
        return [coming for coming in self._foreseen if coming not in known]
