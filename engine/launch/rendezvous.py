"""Brings the ranks together on a key-value store."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from ...utils.errors import RunError, UserError
from ..distributed.world import World
from .failure import name_ranks

DEFAULT_PORT = "29500"


def meet(world: World, store_file: str | None, timeout: timedelta) -> dist.Store:
    """A store that all ranks of this attempt share, and that holds nothing from an earlier one."""
    if store_file is not None:
        local = dist.FileStore(store_file, -1)
        local.set_timeout(timeout)
        return local
    host, port = os.environ["MASTER_ADDR"], os.environ.get("MASTER_PORT", DEFAULT_PORT)
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"the environment variable MASTER_PORT should be a port number, got '{port}'")
    try:
        store = _open_store(host, int(port), world, timeout)
        # torchrun keeps its store when it restarts workers, and its nodes may count restarts differently.
        # Ranks that read the dead workers' addresses would never connect, so each attempt has a new prefix.
        attempt = _announce(store, world, timeout) if world.is_main else _enquire(store, world, timeout)
    except (dist.DistError, OSError) as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"rank {world.rank} could not meet the others at {host}:{port}: {reason}") from error
    return dist.PrefixStore(attempt, store)


def meets_on_loopback() -> bool:
    return os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")


def _open_store(host: str, port: int, world: World, timeout: timedelta) -> dist.Store:
    hosts = world.is_main and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if hosts and meets_on_loopback():  # torch would listen on every interface
        listener = socket.create_server(("127.0.0.1", port)).detach()
    return dist.TCPStore(host, port, None, hosts, timeout, wait_for_workers=False, master_listen_fd=listener)


def _announce(store: dist.Store, world: World, timeout: timedelta) -> str:
    attempt = f"cineloom/{uuid.uuid4().hex}"
    absent = list(range(1, world.size))
    for _ in _polling(timeout):
        absent = [rank for rank in absent if not store.check([f"{attempt}/joined/{rank}"])]
        if not absent:
            return attempt
        for rank in absent:
            if store.check([f"cineloom/hello/{rank}"]):
                store.set(store.get(f"cineloom/hello/{rank}").decode(), attempt)
    raise RunError(f"{name_ranks(absent)} did not start within parallel.timeout")


def _enquire(store: dist.Store, world: World, timeout: timedelta) -> str:
    mailbox = f"cineloom/{uuid.uuid4().hex}"
    store.set(f"cineloom/hello/{world.rank}", mailbox)
    for _ in _polling(timeout):
        if store.check([mailbox]):
            attempt = store.get(mailbox).decode()
            store.set(f"{attempt}/joined/{world.rank}", "")
            return attempt
    raise RunError("rank 0 did not start within parallel.timeout")


def _polling(timeout: timedelta) -> Iterator[None]:
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        yield
        time.sleep(0.05)
