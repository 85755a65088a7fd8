"""One step of Muon on a small transformer, beside torch's own Muon and AdamW."""

from collections.abc import Iterator

import torch

from cineloom.engine.distributed.matrices import SharedMatrices
from cineloom.engine.optim.optimizers import adamw, muon
from cineloom.modules.models.dit.video_dit import VideoDiT

from .timing import Row, best_times, speedup

ITERATIONS = (2, 3, 4, 5)


def rows() -> Iterator[Row]:
    model = VideoDiT(in_dim=8, context_dim=64, dim=96, depth=4, num_heads=4)
    parameters, hidden = list(model.parameters()), SharedMatrices(model.hidden_matrices())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    sides = {str(n): muon([{"params": parameters}], iterations=n, hidden_matrices=hidden) for n in ITERATIONS}
    sides |= {"AdamW": adamw([{"params": parameters}]), "torch": torch.optim.Muon(model.hidden_matrices())}
    times = best_times({name: optimizer.step for name, optimizer in sides.items()}, rounds=30)
    for n in ITERATIONS:
        yield speedup(f"Muon's step, {n} iterations", times[str(n)], "AdamW", times["AdamW"])
    yield speedup("Muon's step, 5 iterations", times["5"], "torch's, in bfloat16", times["torch"])
