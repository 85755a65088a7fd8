"""An autoencoder that says when it encodes, a data set that says when it reads, and a model to refuse."""

import os

import torch
from torch import nn

from cineloom import AUTO_ENCODER, DATASETS, MODEL, AutoEncoder, Unreadable
from cineloom.modules.models.dit.video_dit import VideoDiT


@AUTO_ENCODER.register_class()
class Telling(AutoEncoder):
    def encode(self, pixels):
        print("encoded\n" * len(pixels), end="", flush=True)
        return pixels


@DATASETS.register_class()
class Noise:
    """Every fourth row is unreadable, and reading ends for good after `loads` samples on rank 1."""

    def __init__(self, loads: int = 1000):
        self.loads = loads

    def __len__(self):
        return 16

    def load(self, row, bucket, rng):
        if row % 4 == 3:
            raise Unreadable("damaged")
        if (loads := self.loads) <= 0 and os.environ["RANK"] == "1":
            raise OSError("the disk has gone")
        self.loads = loads - 1
        print("read\n", end="", flush=True)
        video = rng.integers(0, 256, (bucket.frames, bucket.height, bucket.width, 3), "uint8")
        return {"video": torch.from_numpy(video), "caption": f"row {row}", "fps": bucket.fps}


@MODEL.register_class()
class Blurring(VideoDiT):
    """It mixes tokens where its parent does not."""

    def __init__(self, in_dim, context_dim):
        super().__init__(in_dim, context_dim=context_dim, dim=24, depth=1, num_heads=2)
        self.out = nn.Sequential(self.out, nn.AvgPool2d(3, 1, 1))
