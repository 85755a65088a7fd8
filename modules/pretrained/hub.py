"""Models as diffusers and transformers publish them: in a folder, in a pipeline, or on the hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...utils.errors import UserError, first_sentence
from ...utils.libraries import library
from ...utils.weights import first_few, on_meta, published_files, variant_of

CONFIG = "config.json"
VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "vocab.json", "vocab.txt", "tokenizer.model")

_indexed: set[str] = set()  # the pipelines whose configs may be fetched even for a dry run


def library_class(package: str, name: str) -> Any:
    """A class of diffusers or transformers, which import their code only when it is asked for."""
    with torch.device("cpu"):
        return getattr(library(package), name)


class Published(NamedTuple):
    """One model or tokenizer, of which only the config has been read."""

    key: str  # the config path that names it, for messages
    name: str  # a folder or a hub name
    subfolder: str  # empty, unless it is part of a pipeline
    config: dict[str, Any]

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
        files = published_files(Path(self.name, self.subfolder), "*model")
        with self.reading(), _without_load_report():
            if on_meta():
                if is_diffusers:
                    return torch.nn.Module.to(cls.from_config(self.config), dtype)
                config = cls.config_class.from_pretrained(self.name, subfolder=self.subfolder)
                return cls(config, **options).to(dtype)
            model, report = cls.from_pretrained(
                self.name,
                subfolder=self.subfolder,
                variant=(variant_of(files[0]) or None) if files else None,  # a folder may have only fp16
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

    def files(self) -> list[Path]:
        """Those in the model's folder. A hub model has none until its weights have been downloaded."""
        with self.reading():
            folder = _fetch(self.name, self.subfolder, CONFIG).parent
        return (
            [path for path in folder.iterdir() if path.is_file()] if published_files(folder, "*model") else []
        )

    def load_tokenizer(self, needs_vocabulary: bool = True) -> Any:
        """The tokenizer in the model's folder, or beside it in a pipeline."""
        beside = "tokenizer" + "_2" * self.subfolder.endswith("_2")
        name, subfolder = self.name, beside if self.subfolder else ""
        if self.is_local and needs_vocabulary:
            # Given a folder without a vocabulary, transformers makes up an empty one.
            places = (Path(name, subfolder), Path(name, self.subfolder).resolve().parent / beside)
            found = [place for place in places if any((place / file).is_file() for file in VOCABULARY_FILES)]
            if not found:
                raise UserError(f"{self.key}: {places[0]} has no tokenizer ({', '.join(VOCABULARY_FILES)})")
            name, subfolder = str(found[0]), ""
        with self.reading():
            return library_class("transformers", "AutoTokenizer").from_pretrained(name, subfolder=subfolder)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report a library's failure to fetch or parse these files in one line."""
        try:
            yield
        except (UserError, MemoryError, ImportError):
            raise
        except Exception as error:  # the hub client and the parsers share no base class
            if not self.is_local:
                raise _not_downloaded(self.key, self.name, error) from error
            raise UserError(f"{self}: cannot be read ({first_sentence(error)})") from error


def find(key: str, name: str, subfolder: str) -> Published | None:
    """The model that `name` has in `subfolder`, as a pipeline does, or else is itself.

    On the meta device, a hub name gives None unless `pipeline_index` has been asked about it.
    """
    is_local = Path(name).is_dir()
    if on_meta() and not is_local and name not in _indexed:
        return None
    if not is_local:
        _require_hub_name(key, name)
    elif Path(name).name == subfolder and Path(name).with_name("model_index.json").is_file():
        name = str(Path(name).parent)  # the pipeline's other parts say how this one was trained
    failure: Exception | None = None
    for place in dict.fromkeys((subfolder, "")):
        try:
            path = _fetch(name, place, CONFIG)
        except Exception as error:  # as above
            failure = error
            continue
        if path.is_file():
            return Published(key, name, place, _read_json(key, path))
    if failure is not None:
        raise _not_downloaded(key, name, failure) from failure
    lacks = f"neither {CONFIG} nor {subfolder}/{CONFIG}" if subfolder else f"no {CONFIG}"
    raise UserError(f"{key}: {name} has {lacks}")


def pipeline_index(key: str, name: str) -> dict[str, Any] | None:
    """The `model_index.json` of a folder or a hub name, if it is a diffusers pipeline."""
    if not Path(name).is_dir():
        _require_hub_name(key, name)
    if index := optional_json(Published(key, name, "", {}), "", "model_index.json"):
        _indexed.add(name)
    return index


def sibling_config(model: Published, subfolder: str, file: str) -> dict[str, Any] | None:
    """The config of another part of the pipeline that `model` belongs to, if there is one."""
    return optional_json(model, subfolder, file) if model.subfolder else None


def optional_json(model: Published, subfolder: str, file: str) -> dict[str, Any] | None:
    """A JSON file that was published with `model`, if there is one."""
    from huggingface_hub.errors import EntryNotFoundError

    with model.reading():
        try:
            path = _fetch(model.name, subfolder, file)
        except EntryNotFoundError:
            return None
    return _read_json(model.key, path) if path.is_file() else None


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


def _require_hub_name(key: str, name: str) -> None:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if Path(name).exists():
        raise UserError(f"{key}: {name} is a file; give the model's folder, or its name on the hub")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(f"{key}: no such folder: {name}. If it has moved, set {key} to where it is") from None


def _fetch(name: str, subfolder: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name, subfolder, file)
    return Path(hf_hub_download(name, file, subfolder=subfolder or None))


def _not_downloaded(key: str, name: str, error: Exception) -> UserError:
    cause = first_sentence(error.__cause__ or error)
    return UserError(
        f"{key}: '{name}' is no folder here, and cannot be downloaded ({cause}). "
        f"Fetch it elsewhere with `hf download {name} --local-dir FOLDER`, and set {key}=FOLDER"
    )
