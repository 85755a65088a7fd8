"""What the fork server imports for all jobs. Importing it takes far longer than a tiny job does."""

import gc
from importlib import import_module

MODULES = [
    "cineloom.tools.api",
    "cineloom.tools.cli",
    "diffusers.models.autoencoders.autoencoder_kl",  # with transformers, peft and torch._dynamo
    "einops._torch_specific",
    "numpy.ma",
    "pytest",  # a new process imports its parent's main module
    "support.jobs",
    "torch.utils.tensorboard",
]

gc.disable()  # it finds next to no garbage, and would take a third of the time
for name in MODULES:
    import_module(name)
gc.freeze()  # or a job's first full collection would copy every page of the server
gc.enable()
