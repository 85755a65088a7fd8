"""A diffusion task that sees the same samples, timesteps and noise on every device and in every precision."""

import torch

from cineloom import TASK
from cineloom.modules.tasks.diffusion import DiffusionTask


class DrawingOnTheCpu(torch.overrides.TorchFunctionMode):
    """A GPU's generator gives other numbers for the same seed."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.rand, torch.randn, torch.randint):
            device = kwargs.pop("device", "cpu")
            return function(*args, **kwargs).to(device)
        return function(*args, **kwargs)


@TASK.register_class()
class Portable(DiffusionTask):
    def loss(self, model, batch):
        with DrawingOnTheCpu():
            # At its first loss scale float16 may overflow, and move on to other samples.
            return super().loss(model, batch) / 16
