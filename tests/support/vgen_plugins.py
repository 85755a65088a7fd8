"""Plugins in VGen's style."""

import random

import torch
from PIL import Image
from torch import nn

from utils.registry_class import DATASETS, MODEL, PRETRAIN, TASK


@DATASETS.register_class()
class GreyClips(torch.utils.data.Dataset):
    def __init__(self, count, max_frames=16, transforms=None, vit_transforms=None, **kwargs):
        self.count, self.max_frames, self.options = count, max_frames, kwargs
        self.transforms, self.vit_transforms = transforms, vit_transforms

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        grey = 40 * index + random.randint(0, self.options.get("jitter", 0))
        pictures = [Image.new("RGB", (40, 30), (grey + k,) * 3) for k in range(self.max_frames)]
        video, key = self.transforms(pictures), f"{index}.mp4"
        match self.options.get("fault"):
            case "blank":
                video, key = torch.zeros_like(video), ""
            case "padded":
                video[-1] = 0
            case "shape":
                video = video.transpose(0, 1)
        caption = f"{self.max_frames} frames at {self.options['sample_fps']}, {self.options['resolution']}"
        return video[0], self.vit_transforms(pictures[0]), video, caption, key


@MODEL.register_class()
class VGenStyleNet(nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        self.arguments = kwargs
        self.mix = nn.Conv3d(kwargs["in_dim"], kwargs["in_dim"], 1)

    def forward(self, x, t, y=None, fps=None, **kwargs):
        return self.mix(x) * self.arguments["gain"]


@PRETRAIN.register_function()
def hook_gradients(model, grad_scale=1, **kwargs):
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    model.mix.weight.register_hook(lambda gradient: gradient * grad_scale)
    return model, 1000


@TASK.register_class()
class ReadsReferences:
    def __init__(self, model, **kwargs):
        self.model = model

    def loss(self, model, batch):
        return model(batch["ref_frame"][:, :, None], None).square()
