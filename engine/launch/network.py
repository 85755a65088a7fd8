"""Chooses the network interface on which gloo listens."""

import ipaddress
import socket
import sys

import psutil
import torch.distributed as dist

from ..distributed.world import World

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def gloo_interface(master: str, store: dist.Store, world: World) -> str | None:
    """The interface that reaches the other machines, or None to leave it to gloo. All ranks must call this.

    gloo takes the address of the host name, which Debian and Ubuntu map to 127.0.1.1.
    """
    own = _address_towards(master)
    store.set(f"address/{world.rank}", own or "")
    if not all(map(_is_loopback, _addresses(socket.gethostname())[:1])):
        return None
    if own is None:  # this is the master's machine, so the way to the others shows only from their side
        others = store.multi_get([f"address/{rank}" for rank in range(world.size)])
        own = next(filter(None, (_address_towards(other.decode()) for other in others if other)), None)
    if own is None:
        return LOOPBACK
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == own for each in found)), None)


def _address_towards(host: str) -> str | None:
    """This machine's address on the route to `host`. None if there is no route, or only loopback."""
    for address in _addresses(host):
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            if not _is_loopback(address) and probe.connect_ex((address, 1)) == 0:  # this sends nothing
                return str(probe.getsockname()[0])
    return None


def _addresses(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG)
    except socket.gaierror:  # gloo then falls back to loopback, as for 127.0.1.1
        return []
    return [str(address[0]) for *_, address in found]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
