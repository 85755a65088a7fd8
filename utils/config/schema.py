"""Every config key outside the component specs, with its default and its meaning."""

import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from ..storage.downloads import LIMIT_GB
from ..storage.urls import is_url
from .locations import check_locations


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _path_text(value: Any) -> Any:
    text = str(value) if type(value) is int else value
    if isinstance(text, str) and (not text.strip() or "\0" in text):
        raise ValueError("should be a path that is not empty")
    return text


def _not_blank(text: str | None) -> str | None:
    if text and text.isspace():
        raise ValueError("should be more than white space")
    return text or None


def _absolute(path: str) -> str:
    """A URL stays as it is."""
    return path.rstrip("/") if is_url(path) else str(Path(path).expanduser().absolute())


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_specs(value: Any) -> Any:
    """A type alone will do for a spec, one spec for a list, and null for none."""
    items = [] if value is None or value is False else value if isinstance(value, list) else [value]
    return [{"type": item} if isinstance(item, str) else item for item in items]


def _name_each(key: str, sections: list[Any]) -> None:
    for index, section in enumerate(sections):
        section.name = section.name or section.type.replace(".", "_")
        if section.name in [other.name for other in sections[:index]]:
            raise ValueError(f"{key}[{index}]: there is a {section.name} already; give this one another name")


def _dotted(value: Any) -> Any:
    """An override nests the parts of a name such as `decoder.head`."""
    if not isinstance(value, dict):
        return value
    nested = {f"{k}.{n}": x for k, v in value.items() if isinstance(v, dict) for n, x in _dotted(v).items()}
    return {key: item for key, item in value.items() if not isinstance(item, dict)} | nested


def _off_means(off: Any) -> BeforeValidator:
    """YAML reads `no` and `off` as false."""
    return BeforeValidator(lambda value: off if value is False or value == "no" else value)


def _auto_means(meaning: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: meaning if value == "auto" else value)


def _switch(on: Any, off: Any) -> BeforeValidator:
    """For a key that takes more than true and false, but is also thought of as a switch."""
    return BeforeValidator(lambda v: on if v is True else off if v in (None, False, "none") else v)


def _keywords(*words: str) -> BeforeValidator:
    """Where a path may stand too, `Auto` is the keyword and not a folder; `./Auto` is the folder."""

    def keyword(value: Any) -> Any:
        word = unicodedata.normalize("NFKC", value).strip().rstrip(".").lower() if type(value) is str else ""
        return word if word in words else value

    return BeforeValidator(keyword)


Count = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_not_bool)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_bool)]
Every = Annotated[Count | Literal["epoch"], _off_means(0)]
FilePath = Annotated[str, BeforeValidator(_path_text), AfterValidator(_absolute)]
Name = Annotated[str, Field(pattern=r"^\w[\w-]*$")]
Spec = dict[str, Any]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _spec_keeps_default_type(cls, value: Any, info: ValidationInfo) -> Any:
        """So that `data.dataset.flip=true` or `optimizer.lr=1e-4` needs no `type` beside it."""
        default = cls.model_fields[str(info.field_name)].default
        return default | value if isinstance(default, dict) and isinstance(value, dict) else value


class Source(Section):
    path: FilePath
    """A folder or a listing, as a path or a URL."""
    weight: Positive | None = None
    """This source's share of the samples, relative to the others. Without weights, rows count equally."""
    root: FilePath | None = None
    """The folder from which the listing's relative paths resolve."""
    layout: str | None = None
    """The layout, where it cannot be detected."""
    caption_column: str | None = None
    """The column or field that holds the caption."""
    masks: FilePath | Literal[False] | None = None
    """A folder of loss masks, each with its sample's stem. `false` ignores a listing's mask column."""
    frame_rate: Positive | None = None
    """The frames per second of clips that are folders of numbered pictures."""
    spans: bool | None = None
    """`false` takes each file whole, whatever its `start` and `end`. `true` never does."""
    crops: Literal["xywh", "xxyy", False] | None = None
    """Whether a `crop` is `[x, y, width, height]` or `[x0, x1, y0, y1]`. `false` ignores it."""

    @model_serializer(mode="wrap")
    def _without_unset_later_keys(self, dump: Any) -> Any:
        """A resume compares a list of sources whole, and the first release's lack these keys."""
        later = ("masks", "frame_rate", "spans", "crops")
        return {key: value for key, value in dump(self).items() if key not in later or value is not None}


