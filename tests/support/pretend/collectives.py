"""Lets gloo stand in for NCCL. A collective is a kernel on the current stream, and ends before it returns."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map_only

from . import kernels, streams


def install():
    kernels.replace("c10d", _collective)
    connect = dist.init_process_group
    dist.init_process_group = lambda backend, **options: connect(backend.replace("nccl", "gloo"), **options)


def _collective(name, *args):
    op = kernels.operator(name)
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} has one on cpu")
    result = op(*tree_map_only(Tensor, kernels.on_host, args))
    *outputs, work = result if isinstance(result, tuple) else [result]
    dist.Work.unbox(work).wait()

    written = tree_leaves(args[0])  # every collective takes its outputs first
    streams.launch(op, tensors, written)
    (ended := torch.futures.Future()).set_result(written)
    work = _create_work_from_future(ended).boxed()
    return (args[0], work) if outputs else work
