"""Imports the model libraries, when they are first needed and without their side effects."""

import logging
import sys
from importlib import import_module
from typing import Any

import torch

_NEED_BITSANDBYTES = ("bitsandbytes", "diffusers", "peft")


def library(name: str) -> Any:
    """The module of this name."""
    with torch.device("cpu"):  # what a library makes while it is imported must not land on meta
        if name.partition(".")[0] in _NEED_BITSANDBYTES and "bitsandbytes" not in sys.modules:
            _import_bitsandbytes()
        return import_module(name)


def _import_bitsandbytes() -> None:
    """On a CPU with bf16 it would ask the hub for a kernel that nothing here uses, and warn if that fails."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
