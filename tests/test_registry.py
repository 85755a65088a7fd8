from typing import Literal

import pytest

from cineloom import AutoEncoder, Embedder, UserError
from cineloom.utils.registry import Registry


@pytest.fixture
def registry():
    registry = Registry("PART", "parts.main")

    @registry.register_class()
    class Gear:
        def __init__(self, teeth: int, kind: Literal["spur", "worm"] = "spur", oil=None):
            if teeth == 13:
                raise ZeroDivisionError("unlucky")
            self.teeth, self.kind, self.oil = teeth, kind, oil

    @registry.register_function("anything")
    def take_all(**kwargs):
        return kwargs

    return registry


def test_a_spec_and_runtime_values_become_arguments(registry):
    spec = {"type": "Gear", "teeth": 8}
    gear = registry.build(spec, oil="thick")
    assert (gear.teeth, gear.kind, gear.oil) == (8, "spur", "thick")
    assert spec == {"type": "Gear", "teeth": 8}


def test_a_plugin_may_take_any_argument(registry):
    assert registry.build({"type": "anything", "a": 1}, b=2) == {"a": 1, "b": 2}


def test_offered_values_go_only_where_they_are_named_and_not_given(registry):
    assert registry.build_offering({"type": "Gear", "teeth": 8}, teeth=9, oil="thin", rust=1).teeth == 8
    assert registry.build_offering({"type": "Gear"}, teeth=9).teeth == 9
    assert registry.build_offering({"type": "anything"}, teeth=9) == {}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"type": "gaer"}, r"parts\.main\.type: unknown PART type 'gaer'\. Did you mean 'Gear'\?"),
        ({"type": ["Gear"]}, "unknown PART type"),
        ({"teeth": 8}, r"parts\.main: needs a 'type', one of: Gear, anything"),
        ({"type": "Gear", "teth": 8}, r"parts\.main\.teth: .* Did you mean 'teeth'\?"),
        ({"type": "Gear"}, r"parts\.main\.teeth: Gear needs this argument"),
        ({"type": "Gear", "teeth": "many"}, r"parts\.main\.teeth: should be a valid integer.*'many'"),
        ({"type": "Gear", "teeth": True}, r"parts\.main\.teeth: should be a number, got true"),
        ({"type": "Gear", "teeth": 8, "kind": "bevel"}, r"parts\.main\.kind: should be 'spur' or 'worm'"),
    ],
)
def test_a_mistake_gives_its_config_path(registry, spec, message):
    with pytest.raises(UserError, match=message):
        registry.build(spec)


def test_a_constructors_own_exception_keeps_its_type(registry):
    with pytest.raises(ZeroDivisionError, match="unlucky"):
        registry.build({"type": "Gear", "teeth": 13})


def test_a_duplicate_name_is_an_error(registry):
    with pytest.raises(UserError, match="already has a type named 'Gear'"):
        registry.register_class("Gear")(dict)


def test_a_decorator_without_parentheses_is_an_error(registry):
    with pytest.raises(TypeError, match="with parentheses"):
        registry.register_class(dict)


@pytest.mark.parametrize("base", [Embedder, AutoEncoder])
def test_the_arguments_of_an_encoders_subclass_are_checked(registry, base):
    @registry.register_class()
    class Belt(base):
        def __init__(self, width: "int" = 2):
            self.width = width

    assert registry.build({"type": "Belt", "width": "3"}).width == 3
    with pytest.raises(UserError, match="Did you mean 'width'"):
        registry.build({"type": "Belt", "widht": 3})