def as_sources(value: Any) -> list[Source]:
    """The sources that a data path names: one or a list, each a path or a mapping."""
    items = value if isinstance(value, list) else [value]
    return [Source(**item) if isinstance(item, dict) else Source(path=item) for item in items]


DataPath = FilePath | Source | Annotated[list[FilePath | Source], Field(min_length=1)] | None


def _require_frame_counts(name: str, by_frames: dict[str, int]) -> None:
    for key in by_frames:
        if not key.isdecimal():
            raise ValueError(f"{name}: the key '{key}' should be a frame count")


class Data(Section):
    dataset: Spec = Field(default={"type": "MediaDataset"})
    """A `DATASETS` spec."""
    path: DataPath = None
    """The training data: a folder, a listing, or a list of sources. Each may be a URL."""
    val_path: DataPath = None
    """The validation data."""
    test_path: DataPath = None
    """The test data, which only `evaluate` reads."""
    val_fraction: Annotated[Share, Field(lt=1)] | Literal["auto"] = "auto"
    """Without `val_path`, the share of rows held out. `auto` is 2%, and none below 20 rows."""
    caption_prefix: Annotated[str | None, AfterValidator(_not_blank)] = None
    """A trigger word, put before every caption of the data. Prompts are left as they are typed."""
    resolution: tuple[Size, Size] = (256, 256)
    """`[width, height]` in pixels."""
    aspect_buckets: list[tuple[Size, Size]] = Field(default=[])
    """Further `[width, height]` sizes. Each sample trains at the size nearest to its own shape."""
    frame_lens: Annotated[list[Size], Field(min_length=1)] = Field(default=[1])
    """Each slot's frame count."""
    shorter_frame_lens: list[Size] = Field(default=[])
    """A row too short for a slot trains there at the longest of these that it fills. 1 takes photos."""
    sample_fps: list[Positive] = Field(default=[8.0])
    """Each slot's frame rate."""
    slot_repeats: dict[str, Annotated[Size, Field(le=1000)]] = Field(default={})
    """By frame count, how many times in a row such a slot counts, as if it were listed so often."""
    batch_sizes: dict[str, Size] | Size | Literal["auto"] = 1
    """Samples per micro-batch: a number, one for each frame count, or `auto` to measure them."""
    max_batch_size: Size = 256
    """The most that `auto` may choose."""
    num_workers: Count = 2
    """Loader processes per rank. 0 loads in the training process."""
    prefetch_factor: Size = 2
    """Micro-batches that each loader process keeps ready. It rises to cover a whole update."""
    backend: Literal["av", "decord"] = "av"
    """The video reader."""
    timeout: Positive = 60
    """Seconds after which a file that is being read counts as hanging."""
    max_failure_rate: Share = 0.5
    """The run stops when more than this share of the samples is unreadable."""
    cache: Annotated[
        Literal[False, "auto"] | FilePath,
        Field(union_mode="left_to_right"),
        _switch(on="auto", off=False),
        _keywords("auto", "none"),
    ] = False
    """The folder for cached latents and text embeddings; `auto` is `run_dir/cache`."""
    cache_limit_gb: Positive = 100
    """The cache stops growing at this size."""
    download_dir: FilePath | None = None
    """Where a machine keeps its copies of data in object storage. Unset, under `~/.cache/cineloom`."""
    download_limit_gb: Positive = LIMIT_GB
    """Beyond this size, the copies that were used longest ago are removed."""

    @model_validator(mode="after")
    def _slots_are_whole(self) -> Self:
        if len(self.frame_lens) != len(self.sample_fps):
            raise ValueError(
                f"data.frame_lens has {len(self.frame_lens)} entries and data.sample_fps has "
                f"{len(self.sample_fps)}; each slot needs one of both"
            )
        _require_frame_counts("data.slot_repeats", self.slot_repeats)
        if self.batch_sizes == "auto":
            return self
        if isinstance(self.batch_sizes, int):
            self.batch_sizes = {str(frames): self.batch_sizes for frames in self.frame_lens}
        _require_frame_counts("data.batch_sizes", self.batch_sizes)
        for frames in self.frame_lens:
            if str(frames) not in self.batch_sizes:
                raise ValueError(f"data.batch_sizes has no entry for the {frames} in data.frame_lens")
        return self


