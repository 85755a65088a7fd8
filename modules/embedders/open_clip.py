"""Frozen OpenCLIP encoders (Ilharco et al. 2021), as Stable Diffusion 2 and VGen use them."""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ...utils.devices import to_device
from ...utils.errors import UserError, suggest
from ...utils.interfaces.components import Embedder, TextEmbedding
from ...utils.registry import EMBEDDER
from ...utils.weights import SUFFIXES, match_state, on_meta, read_state
from ..pretrained.deferred import PublishedEncoder, existing
from ..pretrained.vision import CLIP_MEAN, CLIP_STD, cover, normalise

log = logging.getLogger(__name__)

#: `model_cfg` and `preprocess_cfg`, as in the open_clip_config.json of a published model.
Config = dict[str, dict[str, Any]]
#: Where weights come from: a file, or open_clip's record of a tag.
Source = Path | dict[str, Any]

CONFIG_KEY = "open_clip_config"  # in the metadata of the files that `save_weights` writes
# open_clip always builds a vision tower. This one costs nothing, and is dropped.
STUB_VISION_TOWER = {"image_size": 1, "patch_size": 1, "width": 1, "head_width": 1, "layers": 1}
FOREIGN_TEXT_KEYS = ("hf_model_name", "hf_tokenizer_name", "tokenizer_type", "custom_text", "multimodal_cfg")


@EMBEDDER.register_class()
class FrozenOpenCLIPEmbedder(PublishedEncoder, Embedder):
    """The text tower of an OpenCLIP model.

    Args:
        arch: an open_clip model name, or a model config as a mapping or a JSON file.
        pretrained: an open_clip tag or a weights file; null gives random weights, the same each time.
            A file from `save_weights` brings its own architecture.
        layer: the block whose output goes through the final norm.
    """

    keeps_vision: ClassVar[bool] = False
    working_methods: ClassVar[tuple[str, ...]] = ("forward", "pooled")
    network_name = "clip"

    clip: Any

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "ViT-H-14",
        pretrained: str | Path | None = "laion2b_s32b_b79k",
        layer: Literal["penultimate", "last"] = "penultimate",
    ) -> None:
        super().__init__()
        with torch.device("cpu"):  # what a library makes while it is imported must not land on meta
            import open_clip

        source = None if pretrained is None else weights_source(arch, str(pretrained))
        self.config = saved_config(source) or read_config(arch, source)
        if source is None:
            self.clip = build_clip(self.config["model_cfg"], self.keeps_vision)
            if not on_meta():
                log.warning("embedder.pretrained is null, so the OpenCLIP embedder has random weights")
        else:
            file = Path() if on_meta() else fetch(source, f"{arch} {pretrained}")
            read = partial(read_clip, file, self.config["model_cfg"], self.keeps_vision, str(pretrained))
            self.open_network(read, partial(existing, file))

        options = self.config["model_cfg"]["text_cfg"].get("tokenizer_kwargs") or {}
        self.tokenizer = open_clip.SimpleTokenizer(context_length=self.clip.context_length, **options)
        if self.clip.vocab_size < self.tokenizer.vocab_size:
            raise UserError(f"embedder.arch: vocab_size should be CLIP's {self.tokenizer.vocab_size}")
        self.dim = self.clip.token_embedding.embedding_dim
        self.depth = len(self.clip.transformer.resblocks) - (layer == "penultimate")
        self.requires_grad_(False).eval()

    def forward(self, texts: Sequence[str]) -> TextEmbedding:
        """`[batch, 77, dim]`, with no mask: the models that use CLIP attend to its padding too."""
        return TextEmbedding(self._features(self._token_ids(texts)))

    def exceeds_window(self, texts: Sequence[str]) -> list[bool]:
        most = self.tokenizer.context_length - 2  # less the start and the end token
        return [len(self.tokenizer.encode(text)) > most for text in texts]

    def pooled(self, texts: Sequence[str]) -> Tensor:
        """The chosen layer's end-of-text token, projected to the joint space: `[batch, embed_dim]`."""
        from open_clip.transformer import text_global_pool

        ids = self._token_ids(texts)
        pooled: Tensor = text_global_pool(self._features(ids), ids, self.clip.text_pool_type)
        projection = self.clip.text_projection
        if projection is not None:
            pooled = projection(pooled) if isinstance(projection, nn.Linear) else pooled @ projection
        return pooled

    def save_weights(self, folder: Path) -> Path:
        """Write the file that, given as `pretrained`, rebuilds this embedder."""
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "open_clip.safetensors"
        state = {name: tensor.contiguous() for name, tensor in self.loaded_network().state_dict().items()}
        save_file(state, path, metadata={CONFIG_KEY: json.dumps(self.config)})
        return path

    def _token_ids(self, texts: Sequence[str]) -> Tensor:
        ids: Tensor = self.tokenizer(list(texts))
        return to_device(ids, self.clip.positional_embedding.device)

    def _features(self, ids: Tensor) -> Tensor:
        x = self.clip.token_embedding(ids) + self.clip.positional_embedding
        for block in self.clip.transformer.resblocks[: self.depth]:  # they take [batch, tokens, dim]
            x = block(x, attn_mask=self.clip.attn_mask)
        features: Tensor = self.clip.ln_final(x)
        return features


