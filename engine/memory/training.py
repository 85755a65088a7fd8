"""The memory of training: its phases, and its plan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...utils.config.schema import NO_SAVINGS, Train
from ...utils.errors import UserError
from ...utils.interfaces.data import all_buckets
from ..checkpoint.stored import MODEL
from ..distributed.footprint import inference_bytes, training_bytes
from ..distributed.matrices import Layout, working_bytes
from ..distributed.sequence.degrees import degrees_for
from ..optim.hidden import hidden_matrices, working_dtype
from ..optim.optimizers import state_bytes
from ..setup.assembly import Parts
from ..setup.plan import Stage
from .budget import Budget
from .estimate import EMBEDDING, WORKER, Estimate, Estimator, Load, Rows
from .options import options_for
from .planner import MemoryPlan, plan_memory
from .sketch import Sketch, total_bytes

LOSSY = ("frozen_dtype", "tile_size")
LEANEST = ("full", "nf4")  # the other keys' ends depend on the model


class Training(Estimator):
    """Its `stage` may be replaced by a split of it, which spares tracing the encoders again."""

    has_backward = True

    def __init__(self, stage: Stage, parts: Parts, on_cuda: bool, traces_plugins: bool) -> None:
        sizes = {
            bucket.frames: size
            for bucket, size in zip(stage.slots.buckets, stage.slots.batch_sizes, strict=True)
        }
        # A slot's shorter lengths have its batch size, and so need less.
        buckets = [bucket for bucket in all_buckets(stage.data) if bucket.frames in sizes]
        loads = sorted({Load(bucket._replace(fps=1.0), sizes[bucket.frames]) for bucket in buckets})
        super().__init__(parts, loads, on_cuda, traces_plugins)
        self.stage, self.encodes_rarely = stage, bool(stage.data.cache)
        if stage.data.batch_sizes == "auto":
            self.caveats["for batches of one sample"] = None

    @cached_property
    def sketches(self) -> dict[str, Sketch]:
        lora = self.stage.recipe.lora
        sketches = {
            name: Sketch(network, self.parts.task, lora if name == MODEL else None, network.is_frozen(lora))
            for name, network in self.parts.networks.items()
        }
        for sketch in (sketch for sketch in sketches.values() if sketch.network.shares_base):
            sketch.fill(sketches[MODEL], lora)
        return sketches

    def shards(self, sketch: Sketch) -> int:
        return self.stage.mesh.shards if sketch.network.is_spread else 1

    @cached_property
    def _trained(self) -> Rows:
        """What follows from the trained parameters. Even DDP's ranks share out the EMA and a checkpoint."""
        mesh, rows = self.stage.mesh, dict.fromkeys(("gradients", "optimizer state", "EMA", "saved"), 0.0)
        slices = mesh.shards if mesh.shards > 1 else mesh.size
        for sketch in self.sketches.values():
            network = sketch.network
            trained = total_bytes(p for p in sketch.stored_as("fp32").parameters() if p.requires_grad)
            moments = state_bytes(network.optimizer, sketch.stored_as("fp32")) if network.optimizer else 0
            average = trained * bool(network.ema_decay)
            rows["gradients"] += trained / mesh.shards
            rows["optimizer state"] += moments / mesh.shards
            rows["EMA"] += average / slices
            rows["saved"] += (moments + average) / slices
        return rows

    def _staying(self, train: Train) -> Estimate:
        (device, host), mesh, data = super()._staying(train), self.stage.mesh, self.stage.data
        device |= {name: self._trained[name] for name in ("optimizer state", "EMA")}
        stored = self._once(("stored", train.frozen_dtype), lambda: self._stored(train.frozen_dtype))
        host["copy of a checkpoint"] = self._trained["saved"] + stored / (
            mesh.shards if mesh.shards > 1 else mesh.size
        )
        if self.on_cuda:
            batches = data.prefetch_factor * 2 * 3 * max(load.pixels for load in self.loads)  # also pinned
            host["loaders"] = data.num_workers * (WORKER + batches)
        return Estimate(device, host)

    def _stored(self, kind: str) -> int:
        return sum(total_bytes(s.stored_as(kind).state_dict().values()) for s in self.sketches.values())

    def _phases(self, train: Train) -> list[Estimate]:
        stage, mesh = self.stage, self.stage.mesh
        gradients, largest = self._trained["gradients"], max(self.loads, key=lambda load: load.pixels)
        # Alone and without accumulation, a rank has its gradients only from the backward pass on.
        always = gradients * (mesh.size > 1 and mesh.shards == 1)
        earlier = gradients * (mesh.size > 1 or stage.accumulation > 1)
        passes = self._passes(
            train,
            self.loads,
            mesh.sequence,
            backward=True,
            sharded=mesh.shards > 1,
            drop_gradients=bool(earlier),
        )
        takes_clips = self.parts.task.takes_clips
        frames = 3 * largest.pixels * (takes_clips and not stage.data.cache)
        model = self.sketches[MODEL].stored_as("fp32")
        traced = total_bytes(p for p in model.parameters() if p.requires_grad) * (not earlier) / mesh.shards
        update = {
            "gradients": gradients,
            "activations": max(0, passes.device + frames - traced),
            "gathered blocks": self._sharding(training_bytes, train),
            "fetched blocks": self._fetched(train),
        }
        phases = [Estimate(update, {"offloaded activations": passes.host})]
        if work := self._once("matrices", self._matrix_work):
            phases += [Estimate({"gradients": gradients, "the optimizer at work": work}, {})]
        if takes_clips:
            phases += [
                Estimate(
                    {"gradients": earlier, "encoding": frames + self._coding(train, largest, False)}, {}
                ),
                Estimate({"gradients": earlier, EMBEDDING: frames + self._visiting(train, "embedder")}, {}),
            ]
        if stage.recipe.preview.every or stage.eval.every:
            needs = [self._evaluating(train, self.loads)] if stage.eval.every else []
            if takes_clips and (stage.recipe.preview.every or stage.eval.metrics):
                clip = Load(max((load.bucket for load in self.loads), key=lambda b: Load(b).pixels))
                needs += [self._evaluating(train, [clip]), self._coding(train, clip, decode=True)]
            previews = self._sharding(inference_bytes, train) + max(needs, default=0)
            phases += [Estimate({"gradients": always, "previews and evaluation": previews}, {})]
        return phases

    def _matrix_work(self) -> int:
        """What an optimizer needs for whole hidden matrices. The networks step one after another."""
        mesh, dtype = self.stage.mesh, working_dtype(self.stage.train.precision, self.on_cuda)
        layout = Layout(mesh.size // mesh.shards, mesh.shards)
        return max(
            working_bytes(hidden_matrices(spec, sketch.stored_as("fp32")), layout, dtype)
            for sketch in self.sketches.values()
            if (spec := sketch.network.optimizer)
        )

    def _evaluating(self, train: Train, loads: Sequence[Load]) -> float:
        return self._passes(train, loads, backward=False).device + self._fetched(train)

    def _sharding(self, count: Callable[..., int], train: Train) -> int:
        """What this function of `footprint` gives."""
        kind = train.frozen_dtype
        networks = [replace(s.network, module=s.stored_as(kind)) for s in self.sketches.values()]
        return self._once((count, kind), lambda: count(networks, self.stage.mesh, train.precision))


def plan_training(stage: Stage, parts: Parts, budget: Budget) -> MemoryPlan:
    """With `parallel.sequence=auto`, a job that would be refused gets the lowest degree that fits.

    If none does, it gets that which comes nearest.
    """
    estimator, plans = Training(stage, parts, budget.on_cuda, traces_plugins=budget.is_named), []
    for degree in _degrees(stage, parts):
        estimator.stage = stage.split(degree)
        if (plan := _plan_savings(estimator, budget)._replace(sequence=degree)).excess <= 1:
            return plan
        plans.append(plan)
        if not plans[0].is_hopeless:  # it is tried as it is, and a resumed one has run that way
            break
    nearest = min(plans, key=lambda plan: plan.excess)
    return nearest._replace(advice=_advice(stage, nearest, max(degrees_for(parts.networks))))


def following(stage: Stage, plan: MemoryPlan) -> Stage:
    """The stage with what `plan_training` has settled."""
    return replace(stage.split(plan.sequence), train=plan.train)


def _degrees(stage: Stage, parts: Parts) -> Iterator[int]:
    """The stage's own, and under `auto` its multiples, at which an update can keep its size."""
    yield (own := stage.mesh.sequence)
    if stage.recipe.parallel.sequence == "auto":
        yield from (d for d in degrees_for(parts.networks, stage.mesh.size) if d > own and d % own == 0)


def _plan_savings(estimator: Training, budget: Budget) -> MemoryPlan:
    """A resumed run keeps its lossy settings, and its others as far as they fit."""
    stage, parts = estimator.stage, estimator.parts
    train, lora = stage.train, stage.recipe.lora
    # Autocast rounds a LoRA's base anyway. Another frozen network may be moved by a hook in small steps.
    others = [name for name, n in parts.networks.items() if not (n.is_trained or n.shares_base)]
    start: dict[str, Any] = {"frozen_dtype": "bf16"} if train.precision == "bf16" and not others else {}
    if stage.resumed:
        before = stage.resumed.config["train"]
        train = train.model_copy(update={key: before[key] for key in LOSSY if vars(train)[key] == "auto"})
        is_alike = train.activation_checkpointing in ("auto", before["activation_checkpointing"])
        start = before if is_alike and before.get("memory_gb") == train.memory_gb else {}
        held = [name for name in stage.resumed.networks if name in others]
        if held and train.frozen_dtype != before["frozen_dtype"]:
            raise UserError(
                f"train.frozen_dtype: {stage.resumed.folder} holds the network '{held[0]}' as "
                f"{before['frozen_dtype']}, and so must its resume"
            )
    frozen = [network.module for network in parts.networks.values() if network.is_frozen(lora)]
    return plan_memory(train, estimator, budget, options_for(train, estimator, frozen, start))


def _advice(stage: Stage, plan: MemoryPlan, highest: int) -> str:
    """What the user can change, of all that the plan may not. The model allows degrees to `highest`."""
    assert plan.estimate is not None
    rows, recipe = plan.estimate.device, stage.recipe
    large = {name for name, size in rows.items() if size > sum(rows.values()) / 10}
    is_fixed = {
        key for key in NO_SAVINGS if vars(stage.train)[key] != "auto" and vars(stage.train)[key] is not True
    }
    is_full = bool(large & {"gradients", "optimizer state"})
    sizes = stage.slots.batch_sizes
    ways = {
        f"train.{key}=auto": key in is_fixed and vars(plan.train)[key] not in LEANEST for key in NO_SAVINGS
    } | {
        "a narrower train.frozen_dtype": bool(stage.resumed and recipe.lora) and "weights" in large,
        "a lower data.resolution or data.frame_lens": bool(
            large & {"activations", "encoding", "previews and evaluation"}
        ),
        "lower data.batch_sizes with a higher train.grad_accum": "activations" in large and max(sizes) > 1,
        f"a clip split over more ranks, up to parallel.sequence={highest}": (
            "activations" in large and plan.sequence < highest
        ),
        "train.precision=bf16": "activations" in large and stage.train.precision == "fp32",
        "preview.every=0": "previews and evaluation" in large and bool(recipe.preview.every),
        "data.cache=auto": "frozen encoders" in large and not stage.data.cache,
        "embedder.dtype=bf16": EMBEDDING in large and (recipe.embedder or {}).get("dtype") == "fp32",
        "lora.rank=32": is_full and not recipe.lora and not stage.resumed,
        "optimizer.type=AdamW8bit": is_full
        and recipe.optimizer.type in ("AdamW", "Muon")
        and not stage.resumed,
        "ema.decay=0": "EMA" in large,
        "more ranks with parallel.strategy=fsdp": is_full or "weights" in large,
        "a higher train.memory_gb": True,
    }
    return "Try one of these:" + "".join(f"\n  {way}" for way, helps in ways.items() if helps)
