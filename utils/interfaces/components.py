"""The base classes of models, autoencoders, embedders and diffusion processes.

Pixels and latents are `[batch, channels, frames, height, width]`; pixels lie in [-1, 1].
"""

from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from ..devices import to_device
from ..hidden_matrices import find_hidden_matrices
from ..layer_names import OriginalNames
from .base import Portable, lacking

#: A denoiser with its conditioning bound: `(x_t, t [batch]) -> prediction`, shaped like `x_t`.
Denoise = Callable[[Tensor, Tensor], Tensor]


class Level(NamedTuple):
    """A noise level of sampling, at which `x = alpha * x0 + sigma * eps`."""

    t: float  # its timestep
    alpha: float
    sigma: float


#: What a `SAMPLER` is offered as `estimate`: the `(x0, eps)` that the denoiser sees in `x` at a level.
Estimate = Callable[[Tensor, Level], tuple[Tensor, Tensor]]
#: And as `draw`: fresh standard normal noise, shaped like the argument.
DrawNoise = Callable[[Tensor], Tensor]


class _Text(NamedTuple):
    tokens: Tensor  # [batch, length, dim]; the length is the same for every batch
    mask: Tensor | None = None  # bool [batch, length], false on padding; None attends to all


class TextEmbedding(_Text):
    """A pair. Further tensors `[batch, ...]`, such as `pooled=`, go to a denoiser that names them.

    If there are any, they make up a third item, which torch pins, moves and collates with the others.
    """

    __slots__ = ()

    def __new__(cls, tokens: Tensor, mask: Tensor | None = None, extras: Any = (), **named: Tensor) -> Self:
        extras = dict(extras, **named)
        return tuple.__new__(cls, (tokens, mask, extras) if extras else (tokens, mask))

    def __repr__(self) -> str:
        return f"TextEmbedding{tuple(self)}"

    @property
    def extras(self) -> dict[str, Tensor]:
        return dict(*self[2:])

    def _asdict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "mask": self.mask, **self.extras}

    def _replace(self, **changes: Any) -> "TextEmbedding":
        return TextEmbedding(**self._asdict() | changes)

    def map(self, function: Callable[..., Tensor], *others: "TextEmbedding") -> "TextEmbedding":
        """`function` of each of its tensors, with the others' tensors of the same name."""
        fields = [text._asdict() for text in (self, *others)]
        names = (name for name, value in fields[0].items() if value is not None)
        return TextEmbedding(**{name: function(*(each[name] for each in fields)) for name in names})

    def to(self, device: torch.device) -> "TextEmbedding":
        return self.map(lambda tensor: to_device(tensor, device))

    def row(self, index: int) -> "TextEmbedding":
        """One text, as a batch of one."""
        return self.map(lambda tensor: tensor[index, None])

    @staticmethod
    def join(texts: Sequence["TextEmbedding"]) -> "TextEmbedding":
        return texts[0].map(lambda *tensors: torch.cat(tensors), *texts[1:])


class StockPipeline(NamedTuple):
    """A model's `stock_pipeline`: the diffusers pipeline that its export makes up.

    The model, the encoders and the diffusion each give their parts of it through `to_diffusers`.
    """

    name: str
    parts: Mapping[str, tuple[str, ...]]  # the classes that it needs some of its parts to have
    #: Its constructor's other arguments, or a function that gives them for the run's config.
    options: Mapping[str, object] | Callable[[Mapping[str, Any]], Mapping[str, object]] = lambda cfg: {}
    #: Given the run's config, warnings of where the pipeline would not sample as the run does.
    caveats: Callable[[Mapping[str, Any]], Iterable[str]] = lambda cfg: ()


class PipelinePart(NamedTuple):
    """A network within a model, which other tools load by itself and give an adapter file of its own."""

    path: str = ""  # of the sub-module
    name: str = ""  # what its keys start with in diffusers' adapter files
    expert: str = ""  # `high` or `low`, for the noise that one of a pair serves
    beside: str = ""  # what the names of the model's other weights that go with it start with

    @property
    def prefix(self) -> str:
        """What the model's names for its layers start with."""
        return self.path and f"{self.path}."


