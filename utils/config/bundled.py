"""The bundled recipes: as they are today, or as they were when a run began."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .parse import read_yaml

RECIPES = Path(__file__).resolve().parents[2] / "configs"
#: A value of the key `recipes`, and a folder in `RECIPES`. Later runs need no such folder: they keep a copy.
FIRST_RELEASE = "first_release"

#: The content of some bundled recipes' files, by name.
Recipes = dict[str, dict[str, Any]]

_edition: ContextVar["Edition | None"] = ContextVar("edition", default=None)


class Edition:
    """Which form of each bundled recipe counts, and which of them a config was made from."""

    def __init__(self, choice: object = None) -> None:
        """`choice` is a value of the key `recipes`. What it has no form of is read as it is today."""
        self.choice, self.used = choice, Recipes()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _edition.set(self)
        try:
            yield
        finally:
            _edition.reset(token)

    def read(self, name: str) -> dict[str, Any]:
        released = released_file(name)
        if isinstance(self.choice, Mapping) and isinstance(self.choice.get(name), dict):
            self.used[name] = self.choice[name]
        elif self.choice == FIRST_RELEASE and released.is_file():
            self.used[name] = read_yaml(released)
        else:
            self.used[name] = read_yaml(RECIPES / f"{name}.yaml")
        return self.used[name]

    def record(self) -> object:
        """The value of `recipes` with which the same command makes the same config, whatever changes."""
        if isinstance(self.choice, Mapping):
            return {**self.used, **self.choice}
        if self.choice in (None, "current"):
            return self.used or None
        return (self.choice == FIRST_RELEASE and self.used) or self.choice


def released_file(name: str) -> Path:
    return RECIPES / FIRST_RELEASE / f"{name}.yaml"


def changed_since_release(recipes: object) -> bool:
    """Whether a config's record of its recipes has one that the first release had in another form."""
    return isinstance(recipes, Mapping) and any(
        (file := released_file(name)).is_file() and read_yaml(file) != content
        for name, content in recipes.items()
    )


def read_file(path: Path, repeats: list[str] | None = None) -> dict[str, Any]:
    """The content of a recipe's file. That of a bundled one is the edition's that is in force."""
    content, bundled, edition = read_yaml(path, repeats), RECIPES / path.name, _edition.get()
    # By its bytes, since `configs/t2v.yaml` may be that of the checkout from which the package was installed.
    if edition and bundled.is_file() and bundled.read_bytes() == path.read_bytes():
        return edition.read(path.stem)
    return content
