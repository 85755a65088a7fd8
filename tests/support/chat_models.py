"""Small random chat models that see videos or pictures, written by transformers in its real format."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZE = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = SIZE | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
SQUARE = {"size": {"height": 32, "width": 32}}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'video' %}VIDEO"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def write(kind, folder):
    torch.manual_seed(0)
    config, processor = KINDS[kind]()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.generation_config.update(do_sample=True, temperature=5.0)  # as many are published
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _tokenizer(**special):
    """Each token is a letter or a space, so that whatever the model writes is text."""
    letters = [*"abcdefghijklmnopqrstuvwxyz?", "\u0120"]
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", extra_special_tokens=special
    )


def _text(tokenizer, kind, **more):
    marks = {
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "bos_token_id": None,
    }
    shape = {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.3}
    return SIZE | marks | shape | {"model_type": kind} | more


def _template(image, video):
    return TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)


def _smolvlm():
    tokenizer = _tokenizer(
        image_token="<image>", fake_image_token="<fake>", global_image_token="<global-img>"
    )
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    config = transformers.SmolVLMConfig(
        text_config=_text(tokenizer, "llama"),
        vision_config=VISION,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return config, transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        tokenizer,
        transformers.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
        chat_template=_template("<image>", ""),
    )


def _qwen(config_class, text_type, vision, processor_class, video_class, patch):
    tokenizer = _tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    seeing = {
        "depth": 1,
        "num_heads": 2,
        "out_hidden_size": 16,
        "patch_size": patch,
        "initializer_range": 0.3,
    }
    config = config_class(
        text_config=_text(tokenizer, text_type, rope_parameters=rope, head_dim=8),
        vision_config={"hidden_size": 16, "intermediate_size": 32} | seeing | vision,
        **{
            f"{n}_token_id": getattr(tokenizer, f"{n}_token_id")
            for n in ("image", "video", "vision_start", "vision_end")
        },
    )
    shown = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]
    return config, processor_class(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=patch),
        tokenizer=tokenizer,
        video_processor=video_class(patch_size=patch, size={"shortest_edge": 4096, "longest_edge": 2**20}),
        chat_template=_template(*shown),
    )


def _qwen2_5_vl():
    t = transformers
    vision = {"fullatt_block_indexes": [0]}
    return _qwen(
        t.Qwen2_5_VLConfig, "qwen2_5_vl_text", vision, t.Qwen2_5_VLProcessor, t.Qwen2VLVideoProcessor, 14
    )


def _qwen3_vl():
    t = transformers
    vision = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return _qwen(t.Qwen3VLConfig, "qwen3_vl_text", vision, t.Qwen3VLProcessor, t.Qwen3VLVideoProcessor, 16)


def _llava_onevision():
    tokenizer, grids = _tokenizer(image_token="<image>", video_token="<video>"), [[32, 32], [32, 64]]
    config = transformers.LlavaOnevisionConfig(
        text_config=_text(tokenizer, "qwen2"),
        vision_config=VISION | {"model_type": "siglip_vision_model"},
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=grids,
    )
    return config, transformers.LlavaOnevisionProcessor(
        image_processor=transformers.LlavaOnevisionImageProcessor(**SQUARE, image_grid_pinpoints=grids),
        tokenizer=tokenizer,
        video_processor=transformers.LlavaOnevisionVideoProcessor(**SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        chat_template=_template("<image>", "<video>"),
    )


def _internvl():
    tokenizer = _tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = transformers.InternVLConfig(
        text_config=_text(tokenizer, "qwen2"),
        vision_config=VISION,
        image_token_id=tokenizer.context_image_token_id,
    )
    return config, transformers.InternVLProcessor(
        image_processor=transformers.GotOcr2ImageProcessor(**SQUARE),
        tokenizer=tokenizer,
        video_processor=transformers.InternVLVideoProcessor(**SQUARE),
        image_seq_length=4,
        chat_template=_template("<IMG_CONTEXT>", "<video>"),
    )


def _llava():
    """It knows only pictures."""
    tokenizer = _tokenizer(image_token="<image>")
    config = transformers.LlavaConfig(
        text_config=_text(tokenizer, "llama"),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
        vision_feature_layer=-1,
    )
    return config, transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>", ""),
    )


KINDS = {f.__name__[1:]: f for f in (_smolvlm, _qwen2_5_vl, _qwen3_vl, _llava_onevision, _internvl, _llava)}
