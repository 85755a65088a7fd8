"""Times and lists of numbers, from the text of a listing's cells."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_BLANK = r"^(?i:|-|nan|nat|null|none|n/?a|<na>|\[\s*\]|\(\s*\))$"  # as pandas and spreadsheets write nothing
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_TIME = rf"^\+?(?:(?:(?P<h>\d+):)?(?P<m>\d+):)?(?P<s>{_NUMBER})\s*(?i:s|secs?|seconds?)?$"
#: The marks between thousands, where another mark before the fraction shows what they are.
_GROUPED = {
    r"^\d{1,3}(,\d{3})+\.\d+$": ",",
    r"^\d{1,3}(\.\d{3})+,\d+$": r"\.",
    r"^\d{1,3}([\pZ']\d{3})+": r"[\pZ']",
}


def matches(texts: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def trimmed(cells: pa.Array) -> pa.Array:
    """Without padding, and empty where a cell stands for nothing."""
    cells = pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.utf8_normalize(cells, "NFKC")  # no-break spaces, full-width digits
    return pc.if_else(matches(cells, _BLANK), "", cells)


def is_filled(cells: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(pc.not_equal(cells, ""))


def seconds(cells: pa.Array) -> NDArray[np.float64]:
    """From `12.5`, `12,5`, `1:05` or `0:01:05.250`. NaN for anything else."""
    try:
        plain = _floats(cells)
        return np.where(np.isfinite(plain) & (plain >= 0), plain + 0.0, np.nan)  # the sum turns -0 into 0
    except pa.ArrowInvalid:  # some are not plain numbers
        for pattern, mark in _GROUPED.items():
            cells = pc.if_else(matches(cells, pattern), pc.replace_substring_regex(cells, mark, ""), cells)
    parts = pc.extract_regex(pc.replace_substring(cells, ",", "."), _TIME).flatten()
    hours, minutes, rest = map(_floats, parts)
    clock = np.round(np.nan_to_num(hours) * 3600 + minutes * 60 + rest, 9)
    return np.where(np.isnan(minutes), np.where(np.isfinite(rest), rest, np.nan), clock)


def whole_numbers(cells: pa.Array, count: int) -> NDArray[np.float64]:
    """`[rows, count]`, from lists as JSON, Python and NumPy print them. NaN for anything else."""
    items = (rf"""['"]?(?P<n{index}>\d{{1,9}})(?:\.0*)?['"]?""" for index in range(count))
    pattern = r"^[\[(]?\s*" + r"(?:\s*[,;]\s*|\s+)".join(items) + r"\s*[\])]?$"
    return np.stack([_floats(part) for part in pc.extract_regex(cells, pattern).flatten()], axis=1)


def is_list(cells: pa.Array) -> NDArray[np.bool_]:
    """Whether each is meant as a list of numbers, unlike a word or a flag."""
    return matches(cells, r"^[\[({]|\d[,;\s]+-?\d")


def lists_as_text(values: pa.Array) -> pa.Array:
    """Arrow's lists of numbers, as a CSV would hold them."""
    items = pc.binary_join(values.cast(pa.list_(pa.string())), ", ")
    texts = pc.binary_join_element_wise("[", items.fill_null("null, null"), "]", "")
    return pc.if_else(values.is_valid(), texts, None)


def shown(cells: pa.Array, row: int) -> str:
    """One cell, for a message."""
    text = str(cells[row].as_py())
    return f"'{text[:60]}{'...' * (len(text) > 60)}'"


def _floats(texts: pa.Array) -> NDArray[np.float64]:
    numbers = pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64())
    return np.array(numbers.fill_null(np.nan), np.float64)
