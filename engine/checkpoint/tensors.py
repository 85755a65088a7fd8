"""Sharded tensors on disk, through `torch.distributed.checkpoint`, read without running pickled code."""

import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner
from torch.futures import Future

from ...utils.deferred import Deferred
from ...utils.errors import UserError

Require = Callable[[str], None]  # is given the name of each file before that is read

_PLAIN_DATA = {
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"} | {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}

warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePosixPath
        if name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """The stock reader unpickles its index without restriction."""

    def __init__(self, folder: Path, require: Require | None = None) -> None:
        super().__init__(folder)
        self._require = require

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for name in {self.storage_data[item.storage_index].relative_path for item in plan.items}:
            if self._require:
                self._require(name)
        return super().read_data(plan, planner)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index

    @cached_property
    def _index(self) -> Metadata:
        path = Path(self.path, ".metadata")
        try:
            with path.open("rb") as file:
                index = _IndexUnpickler(file).load()
        except pickle.UnpicklingError as error:
            raise UserError(f"{path}: is not a plain index of tensors ({error})") from None
        entries = index.state_dict_metadata.values() if isinstance(index, Metadata) else [None]
        if not all(isinstance(entry, TensorStorageMetadata) for entry in entries):
            raise UserError(f"{path}: lists something other than tensors")
        metadata: Metadata = index
        return metadata


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Each stored tensor's shape and type, as a tensor on the meta device."""
    entries: Mapping[str, Any] = _Reader(folder).read_metadata().state_dict_metadata
    return {key: torch.empty(e.size, dtype=e.properties.dtype, device="meta") for key, e in entries.items()}


def open_tensors(folder: Path, require: Require | None = None) -> dict[str, Tensor]:
    """Each stored tensor, read whole when it is used."""
    reader = _Reader(folder, require)

    def read(key: str, like: Tensor) -> Tensor:
        _read(reader, {key: (tensor := torch.empty_like(like, device="cpu"))})
        return tensor

    return {key: Deferred(t.shape, t.dtype, partial(read, key, t)) for key, t in list_tensors(folder).items()}


def read_tensors(folder: Path, into: Mapping[str, Tensor], require: Require | None = None) -> None:
    """Fill whole or sharded tensors, however they were sharded when saved. Each rank reads by itself."""
    _read(_Reader(folder, require), into)


def _read(reader: _Reader, into: Mapping[str, Tensor]) -> None:
    try:
        with _plain_errors():
            dcp.load(dict(into), storage_reader=reader, no_dist=True)
    except pickle.UnpicklingError:
        raise UserError(f"{reader.path}: a shard holds more than plain data, so it is not read") from None


def shard_owner(name: str) -> int | None:
    """The rank that wrote this file, if it holds tensors."""
    return int(found[1]) if (found := re.fullmatch(r"__(\d+)_\d+\.distcp", name)) else None


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], group: dist.ProcessGroup | None) -> None:
    """Write each rank's shards. Of a tensor that every rank has whole, rank 0's copy is kept."""
    with _plain_errors():
        dcp.save(
            dict(tensors),
            storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
            planner=dcp.DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True),
            process_group=group,
            no_dist=group is None,
        )


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first rank's own error, in place of a wrapper that is not even an `Exception`."""
    try:
        yield
    except CheckpointException as wrapper:
        error = wrapper.failures[min(wrapper.failures)][0]
    else:
        return
    raise error
