"""Small components with awkward traits, and hooks that make a job fail or wait on cue."""

import json
import os
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from cineloom import AUTO_ENCODER, DATASETS, HOOK, MODEL, TASK
from cineloom.utils.progress import note_progress


def stall_save(event, arguments):
    """Holds the writer for ever at the last thing that it does in the folder `STALL_SAVE` of the main run."""
    if event == "open" and (path := str(arguments[0])).endswith("manifest.json"):
        while os.environ["STALL_SAVE"] in path and "auto_encoder" not in path:
            time.sleep(1)


if "STALL_SAVE" in os.environ:
    sys.addaudithook(stall_save)


def rank():
    return int(torch.distributed.get_rank()) if torch.distributed.is_initialized() else 0


@DATASETS.register_class()
class Points:
    """Random vectors. A sample knows its row and its bucket's frame count."""

    def __init__(self, rows=40, stuck=None):
        self.rows, self.stuck = rows, stuck

    def __len__(self):
        return self.rows

    def name(self, row):
        return f"point{row:02d}"

    def load(self, row, bucket, rng):
        while self.stuck and torch.utils.data.get_worker_info():
            Path(self.stuck).touch()
            time.sleep(0.05)
        x = np.random.default_rng(row).normal(size=5) + 0.1 * rng.normal(size=5)
        return {"x": x.astype(np.float32), "row": row, "frames": bucket.frames}

    def held_out(self, split):
        return Points(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.video_only = nn.Linear(5, 5), nn.Linear(5, 5)

    def forward(self, x, is_video):
        x = x + self.always(x).tanh()
        return x + self.video_only(x).tanh() if is_video else x


@MODEL.register_class()
class Awkward(nn.Module):
    """Tied, frozen and unused weights, in sizes that no rank count divides. It names no blocks."""

    def __init__(self, buffers=False, scalar=False):
        super().__init__()
        self.first, self.last, self.frozen, self.never = (nn.Linear(5, 5) for _ in range(4))
        self.blocks = nn.ModuleList(Block() for _ in range(5))
        self.video_gain = nn.Linear(5, 1)
        self.last.weight = self.first.weight
        self.blocks[1].always.weight = self.blocks[0].always.weight
        self.blocks[2].video_only = self.first
        self.frozen.requires_grad_(False)
        self.norm = nn.BatchNorm1d(5) if buffers else None
        self.scalar = nn.Parameter(torch.ones(())) if scalar else 1

    def forward(self, x, is_video):
        x = self.frozen(self.first(x))
        if self.norm:  # the running mean acts on training too
            x = self.norm(x) + self.norm.running_mean.clone()
        for block in self.blocks:
            x = block(x, is_video)
        return self.last(x) * (self.video_gain(x) if is_video else 1) * self.scalar


@MODEL.register_class()
class AwkwardInBlocks(Awkward):
    meta_init = True

    def repeated_blocks(self):
        return self.blocks


class NanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.nan


@TASK.register_class()
class Regress:
    """Writes each training batch's rows to `trace`. On rank 1, the calls in `bad_calls` are not finite."""

    def __init__(self, model, trace=None, bad="loss", bad_calls=(), gain=1.0):
        self.model, self.trace, self.bad, self.bad_calls, self.gain = model, trace, bad, bad_calls, gain
        self.calls = 0

    def loss(self, model, batch):
        x = batch["x"]
        if model.training:
            self.calls += 1
            spoilt = rank() == 1 and self.calls in self.bad_calls
            if self.trace:
                with Path(self.trace).open("a") as file:
                    file.write(json.dumps({"rows": batch["row"].tolist(), "spoilt": spoilt}) + "\n")
            if spoilt and self.bad == "loss":
                x = x * torch.nan
        output = model(x + 0.1 * torch.randn_like(x), bool(batch["frames"][0] > 1)).float()
        if model.training and spoilt and self.bad == "gradient":
            output = NanGradient.apply(output)
        return self.gain * (output - batch["x"].roll(1, 1)).square().mean(1)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@TASK.register_class()
class Weighted(Regress):
    def weight(self, batch):
        return 1 + int(batch["row"].sum()) ** 2


@AUTO_ENCODER.register_class()
class Patches(nn.Module):
    latent_channels, spatial_compression, temporal_compression, per_frame = 4, 2, 1, True

    def __init__(self, pretrained=None):
        super().__init__()
        self.down, self.up = (
            nn.Conv3d(3, 4, (1, 2, 2), (1, 2, 2)),
            nn.ConvTranspose3d(4, 3, (1, 2, 2), (1, 2, 2)),
        )
        self.register_buffer("scale", torch.ones(()))
        if pretrained:
            self.load_state_dict(torch.load(pretrained))

    def encode(self, pixels):
        return self.down(pixels)

    def sample_latents(self, encoded):
        return (encoded + 0.01 * torch.randn_like(encoded)) * self.scale

    def decode(self, latents):
        return self.up(latents / self.scale)

    def forward(self, pixels):
        # A fit has no hooks, so this is where one can be caught half way.
        if (cue := os.environ.get("STALL_FIT_AFTER")) and Path(cue).exists():
            time.sleep(3600)
        encoded = self.encode(pixels)
        return self.up(encoded), encoded.square().flatten(1).mean(1)

    def calibrate(self, encoded):
        self.scale.fill_(1 / encoded.std())


@HOOK.register_class()
class Fault:
    """After `step`, rank `on_rank` fails as `kind` says. A `limit` is to files of `size` bytes."""

    def __init__(self, kind, step, on_rank=1, size=0, once=None):
        self.kind, self.step, self.on, self.size, self.once = kind, step, on_rank, size, once

    def before_train(self, training):
        if self.kind == "deadlock":
            self.group = torch.distributed.new_group(timeout=training.world.timeout)

    def after_step(self, training):
        if training.step != self.step or rank() != self.on or (self.once and Path(self.once).exists()):
            return
        if self.once:
            Path(self.once).touch()
        if self.kind == "raise":
            raise ZeroDivisionError("the hook's own words")
        if self.kind == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.kind == "limit":
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.size, self.size))
        if self.kind == "nccl":
            raise torch.distributed.DistBackendError(os.environ["NCCL_SAYS"])
        if self.kind == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
        if self.kind == "deadlock":
            torch.distributed.barrier(self.group)
        while self.kind == "spin":
            Path(__file__).stat()
        while self.kind == "hang":
            (training.run_dir / "hanging").touch()
            time.sleep(0.05)


