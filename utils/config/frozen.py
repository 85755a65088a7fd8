"""The validated config, which nothing writes to."""

from typing import Any, NoReturn

from easydict import EasyDict

from .merge import plain


class Config(EasyDict):  # type: ignore[misc]
    """A config or one of its sections, with its keys as attributes. A deep copy of it is writable."""

    def __init__(self, *content: Any, **named: Any) -> None:
        dict.__init__(self, {key: _frozen(value) for key, value in dict(*content, **named).items()})
        self.__dict__.update({key: self[key] for key in self if not hasattr(dict, key)})

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise TypeError("the config is read-only; give an override, or change a copy.deepcopy of it")

    __setattr__ = __setitem__ = __delattr__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (dict(self),)

    def __deepcopy__(self, memo: Any) -> Any:
        return EasyDict(plain(self))


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    return Config(value) if isinstance(value, dict) else value
