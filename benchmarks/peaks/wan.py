"""A LoRA of Wan 14B, from random weights in sharded bf16 files: an update, a resume and a sample.

The autoencoder is Wan's. The text encoder has UMT5's width and one layer, so the peak is the denoiser's.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from speed.jobs import write_clips
from speed.random_wan import random_state, write_encoders
from speed.wan_configs import TRANSFORMERS, UMT5, VAE

from cineloom.utils.deferred import write_safetensors
from cineloom.utils.libraries import library

from .commands import cineloom

STEM = "diffusion_pytorch_model"
SMALL_CLIP = [
    "data={resolution: [64, 64], frame_lens: [5], num_workers: 0}",
    "embedder.max_length=32",
    "diffusion.sample_steps=1",
    "task.guide_scale=1",
    "preview.every=0",
    "device=cpu",
    "train.precision=fp32",  # without AVX-512, a backward product in bf16 takes 40 times as long
]


def table(folder: Path, cases: Sequence[tuple[str, int]]) -> Iterator[list[str]]:
    """A case is a `train.frozen_dtype` and a number of blocks."""
    yield ["Type", "Blocks", "Frozen parameters", "Command", "Seconds", "Peak GB", "Bytes per parameter"]
    pipeline, clips = folder / "wan", write_clips(folder / "clips", 1, (64, 64), 1)
    _write_shards(pipeline / "transformer", _transformer(max(blocks for _, blocks in cases)))
    write_encoders(pipeline, VAE, UMT5 | {"num_layers": 1, "vocab_size": 32})
    (pipeline / "model_index.json").write_text(json.dumps({"_class_name": "WanPipeline"}))
    for kind, blocks in cases:
        (network := _transformer(blocks)).save_config(pipeline / "transformer")
        run, parameters = folder / f"{kind}_{blocks}", network.num_parameters()
        train = ["train", "--cfg", "wan_14b_lora", f"run_dir={run}", f"data.path={clips}", *SMALL_CLIP]
        train += [f"model.pretrained={pipeline}", f"train.frozen_dtype={kind}"]
        for name, command in {
            "update and save": [*train, "train.steps=1"],
            "resume, update and save": [*train, "train.steps=2"],
            "sample": ["sample", run, "--prompt", "a pan", "--out", run / "clips", "device=cpu"],
        }.items():
            ended = cineloom(*command)
            figures = f"{ended.seconds:.0f}", f"{ended.peak / 1e9:.2f}", f"{ended.peak / parameters:.2f}"
            yield [kind, str(blocks), f"{parameters / 1e9:.2f}B", name, *figures]


def _transformer(blocks: int) -> Any:
    with torch.device("meta"):
        return library("diffusers").WanTransformer3DModel(**TRANSFORMERS["14B"] | {"num_layers": blocks})


def _write_shards(folder: Path, network: Any) -> None:
    folder.mkdir(parents=True)
    sizes = {name: parameter.bfloat16() for name, parameter in network.named_parameters()}
    split = split_torch_state_dict_into_shards(sizes, filename_pattern=STEM + "{suffix}.safetensors")
    state = random_state(network)
    for file, names in split.filename_to_tensors.items():
        write_safetensors(folder / file, {name: state[name] for name in names})
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    (folder / f"{STEM}.safetensors.index.json").write_text(json.dumps(index))
