"""Saying which hosts and interfaces were involved, when the ranks have met and init goes wrong."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import socket
from collections.abc import Collection

from nccl._launch import addresses
from nccl._launch.channels import Message
from nccl._wording import name_ranks

_SIOCGIFADDR = 0x8915
_MOST_INTERFACES = 4
_MOST_HOSTS = 4


def interfaces() -> str:
    """This machine's network interfaces, with their IPv4 addresses, and the user's choice."""
    found = []
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # It has no address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))
                if name != "lo":
                    found.append(f"{name} {socket.inet_ntoa(reply[20:24])}")
    found[_MOST_INTERFACES:] = ["..."] if found[_MOST_INTERFACES:] else []
    if chosen := os.environ.get("NCCL_SOCKET_IFNAME"):
        found.append(f"NCCL_SOCKET_IFNAME={chosen[:60]}")
    return ", ".join(found) or "no IPv4 interface but loopback"


def label(report: Message, ranks: Collection[int]) -> str:
    return f"{report['host']} ({name_ranks(ranks)}; {report['interfaces']})"


def labels(reports: list[Message], ranks: Collection[int]) -> str:
    """The hosts of these ranks, cut short in a large job."""
    by_host: dict[str, list[int]] = collections.defaultdict(list)
    for rank in ranks:
        by_host[reports[rank]["host"]].append(rank)
    named = [label(reports[each[0]], each) for each in list(by_host.values())[:_MOST_HOSTS]]
    more = len(by_host) - len(named)
    return ", ".join(named) + (f" and {more:,} more hosts" if more else "")


def advice(unique_id: bytes) -> str:
    return (
        f"Check that each host is up, and reaches {_listener(unique_id)} and the other hosts on "
        "any TCP port. NCCL_SOCKET_IFNAME chooses the interface, and NCCL_DEBUG=INFO shows what "
        "the library tries"
    )


def _listener(unique_id: bytes) -> str:
    if not (found := addresses.in_unique_id(unique_id)):
        return "rank 0's"
    family, (host, port, *_) = found
    return f"rank 0 at {f'[{host}]' if family == socket.AF_INET6 else host}:{port}"
