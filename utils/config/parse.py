"""YAML, without the readings that surprise people and with limits on nesting and aliases."""

import re
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ..errors import UserError
from ..text import read_text

MAX_BYTES = 4_000_000
MAX_DEPTH = 64
MAX_VALUES = 200_000  # counted with every alias expanded

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"(?:0|[1-9][0-9]*(?:_[0-9]+)*)"
_INT = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+)$")
_FLOAT = re.compile(
    rf"[-+]?(?:(?:{_DIGITS}\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|{_DIGITS}[eE][-+]?[0-9]+|\.inf|\.nan)$"
)


class _Loader(yaml.SafeLoader):
    """Reads `1e-4` as a number, and `007`, `16:9` and `2026-01-01` as text. Refuses repeated keys.

    Given `on_repeat`, it tells that of each repeated key and its line instead, and takes the last value.
    """

    def __init__(self, text: str, on_repeat: Callable[[str, int], object] | None = None) -> None:
        super().__init__(text)
        self._on_repeat = on_repeat
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}  # a node's values and depth, aliases expanded

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark  # type: ignore[no-untyped-call]
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        _require(self._depth <= MAX_DEPTH, f"nested more than {MAX_DEPTH} levels deep", mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            _require(id(node) in self._extents, "an alias refers to the value that holds it", mark)
            return node
        extents = [self._extents[id(child)] for child in _children(node)]
        values, depth = 1 + sum(v for v, _ in extents), 1 + max((d for _, d in extents), default=0)
        _require(values <= MAX_VALUES, f"more than {MAX_VALUES:,} values once aliases are expanded", mark)
        _require(depth <= MAX_DEPTH, f"nested more than {MAX_DEPTH} levels deep", mark)
        self._extents[id(node)] = values, depth
        if isinstance(node, yaml.MappingNode):
            _check_keys(node, self._on_repeat)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


class _Dumper(yaml.SafeDumper):
    """Quotes any text that this loader or a YAML 1.1 one would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
    _kind.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def _children(node: Any) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def _check_keys(node: yaml.MappingNode, on_repeat: Callable[[str, int], object] | None) -> None:
    seen = set()
    for key, _ in node.value:
        _require(isinstance(key, yaml.ScalarNode), "a key must be a name", key.start_mark)
        if key.value in seen and key.value != "<<":
            problem = f"'{key.value}' is given twice"
            if on_repeat is None:
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            on_repeat(problem, key.start_mark.line + 1)
        seen.add(key.value)


def _require(condition: bool, problem: str, mark: Any) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def parse_yaml(text: str, source: str, repeats: list[str] | None = None) -> Any:
    """The value in `text`. Errors name `source` and the line.

    Given `repeats`, a repeated key takes its last value, and what would be its error is added there.
    """

    def note(problem: str, line: int) -> None:
        assert repeats is not None
        repeats.append(f"{source}, line {line}: {problem}")

    try:
        loader: Any = partial(_Loader, on_repeat=None if repeats is None else note)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = f", line {mark.line + 1}" if mark and "\n" in text else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "YAML takes spaces here, not tabs"
        elif pasted := re.search(r"^[^#\n]*?[:,-]\xa0|^ *\xa0", text, re.MULTILINE):
            number = text.count("\n", 0, pasted.start()) + 1
            problem += f". Line {number} has a no-break space, which YAML does not take for a space"
        raise UserError(f"{source}{line}: {problem}") from None
    except (
        yaml.YAMLError,
        ValueError,
        KeyError,
        AttributeError,
    ) as error:  # an explicit tag on a wrong value
        raise UserError(f"{source}: not valid YAML: {str(error).splitlines()[0]}") from None


def read_yaml(path: Path, repeats: list[str] | None = None) -> dict[str, Any]:
    """The mapping in a YAML file."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: a config may be at most {MAX_BYTES:,} bytes")
    try:
        content = parse_yaml(read_text(path), str(path), repeats)
    except UserError as error:
        raise UserError(f"{error}\n{way_back(path)}".strip()) from None
    if not isinstance(content, dict):
        found = "is empty" if content is None else "should hold 'key: value' lines"
        raise UserError(f"{path}: the config {found}. {way_back(path)}".removesuffix(". "))
    return content


def way_back(config: Path) -> str:
    """What to do about a run's damaged config, if `config` is one. Each checkpoint has a copy."""
    copies = (
        sorted(config.parent.glob("checkpoints/step_*/config.yaml")) if config.name == "config.yaml" else []
    )
    return f"The run's checkpoints are not affected: to go on, copy {copies[-1]} over it" if copies else ""


def format_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True)
