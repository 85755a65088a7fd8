"""Components that show what sharding gathers."""

import copy
import gc
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from cineloom import HOOK, MODEL, TASK, Task
from cineloom.utils.errors import UserError

WIDE = 256
KEPT, BROADCAST = [], []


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


@TASK.register_class()
class Probing(Task):
    """Its evaluation does on each rank all that a whole copy allows, and unequally much of it."""

    def __init__(self, model, fails=False):
        self.model, self.fails = model, fails

    def loss(self, model, batch):
        return (model(batch["x"], bool(batch["frames"][0] > 1)) - batch["x"].roll(1, 1)).square().mean(1)

    def evaluate(self, model, batches, world):
        x, is_last = torch.ones(1, 5), world.rank == world.size - 1
        total = torch.zeros(())
        if self.fails and world.is_main:
            raise ZeroDivisionError("the task's own words")
        for _ in range(3 * is_last):
            total += model(x, True).sum()
        if world.size > 1:
            dist.all_reduce(total)
            if world.is_main:
                model(x, False)
            dist.barrier()
        found = {"total": total.item()}
        mine = {}
        if is_last:
            with torch.autocast("cpu", enabled=False):
                mine["exact"] = model(x, True).sum().item()
            mine["part"] = model.blocks[0].up(x).float().sum().item()
            model.blocks[1].down.weight = nn.Parameter(2 * model.blocks[1].down.weight)
            mine["changed"] = model(x, True).sum().item()
            KEPT.append(copy.deepcopy(model))
            mine["weights"] = sum(t.double().sum().item() for t in model.state_dict().values())
        return found | world.gather(mine)[-1]


@HOOK.register_class()
class Alone:
    """Rank 0 uses the whole copy after all ranks have left, which the other kind of copy refuses."""

    def after_step(self, training):
        with training.inference_task() as streamed, training.inference_model() as whole:
            pass
        if training.world.is_main:
            training.metrics["alone"] = whole(torch.ones(1, 5), True).sum().item()
        kept = [model(torch.ones(1, 5), True).sum().item() for model in KEPT]
        training.metrics["kept"] = training.world.gather(kept)[-1][0]
        if training.world.size > 1:
            with pytest.raises(UserError, match="called after that had ended"):
                streamed(torch.ones(1, 5), True)


@MODEL.register_class()
class Heavy(nn.Module):
    """Its weights dwarf its activations."""

    meta_init = True

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, WIDE), nn.Linear(WIDE, 5)
        layers = ([nn.LayerNorm(WIDE), *(nn.Linear(WIDE, WIDE) for _ in range(4))] for _ in range(8))
        self.blocks = nn.Sequential(*(nn.Sequential(*block) for block in layers))

    def repeated_blocks(self):
        return self.blocks

    def forward(self, x, is_video):
        return self.last(self.blocks(self.first(x)))


def counting(group, tensors, *arguments, send=dist._broadcast_coalesced):
    BROADCAST.extend(tensor.nbytes for tensor in tensors)
    return send(group, tensors, *arguments)


dist._broadcast_coalesced = counting  # by which DDP begins


def live_bytes():
    tensors = (found for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter))
    # Gloo's thread lets go of the bytes that it has sent in its own time.
    storages = (t.untyped_storage() for t in tensors if not t.is_meta and t.dtype != torch.uint8)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@HOOK.register_class()
class Weighing:
    """The bytes that a copy of `Heavy` adds while its last block runs, and those that it leaves behind."""

    def after_step(self, training):
        training.metrics["broadcast"] = sum(BROADCAST)

        def weigh(*_):
            training.metrics["added"] = live_bytes() - before

        gc.collect()
        before = live_bytes()
        with training.inference_task() as model:
            model.blocks[-1][0].register_forward_hook(weigh)
            training.metrics["output"] = model(torch.ones(1, 5), True).sum().item()
        del model
        training.metrics["left"] = live_bytes() - before


@MODEL.register_class()
class Ragged(nn.Module):
    """Its rows fill the 8-bit optimizer's blocks or do not, and are too few for three ranks or uneven."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*map(nn.Linear, (5, WIDE, 19, 2100, 2), (WIDE, 19, 2100, 2, 5)))

    def forward(self, x, is_video):
        return self.layers(x)
