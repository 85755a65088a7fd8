"""A VGen config, checked under its own names, with a record of the keys that come to nothing."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from ..arguments import describe, named_parameters, takes_any_name
from ..config.schema import Recipe, Section, Spec
from ..config.specs import SELECTORS, is_built_in
from ..errors import UserError, suggest
from ..registry import AUTO_ENCODER, DATASETS, DIFFUSION, EMBEDDER, MODEL, PRETRAIN, VISUAL, Registry
from . import keys as vgen
from .task_types import VIDEO_LCM, require_translatable

S = TypeVar("S", bound=Section)

#: Each section's registry, and the types that VGen has there. The first is the default.
SECTIONS: dict[str, tuple[Registry, tuple[str, ...]]] = {
    "vid_dataset": (DATASETS, ("VideoDataset",)),
    "img_dataset": (DATASETS, ("ImageDataset",)),
    "embedder": (EMBEDDER, ("FrozenOpenCLIPEmbedder", "FrozenOpenCLIPTextVisualEmbedder")),
    "auto_encoder": (AUTO_ENCODER, ("AutoencoderKL",)),
    "UNet": (MODEL, ("UNetSD_T2VBase", "UNet3D", vgen.LCM_UNET)),
    "Diffusion": (DIFFUSION, ("DiffusionDDIM",)),
    "Pretrain": (PRETRAIN, ("pretrain_specific_strategies", "load_matching")),
    "visual_train": (VISUAL, ("VisualTrainTextImageToVideo",)),
}
OURS = frozenset(Recipe.model_fields.keys() - vgen.Keys.model_fields.keys())


class VGenFile:
    """`given` has the keys in VGen's names, and `ours` the others, which decide some of their meaning."""

    def __init__(self, given: Spec, ours: Spec) -> None:
        self.given, self.ours = given, ours
        require_translatable(kind := given.get("TASK_TYPE"))
        for key in ("resolution", "vit_resolution"):  # the top level decides, if it has them
            sizes = (at(given, f"{section}.{key}") for section in ("vid_dataset", "img_dataset"))
            given = ({key: size} if (size := next(filter(None, sizes), None)) else {}) | given
        self.keys = checked(
            vgen.LcmKeys if kind == VIDEO_LCM else vgen.Keys, given, "", beside=[*OURS, "_BASE"]
        )
        self.idle: list[str] = []
        self.ignore("ENABLE", "DATASET", "use_zero_infer")
        if not self.keys.use_ema:
            self.ignore("ema_decay")
        if at(given, "Pretrain.fix_weight") and self.is_stock("Pretrain"):
            self.ignore("Pretrain.grad_scale")

    def ignore(self, *paths: str) -> None:
        """Note those of these keys that the user gave."""
        self.idle += [path for path in paths if at(self.given, path, ...) is not ...]

    def is_stock(self, key: str) -> bool:
        """Whether the section has a type that VGen ships, and that no plugin stands in for."""
        registry, stock = SECTIONS[key]
        name = at(self.given, f"{key}.type", stock[0])
        if not isinstance(name, str) or (name not in stock and name not in registry):
            advice = suggest(name, {*stock, *registry.names()})
            raise UserError(f"{key}.type: unknown type '{name}'. {advice} A plugin's file goes in 'imports'")
        return name in stock and (name not in registry or is_built_in(registry.target({"type": name})))

    def component(self, key: str, defaults: Spec, translated: Iterable[str] = ()) -> Spec:
        """The section over those `defaults` that its type takes, and without its `translated` keys."""
        (registry, stock), is_stock = SECTIONS[key], self.is_stock(key)
        given = {"type": stock[0]} | {k: v for k, v in dict(self.keys)[key].items() if k not in translated}
        target = registry.target(given)
        if not is_stock and not takes_any_name(target):
            taken = () if is_built_in(target) else named_parameters(target)
            defaults = {name: value for name, value in defaults.items() if name in taken}
        spec = {"type": given["type"]} | defaults | given
        if registry is not DATASETS:  # their arguments are complete only once the buckets are known
            selector = SELECTORS[registry.key]
            registry.check(selector.spec(spec), key, selector.offered, [*translated, *selector.reserved])
        return spec


def is_only_ours(key: str, name: Any) -> bool:
    """Whether this is a built-in type for that section which VGen lacks."""
    registry, stock = SECTIONS[key]
    known = isinstance(name, str) and name in registry
    return known and name not in stock and is_built_in(registry.target({"type": name}))


def at(content: Any, path: str, default: Any = None) -> Any:
    for part in path.split("."):
        if not isinstance(content, dict) or part not in content:
            return default
        content = content[part]
    return content


def checked(schema: type[S], content: Any, path: str, beside: Iterable[str] = ()) -> S:
    """`content` as that section, or an error under VGen's names. A misspelt key comes first."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    first, section, names = problems[0], schema, [path] if path else []
    for part in map(str, first["loc"]):
        names.append(part)
        if part not in section.model_fields:
            valid = [*section.model_fields, *beside]
            raise UserError(f"{'.'.join(names)}: unknown key. {suggest(part, valid)}")
        inner = section.model_fields[part].annotation
        if get_args(inner) or not (isinstance(inner, type) and issubclass(inner, Section)):
            break
        section = inner  # type: ignore[assignment]
    if first["type"] == "missing" and isinstance(first["input"], dict):
        raise UserError(f"{'.'.join(names)}: is missing")
    depth = len(names) - bool(path)
    alike = [problem for problem in problems if problem["loc"][:depth] == first["loc"][:depth]]
    raise UserError(f"{'.'.join(names)}: {describe(alike, first['input'])}")
