"""What a job makes of a machine's cores and network interfaces. Both are mocked."""

import os
import socket
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support import runs

from cineloom.engine.distributed.world import World
from cineloom.engine.launch import cores, network
from cineloom.tools import api  # noqa: F401  (registers the components)
from cineloom.utils.config import load_config

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("present", "affinities", "workers", "warning"),
    [
        (2, [("a", {0, 1})], 2, None),
        (2, [("a", {0, 1})], 8, "on a: the job may use 2, and needs 9"),
        (64, [("a", {0})], 2, "on a: the job may use 1, and needs 3"),
        (64, [("a", {0, 1, 2}), ("a", {3, 4, 5})], 2, None),
        (64, [("a", {0, 1, 2}), ("a", {0, 1, 2})], 2, "on a: the job may use 3, and needs 6"),
        (64, [("a", {0, 1, 2}), ("b", {7})], 2, "on b: the job may use 1, and needs 3"),
    ],
)
def test_too_few_cores_are_named_except_for_the_defaults_on_a_small_computer(
    monkeypatch, present, affinities, workers, warning
):
    monkeypatch.setattr(os, "cpu_count", lambda: present)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: affinities[0][1], raising=False)
    monkeypatch.setattr(World, "gather", lambda world, own: affinities)
    monkeypatch.setattr(cores, "log", log := mock.Mock())
    cfg = load_config(runs.TINY, ["data.path=clips", f"data.num_workers={workers}"])
    cores.warn_of_few_cores(cfg, World(CPU, size=len(affinities)))
    said = [call.args[0] % call.args[1:] for call in log.warning.call_args_list]
    assert [warning in text for text in said] == ([True] if warning else [])


def test_training_warns_of_too_few_cores(tmp_path, clips):
    result = runs.train(tmp_path, clips, "data.num_workers=3", "train.steps=1", main=runs_on_one_core)
    assert "the job may use 1, and needs 4" in result.err


def runs_on_one_core(arguments):
    from cineloom.tools import cli

    with mock.patch.object(os, "sched_getaffinity", lambda pid: {0}, create=True):
        return cli.main(arguments)


def interface_on(monkeypatch, store, rank, name, own, hosts):
    """On a machine whose `fast` interface has the address `own`, by which it reaches the other."""
    probe = mock.MagicMock()
    probe.__enter__.return_value = SimpleNamespace(connect_ex=lambda to: 0, getsockname=lambda: (own, 1))
    interfaces = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "fast": own}
    monkeypatch.setattr(socket, "socket", lambda *kind: probe)
    monkeypatch.setattr(socket, "gethostname", lambda: name)
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, port, **_: [(0, 0, 0, "", (hosts.get(host, host), 0))]
    )
    monkeypatch.setattr(
        psutil, "net_if_addrs", lambda: {n: [SimpleNamespace(address=a)] for n, a in interfaces.items()}
    )
    return network.gloo_interface("head", store, World(CPU, rank, size=2))


def test_gloo_gets_the_interface_between_the_machines_where_a_host_name_maps_to_loopback(monkeypatch):
    store, hosts = dist.HashStore(), {"head": "192.0.2.1", "node": "127.0.1.1"}
    assert interface_on(monkeypatch, store, 1, "node", "192.0.2.2", hosts) == "fast"
    assert interface_on(monkeypatch, store, 0, "head", "192.0.2.1", {"head": "127.0.1.1"}) == "fast"


def test_gloo_keeps_a_host_names_real_address_and_takes_loopback_if_all_ranks_are_here(monkeypatch):
    store, hosts = dist.HashStore(), {"head": "192.0.2.1", "node": "192.0.2.2"}
    assert interface_on(monkeypatch, store, 1, "node", "192.0.2.2", hosts) is None
    store.set("address/1", "")
    assert interface_on(monkeypatch, store, 0, "head", "192.0.2.1", {"head": "127.0.1.1"}) == network.LOOPBACK
