"""Applies the memory keys of `train` to a network."""

import torch

from ...utils.config.schema import Train
from ...utils.interfaces.components import Model
from ..distributed.blocks import wrap_blocks
from .chunks import chunk_feed_forwards
from .link import Link
from .offload import Kept, move_to_host, on_host, wrap_offloaded


class Savings:
    """`train` has no `auto` left."""

    def __init__(self, train: Train, device: torch.device, link: Link | None = None) -> None:
        self._train, self._device, self._kept = train, device, Kept()
        self._link = (link or Link(device)) if train.offload_blocks or train.offload_activations else None

    def offload(self, frozen: Model) -> None:
        """Call this before the network is copied, wrapped or sharded."""
        if self._link:
            move_to_host(frozen, int(self._train.offload_blocks), self._link)

    def wrap(self, network: Model, buckets: int = 1, fixed_shapes: bool = True) -> None:
        """For training, on batches of so many buckets."""
        train = self._train
        chunk_feed_forwards(network, int(train.feed_forward_chunks))
        recompute = "none" if self._link else train.activation_checkpointing  # offloading does its own
        wrap_blocks(network, recompute, train.compile, buckets, fixed_shapes)
        if self._link:
            wrap_offloaded(network, bool(train.offload_activations), self._link, self._kept)

    def wrap_for_inference(self, network: Model) -> None:
        chunk_feed_forwards(network, int(self._train.feed_forward_chunks))
        if self._link and on_host(network):
            wrap_offloaded(network, False, self._link, self._kept)
