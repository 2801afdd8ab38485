"""What is said when init goes wrong after the ranks have met, on a made-up library and hosts."""

import os
import socket
import struct
import threading
from types import SimpleNamespace

import pytest

import nccl.core as nccl
from launch.test_store import NoneStore, errors_of
from nccl import _waiting
from nccl._launch import gpus, hosts, rendezvous, stores
from nccl._waiting import wait_until

pytestmark = pytest.mark.thread_unsafe(reason="patches modules")

ID = bytes(8) + struct.pack("HH4B", socket.AF_INET, socket.htons(4321), 10, 0, 0, 1) + bytes(112)


@pytest.fixture
def errors(monkeypatch):
    """Each rank's error, with one rank on each host and `init(rank)` as the library's."""
    here, backend = threading.local(), SimpleNamespace(name="rccl", on_gpu=True)
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename=f"node{here.rank}"))
    monkeypatch.setattr(rendezvous, "_backend", SimpleNamespace(get=lambda: backend))
    monkeypatch.setattr(gpus, "describe", lambda _: None)
    monkeypatch.setattr(hosts, "interfaces", lambda: f"ib0 10.0.0.{here.rank + 1}")

    def errors(nranks, init):
        def join(rank):
            here.rank = rank
            maker = SimpleNamespace(timeout=60, check_arguments=bool, new_id=lambda: ID)
            maker.make = lambda *_: init(rank)
            rendezvous.from_store(maker, store, rank, nranks)

        store = NoneStore()
        return errors_of(nranks, join)

    return errors


@pytest.mark.parametrize("failure", [TimeoutError, lambda: nccl.NCCLError(2)])
def test_every_rank_s_error_names_hosts_and_what_to_check(errors, failure):
    together = threading.Barrier(6)

    def init(_):
        together.wait(60)
        raise failure()

    first, *_, last = errors(6, init)
    assert type(first) is type(failure())
    assert "node3 (rank 3; ib0 10.0.0.4) and 2 more hosts." in str(first)
    assert "rank 0's is node0 (rank 0; ib0 10.0.0.1), and this is node5 (rank 5;" in str(last)
    assert all("reaches rank 0 at 10.0.0.1:4321" in str(error) for error in (first, last))


def test_a_stall_is_reported_once_by_two_hosts(errors, monkeypatch, capsys):
    monkeypatch.setattr(_waiting, "SECONDS_BEFORE_NOTICE", 0)
    together = threading.Barrier(3)

    def init(_):
        looks = iter(range(3))
        wait_until(lambda: next(looks) == 2, None)
        together.wait(60)
        raise KeyError

    errors(3, init)
    notices = sorted(capsys.readouterr().err.splitlines())
    assert [line.partition(" has waited")[0] for line in notices] == [
        *("nccl4py: rank 0", "nccl4py: rank 1")
    ]
    assert all("All 3 ranks had met" in line for line in notices)


def test_rank_0_names_the_host_that_has_gone_silent(errors, monkeypatch):
    monkeypatch.setattr(stores, "_SIGN_OF_LIFE_SECONDS", 0)
    over, leaders, connect = threading.Event(), [], stores.connect

    def noting(store, rank, *arguments):
        channel = connect(store, rank, *arguments)
        leaders.extend([channel] if rank == 0 else [])
        return channel

    def init(rank):
        if rank == 0:
            wait_until(lambda: leaders[0].silent_ranks() == [2], 60)
            over.set()
        elif rank == 1:
            wait_until(over.is_set, 60)
        else:
            over.wait(60)  # It looks at nothing meanwhile, like a rank on a dead host.
        raise TimeoutError

    monkeypatch.setattr(stores, "connect", noting)
    assert "Nothing has been heard from node2 (rank 2; ib0 10.0.0.3) since" in str(
        errors(3, init)[0]
    )
