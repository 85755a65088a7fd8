"""Records which of a plugin's optional methods were called."""

import functools
from pathlib import Path


def noted(method):
    """Each call adds the method's name to `calls.txt` in the working folder."""

    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        with Path("calls.txt").open("a") as file:
            print(method.__qualname__, file=file)
        return method(*args, **kwargs)

    return wrapper
