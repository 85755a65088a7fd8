"""Models as diffusers and transformers publish them: in a folder, in a pipeline, or on the hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...utils.errors import UserError, first_sentence
from ...utils.libraries import library
from ...utils.weights import first_few, on_meta, published_files, variant_of
from .copies import FILES, Copy, first_copy
from .repository import Repository, require_hub_name

CONFIG = "config.json"
VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "vocab.json", "vocab.txt", "tokenizer.model")
_PROCESSOR_CONFIGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEXT_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)

_indexed: set[str] = set()  # the pipelines whose configs may be fetched even for a dry run


def library_class(package: str, name: str) -> Any:
    """A class of diffusers or transformers, which import their code only when it is asked for."""
    with torch.device("cpu"):
        return getattr(library(package), name)


class Published(NamedTuple):
    """One model or tokenizer, of which only the config has been read."""

    key: str  # the config path that names it, for messages
    name: str  # a folder, or a hub name with an optional `@REVISION`
    subfolder: str  # empty, unless it is part of a pipeline
    config: dict[str, Any]
    commit: str | None = None  # at which all files of a hub name are read

    def __str__(self) -> str:
        return f"{self.key}: {self.name}" + f"/{self.subfolder}" * bool(self.subfolder)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def model_type(self) -> str:
        """transformers' name for the architecture."""
        return str(self.config.get("model_type") or "")

    def mismatch(self, expected: str) -> UserError:
        return UserError(f"{self}: should be {expected}, and is {self.model_type or 'of no type'}")

    def load_diffusers(self, class_name: str) -> Any:
        """The model, which must be of this class of diffusers."""
        if (found := self.config.get("_class_name", self.model_type)) != class_name:
            raise UserError(f"{self}: should hold diffusers' {class_name}, not {found or 'this config'}")
        return self.load(library_class("diffusers", class_name))

    def load(self, cls: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """The model as a `cls`, with all of its weights. On the meta device it has none."""
        is_diffusers = cls.__module__.startswith("diffusers")
        with self.reading(), _without_load_report():
            if on_meta() and is_diffusers:
                return torch.nn.Module.to(cls.from_config(self.config), dtype)
            # The libraries get a folder, since for a name they would ask the hub even for cached files.
            folder = self._folder()
            if on_meta():
                return cls(cls.config_class.from_pretrained(folder), **options).to(dtype)
            variant = self.weights("diffusers" if is_diffusers else "transformers").variant
            if not is_diffusers and cls.can_generate():
                self._fetch(self.subfolder, "generation_config.json")
            model, report = cls.from_pretrained(
                str(folder),
                variant=variant or None,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                **{"torch_dtype" if is_diffusers else "dtype": dtype},
                **options,
            )
        # Both libraries would go on with random values in their place.
        unfit = sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])})
        if unfit:
            raise UserError(f"{self}: {len(unfit)} tensors are missing or misshapen: {first_few(unfit)}")
        return model

    def weights(self, package: str) -> Copy:
        """Its weights files, as diffusers or transformers names them. Those of a hub name are downloaded."""
        with self.reading():
            folder = self._folder()
            copy = first_copy(package, lambda file: path if (path := folder / file).is_file() else None)
            if not self.is_local and not (copy and (copy.is_preferred or not self._repository().answers())):
                copy = first_copy(package, partial(self._fetch, self.subfolder))
        if copy:
            return copy
        if indexes := sorted(folder.glob("*.index*.json")):
            listed = _read_json(self.key, indexes[0]).get("weight_map", {}).values()
            if lost := [shard for shard in listed if not (folder / shard).is_file()]:
                raise UserError(f"{self}: cannot be read ({min(lost)}: no such weights file)")
        if files := published_files(folder, Path(FILES[package][0]).stem):  # a variant of another name
            return Copy(files, variant_of(files[0]))
        raise UserError(f"{self}: has no {' or '.join(FILES[package])}")

    def files(self) -> list[Path]:
        """Those in the model's folder. A hub model has none until its weights have been downloaded."""
        with self.reading():
            folder = self._folder()
        return (
            [path for path in folder.iterdir() if path.is_file()] if published_files(folder, "*model") else []
        )

    def load_tokenizer(self, needs_vocabulary: bool = True) -> Any:
        """The tokenizer in the model's folder, or beside it in a pipeline."""
        beside = "tokenizer" + "_2" * self.subfolder.endswith("_2")
        name, subfolder = self.name, beside if self.subfolder else ""
        read = library_class("transformers", "AutoTokenizer").from_pretrained
        # Given no vocabulary, transformers makes up an empty one.
        if self.is_local and needs_vocabulary:
            places = (Path(name, subfolder), Path(name, self.subfolder).resolve().parent / beside)
            found = [place for place in places if any((place / file).is_file() for file in VOCABULARY_FILES)]
            if not found:
                raise self._no_tokenizer(places[0])
            name, subfolder = str(found[0]), ""
        with self.reading():
            if self.is_local:
                return read(name, subfolder=subfolder)
            # It would also take a file that it cannot get for one that is not published.
            repository, files = self._repository(), [_within(subfolder, file) for file in VOCABULARY_FILES]
            known = repository.fetch(_within(subfolder, "tokenizer_config.json"))
            if needs_vocabulary:
                known = next(
                    filter(None, map(repository.fetch, [*filter(repository.cached, files), *files])), None
                )
            if known is None:
                raise self._no_tokenizer(_within(name, subfolder))
            if not repository.answers():
                return read(str(known.parent))
            return read(repository.id, subfolder=subfolder, revision=repository.revision)

    def load_image_processor(self, subfolder: str) -> Any:
        """The one that its pipeline has there."""
        with self.reading():
            if (config := self._fetch(subfolder, "preprocessor_config.json")) is None:
                raise UserError(f"{self.key}: {self.name} lacks {subfolder}/preprocessor_config.json")
            return library_class("transformers", "AutoImageProcessor").from_pretrained(config.parent)

    def load_processor(self) -> Any:
        """What turns a multimodal model's texts and pictures into its inputs. No weights are fetched."""
        with self.reading():
            folder = self._folder()

            def has(files: tuple[str, ...]) -> bool:
                return any((folder / file).is_file() for file in files)

            # Offline, a cache that another program filled cannot tell which of these were never published.
            is_cached = has(VOCABULARY_FILES) and has(_PROCESSOR_CONFIGS)
            if not self.is_local and (not is_cached or self._repository().answers()):
                for file in (*_PROCESSOR_CONFIGS, *_TEXT_FILES, *VOCABULARY_FILES):
                    self._fetch(self.subfolder, file)
            if not has(VOCABULARY_FILES):
                raise self._no_tokenizer(self.name)
            if not has(_PROCESSOR_CONFIGS):
                raise UserError(f"{self}: has no {' or '.join(_PROCESSOR_CONFIGS)}")
            read = library_class("transformers", "AutoProcessor").from_pretrained
            return read(str(folder), trust_remote_code=False)

    def _no_tokenizer(self, place: object) -> UserError:
        return UserError(f"{self.key}: {place} has no tokenizer ({', '.join(VOCABULARY_FILES)})")

    def _repository(self) -> Repository:
        return Repository(self.name, self.commit)

    def _fetch(self, subfolder: str, file: str) -> Path | None:
        """None if it is not published."""
        if not self.is_local:
            return self._repository().fetch(_within(subfolder, file))
        return path if (path := Path(self.name, subfolder, file)).is_file() else None

    def _folder(self) -> Path:
        """For a hub name, the one in the client's cache."""
        if self.is_local:
            return Path(self.name, self.subfolder)
        if (config := self._fetch(self.subfolder, CONFIG)) is None:
            raise UserError(f"{self}: has no {CONFIG}")
        return config.parent

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a library's failure to fetch or parse these files in one line."""
        try:
            yield
        except (UserError, MemoryError, ImportError):
            raise
        except Exception as error:  # the hub client and the parsers share no base class
            if not self.is_local:
                raise self._repository().not_downloaded(self.key, error) from error
            raise UserError(f"{self}: cannot be read ({first_sentence(error)})") from error


