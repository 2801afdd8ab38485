"""Where the real library blocks, crashes or answers too early, a program does not notice."""

import pytest

import nccl.core as nc
from support import mock_hip
from support.checks import assert_works
from support.ranks import run_ranks
from support.scripts import run_script

pytestmark = pytest.mark.real_rccl

# A crash in the teardown shows in the exit status, for an exit waits for that.
ABSENT_PEER = """
import os, signal, threading, time, pytest, nccl.core as nc
from support.checks import assert_works

signal.signal(signal.SIGINT, signal.default_int_handler)
config = nc.NCCLConfig(blocking={blocking}) if {blocking} is not None else None
unique_id = nc.get_unique_id()
if {ending} is KeyboardInterrupt:
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
start, timeout = time.monotonic(), 1 if {ending} is TimeoutError else None
with pytest.raises({ending}):
    nc.Communicator.init(2, {rank}, unique_id, config, timeout=timeout).synchronize()
assert time.monotonic() - start < 5
with nc.Communicator.init(1, 0, nc.get_unique_id(), timeout=30) as comm:
    assert_works(comm)
"""


@pytest.mark.parametrize(
    ("ending", "blocking", "rank"),
    [
        ("TimeoutError", None, 0),
        ("TimeoutError", False, 1),
        ("KeyboardInterrupt", None, 1),
        ("KeyboardInterrupt", False, 0),
    ],
)
def test_an_init_without_its_peer_ends_and_another_can_follow(ending, blocking, rank):
    run_script(ABSENT_PEER.format(ending=ending, blocking=blocking, rank=rank), timeout=60)


@pytest.mark.parametrize("name", ["gather", "scatter", "alltoall", "alltoallv"])
def test_a_call_may_follow_the_first_that_connects_non_blocking_ranks(mem, name):
    def body(comm):
        one, two = mem.zeros(1), mem.zeros(2)
        arguments = {
            "gather": (one, two, 0),
            "scatter": (two, one, 0),
            "alltoall": (two, mem.zeros(2)),
            "alltoallv": (two, mem.zeros(2), [1, 1], [1, 1]),
        }
        before = mock_hip.kernels_launched()
        getattr(comm, name)(*arguments[name])
        comm.allreduce(one, one, nc.SUM)
        comm.synchronize()
        return mock_hip.kernels_launched() - before

    assert run_ranks(2, body, config={"blocking": False}) == [2, 2]


def test_calls_are_ordered_whichever_streams_they_take(mem):
    def body(comm):
        buffer = mem.zeros(4)
        first, second = (mock_hip.new_stream(blocking=False) for _ in range(2))
        comm.allreduce(buffer, buffer, nc.SUM)
        before = mock_hip.controls().standInUnorderedKernels()
        for stream in (first, second, None, second, 0, 0, first, None):
            comm.allreduce(buffer, buffer, nc.SUM, stream)
        with nc.group():
            comm.send(buffer, 1 - comm.rank, stream=second)
            comm.recv(mem.zeros(4), 1 - comm.rank, stream=second)
        assert_works(comm)
        return mock_hip.controls().standInUnorderedKernels() - before

    assert run_ranks(2, body, fresh=True) == [0, 0]


def test_one_process_drives_four_gpus(mem):
    comms = nc.Communicator.init_all(4)
    buffers = [mock_hip.gpu_array([1.0], device=rank) for rank in range(4)]
    before = mock_hip.kernels_launched()
    with nc.group():
        for comm, buffer in zip(comms, buffers, strict=True):
            array = mock_hip.MockArray(buffer, mem.zeros(1))
            comm.allreduce(array, array, nc.SUM)
    assert mock_hip.kernels_launched() - before == 4
    for comm in comms:
        comm.destroy()
