"""Arrow string arrays as plain bytes and lengths."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def offsets_of(lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Where consecutive items of these lengths start, and where the last ends: [items + 1]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def text_bytes(texts: pa.Array) -> memoryview:
    """The strings end to end, without a copy."""
    if len(texts) == 0:
        return memoryview(b"")
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64 if pa.types.is_large_string(texts.type) else np.int32)
    return memoryview(data or b"")[bounds[texts.offset] : bounds[texts.offset + len(texts)]]


def text_lengths(texts: pa.Array) -> NDArray[np.int32]:
    """The length of each string in bytes."""
    return np.asarray(pc.binary_length(texts), np.int32)


def mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.to_numpy(zero_copy_only=False), np.bool_)


def strings(values: Sequence[str | None]) -> pa.Array:
    return pa.array(values, pa.string())


class TextColumn:
    """Strings appended to one growing buffer. Joining Arrow chunks at the end would hold them twice."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._lengths = [np.zeros(0, np.int32)]

    def extend(self, texts: pa.Array) -> None:
        self._data += text_bytes(texts)
        self._lengths.append(text_lengths(texts))

    def finish(self) -> pa.Array:
        """Hand the buffer over to a `large_string` array, and start empty again."""
        offsets = offsets_of(np.concatenate(self._lengths))
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self._data)]
        self._data, self._lengths = bytearray(), [np.zeros(0, np.int32)]
        return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