class Expert(NamedTuple):
    """A part of a denoiser that serves the timesteps from `low` up to `high` alone."""

    module: nn.Module
    low: float
    high: float
    is_trained: bool = True


class Opening(NamedTuple):
    """The picture that a clip starts with, encoded."""

    latents: Tensor  # [batch, channels, frames, height, width]
    features: Tensor | None = None  # [batch, tokens, dim], from an image encoder


class OpeningUse(NamedTuple):
    """How a denoiser takes an `Opening`."""

    #: It becomes the clip's first latent frame, which has no loss. Such a model also works without one.
    is_kept: bool = False
    is_padded: bool = False  # the picture is encoded with grey frames after it, to the clip's length
    has_features: bool = False

    def frames(self, clip: int) -> int:
        """How many are encoded for a clip of this length."""
        return clip if self.is_padded else 1


class Tokens(NamedTuple):
    """Where a clip's tokens pass: in this argument of a module's `forward`, or else in its output."""

    module: nn.Module
    argument: str | None = None
    dim: int = 1  # along which they lie. A tensor without it, such as a timestep for each sample, stays whole


class SequenceSplit(NamedTuple):
    """How the ranks of `parallel.sequence` share a call. From `cut` to `join`, each has a slice of the clip.

    In `attention` and `layers`, tokens that stay whole, such as a text's, may follow those of the clip.
    """

    heads: int  # the number of ranks divides this
    cut: Sequence[Tokens]  # the tokens, and all else that has a value for each, such as their positions
    join: Sequence[Tokens]
    #: The only modules in which the clip's tokens meet. They do so in `scaled_dot_product_attention`, whose
    #: mask is that of the whole clip.
    attention: Sequence[nn.Module]
    #: The modules in which each `nn.Dropout`, an adapter's too, is given the clip's `[batch, tokens, ...]`.
    layers: Sequence[nn.Module] = ()


class Model(Portable, nn.Module):
    """A `MODEL`, or another of a task's networks."""

    #: It is built on the meta device and filled in a block at a time, so its modules' `reset_parameters`
    #: do all of its initialisation. A subclass must repeat this promise, as its constructor may set weights.
    meta_init: ClassVar[bool] = False
    #: Every pass calls the same blocks in the same order. See `Task.fixed_calls`.
    fixed_calls: ClassVar[bool] = False
    #: Plain data that checkpoints keep, and hand back to the constructor's arguments of these names.
    vocabulary: Any = None
    network_config: Any = None  # under LoRA it comes back as `base_config`, since the base is built anew
    optional_parts: Sequence[str] = ()  # the sub-modules that the weights of `init_from` may lack
    stock_pipeline: StockPipeline | None = None
    original_names: ClassVar[OriginalNames | None] = None  # ComfyUI's, for the layers of its pipeline parts

    def pipeline_parts(self) -> Sequence[PipelinePart]:
        return [PipelinePart()]

    def published_weights(self) -> Mapping[str, Tensor]:
        """The weights that its constructor left in their files, if it was allowed to. They stream in."""
        return {}

    def tokenwise_layers(self) -> Sequence[nn.Module]:
        """The layers that `train.feed_forward_chunks` splits. Each maps `[..., channels]` token by token."""
        return ()

    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The modules that are sharded, recomputed and compiled one by one. By default, those of its parts.

        None holds another, and only a block's own forward touches its parameters.
        """
        return _blocks_within(self)

    def hidden_matrices(self) -> Sequence[nn.Parameter]:
        """The weights that Muon orthogonalises: by default, all between the input and the output layers."""
        return find_hidden_matrices(self, self.repeated_blocks())

    def sequence_split(self) -> SequenceSplit | None:
        """How ranks can share a clip's tokens. A subclass must repeat this, as it may mix them elsewhere."""
        return None

    def timestep_experts(self) -> Sequence[Expert]:
        """Its parts of which a call uses one. An update trains one, and the others may leave the device."""
        return ()

    def float32_parts(self) -> Sequence[nn.Module]:
        """The modules whose weights stay float32, where others are stored or gathered in less precision."""
        return ()


