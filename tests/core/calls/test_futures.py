"""`comm.submit`: calls that keep their order, and can be waited for or awaited."""

import asyncio
import concurrent.futures

import numpy as np
import pytest

import nccl.core as nc
from support import mock_hip
from support.checks import assert_works, refused
from support.launchers import require_modules
from support.ranks import rank_scripts, run_ranks
from support.scripts import finish
from support.stand_in import on_stand_in


@pytest.mark.kernels
def test_calls_keep_their_order_and_give_their_results(xp):
    def body(comm):
        arrays = [xp.full(count, comm.rank + 1) for count in range(1, 30)]
        futures = [comm.submit(comm.allreduce, each, each, nc.SUM) for each in arrays]
        names = comm.submit(comm.allgather_object, comm.rank)
        assert isinstance(names, concurrent.futures.Future) and names.result(60) == [0, 1]
        assert all(future.done() for future in futures)
        assert [xp.list(each) for each in arrays] == [[3] * count for count in range(1, 30)]
        assert_works(comm)

    run_ranks(2, body)


@pytest.fixture
def pair():
    comms = nc.Communicator.init_all(2)
    yield comms
    for comm in comms:
        comm.abort()


@pytest.mark.host
def test_to_stop_waiting_leaves_the_call_running(pair):
    (comm, late), values = pair, np.ones((2, 1))

    async def main():
        future = comm.submit(comm.allreduce, values[0], values[0], nc.SUM)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.05)
        assert not future.cancel() and not future.done()
        with refused("overtake", "submit"):
            comm.barrier()
        await asyncio.gather(future, late.submit(late.allreduce, values[1], values[1], nc.SUM))

    asyncio.run(main())
    assert (values == 2).all()


@pytest.mark.host
@pytest.mark.parametrize("end", ["abort", "timeout"])
def test_an_abort_or_a_timeout_ends_every_future(pair, end):
    comm, _ = pair
    comm.timeout = 0.2 if end == "timeout" else None
    first, second = comm.submit(comm.barrier), comm.submit(comm.barrier)
    if end == "abort":
        comm.abort()
    assert isinstance(first.exception(60), TimeoutError if comm.timeout else nc.NCCLBaseError)
    assert isinstance(second.exception(60), nc.NcclInvalid) and not comm.is_valid


@pytest.mark.host
def test_the_calls_behind_a_refused_one_are_not_made(pair):
    comm, late = pair
    comm.submit(comm.barrier)
    bad, next_one = comm.submit(comm.send, "text", 1), comm.submit(comm.send, np.ones(1), 1)
    late.barrier()
    assert next_one.exception(60).__cause__ is bad.exception(60)
    assert [call.kind for call in comm.history()] == ["barrier"]


@pytest.mark.host
@pytest.mark.parametrize("wait", ["synchronize", "destroy"])
def test_the_communicators_own_waits_cover_them(pair, wait):
    comm, other = pair
    values = np.zeros(1)
    for number in range(20):
        comm.submit(comm.recv, values, 1)
        other.submit(other.send, np.full(1, float(number)), 0)
    getattr(comm, wait)()
    assert values[0] == 19


def test_only_its_own_methods_can_be_submitted(comm, mem):
    with comm.split(0) as other:
        for method in (print, other.barrier, comm.destroy, None):
            with refused("own collectives"):
                comm.submit(method)
    with refused("stream"):
        comm.submit(comm.send, mem.zeros(1), 0, stream=0)
    with refused("group"), nc.group():
        comm.submit(comm.barrier)


@pytest.mark.kernels
def test_a_process_exits_with_a_call_that_waits():
    join = "comm = nc.Communicator.init(nranks, rank, unique_id); assert_works(comm)\n"
    source = """
import concurrent.futures, contextlib
with contextlib.suppress(concurrent.futures.TimeoutError), comm:
    comm.submit(comm.allreduce, *[mem.zeros(1)] * 2, nc.SUM).result(0.3)
"""
    with rank_scripts(join + source, join + "input()") as (waiter, _):
        finish(waiter, 30)


@on_stand_in()
def test_a_call_waits_for_the_work_that_was_queued_before():
    values = mock_hip.MockArray(np.ones(2))
    with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
        with mock_hip.stuck(0):
            future = comm.submit(comm.allreduce, values, values, nc.SUM)
            assert not concurrent.futures.wait([future], 0.2).done
        future.result(60)


@pytest.mark.gpu
@pytest.mark.kernels
def test_a_call_follows_torchs_current_stream():
    require_modules("torch")

    def body(comm):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            values = torch.zeros(4, device="cuda")
            torch.cuda._sleep(200_000_000)
            values += 1
            comm.submit(comm.allreduce, values, values, nc.SUM).result(60)
        return values.tolist()

    assert run_ranks(2, body) == [[2] * 4] * 2