def find(key: str, name: str, subfolder: str) -> Published | None:
    """The model that `name` has in `subfolder`, as a pipeline does, or else is itself.

    On the meta device, a hub name gives None unless `pipeline_index` has been asked about it.
    """
    is_local = Path(name).is_dir()
    if on_meta() and not is_local and name not in _indexed:
        return None
    places = list(dict.fromkeys((subfolder, "")))
    lacks = f"neither {CONFIG} nor {subfolder}/{CONFIG}" if subfolder else f"no {CONFIG}"
    if is_local:
        if Path(name).name == subfolder and Path(name).with_name("model_index.json").is_file():
            name = str(Path(name).parent)  # the pipeline's other parts say how this one was trained
        for place in places:
            if (path := Path(name, place, CONFIG)).is_file():
                return Published(key, name, place, _read_json(key, path))
        raise UserError(f"{key}: {name} has {lacks}")
    require_hub_name(key, name)
    repository = Repository(name)
    with Published(key, name, "", {}).reading():
        cached = [place for place in places if repository.cached(_within(place, CONFIG))]
        for place in cached if cached and places[0] not in cached and not repository.answers() else places:
            if fetched := repository.fetch(_within(place, CONFIG)):
                return Published(key, name, place, _read_json(key, fetched), repository.revision)
    raise repository.not_downloaded(key, FileNotFoundError(f"it has {lacks}"))


def pipeline_index(key: str, name: str) -> dict[str, Any] | None:
    """The `model_index.json` of a folder or a hub name, if it is a diffusers pipeline."""
    if not Path(name).is_dir():
        require_hub_name(key, name)
    if index := optional_json(Published(key, name, "", {}), "", "model_index.json"):
        _indexed.add(name)
    return index


def sibling_config(model: Published, subfolder: str, file: str) -> dict[str, Any] | None:
    """The config of another part of the pipeline that `model` belongs to, if there is one."""
    return optional_json(model, subfolder, file) if model.subfolder else None


def optional_json(model: Published, subfolder: str, file: str) -> dict[str, Any] | None:
    """A JSON file that was published with `model`, if there is one. Not being able to tell is an error."""
    with model.reading():
        path = model._fetch(subfolder, file)
    return _read_json(model.key, path) if path else None


def _within(folder: str, file: str) -> str:
    return "/".join(filter(None, (folder, file)))


def _read_json(key: str, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot read {path} ({first_sentence(error)})") from error
    if not isinstance(content, dict):
        raise UserError(f"{key}: {path} should hold a JSON object")
    return content


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers lists the heads that an encoder leaves unused. `load` itself refuses what matters."""

    def is_other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)
