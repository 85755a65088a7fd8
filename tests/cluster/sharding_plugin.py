"""Components that show what sharding gathers."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from cineloom import HOOK, MODEL

WIDE = 256


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(5, 1)

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return (x @ self.gate.weight.T + self.gate.bias).sigmoid()


def in_float32(layer, x):
    with torch.autocast(x.device.type, enabled=False):
        return layer(x)


class MixedBlock(nn.Module):
    """Weights that autocast rounds, beside each kind that it does not."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, WIDE), nn.Linear(WIDE, 5)
        self.norm, self.router, self.declared = nn.LayerNorm(5), Router(), nn.Linear(5, 5)
        self.table = nn.Parameter(torch.randn(5))
        self.undeclared = nn.Linear(5, 5, bias=False)
        nn.init.eye_(self.undeclared.weight)  # rounding leaves this as it is, in the first update
        self.packed = nn.Parameter(torch.randint(256, (5,), dtype=torch.uint8), requires_grad=False)
        self.scale = nn.Parameter(torch.rand(5) / 256, requires_grad=False)
        self.stored = nn.Parameter(torch.randn(5).bfloat16(), requires_grad=False)

    def forward(self, x):
        assert (x.dtype, self.packed.dtype, self.stored.dtype) == (torch.float32, torch.uint8, torch.bfloat16)
        h = self.norm(x) * self.table + self.packed * self.scale + self.stored
        h = in_float32(self.undeclared, in_float32(self.declared, h))
        return x + self.router(x) * self.down(self.up(h).tanh())


@MODEL.register_class()
class Mixed(nn.Module):
    """Pictures skip its second block, and clips call the first one twice."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(MixedBlock() for _ in range(3))
        self.last = nn.Linear(5, 5)

    def repeated_blocks(self):
        return self.blocks

    def float32_parts(self):
        return [block.declared for block in self.blocks]

    def forward(self, x, is_video):
        for index in (0, 1, 0, 2) if is_video else (0, 2):
            x = self.blocks[index](x)
        return self.last(x)


@HOOK.register_class()
class Traffic:
    """Writes the most bytes that FSDP gathered at once. It also calls the model, without autocast."""

    def before_train(self, training):
        self.sizes, gather = [0], DefaultAllGather.__call__

        def counted(comm, output_tensor, *arguments, **named):
            self.sizes.append(output_tensor.nbytes)
            return gather(comm, output_tensor, *arguments, **named)

        DefaultAllGather.__call__ = counted

    def after_train(self, training):
        with torch.no_grad():
            assert training.task.model(torch.ones(1, 5), True).dtype == torch.float32
        if dist.get_rank() == 0:
            Path(training.run_dir, "traffic.json").write_text(json.dumps(max(self.sizes)))
