"""What all components share, and how a plugin that subclasses nothing gets a base class's defaults."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from ..errors import NoCounterpart, UserError


class Component:
    """The root of the base classes. The engine calls their members without asking whether they exist."""

    #: The arguments that may change when a run is resumed.
    adjustable: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def adapt(cls, plugin: Any) -> Self:
        """`plugin` itself, which from now on has each member of this class that it lacked."""
        members = tuple(name for name in _members(cls) if not hasattr(plugin, name))
        if members:
            try:
                object.__setattr__(plugin, "__class__", _extended(type(plugin), cls, members))
            except TypeError:  # one of Python's own types, such as a function
                return cls.adapt(_Wrapped(plugin))
        return cast(Self, plugin)


class Portable(Component):
    """A component that exports take along."""

    def save_weights(self, folder: Path) -> Path | None:
        """Write what, given as `pretrained`, rebuilds this, and return its place. None copies the source."""
        return None

    def to_diffusers(self) -> dict[str, Any]:
        """Its parts of a diffusers pipeline, by their names there."""
        raise NoCounterpart(f"{type(self).__name__} has no counterpart in diffusers")


def implements(method: Callable[..., Any]) -> bool:
    """Whether a component has this method of its own, and not its base class's default."""
    return callable(method) and not str(getattr(method, "__module__", "")).startswith(f"{__package__}.")


def lacking(component: object, member: str) -> UserError:
    return UserError(f"{type(component).__name__} needs {member}")


def attributes(owner: object) -> dict[str, Any]:
    """What an object, a class or a function holds itself, without what it inherits."""
    return getattr(owner, "__dict__", {})


def declared(target: Any, base: type[Component], name: str) -> Any:
    """A class attribute of `base`, as a registered class or function has it before it is built."""
    return getattr(target, name, _members(base)[name])


def _members(base: type[Component]) -> dict[str, Any]:
    ours = [kind for kind in reversed(base.__mro__) if issubclass(kind, Component)]
    return {k: v for kind in ours for k, v in vars(kind).items() if not k.startswith("_") and k != "adapt"}


def _subclass(kind: Any, base: type[Component], members: tuple[str, ...]) -> Any:
    """A subclass of the same name. It has only what was lacking, so it hides no sub-module or buffer."""

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:  # pickle could not find it by that name
        make, arguments, *state = kind.__reduce_ex__(self, protocol)
        arguments = [kind if value is extended else value for value in arguments]
        return _rebuild, (make, arguments, base, members), *state

    namespace = {"__module__": kind.__module__, "__slots__": (), "__reduce_ex__": reduce}
    extended = type(kind)(kind.__name__, (kind,), namespace | {k: _members(base)[k] for k in members})
    return extended


_extended: Callable[..., Any] = cache(_subclass)


def _rebuild(make: Any, arguments: list[Any], base: type[Component], members: tuple[str, ...]) -> Any:
    plugin = make(*arguments)
    object.__setattr__(plugin, "__class__", _extended(type(plugin), base, members))
    return plugin


class _Wrapped:
    def __init__(self, plugin: Any) -> None:
        self.__wrapped__ = plugin

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.__wrapped__(*arguments, **named)
