"""A timeout also applies to the replay of a graph that has captured a communicator's calls."""

import ctypes

import numpy as np
import pytest

import nccl.core as nc
from nccl._waiting import wait_until
from support import mock_hip
from support.launchers import require_modules
from support.ranks import rank_scripts
from support.scripts import finish
from support.stand_in import controls, gpu_array, on_stand_in

BEGIN, END = 0, 1  # our two nodes, in the mock's graph


def captured(timeout):
    """A communicator whose three calls have been captured, with a node of other work after each."""
    comm = nc.Communicator.init(1, 0, nc.get_unique_id(), call_timeout=timeout)
    array, stream = gpu_array(np.ones(2)), mock_hip.new_stream(blocking=False)
    values = mock_hip.MockArray(np.ones(2))
    with mock_hip.capturing(stream):
        for _ in range(3):
            comm.allreduce(values, values, nc.SUM, stream)
            places = ctypes.c_void_p(array.ctypes.data), 0, ctypes.c_size_t(1)
            controls().hipMemsetAsync(*places, ctypes.c_void_p(stream))
    return comm


@on_stand_in()
def test_the_last_node_follows_the_last_call_and_holds_up_nothing():
    with captured(60):
        assert [controls().standInRunNode(node) for node in range(5)] == [-1, 3, BEGIN, 2, 3]


@on_stand_in()
def test_a_replay_that_does_not_end_times_out():
    comm = captured(0.3)
    controls().standInRunNode(BEGIN)
    assert wait_until(lambda: comm.get_async_error() == nc.Result.Timeout, 60)
    with pytest.raises(TimeoutError, match="the replay of a graph"):
        comm.barrier()


@on_stand_in()
def test_replays_that_follow_each_other_with_no_pause_are_in_time():
    def replay_until_late():
        controls().standInRunNode(END), controls().standInRunNode(BEGIN)
        return comm.get_async_error() != nc.Result.Success

    with captured(0.6) as comm:
        assert not wait_until(replay_until_late, 1.5)
        controls().standInRunNode(END)


REPLAYS = """
import torch
comm = nc.Communicator.init(nranks, rank, unique_id, nc.NCCLConfig(comm_name="tp"))
values, graph = torch.ones(4).cuda(), torch.cuda.CUDAGraph()
comm.allreduce(values, values, nc.MAX)
comm.synchronize()
comm.timeout = 3
with torch.cuda.graph(graph):
    for _ in range(3):
        comm.allreduce(values, values, nc.SUM, nc.CURRENT_STREAM)
        values /= 2
for _ in range(5):
    graph.replay()
assert values.tolist() == [1] * 4
"""


@pytest.mark.gpu
@pytest.mark.kernels
def test_a_rank_that_stops_replaying_is_named():
    require_modules("torch")
    waiting = REPLAYS + "print(5); graph.replay(); print(values.tolist())"
    with rank_scripts(waiting, REPLAYS + "input()") as (waiter, idle):
        output, errors = waiter.communicate(timeout=100)
        assert waiter.returncode == 124 and output == "5\n", errors
        assert "rank 0 waits in the replay of a graph; rank 1 did not make" in errors
        print(file=idle.stdin, flush=True)
        finish(idle)  # It has been idle for longer than its timeout.
