"""From a recipe and its overrides to a validated config."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from ..arguments import describe
from ..errors import UserError, suggest
from ..interfaces.base import declared
from ..interfaces.data import is_indexed
from ..interfaces.training import Task
from ..plugins import load_plugins
from ..registry import DATASETS, DEFAULTS, TASK
from .bundled import FIRST_RELEASE, RECIPES
from .draft import RecipeSource, automatic_type, make_draft
from .earlier import earlier_config
from .frozen import Config
from .kept import kept_recipes
from .merge import Overrides, merge, plain
from .parse import format_yaml
from .schema import Recipe, Source
from .specs import SELECTORS, Selector, find_specs

log = logging.getLogger(__name__)


def load_config(
    source: RecipeSource,
    overrides: Overrides = (),
    notify: Callable[[str], object] = log.warning,
    recipes: object = None,
) -> Config:
    """Read a recipe (a file, a bundled name or a mapping), apply the overrides, and resolve it.

    `notify` gets the notices about a recipe in VGen's dialect, or about a pretrained pipeline.
    `recipes` is that key's value, unless the recipe or an override gives one.
    """
    from ..vgen.translation import in_vgen_names  # it needs this package's schema

    content, edition, vgen_notices = make_draft(source, overrides, recipes)
    if vgen_notices is None and (kind := automatic_type(content)):
        with edition.in_force():  # what the recipe leaves open comes from its pipeline or from `init_from`
            earlier = earlier_config(content)
            content = dict(DEFAULTS.build({"type": kind}, recipe=content, earlier=earlier, notify=notify))
    try:
        config = resolve_config(content | {"recipes": edition.record()})
    except UserError as error:
        if vgen_notices is None:
            raise
        raise UserError(in_vgen_names(str(error))) from None
    for notice in vgen_notices or ():
        notify(notice)
    return config


def load_run_config(
    source: RecipeSource, overrides: Overrides = (), notify: Callable[[str], object] = log.warning
) -> Config:
    """`load_config` for a job, whose run keeps the bundled recipes that it began with."""
    recipes, notice = kept_recipes(source, overrides)
    try:
        config = load_config(source, overrides, notify, recipes)
    except UserError as error:
        if notice:
            raise UserError(f"{error}\n{notice}") from None
        if recipes is not None or not _fits_first_release(source, overrides):
            raise
        config = load_config(source, overrides, notify, FIRST_RELEASE)
        notice = (
            "These settings fit the bundled recipe as the first release had it, so this run takes that. "
            f"Today's, which recipes=current asks for, refuses them: {error}"
        )
    if notice:
        notify(notice)
    return config


def _fits_first_release(source: RecipeSource, overrides: Overrides) -> bool:
    """Whether a user's settings are valid on the released recipes, while today's are valid without them."""
    try:
        edition = make_draft(source, overrides).edition
        if edition.choice is not None or not edition.used:
            return False
        for name in edition.used:  # a mistake in an edited recipe is the user's to see
            load_config(RECIPES / f"{name}.yaml", notify=log.debug)
        load_config(source, overrides, log.debug, FIRST_RELEASE)
    except UserError:  # the caller raises today's error
        return False
    return True


def resolve_config(content: Mapping[str, Any]) -> Config:
    """Load the plugins, check every key and spec, fill in the defaults, and make paths absolute."""
    resolved = _validated(content)
    load_plugins(resolved["imports"])
    dataset = DATASETS.target(resolved["data"]["dataset"])
    task = TASK.target(resolved["task"])
    takes_clips = declared(task, Task, "takes_clips")
    if takes_clips and is_indexed(dataset):  # written for VGen
        resolved["data"]["dataset"] = {"type": "VGenDataset", "video": resolved["data"]["dataset"]}
    for path, selector, section in find_specs(resolved):
        _complete(path, selector, section)
    return Config(resolved)


def resolve_section(key: str, section: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """A validated spec with further changes, which apply as an override's do."""
    if not isinstance(changes, Mapping):
        raise UserError(f"{key}: should be a dict of its keys, got {changes!r}")
    if not changes:
        return Config(section)
    content = {"run_dir": ".", "train": {"steps": 1}, key: merge(plain(section), plain(changes), key)}
    changed = _validated(content)[key]
    _complete(key, SELECTORS[key], changed)
    return Config(changed)


def _validated(content: Mapping[str, Any]) -> Any:
    try:
        return plain(Recipe.model_validate(content).model_dump())
    except ValidationError as error:
        raise UserError(_explain(error, content)) from None


def _complete(path: str, selector: Selector, section: dict[str, Any]) -> None:
    spec = selector.spec(section)
    converted = plain(selector.registry.check(spec, path, selector.offered, selector.reserved))
    section |= {key: value for key, value in converted.items() if _is_plain_form(value, spec[key])}
    section |= plain(selector.defaults(spec)) | section
    pretrained = section.get("pretrained")
    if isinstance(pretrained, str) and pretrained and Path(pretrained).expanduser().exists():
        section["pretrained"] = str(Path(pretrained).expanduser().absolute())


def dump_config(cfg: Mapping[str, Any]) -> str:
    return format_yaml(plain(cfg))


def _is_plain_form(converted: Any, given: Any) -> bool:
    """Whether validation only tidied a scalar, as from "8" to 8, so that the config can show the result."""
    return isinstance(given, str | int | float) and type(converted) in (bool, int, float, str)


def _explain(error: ValidationError, content: Mapping[str, Any]) -> str:
    """The first finding, under its config path. A misspelt key comes first: it causes other findings."""
    findings = [(_config_path(problem, content), problem) for problem in error.errors()]
    for path, problem in findings:
        if problem["type"] == "extra_forbidden":
            return f"{_join(path)}: unknown key. {suggest(path[-1], _keys_under(path[:-1]))}"
    first = findings[0][0]
    # Each member of a union has a finding. The one that got furthest into the value is the one meant.
    path = max((p for p, _ in findings if p[: len(first)] == first), key=len)
    problems = [problem for p, problem in findings if p == path]
    if problems[0]["type"] == "missing" and isinstance(problems[0]["input"], dict):
        return f"{_join(path)}: is missing"
    if problems[0]["type"] == "value_error" and isinstance(problems[0]["input"], dict):
        return problems[0]["msg"].removeprefix("Value error, ")
    if problems[0]["type"] in ("model_type", "dict_type") and len(problems) == 1:
        return f"{_join(path)}: should be a section of 'key: value' lines, got {problems[0]['input']!r}"
    return f"{_join(path)}: {describe(problems, problems[0]['input'])}"


def _config_path(problem: Mapping[str, Any], content: Any) -> list[str | int]:
    """A finding's location, without the names that pydantic gives to the members of a union."""
    path: list[str | int] = []
    for index, part in enumerate(problem["loc"]):
        in_list = isinstance(content, list) and isinstance(part, int) and part < len(content)
        if in_list or (isinstance(content, dict) and part in content):
            content = content[part]
            path.append(part)
        elif problem["type"] == "missing" and index == len(problem["loc"]) - 1 and isinstance(content, dict):
            path.append(part)
    return path


def _keys_under(path: list[str | int]) -> list[str]:
    if not path:
        return [*Recipe.model_fields, "base"]
    if len(path) > 1:
        return list(Source.model_fields)
    annotation = Recipe.model_fields[str(path[0])].annotation
    section: type[BaseModel] = (*get_args(annotation), annotation)[0]  # type: ignore[assignment]
    return list(section.model_fields)


def _join(path: list[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
