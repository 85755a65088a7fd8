"""Tasks on the `points` recipe that use their networks in awkward ways."""

import copy
import functools

import numpy as np
import torch
from torch import nn

from cineloom import HOOK, MODEL, OPTIMIZER, TASK, Frozen, Task, Trained


def error(output, batch):
    return (output - batch["x"].roll(1, 1)).square().mean(1)


def is_video(batch):
    return bool(batch["frames"][0] > 1)


@MODEL.register_class()
class Skipping(nn.Module):
    """Each pass calls some of its blocks, in any order, and some twice."""

    meta_init = True

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def repeated_blocks(self):
        return self.blocks

    def forward(self, x, is_video):
        for index in torch.randint(4, (3 if is_video else 1,)).tolist():
            x = self.blocks[index](x).tanh()
        return x


@TASK.register_class()
class Irregular(Task):
    """Its critic sees only videos, twice, and its teacher only images. One pass is wasted."""

    def __init__(self, model):
        self.model, self.critic, self.teacher = model, copy.deepcopy(model), copy.deepcopy(model)

    def named_networks(self):
        return {"critic": Trained(self.critic, every=2), "teacher": Frozen(self.teacher)}

    def loss(self, model, batch):
        output = model(batch["x"], is_video(batch))
        if is_video(batch):
            judged = self.critic(self.critic(output.detach(), True), False)
            return {"fit": error(output, batch), "critic": error(judged, batch)}
        model(batch["x"], True)
        taught = self.teacher(output, False) - self.teacher(batch["x"], True)
        return {"fit": error(output, batch), "taught": taught.square()}


@TASK.register_class()
class Attached:
    """Its head is part of the model, and reads what a hook on the model has left with the task."""

    def __init__(self, model):
        self.model, model.head = model, nn.Linear(5, 5)
        model.blocks[3].register_forward_hook(self.keep)

    def keep(self, block, inputs, output):
        self.features = output

    def loss(self, model, batch):
        output = model(batch["x"], is_video(batch))
        return error(output, batch) + error(self.model.head(self.features), batch)


@TASK.register_class()
class Plain:
    """Without the base class, it holds a module that it does not name."""

    def __init__(self, model, conditions, use):
        assert conditions == {}
        self.model, self.use, self.other = model, use, nn.Linear(5, 5).requires_grad_(use != "frozen")
        if use == "tensor":
            self.other = functools.partial(torch.mul, gain := torch.ones(5, requires_grad=True))
            self.gains = [gain]

    def loss(self, model, batch):
        if self.use == "late":
            self.other = nn.Linear(5, 5)
        with torch.set_grad_enabled(self.use != "idle"):
            target = self.other(batch["x"])
        return (model(batch["x"], True) - target).square()


@TASK.register_class()
class Configured(Task):
    def __init__(self, model, role=None, name="head", terms=None, init_from=None, **settings):
        self.model, self.head, self.terms = model, nn.Linear(5, 5), terms
        self.settings = {"role": role, "name": name, "init_from": init_from, "others": settings}

    def named_networks(self):
        role, name, init_from, others = self.settings.values()
        module = self.model.first if role == "shared" else self.head
        return {name: Trained(module, init_from, **others.get("options", {}))} if role else {}

    def loss(self, model, batch, step):
        loss = error(self.head(model(batch["x"], True)), batch)
        return {"loss": loss} | dict.fromkeys(self.terms, step) if self.terms else loss


@TASK.register_class()
class Painting:
    def __init__(self, model):
        self.model = model

    def loss(self, model, batch):
        return error(model(batch["x"], True), batch)

    def generate(self, model, prompts, seeds, frames, steps=7):
        return np.full((len(prompts), frames, 16, 16, 3), steps, np.uint8)


@OPTIMIZER.register_class()
class Counting(torch.optim.Optimizer):
    """It counts in its groups, keeps a moment in whole numbers, and draws."""

    def __init__(self, params, lr=0.01, as_numpy=False):
        super().__init__(params, {"lr": lr, "count": np.int64(0) if as_numpy else 0})

    @torch.no_grad()
    def step(self):
        self.state["k"] = self.state.get("k", 1) + 1
        for group in self.param_groups:
            group["count"] += self.state["k"]
            for p in group["params"]:
                ups = self.state[p].setdefault("ups", torch.zeros_like(p, dtype=torch.int8))
                ups.bitwise_xor_((p.grad > 1e-3).to(torch.int8))
                p.sub_(p.grad * (1 + ups), alpha=group["lr"] * torch.rand(()).item() / group["count"])


@OPTIMIZER.register_class()
class Factored(torch.optim.Optimizer):
    """Its moments are not shaped like the weights."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state, square = self.state[p], p.grad.square()
                state["rows"] = 0.5 * state.get("rows", 1) + square.sum(dim=-1, keepdim=True)
                state.setdefault("all", square.sum() + 1).mul_(0.5).add_(square.sum())
                state["recent"] = [*state.get("recent", [])[-1:], p.grad.clone()]
                p.sub_(sum(state["recent"]) / (state["rows"] * state["all"]).sqrt(), alpha=group["lr"])


@TASK.register_class()
class Copying(Task):
    """Its critic wraps a copy of the model, beside a layer and a constant of its own."""

    def __init__(self, model, mistake=None):
        self.model, self.mistake, model.head = model, mistake, nn.Linear(5, 5)
        self.critic = nn.ModuleDict({"body": copy.deepcopy(model), "score": nn.Linear(5, 1)})
        self.critic.register_buffer("one", torch.ones(()), persistent=False)
        if mistake == "load":
            self.critic.body.blocks[0].load_state_dict(
                Skipping().to_empty(device="cpu").blocks[0].state_dict()
            )

    def named_networks(self):
        return {"critic": Trained(self.critic)}

    def loss(self, model, batch):
        if self.mistake == "write":
            self.critic.score.weight.detach().zero_()
        return {"loss": error(model(batch["x"], True), batch), "one": self.critic.one}


@TASK.register_class()
class Delegating:
    def __init__(self, model):
        self.inner = Painting(model)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@HOOK.register_class()
class Probe:
    """Calls the model that is being trained."""

    def before_train(self, training):
        with torch.no_grad():
            self.found = training.task.model(torch.ones(1, 5), True).sum().item()

    def after_step(self, training):
        self.before_train(training)
        training.metrics["probe"] = self.found


@MODEL.register_class()
class Announced(Skipping):
    rehearsable = True

    def __init__(self):
        super().__init__()
        print(f"built on {self.blocks[0].weight.device}", flush=True)


@TASK.register_class()
class Rehearsed(Painting):
    rehearsable = True
