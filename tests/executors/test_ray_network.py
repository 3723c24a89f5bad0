"""Which interface a node's collectives use. Names, interfaces and routes are all pretended."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from impasto.errors import ConfigError
from impasto.executors import ray_network
from impasto.executors.ray_network import find_interface

INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth0": "10.0.0.2"}
NAMES = {
    "here": ["fd00::2", "10.0.0.2"],
    "debian": ["127.0.1.1"],  # as its /etc/hosts has its own name
    "localhost": ["::1", "127.0.0.1"],
    "head": ["10.0.0.1"],
    "unknown": [],
}


@pytest.fixture(autouse=True)
def network(monkeypatch):
    def resolve(host, *_, **__):
        if not (addresses := NAMES.get(host, [host])):
            raise socket.gaierror
        return [(None, None, None, "", (address, 0)) for address in addresses]

    def route(destination):
        if destination.startswith("10."):
            return "10.0.0.2"
        raise OSError("Network is unreachable")

    listed = {name: [SimpleNamespace(family=socket.AF_INET, address=own)] for name, own in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)
    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(ray_network, "_source_address", route)


@pytest.mark.parametrize("host", ["10.0.0.2", "here", "debian", "unknown", "203.0.113.7"])
def test_a_node_among_others_never_uses_loopback(host):
    assert find_interface(host, [host, "head"]) == ("eth0", "10.0.0.2")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_nodes_on_one_machines_loopback_use_it(host):
    assert find_interface(host, [host, "127.0.0.1"]) == ("lo", "127.0.0.1")


def test_a_node_with_no_way_to_the_others_says_so():
    with pytest.raises(ConfigError, match=r"none that leads to unknown; .*--node-ip-address"):
        find_interface("debian", ["debian", "unknown"])
