"""Checks a spec's arguments against the signature and annotations of what it builds."""

import inspect
import logging
import reprlib
from collections.abc import Callable, Collection, Mapping
from functools import cache
from types import MethodType
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from .errors import UserError, suggest
from .interfaces.training import Task

log = logging.getLogger(__name__)

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_PLAINER = {
    "tuple_type": "should be a list",
    "list_type": "should be a list",
    "model_type": "should be a mapping",
    "missing": "should have more entries",
    "string_type": "should be text (in quotes, if YAML reads it as something else)",
}


@cache
def _signature(target: Callable[..., Any]) -> inspect.Signature:
    if isinstance(target, type) and inspect.isfunction(type(target).__call__):
        target = MethodType(target.__init__, target)  # type: ignore[misc]  # the metaclass would hide it
    try:
        return inspect.signature(target, eval_str=True)
    except NameError as error:  # an annotation that only a type checker can resolve
        log.debug("The arguments of %s are not type-checked: %s", target, error)
        return inspect.signature(target)


def named_parameters(target: Callable[..., Any], inherited: bool = False) -> dict[str, inspect.Parameter]:
    """The parameters that `target` takes by name, and with `inherited` those that it passes on."""
    own = {name: p for name, p in _signature(target).parameters.items() if p.kind in _NAMED}
    parent = _passed_on_to(target) if inherited else None
    return named_parameters(parent, inherited) | own if parent else own


def _passed_on_to(target: Any) -> Any:
    """The parent whose constructor gets the `**kwargs` of a task's subclass, if it has one."""
    if not (isinstance(target, type) and issubclass(target, Task) and takes_any_name(target)):
        return None
    makers = [kind for kind in target.__mro__ if issubclass(kind, Task) and "__init__" in vars(kind)]
    return makers[1] if len(makers) > 1 else None


def takes_any_name(target: Callable[..., Any]) -> bool:
    """Whether `target` has `**kwargs`."""
    return any(p.kind is p.VAR_KEYWORD for p in _signature(target).parameters.values())


@cache
def _adapter(target: Callable[..., Any], name: str) -> TypeAdapter[Any]:
    annotation = named_parameters(target)[name].annotation
    if annotation is inspect.Parameter.empty or isinstance(annotation, str):
        return TypeAdapter(Any)
    try:
        return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    except PydanticUserError:  # dataclasses and models bring a config of their own
        return TypeAdapter(annotation)


def check_arguments(
    target: Callable[..., Any],
    arguments: Mapping[str, Any],
    path: str,
    name: str,
    supplied: Collection[str],
    beside: Collection[str] = (),
) -> dict[str, Any]:
    """Return `arguments`, converted to their annotated types. `supplied` names those that come later."""
    parameters = named_parameters(target)
    checked = {}
    for key, value in arguments.items():
        if key in parameters:
            checked[key] = _check_value(target, parameters[key], value, f"{path}.{key}")
        elif (parent := _passed_on_to(target)) is not None:
            inherited = named_parameters(parent, inherited=True)
            checked |= check_arguments(parent, {key: value}, path, name, inherited, [*parameters, *beside])
        elif isinstance(key, str) and takes_any_name(target):
            checked[key] = value
        else:
            raise UserError(
                f"{path}.{key}: {name} has no such argument. {suggest(key, [*parameters, *beside])}"
            )
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in checked and key not in supplied:
            raise UserError(f"{path}.{key}: {name} needs this argument")
    return checked


def _check_value(target: Callable[..., Any], parameter: inspect.Parameter, value: Any, path: str) -> Any:
    if value is None and parameter.default is None:
        return None
    try:
        checked = _adapter(target, parameter.name).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{path}: {describe(error.errors(), value)}") from None
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise UserError(f"{path}: should be a number, got {str(value).lower()}")
    return checked


def describe(problems: Collection[Mapping[str, Any]], value: Any) -> str:
    """One line for pydantic's findings on one value; a union gives one finding per member."""
    own = [p for p in problems if p["type"] == "value_error"]  # our validators' words say the most
    texts = (_PLAINER.get(p["type"], str(p["msg"])) for p in own or problems)
    messages = (text.removeprefix("Value error, ").removeprefix("Input ") for text in texts)
    return f"{', or '.join(dict.fromkeys(messages))}, got {reprlib.repr(value)}"
