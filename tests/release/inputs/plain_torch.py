"""A model and a plain torch data set for the manual's task."""

import torch

from cineloom import DATASETS, MODEL


@MODEL.register_function("OneLayer")
def one_layer():
    return torch.nn.Linear(1, 1)


@DATASETS.register_class()
class TorchPairs(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        x = torch.rand(1) + index / 10
        return x, 3 * x
