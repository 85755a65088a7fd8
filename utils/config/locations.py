"""Which config keys take a URL. No other lets one pass for a local path."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import UserError
from ..storage.urls import check_url, is_url, without_secrets

REMOTE = ("data.path", "data.val_path", "data.test_path", "checkpoint.mirror", "init_from", "lora.init_from")
#: Each with what to do instead.
LOCAL = {
    "run_dir": "Give the URL as checkpoint.mirror",
    "resume": "An empty run_dir continues from checkpoint.mirror, and init_from takes a URL",
    "imports": "A plugin is a file on each machine",
    "data.cache": "Each machine may have its own",
    "data.download_dir": "It holds this machine's copies",
}


def check_locations(content: Mapping[str, Any]) -> None:
    for key in (*REMOTE, *LOCAL):
        for text in _texts(content, key):
            if re.match(r"(s3|gs|gcs|az|abfs):/(?!/)", text):
                raise UserError(f"{key}: {without_secrets(text.replace(':/', '://', 1))} needs both slashes")
    for key in REMOTE:
        for url in filter(is_url, _texts(content, key)):
            check_url(url, key)
    for key, advice in LOCAL.items():
        for url in filter(is_url, _texts(content, key)):
            raise UserError(f"{key}: should be a local path, got {without_secrets(url)}. {advice}")


def _texts(value: Any, key: str = "") -> Iterator[str]:
    """Those under a dotted key, in any lists and sections."""
    first, _, rest = key.partition(".")
    if first:
        yield from _texts(value.get(first), rest) if isinstance(value, Mapping) else ()
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value
