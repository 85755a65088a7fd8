"""A data set, a model and a start as the manual's page on VGen describes them."""

import random

import torch
from PIL import Image

from cineloom.utils.interfaces.training import Start
from utils.registry_class import DATASETS, MODEL, PRETRAIN


@DATASETS.register_class()
class FadingClips(torch.utils.data.Dataset):
    def __init__(self, count, max_frames=1, transforms=None, vit_transforms=None, **kwargs):
        self.count, self.max_frames = count, max_frames
        self.transforms, self.vit_transforms = transforms, vit_transforms

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        grey = 40 * index + random.randint(1, 30)
        pictures = [Image.new("RGB", (40, 30), (grey + 9 * k,) * 3) for k in range(self.max_frames)]
        video = self.transforms(pictures)
        return video[0], self.vit_transforms(pictures[0]), video, f"clip {index}", f"{index}.mp4"


@MODEL.register_class()
class KeywordNet(torch.nn.Module):
    def __init__(self, **kwargs):
        super().__init__()
        self.mix, self.gain = torch.nn.Conv3d(kwargs["in_dim"], kwargs["in_dim"], 1), kwargs["gain"]

    def forward(self, x, t, y=None, fps=None, **kwargs):
        return self.mix(x) * self.gain + (y.mean((1, 2)) + fps / 50)[:, None, None, None, None]


@PRETRAIN.register_function()
def scale_gradients(model, factor=1, **kwargs):
    torch.nn.init.constant_(model.mix.bias, 0.5)
    return Start(gradient_factors={"mix.weight": factor})
