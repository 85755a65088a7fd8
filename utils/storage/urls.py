"""Tells URLs from paths, and keeps credentials out of both configs and messages."""

import os
import re

from ..errors import UserError, first_sentence, suggest

_URL = re.compile(r"(?:[a-z][\w+.-]*::)*[a-z][\w+.-]*://", re.IGNORECASE)
_PASSWORD = re.compile(r"(?<=://)[^/@:\s]*:(?!\d+/)\S*@")  # a secret may hold slashes, but a port ends at one
_SIGNED = re.compile(r"(?<=\?)(?=\S*?(?:sig|token|key|secret|credential|password)[\w-]*=)[^\s\"']*", re.I)
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY|CONNECTION_STRING")
_SHORTEST_SECRET = 8


def is_url(text: object) -> bool:
    return isinstance(text, str) and _URL.match(text) is not None


def check_url(url: str, key: str) -> None:
    """Refuse a URL that holds credentials, or that no installed file system serves. It is that of `key`."""
    import fsspec  # decoders ask `is_url` alone, and should start quickly

    if _PASSWORD.search(url) or _SIGNED.search(url):
        raise UserError(
            f"{key}: {without_secrets(url)} holds credentials, which the run's config and log would keep. "
            "Give them in the environment instead, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    protocol, _, rest = url.partition("://")
    if protocol not in (known := {*fsspec.available_protocols(), *fsspec.registry}):
        raise UserError(f"{key}: {url} has an unknown protocol. {suggest(protocol, known)}")
    if not rest.strip("/"):
        raise UserError(f"{key}: {url} names no bucket or folder")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        advice = 'In the checkout, run: pip install ".[s3]"' if protocol in ("s3", "s3a") else None
        raise UserError(f"{key}: {protocol}:// needs a library. {advice or first_sentence(error)}") from None


def without_secrets(text: str) -> str:
    """A message without the passwords and signatures of its URLs, and without the environment's secrets."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _SIGNED.sub("***", _PASSWORD.sub("***@", text))
