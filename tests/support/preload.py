"""What the fork server imports for all jobs. Importing it takes far longer than a tiny job does."""

import gc
import io
import os
import traceback
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest import mock

MODULES = [
    "cineloom.tools.api",
    "cineloom.tools.cli",
    "diffusers.models.autoencoders.autoencoder_kl",  # with transformers, peft and torch._dynamo
    "einops._torch_specific",
    "numpy.ma",
    "pytest",  # a new process imports its parent's main module
    "support.jobs",
    "torch.utils.serialization",
    "torch.utils.tensorboard",
]

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # after the usual check, a fork cannot use CUDA
gc.disable()  # it finds next to no garbage, and would take a third of the time
for name in MODULES:
    import_module("cineloom.utils.libraries").library(name)

# This makes what the libraries make on first use. After a backward pass, a fork could not make one.
try:
    with redirect_stdout(io.StringIO()), mock.patch("torch.autograd.backward"):
        recipe = Path(__file__).with_name("tiny.yaml")
        import_module("cineloom.tools.cli").main(["train", f"--cfg={recipe}", "--dry-run"])
except Exception:  # a broken dry run should fail its own tests, and not all
    traceback.print_exc()

gc.freeze()  # or a job's first full collection would copy every page of the server
gc.enable()