@EMBEDDER.register_class()
class FrozenOpenCLIPTextVisualEmbedder(FrozenOpenCLIPEmbedder):
    """Both towers of an OpenCLIP model."""

    keeps_vision = True
    working_methods = ("forward", "pooled", "encode_image")

    def encode_image(self, pixels: Tensor) -> Tensor:
        """`[batch, 3, height, width]` in [-1, 1], of any size, to the joint space: `[batch, embed_dim]`."""
        weight, preprocess = self.clip.positional_embedding, self.config["preprocess_cfg"]
        size = self.clip.visual.image_size
        x = cover(pixels.to(weight.device).float(), *((size, size) if isinstance(size, int) else size))
        x = normalise((x + 1) / 2, preprocess.get("mean", CLIP_MEAN), preprocess.get("std", CLIP_STD))
        embedding: Tensor = self.clip.encode_image(x.to(weight.dtype))
        return embedding


def read_clip(file: Path, model_cfg: Mapping[str, Any], vision: bool, name: str) -> Any:
    """`build_clip` with the weights in `file`, unless it is on the meta device."""
    if on_meta():
        return build_clip(model_cfg, vision)
    # The weights come first, so that a missing file is reported before a large model is built.
    unused = ("logit_",) if vision else ("logit_", "visual.")
    state = {key: tensor for key, tensor in read_state(file).items() if not key.startswith(unused)}
    clip = build_clip(model_cfg, vision)
    clip.load_state_dict(match_state(clip, state, f"embedder.pretrained: {name}"))
    return clip


def build_clip(model_cfg: Mapping[str, Any], vision: bool) -> Any:
    """An `open_clip.CLIP` with seeded weights, without its contrastive head and perhaps its vision tower."""
    import open_clip

    arguments = {key: value for key, value in model_cfg.items() if key != "custom_text"}
    if not vision:
        arguments["vision_cfg"] = STUB_VISION_TOWER
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            clip = open_clip.CLIP(**arguments)
        except (TypeError, ValueError, AssertionError) as error:
            raise UserError(f"embedder.arch: open_clip cannot build this config: {error}") from error
    del clip.logit_scale, clip.logit_bias
    if not vision:
        del clip.visual
    return clip


def weights_source(arch: str | Mapping[str, Any], pretrained: str) -> Source:
    """The file that `pretrained` names, or open_clip's record of that tag."""
    import open_clip

    path = Path(pretrained).expanduser()
    if path.suffix.lower() in SUFFIXES or path.name != pretrained:
        return path
    if isinstance(arch, str) and (record := open_clip.get_pretrained_cfg(arch, pretrained)):
        return dict(record)
    read_config(arch, None)  # a wrong architecture is the likelier mistake
    tags = open_clip.list_pretrained_tags_by_model(arch) if isinstance(arch, str) else []
    advice = suggest(pretrained, tags) if tags else "Give a weights file, or null."
    raise UserError(f"embedder.pretrained: this architecture has no tag '{pretrained}'. {advice}")


def fetch(source: Source, name: str) -> Path:
    """The weights as a local file, downloaded if need be."""
    import open_clip

    if isinstance(source, Path):
        return source
    try:
        return Path(open_clip.download_pretrained(source))
    except Exception as error:  # the hub client and urllib share no base class for their failures
        origin = source.get("hf_hub", "").rstrip("/") or source.get("url")
        raise UserError(
            f"embedder.pretrained: cannot download {name} ({type(error).__name__}); "
            f"fetch the weights of {origin} yourself and set embedder.pretrained to that file"
        ) from error


def saved_config(source: Source | None) -> Config | None:
    """The config that `save_weights` left in this file, if it wrote it."""
    if not isinstance(source, Path) or source.suffix != ".safetensors" or not source.is_file():
        return None
    try:
        with safe_open(source, "pt") as file:
            config: Config | None = json.loads((file.metadata() or {}).get(CONFIG_KEY, "null"))
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"{source}: is damaged or not a weights file ({error})") from error
    return config


def read_config(arch: str | Mapping[str, Any], source: Source | None) -> Config:
    """The config that `arch` stands for, with the settings that a tag's weights were trained with."""
    found = _find_config(arch) if isinstance(arch, str) else arch
    model = found.get("model_cfg", found) if isinstance(found, Mapping) else None
    if not isinstance(model, Mapping) or not isinstance(text := model.get("text_cfg"), Mapping):
        raise UserError("embedder.arch: an open_clip model config has embed_dim, vision_cfg and text_cfg")
    if foreign := [key for key in FOREIGN_TEXT_KEYS if model.get(key) or text.get(key)]:
        raise UserError(
            f"embedder.arch: only models with CLIP's own text tower and tokenizer work; this has {foreign[0]}"
        )
    config = {"model_cfg": dict(model), "preprocess_cfg": dict(found.get("preprocess_cfg", {}))}
    if isinstance(source, dict):
        config["preprocess_cfg"] |= {key: source[key] for key in ("mean", "std") if key in source}
        if source.get("quick_gelu"):
            config["model_cfg"]["quick_gelu"] = True
    return config


def _find_config(arch: str) -> Any:
    import open_clip

    if arch.lower().endswith(".json"):
        try:
            return json.loads(Path(arch).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"embedder.arch: cannot read {arch}: {error}") from error
    if arch not in (names := open_clip.list_models()):
        raise UserError(f"embedder.arch: open_clip has no model '{arch}'. {suggest(arch, names)}")
    return open_clip.get_model_config(arch)
