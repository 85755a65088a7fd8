"""A pretend CUDA device, for machines that have none.

Its tensors are ordinary ones that say `cuda:0`, so torch takes all its CUDA paths: autocast's policy, fused
attention and dropout, `foreach` kernels, pinned memory. Only the allocator and the kernels are replaced, by
host memory and the CPU's kernels. Like a card, it refuses a device mismatch, a CPU generator, `.numpy()` and
more bytes than it has. Unlike one, it also refuses a race between streams, and lists the host's waits.

    result = pretend.train(run_dir, clips, "train.precision=bf16", memory_gb=0.01)
    result.peak_bytes, result.pinned_bytes, result.updates[0].waits
    pretend.call(function, *arguments).value

It does not show speed, compiling, fragmentation, or the workspaces of cuDNN and cuBLAS. It patches a process
for good, so each job is forked by `jobs`.
"""

from .job import Result, Update, call, run, train
from .streams import StreamRace

__all__ = ["Result", "StreamRace", "Update", "call", "run", "train"]