def _blocks_within(module: nn.Module) -> list[nn.Module]:
    parts: Any = module.children()
    found = (p.repeated_blocks() if hasattr(p, "repeated_blocks") else _blocks_within(p) for p in parts)
    return [block for blocks in found for block in blocks]


class Denoiser(Model):
    """A `MODEL` for diffusion. `forward(x, t, y)` gives the prediction, shaped like `x`.

    `x` is the noisy latents, `t` the timesteps `[batch]`, and `y` the text `[batch, length, context_dim]`.
    It also gets those of `fps` `[batch]`, `y_mask` (false on padding), `conditions` and the text's
    further tensors, such as `pooled`, that it names. The attributes below ask for `opening` and `guidance`,
    and `timestep_experts` for `expert`: an index, which spares it reading `t`. Each may be left out.
    """

    spatial_multiple: int = 1  # latent height and width are multiples of this
    max_frames: int | None = None
    opening_use: OpeningUse | None = None  # if it makes clips from a picture
    embeds_guidance = False  # it takes the scale as `guidance` `[batch]`, in place of a second pass

    def check_diffusion(self, diffusion: "Diffusion") -> None:
        """Raise a `UserError` if its pretrained weights were trained for another process."""


class Captioner(Protocol):
    """A `MODEL` for captioning.

    `pictures` are uint8 `[batch, height, width, 3]`. If the model takes `context_dim` and there is an
    embedder, which then has `takes_pictures = True`, they are its `[batch, tokens, dim]` instead.
    """

    def tokenise(self, caption: str) -> list[int]:
        """The opening token, the caption's own, and the closing one."""

    def __call__(self, pictures: Tensor, written: Tensor) -> Tensor:
        """Causal logits for the token after each one `written`: `[batch, length, vocabulary]`."""

    def caption(self, pictures: Tensor, beams: int, max_tokens: int, length_penalty: float) -> list[str]: ...


class Posterior(Protocol):
    """A `DISTRIBUTION`, built with an encoder's output as `parameters`."""

    def sample(self) -> Tensor: ...

    def mode(self) -> Tensor: ...

    def kl(self) -> Tensor:
        """Divergence from the prior in nats, per latent value: `[batch]`."""


