"""Finds the interface by which a node of a cluster reaches the others. It needs no Ray."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

import psutil

from impasto.errors import ConfigError

_ANY_PORT = 9


class Interface(NamedTuple):
    name: str
    address: str


def find_interface(host: str, cluster: Sequence[str]) -> Interface:
    """The interface of the node that Ray calls `host`, in a cluster of these hosts. Each is a name or an address.

    Many systems resolve their own name to loopback, and a public address may be on no interface. Then the route to
    another node decides. Loopback serves only where every node is on this machine.
    """
    names = {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    }
    others = sorted(set(cluster) - {host})
    for address in _candidates(host, others):
        if address in names and not _is_loopback(address):
            return Interface(names[address], address)
    if distant := [other for other in others if not any(map(_is_loopback, _resolve(other)))]:
        raise ConfigError(
            f"the node {host} has no interface with that address, and none that leads to {distant[0]};"
            " start Ray there with --node-ip-address and an address of its own"
        )
    own = next(filter(_is_loopback, _resolve(host)), "127.0.0.1")
    return Interface(next(name for address, name in names.items() if _is_loopback(address)), own)


def _candidates(host: str, others: list[str]) -> Iterator[str]:
    yield from _resolve(host)
    for other in others:
        for address in _resolve(other):
            with suppress(OSError):
                yield _source_address(address)


def _resolve(host: str) -> list[str]:
    """A host's addresses, IPv4 first, so that all nodes choose the same kind."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return sorted((str(place[0]) for *_, place in found), key=lambda address: ":" in address)


def _source_address(destination: str) -> str:
    """The address from which this machine would send to another. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in destination else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((destination, _ANY_PORT))
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback
