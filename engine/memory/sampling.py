"""The memory of sampling, in which every network is frozen."""

from ...utils.config.schema import Train
from ..setup.assembly import Parts
from .budget import Budget
from .estimate import EMBEDDING, Estimate, Estimator, Load
from .options import options_for
from .planner import MemoryPlan, plan_memory
from .sketch import Sketch


class Sampling(Estimator):
    """Make this before the networks are placed. It can be asked about other batches afterwards."""

    encodes_rarely = True

    def __init__(self, parts: Parts, train: Train, budget: Budget, widest: str, adapters: int) -> None:
        """`widest` is the `frozen_dtype` that `auto` begins at, and `adapters` are bytes."""
        super().__init__(parts, [], budget.on_cuda, traces_plugins=budget.is_named)
        self._train, self._budget, self._widest, self._adapters = train, budget, widest, adapters
        self.sketches = {
            name: Sketch(n, parts.task, None, is_frozen=True)
            for name, n in parts.networks.items()
            if not n.shares_base
        }
        self._auto_encoder, self._encoders = self._auto_encoder, self._encoders  # while they are as built

    def plan(self, load: Load, settled: Train | None = None) -> MemoryPlan:
        """With `settled`, only whether `load` fits that."""
        train = (settled or self._train).model_copy(
            update={"activation_checkpointing": "none", "offload_activations": False}
        )
        self.loads, modules = [load], [sketch.stored_as("fp32") for sketch in self.sketches.values()]
        options = options_for(train, self, modules, {"frozen_dtype": self._widest})
        return plan_memory(train, self, self._budget, options)

    def _staying(self, train: Train) -> Estimate:
        device, host = super()._staying(train)
        return Estimate(device | {"adapters": self._adapters}, host)

    def _phases(self, train: Train) -> list[Estimate]:
        denoising = self._passes(train, self.loads, backward=False).device
        phases = [Estimate({"activations": denoising, "fetched blocks": self._fetched(train)}, {})]
        if self.parts.task.takes_clips:
            phases += [Estimate({"decoding": self._coding(train, self.loads[0], decode=True)}, {})]
            phases += [Estimate({EMBEDDING: self._visiting(train, "embedder")}, {})]
        return phases
