"""Where rank 0 is, from variables as people and platforms write them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import socket
import struct
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from nccl._errors import NcclInvalid
from nccl._launch import table
from nccl._launch.launchers import Placement, is_set, read_integer

_DEFAULT_PORT = 29500  # torchrun's


class Address(NamedTuple):
    host: str
    port: int
    #: The variable that gave the host.
    variable: str

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def of_rank_0(placement: Placement) -> Address | None:
    """The address that the user or the platform gave, if there is one."""
    launcher = placement.launcher
    if variable := next(filter(is_set, ("MASTER_ADDR", *launcher.address)), None):
        text = os.environ[variable].strip().splitlines()[0]  # SkyPilot has a line for each host.
    elif launcher is table.AWS_BATCH and placement.rank == 0:  # Only the others are told.
        variable, text = "MASTER_ADDR", os.uname().nodename
    else:
        return None
    host, port = _split(variable, text)
    if name := next(filter(is_set, ("MASTER_PORT", *launcher.port)), None):
        given = read_integer(name) or 0
        if not 0 < given < 2**16:
            raise NcclInvalid(f"{name}={given} must be from 1 to 65535")
        if port and port != given:
            raise NcclInvalid(f"{variable}={text} and {name}={given} differ in the port: give one")
        port = given
    return Address(host, port or _DEFAULT_PORT, variable)


def _split(variable: str, text: str) -> tuple[str, int | None]:
    """The host and port in `node1`, `::1`, `[::1]`, `node1:29500` or `tcp://node1:29500`."""
    bare = text.strip("\"' ")  # Docker's --env-file keeps quotes.
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(bare)), None
    if re.fullmatch(r"(\w+://)?([\w.-]+|\[[\w:.%]+\])(:\d+)?/?", bare, re.ASCII):
        with contextlib.suppress(ValueError):
            url = urlsplit(bare if "://" in bare else f"//{bare}")
            if url.hostname and url.hostname.encode("idna"):
                return url.hostname, url.port
    raise NcclInvalid(
        f"{variable}={text!r} is not one host: set it to the name or IP address of rank 0's machine"
    )


def in_unique_id(unique_id: bytes) -> tuple[int, tuple[Any, ...]] | None:
    """Where rank 0's library listens: its id is a magic number of 8 bytes, and then a sockaddr."""
    family, port = struct.unpack_from("HH", unique_id, 8)
    if family == socket.AF_INET:
        return family, (socket.inet_ntop(family, unique_id[12:16]), socket.ntohs(port))
    if family == socket.AF_INET6:
        (scope,) = struct.unpack_from("I", unique_id, 32)
        return family, (socket.inet_ntop(family, unique_id[16:32]), socket.ntohs(port), 0, scope)
    return None