@HOOK.register_class()
class Slow:
    """After step n, rank 0 works alone for `seconds` in the nth way. It sleeps most of that time."""

    def __init__(self, seconds):
        self.seconds = seconds

    def after_step(self, training):
        layer, ones = nn.Linear(1, 1), torch.ones(1)
        ways = [
            lambda: layer(ones),
            lambda: (training.run_dir / "notes").write_text("more"),
            self._note_in_a_child,
        ]
        for _ in range(5 * self.seconds) if rank() == 0 else ():
            ways[training.step - 1]()
            time.sleep(0.2)

    def _note_in_a_child(self):
        if not os.fork():
            note_progress()
            os._exit(0)


@HOOK.register_class()
class Chatter:
    def after_step(self, training):
        print("a line that is flushed", flush=True)
        print("and one that is left in the buffer", end="")
        print("a complaint", file=sys.stderr)


@HOOK.register_class()
class Impatience:
    """Gives the process group a timeout of its own, as a plugin may give one that it makes."""

    def after_step(self, training):
        torch.distributed.group.WORLD.set_timeout(timedelta(seconds=1))


@HOOK.register_class()
class Hold:
    """After `step`, every rank writes its pid to `folder/RANK`, and waits for `folder/go`."""

    def __init__(self, folder, step):
        self.folder, self.step = Path(folder), step

    def after_step(self, training):
        if training.step == self.step:
            (self.folder / f".{rank()}").write_text(str(os.getpid()))
            (self.folder / f".{rank()}").rename(self.folder / str(rank()))
            while not (self.folder / "go").exists():
                time.sleep(0.01)


@HOOK.register_class()
class Scores:
    """Gives each step's `val_score` from a list, and counts its calls across resumes."""

    def __init__(self, scores, as_numpy=False):
        self.scores, self.calls = scores, np.int64(0) if as_numpy else 0

    def after_step(self, training):
        training.metrics["val_score"] = np.float32(self.scores[self.calls])
        self.calls += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@MODEL.register_class()
class Watched(nn.Module):
    """Eight blocks. It fails if more than two are ever whole on this rank at once."""

    meta_init = True

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(8))
        for block in self.blocks:
            block.always.reset_parameters = self._checked(block.always.reset_parameters)
            block.always.register_forward_pre_hook(lambda *_: self._check())
            block.always.register_full_backward_pre_hook(lambda *_: self._check())

    def _checked(self, action):
        return lambda: (action(), self._check())

    def _check(self):
        weights = [block.always.weight for block in self.blocks]
        whole = sum(not (weight.is_meta or isinstance(weight, DTensor)) for weight in weights)
        assert 1 <= whole <= 2, f"{whole} blocks are whole"

    def repeated_blocks(self):
        return self.blocks

    def forward(self, x, is_video):
        x = x.clone().requires_grad_()
        for block in self.blocks:
            x = block(x, is_video)
        return x