class Train(Section):
    steps: Size | None = None
    """The run's length in optimizer updates."""
    epochs: Positive | None = None
    """The run's length in epochs, in place of `steps`."""
    grad_accum: Size | None = None
    """Micro-batches per update for each rank or sequence group. Unset, 1, or what a resumed run had."""
    precision: Annotated[Literal["fp32", "fp16", "bf16"], _off_means("fp32")] = "fp32"
    """The precision of the forward pass. Trained weights stay in float32."""
    clip_norm: Annotated[Positive | None, _switch(on=True, off=None)] = None
    """The largest norm of the whole gradient."""
    clip_value: Annotated[Positive | None, _switch(on=True, off=None)] = None
    """The largest size of one gradient value."""
    memory_gb: Annotated[Positive | None, _switch(on=True, off=None), _auto_means(None)] = None
    """The device memory that a rank may use, which settles the `auto` keys below. Unset, what it has."""
    frozen_dtype: Literal["auto", "fp32", "bf16", "int8", "fp8", "nf4"] = "auto"
    """How frozen networks, and the base of a LoRA, are stored."""
    activation_checkpointing: Annotated[
        Literal["auto", "none", "selective", "full"],
        _off_means("none"),
        BeforeValidator(lambda v: "full" if v is True else v),
    ] = "auto"
    """To save memory, `full` recomputes each block in the backward pass, and `selective` the cheap parts."""
    offload_blocks: Annotated[Literal["auto", "all"] | Count, _switch(on="all", off=0)] = "auto"
    """How many of a frozen network's blocks wait in host memory."""
    offload_activations: Literal["auto"] | bool = "auto"
    """Keep the blocks' inputs in host memory until the backward pass."""
    offload_encoders: Literal["auto"] | bool = "auto"
    """Have the autoencoder and the embedder on the device only while they work."""
    feed_forward_chunks: Annotated[Literal["auto"] | Size, _switch(on=True, off=1)] = "auto"
    """Run each feed-forward layer in this many chunks of tokens."""
    tile_size: Annotated[Literal["auto"] | Size | None, _switch(on=True, off=None)] = "auto"
    """Encode and decode in tiles of this many pixels a side, and blend the seams. `null` does not tile."""
    compile: bool = False
    """Run each block through `torch.compile`."""
    tf32: bool = True
    """On CUDA, let float32 products and convolutions use TensorFloat-32."""
    deterministic: bool = False
    """Use only deterministic kernels, so that GPU runs repeat exactly."""
    max_skipped: Size = 10
    """The run stops after this many non-finite updates in a row."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either train.steps or train.epochs")
        if self.activation_checkpointing in ("none", "selective"):
            for key in ("offload_blocks", "offload_activations"):
                if vars(self)[key] not in ("auto", 0):
                    raise ValueError(f"train.{key}: needs train.activation_checkpointing=full")
        return self


#: The keys of `train` that save memory, each with the value at which it does not.
NO_SAVINGS: dict[str, Any] = {
    "frozen_dtype": "fp32",
    "activation_checkpointing": "none",
    "offload_blocks": 0,
    "offload_activations": False,
    "offload_encoders": False,
    "feed_forward_chunks": 1,
    "tile_size": None,
}


class Parallel(Section):
    nproc: Size | Literal["auto"] = "auto"
    """Processes per machine. `auto` is one per GPU, or 1."""
    strategy: Literal["ddp", "fsdp", "hsdp"] = "ddp"
    """Replicate the model, shard it over all ranks, or shard it within groups."""
    shard_size: Size | Literal["auto"] = "auto"
    """Ranks per `hsdp` group. `auto` is one machine's ranks, or pairs on a single machine."""
    sequence: Size | Literal["auto"] = "auto"
    """Ranks that share one clip's tokens. `auto` is 1, or the lowest at which `train.memory_gb` is met."""
    timeout: Positive = 1800
    """Seconds that a rank waits for one that makes no progress, or for object storage."""


class Ema(Section):
    decay: Annotated[Share, Field(lt=1), _off_means(0)] | None = None
    """The decay per update. Unset or 0 keeps no average."""
    warmup: Literal["auto"] | bool = "auto"
    """Raise the decay from 0, so that the average follows at once. `auto` does, or keeps a resumed run's."""


