"""Orders that can be read at any position without walking up to it."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

_WORD = 2**64 - 1
_ROUNDS = 8


class Permutation:
    """A seeded permutation of `range(size)` that takes no memory.

    It is a Feistel network with cycle walking (Black and Rogaway 2002). No library's generator is
    involved, so a run resumes on the same order after any upgrade.
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._half = max(2, math.ceil((size - 1).bit_length() / 2))
        self._keys = [_mix(_mix(seed) + number) for number in range(_ROUNDS)]

    def __iter__(self) -> Iterator[int]:
        return map(self.__getitem__, range(self.size))

    def __getitem__(self, position: int) -> int:
        mask, value = (1 << self._half) - 1, position
        while True:
            left, right = value >> self._half, value & mask
            for key in self._keys:
                left, right = right, left ^ (_mix(key ^ right) & mask)
            value = left << self._half | right
            if value < self.size:
                return value


def _mix(value: int) -> int:
    """SplitMix64's output function (Steele, Lea and Flood 2014)."""
    value = (value + 0x9E3779B97F4A7C15) & _WORD
    value = ((value ^ value >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    value = ((value ^ value >> 27) * 0x94D049BB133111EB) & _WORD
    return value ^ value >> 31


class Dealer:
    """Deals positions 0, 1, 2, ... out to takers, in exact proportion to their weights and evenly spread."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        self._shares = [
            (weight / sum(exact[taker:])).as_integer_ratio() for taker, weight in enumerate(exact)
        ]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Who takes `position`, and how many positions that taker had before it."""
        for taker, (numerator, denominator) in enumerate(self._shares):
            taken = position * numerator // denominator
            if (position + 1) * numerator // denominator > taken:
                return taker, taken
            position -= taken
        raise AssertionError("the last taker's share is the whole rest")
