"""Replaces every CUDA kernel with the CPU's, run on the same memory, after the checks that a card makes."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from numbers import Number
from operator import attrgetter

import torch
from torch import Tensor

from . import shim, stand_ins, streams

aten = torch.ops.aten
CPU = torch.device("cpu")

LIBRARIES = ("aten", "bitsandbytes", "torchvision")
#: Composite operators, which would look for cuDNN or the driver by themselves.
COMPOSITES = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
#: The shim has the first two, and the commonest views have one kernel for all devices.
KEPT = (
    "aten::empty.memory_format",
    "aten::empty_strided",
    "aten::view",
    "aten::as_strided",
    "aten::_reshape_alias",
)
#: These touch no values, and their CPU kernels serve any allocator.
BOOKKEEPING = ("aten::resize_", "aten::set_", "aten::is_set_to")
INDEXING = (aten.index.Tensor, aten._index_put_impl_.default)


def install():
    for namespace in LIBRARIES:
        replace(namespace, _dispatch)
    with warnings.catch_warnings(action="ignore"):
        for key in ("AutogradCUDA", "CUDA"):
            _library("aten").impl("scaled_dot_product_attention", stand_ins.attention, key)


def replace(namespace, kernel):
    """Make `kernel(name, *arguments)` the CUDA kernel of a library's operators."""
    if namespace == "bitsandbytes":  # it has registered none, having seen no device
        names = torch._C._dispatch_get_all_op_names()
    else:
        names = [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *COMPOSITES]
    with warnings.catch_warnings(action="ignore"):  # about replacing kernels
        for name in {name for name in names if name.startswith(f"{namespace}::")}.difference(KEPT):
            _library(namespace).m.impl(name, "CUDA", partial(kernel, name), False)


@cache  # a library's kernels last as long as it does
def _library(namespace):
    return torch.library.Library(namespace, "IMPL")


def operator(name):
    path = name.replace("::", ".")
    return attrgetter(path if "." in name else f"{path}.default")(torch.ops)


def _dispatch(name, *args, **kwargs):
    return _kernel(name)(*args, **kwargs)


@cache
def _kernel(name):
    """Made on first use, since looking up all 1,300 operators would take longer than a small job."""
    op = operator(name)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    if is_view or name.partition(".")[0] in BOOKKEEPING:
        return partial(op.redispatch, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))
    return _copy if op is aten.copy_.default else Kernel(op)


def on_host(tensor):
    return shim.operator("on_host")(tensor)


def _copy(target, source, non_blocking=False):
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    source = torch.as_tensor(source)
    read, written = ([t] if t.is_cuda or t.is_pinned() else [] for t in (source, target))
    streams.launch("copy_", read, written)
    on_host(target).copy_(on_host(source))
    # The driver stages pageable memory on its way to the card, but cannot write to it later.
    if target.is_cuda != source.is_cuda and target.numel() and not (non_blocking and written):
        direction = "to the device" if target.is_cuda else "to the host"
        streams.host_waits(f"a copy {direction}", streams.current_stream().clock)
    return target


class Kernel:
    def __init__(self, op):
        self.op, self.compute = op, stand_ins.KERNELS.get(op, op)
        arguments = op._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.takes_tensors = [argument.name for argument in arguments if str(argument.type) == "Tensor"]
        self.draws = torch.Tag.nondeterministic_seeded in op.tags
        self.reads_values = torch.Tag.data_dependent_output in op.tags
        self.reads_values |= torch.Tag.dynamic_output_shape in op.tags

    def __call__(self, *args, **kwargs):
        named = dict(zip(self.names, args, strict=False)) | kwargs
        written = _tensors([named.get(name) for name in self.written])
        given = _tensors(list(named.values()))
        self._check_devices(named, given, written)
        # A number that torch wrapped in a tensor arrives unwrapped, and so needs another overload.
        has_number = any(isinstance(named[name], Number) for name in self.takes_tensors)
        compute = self.op.overloadpacket if has_number else self.compute

        # The CPU kernel gives an empty `out` its size, which it cannot do to an alias.
        aliases = {id(t): on_host(t) if t.numel() else torch.empty_like(t, device=CPU) for t in given}
        originals = {id(aliases[id(tensor)]): tensor for tensor in written}

        def lower(value):
            if isinstance(value, Tensor):
                return aliases[id(value)]
            if isinstance(value, torch.device):
                return CPU
            return None if isinstance(value, torch.Generator) else value

        def lift(value):
            if not isinstance(value, Tensor):
                return value
            return originals[id(value)] if id(value) in originals else shim.operator("on_card")(value)

        with _drawing_from(named.get("generator")) if self.draws else nullcontext():
            result = compute(*_map(lower, args), **{key: _map(lower, v) for key, v in kwargs.items()})
        for tensor in written:
            if (alias := aliases[id(tensor)]).shape != tensor.shape:
                on_host(tensor.resize_(alias.shape)).copy_(alias)
        result = _map(lift, result)

        streams.launch(self.op, [t for t in given if t.is_cuda], written + _tensors([result]))
        if self._waits(named):
            streams.host_waits(self.op, streams.current_stream().clock)
        return result

    def _check_devices(self, named, given, written):
        # A number may stay on the host, and so may indices.
        checked = _tensors([named["self"], named.get("values")]) if self.op in INDEXING else given
        strays = [t for t in checked if not t.is_cuda and t.ndim] + [t for t in written if not t.is_cuda]
        if strays:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.op} has one on {strays[0].device}"
            )

    def _waits(self, named):
        """Whether the host needs a value from the device, or has to send it one first."""
        if self.op in INDEXING:
            indices = _tensors(named["indices"])
            masks = [index for index in indices if index.dtype == torch.bool]
            is_fill = "values" in named and named["values"].numel() == 1 and not named["values"].is_cuda
            if is_fill and len(masks) == len(indices) == 1:  # it becomes masked_fill_
                return not masks[0].is_cuda
            return is_fill or bool(masks) or not all(index.is_cuda for index in indices)
        return self.reads_values and named.get("output_size") is None


@contextmanager
def _drawing_from(generator):
    """Lends a CUDA generator's state to the CPU's, which the CPU kernel draws from."""
    if generator is None:
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
    if generator.device.type != "cuda":
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found '{generator.device.type}'")
    host = torch.default_generator
    before = host.get_state()
    host.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(host.get_state())
        host.set_state(before)


def _map(function, value):
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
