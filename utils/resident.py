"""Where a frozen encoder's weights are: in their files, on the host, or on the device."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .arguments import takes_any_name
from .errors import UserError
from .interfaces.base import attributes, declared
from .interfaces.components import Encoder
from .seeding import keeping_generators
from .weights import state_digest

_KEPT_AS = "_resident"


class Resident:
    """Loads an encoder and takes it to `device` when it first works. The engine and the task share it."""

    def __init__(self, encoder: Any) -> None:
        self.encoder = encoder
        self.device: torch.device | None = None
        self.offloads = False  # it leaves the device after its work
        self.drops = False  # and then the host too
        self._is_on_device, self._users = False, 0
        self._on_host: dict[str, Tensor] = {}
        self._digest: str | None = None
        self.known_signature: str | None = None  # of the files that had the weights of that hash

    @classmethod
    def of(cls, encoder: Any, device: torch.device | None = None) -> "Resident":
        """A module's one resident. Any other object has no weights to move."""
        resident: Resident = attributes(encoder).get(_KEPT_AS) or cls(encoder)
        if isinstance(encoder, nn.Module):
            vars(encoder)[_KEPT_AS] = resident
        resident.device = device or resident.device
        return resident

    @property
    def can_drop(self) -> bool:
        return bool(declared(self.encoder, Encoder, "defers_weights"))

    @property
    def is_loaded(self) -> bool:
        return not (self.can_drop and any(p.is_meta for p in self.encoder.parameters()))

    @contextmanager
    def working(self) -> Iterator[Any]:
        """The encoder, on the device."""
        with self.staying():
            yield self.fetch()

    @contextmanager
    def staying(self) -> Iterator[None]:
        """If it comes to the device meanwhile, it does not leave between one piece of work and the next."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self.offloads and not self._users:
                self._leave()

    def fetch(self) -> Any:
        """The encoder, on the device until its next work is done."""
        if not self._is_on_device and isinstance(self.encoder, nn.Module):
            self.load()
            if self.device is not None:
                self._arrive(self.device)
        return self.encoder

    def fetch_when_called(self) -> None:
        """For tasks that call their encoders themselves."""
        for name in self.encoder.working_methods:
            vars(self.encoder)[name] = partial(self._call, getattr(self.encoder, name))

    def example(self, inputs: Any) -> Any:
        """Tensors shaped like its output for `inputs`. This loads nothing."""
        if self.is_loaded:
            with self.working() as encoder:
                return encoder(inputs)
        output = type(self.encoder).forward(self.encoder, tree_map_only(Tensor, _to_meta, inputs))
        return tree_map_only(Tensor, partial(torch.ones_like, device=self.device), output)

    def load(self) -> None:
        """Read its weights, unless it has them. They must be those that it was known by."""
        if self.is_loaded or self.device == torch.device("meta"):
            return
        with keeping_generators(), torch.inference_mode(False):  # it may be in the middle of an update
            self.encoder.load_deferred()
        if self._digest is not None and self.known_signature != (signature := self.signature()):
            if state_digest(self.encoder) != self._digest:
                folder = self.encoder.deferred_files()[0].parent
                raise UserError(f"{folder}: the weights there have changed since this job began")
            self.known_signature = signature

    def signature(self) -> str | None:
        """A token that changes whenever the files of its deferred weights may have. None if it has none."""
        files = sorted(self.encoder.deferred_files()) if self.can_drop else []
        found = [(str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
        return hashlib.sha256(repr(found).encode()).hexdigest() if found else None

    def digest(self, recall: Callable[[str], str | None]) -> str:
        """The hash of its weights, which are not read if `recall` knows it by their signature."""
        signature = self.signature()
        if (digest := recall(signature) if signature else None) is None:
            self.load()
            signature, digest = signature or self.signature(), state_digest(self.encoder)
        self.known_signature, self._digest = signature, digest
        return digest

    def _call(self, method: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        with self.working():
            return method(*arguments, **named)

    def _arrive(self, device: torch.device) -> None:
        if self.offloads and not self.drops and device.type != "cpu":
            # Frozen weights do not change, so leaving need not copy them back and wait for the device.
            aliases: dict[int, Tensor] = {}  # tied weights stay tied
            tensors = chain(
                self.encoder.named_parameters(remove_duplicate=False),
                self.encoder.named_buffers(remove_duplicate=False),
            )
            self._on_host = {name: aliases.setdefault(id(t), _alias(t)) for name, t in tensors}
        is_queued = device.type == "cuda" and takes_any_name(self.encoder.to)  # a plugin's may not
        self.encoder.to(device, **({"non_blocking": True} if is_queued else {}))
        self._is_on_device = True

    def _leave(self) -> None:
        if self.drops and self.is_loaded:
            self.encoder.drop_deferred()
        elif self._is_on_device:
            for name, tensor in self._on_host.items():
                owner, _, attribute = name.rpartition(".")
                setattr(self.encoder.get_submodule(owner), attribute, tensor)
            self.encoder.to("cpu")  # for what a plugin moves itself
        self._is_on_device, self._on_host = False, {}


def _alias(tensor: Tensor) -> Tensor:
    """Another tensor of the same memory, which stays where it is when its module is moved."""
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(tensor.detach(), tensor.requires_grad) if is_parameter else tensor.detach()


def _to_meta(tensor: Tensor) -> Tensor:
    return tensor.to("meta")