class Lora(Section):
    rank: Size = 16
    """The rank of each adapter."""
    alpha: Positive | None = None
    """Adapters are scaled by `alpha / rank`. Unset, it is the rank."""
    dropout: Annotated[Share, Field(lt=1)] = 0
    """Dropout on the adapters' inputs."""
    targets: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] | None = None
    """Parts of names or classes, such as `to_q` or `TemporalAttention`. Unset, the attention projections."""
    init_from: FilePath | None = None
    """The adapter file to continue, where `init_from` names the base. A run's config has it here."""
    inherited: list[Literal["rank", "alpha", "targets"]] | None = None
    """The keys that such a file decides. Unset, those of `rank`, `alpha` and `targets` that are not given."""
    snapshots: bool = False
    """At every save, keep the adapters alone in `run_dir/adapters`, whatever `checkpoint.keep` is."""

    @model_validator(mode="after")
    def _alpha_follows_rank(self) -> Self:
        if self.inherited is None:
            given = self.model_dump(exclude_unset=True, exclude_none=True)
            self.inherited = [key for key in ("rank", "alpha", "targets") if key not in given]
        self.alpha = self.alpha or float(self.rank)
        return self


class Checkpoint(Section):
    every: Every | list[Every] = 1000
    """Steps between checkpoints, or a list such as `[1000, epoch]`. The last step is always saved."""
    keep: Count = 3
    """How many checkpoints to keep, beside the best. 0 keeps all."""
    best: str | None = None
    """The evaluation metric that picks the best checkpoint, such as `val_loss`."""
    best_mode: Literal["min", "max"] = "min"
    """Whether the lowest or the highest value is best."""
    mirror: Annotated[FilePath | None, _switch(on=True, off=None)] = None
    """A URL or a folder that gets each checkpoint, and from which an empty `run_dir` resumes."""


class Log(Section):
    every: Every = 10
    """Steps between lines of `metrics.jsonl`. A line has the mean since the one before."""
    report: bool = True
    """Keep `report.html` in the run folder up to date."""


class Profile(Section):
    after: Count = 5
    """Updates that this start makes before the trace begins."""
    steps: Size = 3
    """Updates in the trace."""


class Metric(Section):
    model_config = ConfigDict(extra="allow")

    type: str
    """A `METRIC` type. Its arguments stand beside it."""
    name: Name | None = None
    """It is logged as `val_NAME`. Unset, that is the type."""


class Eval(Section):
    every: Every = 0
    """Steps between evaluations."""
    max_samples: Size | Literal["all"] = 512
    """The most validation samples per bucket."""
    metrics: Annotated[list[Metric], BeforeValidator(_as_specs)] = Field(default=[])
    """Measures of the clips that the model makes for the held-out captions."""
    metric_samples: Size | Literal["all", "auto"] = 256
    """The most clips that the metrics are computed on. `auto` is from 32 small ones down to 2 large ones."""


class Optimizer(Section):
    model_config = ConfigDict(extra="allow")

    type: str = "AdamW"
    """An `OPTIMIZER` type, such as `AdamW` or `SGD`. Its arguments stand beside it."""
    lr_factors: Annotated[dict[str, Amount], BeforeValidator(_dotted)] = Field(default={})
    """Multiples of `lr` for parts of the model, such as `{decoder: 0.5}`. 0 freezes a part."""


class Preview(Section):
    model_config = ConfigDict(extra="allow")

    type: str = "SideBySide"
    """A `VISUAL` type. Its arguments stand beside it."""
    every: Every = 0
    """Steps between previews. The first and the last step have one too."""
    prompts: Annotated[list[str], BeforeValidator(_as_list)] = Field(default=[])
    """Fixed prompts to sample."""


class AutoEncoder(Section):
    model_config = ConfigDict(extra="allow")

    type: str
    """An `AUTO_ENCODER` type. Its arguments stand beside it."""
    fit_steps: Count = 0
    """Without pretrained weights, fit the autoencoder on the data for this many updates first."""
    fit_batch_size: Size = 16
    """Frames per micro-batch of the fit."""
    fit_lr: Positive = 1e-3
    """The fit's peak learning rate."""
    fit_kl_weight: Annotated[float, Field(ge=0)] = 1e-4
    """The weight of the fit's KL term."""
    fit_edge_weight: Annotated[float, Field(ge=0)] = 0.0
    """The weight of the fit's error in the differences between neighbouring pixels, which keeps outlines."""
    fit_optimizer: Optimizer | None = None
    """The fit's optimizer, as `optimizer` but without `lr`. Unset, it is AdamW with betas of 0.9 and 0.95."""

    @model_validator(mode="after")
    def _has_one_rate(self) -> Self:
        if hasattr(self.fit_optimizer, "lr"):
            raise ValueError("auto_encoder.fit_optimizer.lr: give it as auto_encoder.fit_lr")
        return self


