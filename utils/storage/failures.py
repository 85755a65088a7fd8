"""Sorts what fsspec's file systems raise into failures that pass and failures that stay.

s3fs tries a request five times within a few seconds. It gives up at once on a refused connection and on
most server errors, so waiting for a server is left to us.
"""

import errno
from collections.abc import Iterator
from http import HTTPStatus

from ..errors import RunError, first_sentence
from .urls import without_secrets

_ASK_AGAIN = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_CUT_OFF = ("RequestTimeout", "IncompleteBody", "BadDigest", "NoSuchUpload")  # S3's, with a status of 4xx
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_MISTAKES = (ValueError, TypeError, NotImplementedError, ImportError)
_SETTINGS = ("NoCredentials", "PartialCredentials", "Profile", "ConfigParse", "ParamValidation", "NoRegion")


class Unreachable(RunError):
    """Storage that did not answer for as long as the caller would wait. It says nothing of any file."""


class LocalFault(OSError):
    """This machine's side of a transfer failed. It is never a `FileNotFoundError`, which means the object."""


def may_pass(error: BaseException) -> bool:
    """Whether to ask again. An unknown failure may pass, since waiting costs less than a lost run."""
    if not isinstance(error, Exception) or isinstance(error, LocalFault | RunError):
        return False
    for cause in _chain(error):  # over HTTP, fsspec calls a file missing whatever went wrong
        if isinstance(cause, ConnectionError | TimeoutError) or _code(cause) in _CUT_OFF:
            return True
    if status := status_of(error):
        return status in _ASK_AGAIN or (status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED)
    is_setting = type(error).__name__.startswith(_SETTINGS)  # botocore's, which may not be installed
    is_read_only = isinstance(error, OSError) and error.errno in (errno.EROFS, errno.ENAMETOOLONG)
    return not (is_setting or is_read_only or isinstance(error, _ANSWERS + _MISTAKES))


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of botocore, aiohttp or gcsfs."""
    for cause in _chain(error):
        answer = _response(cause).get("ResponseMetadata", {}).get("HTTPStatusCode")
        for status in (answer, vars(cause).get("status"), vars(cause).get("code")):
            if isinstance(status, int) and status >= 300:
                return status
    return None


def reason(error: BaseException) -> str:
    return without_secrets(first_sentence(error))


def _response(error: BaseException) -> dict[str, dict[str, object]]:
    response = vars(error).get("response")
    return response if isinstance(response, dict) else {}


def _code(error: BaseException) -> object:
    return _response(error).get("Error", {}).get("Code")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