class _AnyOrder(ABCMeta):
    """Lets a class name `nn.Module` among its bases too, even first."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **options: Any) -> Any:
        if any(isinstance(base, cls) for base in bases):
            bases = tuple(base for base in bases if base is not nn.Module)
        return super().__new__(cls, name, bases, namespace, **options)

    def __call__(cls, *arguments: Any, **named: Any) -> Any:
        module = super().__call__(*arguments, **named)
        if "_modules" not in vars(module):  # one without weights need not call `super().__init__()`
            nn.Module.__init__(module)
        return module


class Encoder(Portable):
    """What embedders and autoencoders share: they need their weights only while they work."""

    #: The methods that use its weights. A call of one brings those to the device.
    working_methods: ClassVar[tuple[str, ...]] = ("forward",)
    #: It was built with its pretrained parameters on the meta device, and has the three methods below.
    defers_weights = False

    def load_deferred(self) -> None:
        """Read those parameters, onto the CPU."""
        raise lacking(self, "load_deferred()")

    def drop_deferred(self) -> None:
        """Become as it was built."""
        raise lacking(self, "drop_deferred()")

    def deferred_files(self) -> Sequence[Path]:
        """All files that decide its weights; none if they have yet to be downloaded."""
        raise lacking(self, "deferred_files()")


class Embedder(Encoder, nn.Module, metaclass=_AnyOrder):
    """An `EMBEDDER`: a frozen module. `forward(texts)` gives a `TextEmbedding`, or its tokens alone.

    A caption's embedding never depends on the rest of its batch.
    """

    dim: int | None = None  # the tokens' width, which the model is offered as `context_dim`
    vocab_size: int | None = None  # if the tokens are ids, for a model with a text encoder of its own
    takes_pictures = False  # it takes uint8 `[batch, height, width, 3]` in place of texts

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        """For each text, whether `forward` cuts off its end. It needs no weights."""
        return [False] * len(texts)


class AutoEncoder(Encoder, nn.Module, metaclass=_AnyOrder):
    """An `AUTO_ENCODER`: a frozen module that takes whole clips.

    A clip of `1 + k * temporal_compression` frames gives `1 + k` latent frames. To be fitted by
    `auto_encoder.fit_steps`, it needs `calibrate`, and a `forward(pixels)` that gives the reconstruction
    from a posterior sample and the KL term `[batch]`.
    """

    latent_channels: int = 3
    spatial_compression: int = 1
    temporal_compression: int = 1
    per_frame = False  # no frame's latent depends on another frame
    #: Encoding a clip's first frames gives its first latent frames, to the bit, so the cache shares those.
    #: A subclass must repeat this promise.
    is_causal: ClassVar[bool] = False
    chunk_size: int = 16  # the frames that are encoded at a time for the cache
    most_frames: int | None = None  # if it blends pieces of a longer clip, their length
    #: If it can work in tiles, their side is a multiple of this many pixels.
    tile_multiple: int | None = None
    feature_shape: tuple[int, int] | None = None  # about the tokens and width of its openings' features
    tile_size: int | None = None  # set from `train.tile_size`; `encode` and `decode` follow it
    working_methods: ClassVar[tuple[str, ...]] = ("forward", "encode", "decode")

    def encode(self, pixels: Tensor) -> Tensor:
        """The posterior's parameters. No randomness: this is what the cache keeps."""
        raise lacking(self, "encode(pixels)")

    def sample_latents(self, encoded: Tensor) -> Tensor:
        """Latents drawn from that posterior, scaled to about unit variance. By default, `encoded` itself.

        The module may be on the CPU, or lack its deferred weights, while `encoded` is on the device.
        """
        return encoded

    def decode(self, latents: Tensor) -> Tensor:
        """Pixels from scaled latents."""
        raise lacking(self, "decode(latents)")

    def encode_opening(self, pictures: Tensor, frames: int) -> Opening:
        """uint8 `[batch, height, width, 3]`, with grey frames up to this number. No randomness."""
        raise lacking(self, "encode_opening(pictures, frames)")

    def calibrate(self, encoded: Tensor) -> None:
        """Measure the latent scale on these `encode` outputs, and keep it in the state dict."""
        raise lacking(self, "calibrate(encoded)")


FittableAutoEncoder = AutoEncoder


class Diffusion(Portable):
    """A `DIFFUSION`: a noising process with its loss and its sampling."""

    num_timesteps: int = 1000
    #: Its `sampler` argument is a `SAMPLER` type or spec, which is checked with the config.
    takes_sampler: ClassVar[bool] = False
    #: A Gaussian process's target and schedule, which are compared with those of pretrained weights.
    mean_type: str | None = None
    alpha_bar: Any = ()

    def loss(self, denoise: Denoise, x0: Tensor) -> Tensor:
        """The loss of each sample, `[batch]`. Timesteps and noise come from torch's global generator.

        For loss masks, this and `loss_at` take `weights`, which broadcast against `x0`.
        """
        raise lacking(self, "loss(denoise, x0)")

    def loss_at(self, denoise: Denoise, x0: Tensor, levels: Tensor) -> Tensor:
        """`loss` at `levels`, `[batch]`, from 0 to 1. With this, the held-out loss is also given by band."""
        raise lacking(self, "loss_at(denoise, x0, levels)")

    def draw_between(self, x0: Tensor, low: float, high: float) -> Tensor:
        """Timesteps as training draws them, but within an expert's. `loss` is then given them as `t`."""
        raise lacking(self, "draw_between(x0, low, high) to train a model with experts")

    def sample(
        self, denoise: Denoise, noise: Tensor, *, steps: int | None, generators: Sequence[torch.Generator]
    ) -> Tensor:
        """Turn `noise` into a sample. Further noise comes from `generators`: one per item, on the CPU."""
        raise lacking(self, "sample(denoise, noise, steps=, generators=)")
