"""Estimates a rank's peak memory under any settings, before any weights are read."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ...utils.config.schema import Train
from ...utils.config.specs import is_rehearsable
from ...utils.errors import first_sentence
from ...utils.interfaces.base import implements
from ...utils.interfaces.components import AutoEncoder
from ...utils.interfaces.data import Bucket
from ..checkpoint.stored import MODEL
from ..setup.assembly import Parts
from ..setup.copying import copy_as, without_memory
from ..setup.encoders import ENCODERS
from .sketch import Offloaded, Sketch, Usage, coding_bytes, offloaded, total_bytes
from .tracing import tensors_in

T = TypeVar("T")
Rows = dict[str, float]  # bytes, by what they hold

PYTHON = 0.9e9  # a process with torch and the model libraries imported
WORKER = 0.3e9  # a loader and its decoder, beyond the pages that they share with their rank
EMBEDDING = "the embedder at work"


class Estimate(NamedTuple):
    device: Rows
    host: Rows

    @property
    def totals(self) -> tuple[float, float]:
        return sum(self.device.values()), sum(self.host.values())


class Load(NamedTuple):
    """A batch."""

    bucket: Bucket
    size: int = 1

    @property
    def pixels(self) -> int:
        return self.size * self.bucket.frames * self.bucket.height * self.bucket.width


class Estimator:
    """What stays on the device, and the largest of the phases that come and go beside it."""

    has_backward = False
    encodes_rarely = False  # and not for every batch, so an offloaded embedder can wait in its files

    def __init__(self, parts: Parts, loads: Sequence[Load], on_cuda: bool, traces_plugins: bool) -> None:
        """A plugin may keep what it computes, so by default it is not run on fake tensors."""
        self.parts, self.loads, self.on_cuda, self._traces_plugins = parts, loads, on_cuda, traces_plugins
        self.caveats: dict[str, None] = {}
        self._known: dict[Hashable, Any] = {}

    @cached_property
    def sketches(self) -> dict[str, Sketch]:
        raise NotImplementedError

    def estimate(self, train: Train, traced: bool = True) -> Estimate:
        """Without `traced`, a lower bound that costs no time."""
        device, host = self._staying(train)
        phases = self._phases(train) if traced else [Estimate({}, {})]
        device |= max((phase.device for phase in phases), key=lambda rows: sum(rows.values()))
        host |= max((phase.host for phase in phases), key=lambda rows: sum(rows.values()))
        host["Python and libraries"] = PYTHON
        device, host = ({name: size for name, size in rows.items() if size} for rows in (device, host))
        return Estimate(device, host) if self.on_cuda else Estimate(device | host, {})

    def bound(self) -> float:
        """Far more than the run can need: 16 bytes for each output of each layer, at each position."""
        auto_encoder, total = self.parts.encoders.modules.get("auto_encoder", AutoEncoder), 0.0
        shrink = auto_encoder.spatial_compression**2
        for module in (
            *(n.module for n in self.parts.networks.values()),
            *self.parts.encoders.modules.values(),
        ):
            total += 40 * sum(parameter.numel() for parameter in module.parameters())
        for network in self.parts.networks.values() if implements(self.parts.task.example_inputs) else ():
            positions = max(load.pixels / shrink + 512 * load.size for load in self.loads)
            layers = self.parts.task.model if network.shares_base else network.module
            total += 16 * positions * sum(_widths(layers))
        widest = max(_widths(auto_encoder), default=3) if isinstance(auto_encoder, nn.Module) else 3
        return total + PYTHON * (not self.on_cuda) + 64 * widest * max(load.pixels for load in self.loads)

    def _phases(self, train: Train) -> list[Estimate]:
        raise NotImplementedError

    def _staying(self, train: Train) -> Estimate:
        device, host = {"weights": 0.0}, {"offloaded weights": 0.0}
        for sketch in self.sketches.values():
            away, kept, _ = self._offloaded(sketch, train)
            whole = self._once(("weights", sketch, train.frozen_dtype), lambda s=sketch: _weights(s, train))
            device["weights"] += (whole - away) / self.shards(sketch) + kept
            host["offloaded weights"] += away
        leaving = {name for name in self._encoders if train.offload_encoders and name in ENCODERS}
        dropped = {name for name in leaving if self.drops(name)}
        staying = self._encoders.keys() - (leaving if self.on_cuda else dropped)
        device["frozen encoders"] = sum(self._encoders[name] for name in staying)
        host["waiting encoders"] = sum(
            self._encoders[name] for name in self._encoders.keys() - staying - dropped
        )
        return Estimate(device, host)

    def shards(self, sketch: Sketch) -> int:
        return 1

    def drops(self, name: str) -> bool:
        """Whether this encoder, if it is offloaded, leaves the host too."""
        return name == "embedder" and self.encodes_rarely and self.parts.encoders.can_drop(name)

    def _offloaded(self, sketch: Sketch, train: Train) -> Offloaded:
        if not train.offload_blocks:
            return Offloaded()
        kind = train.frozen_dtype
        return offloaded(
            self._once(("blocks", sketch, kind), lambda: sketch.block_sizes(kind)), int(train.offload_blocks)
        )

    def _fetched(self, train: Train) -> int:
        return max(self._offloaded(sketch, train).fetched for sketch in self.sketches.values())

    @cached_property
    def _encoders(self) -> dict[str, int]:
        modules = self.parts.encoders.modules
        return {name: total_bytes([*m.parameters(), *m.buffers()]) for name, m in modules.items()}

    @cached_property
    def _auto_encoder(self) -> Any:
        module = self.parts.encoders.modules.get("auto_encoder")
        return copy_as(module, without_memory) if module is not None and self._may_trace(module) else None

    def _coding(self, train: Train, load: Load, decode: bool) -> float:
        """What the autoencoder adds while it works."""
        working, module = 2 * 3 * 4 * load.pixels, self._auto_encoder  # the pixels, as they are converted
        if module is not None and implements(module.decode if decode else module.encode):
            shape = load.size, load.bucket.frames, load.bucket.height, load.bucket.width
            key = "coding", shape, train.tile_size, decode
            working = max(
                working,
                self._traced(key, lambda: coding_bytes(module, train, self.on_cuda, shape, decode), 0),
            )
        return working + self._visiting(train, "auto_encoder")

    def _visiting(self, train: Train, name: str) -> int:
        """The weights that an offloaded encoder brings for its work."""
        return self._encoders.get(name, 0) * bool(
            train.offload_encoders and (self.on_cuda or self.drops(name))
        )

    def _passes(self, train: Train, loads: Sequence[Load], degree: int = 1, **options: bool) -> Usage:
        """Those of the model, on the largest of these batches, which `degree` ranks split."""
        task, sketch = self.parts.task, self.sketches[MODEL]
        if not implements(task.example_inputs):
            self.caveats["without activations: the task has no example_inputs"] = None
            return Usage()
        if not self._may_trace(task.model):
            return Usage()
        further = [s.network for name, s in self.sketches.items() if name != MODEL]
        alike = [network for network in further if network.shares_base or "" in network.copied]
        calls = 1 + options["backward"] * sum(network.is_trained for network in alike)
        if len(alike) < len(further):
            self.caveats["with the activations of one call of the model"] = None

        def passes() -> Usage:
            examples = (self._once(("inputs", load), lambda load=load: self._example(load)) for load in loads)
            inputs = max(
                filter(None, examples), key=lambda found: [t.numel() for t in tensors_in(found)], default=None
            )
            if inputs is None:
                return Usage()
            usage = sketch.passes(train, inputs, self.on_cuda, degree, calls, **options)
            # The latents, their noise, and what the loss or the sampler makes of them.
            return usage._replace(device=usage.device + 4 * tensors_in(inputs)[0].nbytes)

        keys = ["frozen_dtype", "feed_forward_chunks"]
        keys += ["activation_checkpointing", "offload_activations"] * options["backward"]
        return self._traced(
            ("passes", degree, *loads, *options.items(), *(vars(train)[k] for k in keys)), passes, Usage()
        )

    def _example(self, load: Load) -> Any:
        with torch.no_grad():
            return self.parts.task.example_inputs(load.bucket, load.size)

    def _may_trace(self, module: nn.Module) -> bool:
        if not (allowed := self._traces_plugins or is_rehearsable(type(module))):
            self.caveats[f"without the activations of {type(module).__name__}"] = None
        return allowed

    def _traced(self, key: Hashable, trace: Callable[[], T], otherwise: T) -> T:
        try:
            return self._once(key, trace)
        except (RuntimeError, TypeError) as error:  # a plugin may need real values to run
            self.caveats[f"without activations that need real tensors: {first_sentence(error)}"] = None
            return self._once(key, lambda: otherwise)

    def _once(self, key: Hashable, compute: Callable[..., T]) -> T:
        if key not in self._known:
            self._known[key] = compute()
        return self._known[key]  # type: ignore[no-any-return]


def _weights(sketch: Sketch, train: Train) -> int:
    module = sketch.stored_as(train.frozen_dtype)
    return total_bytes([*module.parameters(), *module.buffers()])


def _widths(module: nn.Module) -> list[int]:
    return [len(parameter) for parameter in module.parameters() if parameter.ndim > 1]
