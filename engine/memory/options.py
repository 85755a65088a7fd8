"""The values that each memory key may take in a job, the fastest first."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...utils.config.schema import NO_SAVINGS, Train
from ...utils.errors import UserError
from ...utils.interfaces.components import AutoEncoder, Model
from ..checkpoint.stored import MODEL
from ..setup.encoders import ENCODERS
from .chunks import chunkable
from .estimate import Estimator
from .offload import blocks_by_expert

log = logging.getLogger(__name__)

DTYPES = ["fp32", "bf16", "int8", "nf4"]  # fp8 is as large as int8, and rounds more
CHUNKS = 8
TILES = (512, 256, 128)


class Options(NamedTuple):
    harmful: dict[str, list[Any]]  # what costs accuracy, and then what costs time
    hidden: dict[str, list[Any]]  # offloading, which computing hides, and which takes the host's memory


def options_for(
    train: Train, estimator: Estimator, frozen: Sequence[Model], start: Mapping[str, Any]
) -> Options:
    """A key that the user set has that value alone. An `auto` one begins at its value in `start`, if any."""
    parts, on_cuda = estimator.parts, estimator.on_cuda
    modules = [network.module for network in parts.networks.values()]
    if train.feed_forward_chunks not in ("auto", 1):  # adapters may bring dropout into those layers
        modules = [sketch.stored_as("fp32") for sketch in estimator.sketches.values()]
    has_blocks = any(module.repeated_blocks() for module in modules)
    blocks = max((len(blocks) for module in frozen for blocks in blocks_by_expert(module)), default=0)
    multiple = parts.encoders.modules.get("auto_encoder", AutoEncoder).tile_multiple
    side = max(max(load.bucket.width, load.bucket.height) for load in estimator.loads)
    tiles = [size for size in (tile // multiple * multiple for tile in TILES if multiple) if 0 < size < side]
    can_leave = any(
        name in parts.encoders.modules and (on_cuda or estimator.drops(name)) for name in ENCODERS
    )
    ladders: dict[str, list[Any]] = {
        "frozen_dtype": DTYPES if frozen else DTYPES[:1],
        "tile_size": [None, *tiles],
        "offload_encoders": [False, True][: 1 + can_leave],
        "activation_checkpointing": ["none", "selective", "full"][: 3 if has_blocks else 1],
        "feed_forward_chunks": [1, CHUNKS][: 1 + any(map(chunkable, modules))],
        "offload_activations": [False, True][: 1 + (on_cuda and has_blocks)],
        "offload_blocks": list(range(1 + blocks * on_cuda)),
    }
    may_offload = not estimator.has_backward or train.activation_checkpointing in ("auto", "full")
    if on_cuda and may_offload and any(module.timestep_experts() for module in frozen):
        # Any offloading sends the idle expert to the host. Sharded, they would be whole there for each rank.
        start = {"offload_blocks": int(estimator.shards(estimator.sketches[MODEL]) == 1), **start}
    given = _usable(
        {key: vars(train)[key] for key in ladders if vars(train)[key] != "auto"}, ladders, on_cuda
    )
    found = {key: [given[key]] if key in given else _from(start, key, ladders[key]) for key in ladders}
    hidden = ["offload_activations", "offload_blocks", *["offload_encoders"] * estimator.encodes_rarely]
    hidden_options = {key: found.pop(key) for key in hidden}
    return Options(found, hidden_options)


def _from(start: Mapping[str, Any], key: str, ladder: list[Any]) -> list[Any]:
    if key not in start or len(ladder) == 1:
        return ladder
    return ladder[ladder.index(start[key]) :] if start[key] in ladder else [start[key], ladder[-1]]


def _usable(given: dict[str, Any], ladders: Mapping[str, list[Any]], on_cuda: bool) -> dict[str, Any]:
    """One recipe serves a laptop and a card, with and without LoRA, so a key that is idle here only warns."""
    idle = {key for key, value in given.items() if value != NO_SAVINGS[key] and len(ladders[key]) == 1}
    if "feed_forward_chunks" in idle:
        raise UserError("train.feed_forward_chunks: the model names no tokenwise_layers() without dropout")
    causes = {
        "frozen_dtype": "no network is frozen. Trained weights are float32",
        "offload_blocks": "no frozen network has blocks" if on_cuda else "the device's memory is the host's",
        "offload_activations": "no network has blocks" if on_cuda else "the device's memory is the host's",
    }
    for key in sorted(idle & causes.keys()):
        log.warning("train.%s has no effect, since %s", key, causes[key])
        given[key] = NO_SAVINGS[key]
    if (count := given.get("offload_blocks")) and (count == "all" or count > ladders["offload_blocks"][-1]):
        given["offload_blocks"] = ladders["offload_blocks"][-1]
    return given
