"""What splitting a clip saves and what it sends: measured on small models, and planned for Wan 14B."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from speed import jobs

from .commands import cineloom

FRAMES, SIDE, PATCH, WIDTH, DEPTH, HEADS = 9, 42, 2, 128, 12, 4
TOKENS = FRAMES * (SIDE // PATCH) ** 2  # an odd number
MODELS = {
    "VideoDiT": {"type": "VideoDiT", "dim": WIDTH},
    "VideoDiT with dropout": {"type": "VideoDiT", "dim": WIDTH, "dropout": 0.1},
    "Wan": {"type": "WanTransformer", "head_dim": WIDTH // HEADS, "ffn_dim": 4 * WIDTH},
}
RECIPE = {
    "imports": [str(Path(__file__).with_name("meter.py"))],
    "hooks": [{"type": "Meter"}],
    "data": {
        "dataset": {"type": "MediaDataset"},
        "resolution": [SIDE, SIDE],
        "frame_lens": [FRAMES],
        "sample_fps": [8],
        "batch_sizes": 1,
        "num_workers": 0,
    },
    "embedder": {"type": "HashEmbedder"},
    "diffusion": {"type": "FlowMatching"},
    "train": {"steps": 1},
    "log": {"report": False},
}

WAN_TOKENS, WAN_WIDTH, WAN_DEPTH, WAN_PATCH_VALUES = 21 * 45 * 80, 5120, 40, 16 * 4
#: GPUs, the degree, and the GPUs that hold one copy of the weights.
CLUSTERS = [(8, 1, 8), (8, 8, 8), (64, 8, 64), (512, 8, 64)]


def bytes_sent(tokens: int, width: int, depth: int, values: int, degree: int, passes: int, size: int) -> int:
    """By one rank, for one clip whose tokens each predict `values` numbers of `size` bytes.

    In each of its `passes`, a block trades queries, keys, values and their result. The prediction is
    gathered, and its gradient scattered.
    """
    length = math.ceil(tokens / degree)
    return size * length * (degree - 1) * (4 * passes * depth * width // degree + 2 * values)


def table(folder: Path, degrees: Sequence[int]) -> Iterator[list[str]]:
    yield ["Model", "Recomputation", "Degree", "Activations MB", "Of one rank's", "Sent MB", "By the formula"]
    clips = jobs.write_clips(folder / "clips", 1, (64, 64), 2)
    for (name, model), recompute in product(MODELS.items(), ("none", "full")):
        recipe, whole = RECIPE | {"model": model | {"depth": DEPTH, "num_heads": HEADS}}, 0
        for degree in sorted({1, *degrees}):
            overrides = [f"data.path={clips}", f"train.activation_checkpointing={recompute}"]
            overrides += [f"parallel.nproc={degree}", f"parallel.sequence={degree}"]
            found = json.loads(jobs.cineloom("train", recipe, *overrides))
            whole, passes = whole or found["peak"], 2 + (recompute == "full")
            expected = bytes_sent(TOKENS, WIDTH, DEPTH, 3 * PATCH**2, degree, passes, 4)
            memory = f"{found['peak'] / 1e6:.1f}", f"{found['peak'] / whole:.1%}"
            yield [
                name,
                recompute,
                str(degree),
                *memory,
                f"{found['sent'] / 1e6:.3f}",
                f"{expected / 1e6:.3f}",
            ]


def plans(folder: Path) -> Iterator[list[str]]:
    """For training all weights on 81 frames of 1280x720, with cards of 80 GB."""
    yield ["GPUs", "Degree", "Shards", "Clips", "Peak GB", "Tokens sent GB", "Weights sent GB", "Savings"]
    common = [f"run_dir={folder}", "data.resolution=[1280, 720]", "lora=null", "ema.decay=0.999"]
    common += ["device=cuda", "train.memory_gb=80", "train.activation_checkpointing=full"]
    for gpus, degree, shards in CLUSTERS:
        mesh = f"parallel={{nproc: {gpus}, sequence: {degree}, strategy: hsdp, shard_size: {shards}}}"
        plan = cineloom("train", "--cfg", "wan_14b_lora", *common, mesh, "--dry-run")
        tokens = bytes_sent(WAN_TOKENS, WAN_WIDTH, WAN_DEPTH, WAN_PATCH_VALUES, degree, 3, 2)
        # Two gatherings in bf16 and a reduction in float32, and then a ring over the replicas of each shard.
        weights = plan.number(r"parameters: (\d+)") * (
            8 * (1 - 1 / shards) + 8 * (1 - shards / gpus) / shards
        )
        sizes = plan.number(r"peak +([\d.]+) GB"), tokens / 1e9, weights / 1e9
        savings = re.findall(r"train\.(\w+=\w+)", plan.out.rpartition("Memory estimate")[2])
        counts = gpus, degree, shards, round(plan.number(r"per update: (\d+)"))
        yield [*map(str, counts), *(f"{size:.1f}" for size in sizes), " ".join(savings)]