class Condition(Section):
    model_config = ConfigDict(extra="allow")

    type: str
    """A `CONDITION` type. Its arguments stand beside it."""
    name: Name | None = None
    """What `--condition` and the stored weights call it. Unset, it is the type."""
    p_drop: Share = 0.5
    """The chance that a training sample goes without it."""


class Recipe(Section):
    run_dir: FilePath
    """The run folder. The default is `runs/RECIPE`, plus the names of the model's source and the data."""
    seed: Count = 0
    """Decides the initial weights, the sample order and every random draw."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """`auto` takes the first of these that is available."""
    imports: list[str] = Field(default=[])
    """Plugin files or modules. Those of a base are kept."""
    resume: Annotated[
        Literal["auto", "none"] | FilePath,
        Field(union_mode="left_to_right"),
        BeforeValidator(lambda v: "auto" if v is True else "none" if v is None or v is False else v),
        _keywords("auto", "none"),
    ] = "auto"
    """Continue `run_dir`, insist on a fresh start, or continue from a checkpoint folder."""
    init_from: FilePath | None = None
    """Start at step 0 from a run, a checkpoint, an export, a file, a diffusers folder or LoRA adapters."""
    inherited: Spec | None = None
    """What `model.type: auto` took from `init_from`. A run's config keeps it, for its resumes."""
    engine: Spec = Field(default={"type": "train"})
    """An `ENGINE` spec: the kind of job."""
    task: Spec = Field(default={"type": "diffusion"})
    """A `TASK` spec."""
    model: Spec | None = None
    """A `MODEL` spec."""
    auto_encoder: AutoEncoder | None = None
    """Without one, the model trains on pixels."""
    embedder: Spec | None = None
    """An `EMBEDDER` spec."""
    diffusion: Spec | None = None
    """A `DIFFUSION` spec."""
    conditions: Annotated[list[Condition], BeforeValidator(_as_specs)] = Field(default=[])
    """What the model learns to follow beside the text."""
    pretrain: Spec | None = None
    """A `PRETRAIN` spec."""
    lora: Lora | None = None
    """With this section, the model stays frozen and low-rank adapters are trained."""
    optimizer: Optimizer = Optimizer()
    schedule: Spec = Field(default={"type": "constant"})
    """A `SCHEDULE` spec, such as `constant`, `linear` or `cosine`."""
    hooks: Annotated[list[Spec], BeforeValidator(_as_specs)] = Field(default=[])
    """`HOOK` specs."""
    data: Data = Field(default={}, validate_default=True)
    train: Train = Field(default={}, validate_default=True)
    parallel: Parallel = Parallel()
    ema: Ema = Ema()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    eval: Eval = Eval()
    preview: Preview = Preview()
    recipes: Literal["current", "first_release"] | dict[str, Spec] | None = None
    """Which form of the bundled recipes counts. Unset, that of the run's start, which its config has here."""
    profile: Annotated[Profile | None, _switch(on={}, off=None)] = None
    """`true`, or this section, writes a trace of a few updates into `run_dir/profile`."""

    @model_validator(mode="before")
    @classmethod
    def _urls_are_usable(cls, content: Any) -> Any:
        check_locations(content)
        return content

    @field_validator("ema", "eval", "preview", mode="before")
    @classmethod
    def _null_is_off(cls, value: Any) -> Any:
        return {} if value is None or value is False else value

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.schedule.get("warmup_steps") and self.schedule.get("warmup_ratio"):
            raise ValueError("give either schedule.warmup_steps or schedule.warmup_ratio")
        _name_each("conditions", self.conditions)
        _name_each("eval.metrics", self.eval.metrics)
        if self.checkpoint.best and not self.eval.every:
            raise ValueError("checkpoint.best needs evaluations; set eval.every")
        return self
