"""A small, bounded memory of recent results."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """Forgets the least recently used values once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._items: OrderedDict[Key, tuple[Value, int]] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def put(self, key: Key, value: Value, size: int = 1) -> Value:
        if key not in self._items:
            self._items[key] = value, size
            self._free -= size
        while self._free < 0:
            self._free += self._items.popitem(last=False)[1][1]
        return value
