"""barrier, sendrecv, local_rank and the calls on objects."""

import pickle
import threading

import numpy as np
import pytest

import nccl.core as nc
from nccl._waiting import wait_until
from support.checks import assert_works, refused
from support.ranks import run_ranks, run_threads
from support.scripts import run_script

pytestmark = pytest.mark.kernels


@pytest.mark.host
def test_a_barrier_holds_until_the_last_rank_comes():
    comms, passed = nc.Communicator.init_all(3), []

    def body(rank):
        if rank == 2:
            assert wait_until(lambda: all(comm.history() for comm in comms[:2]), 60)
            assert not passed
        with comms[rank] as comm:
            comm.barrier()
            passed.append(rank)

    run_threads(3, body)
    assert len(passed) == 3


def test_a_barrier_ends_the_communicators_work(mem):
    def body(comm):
        values = mem.full(3, 1)
        comm.allreduce(values, values, nc.SUM)
        comm.barrier()
        return {call.progress for call in comm.history()}

    assert run_ranks(2, body, fresh=True) == [{"finished"}] * 2


@pytest.mark.host
def test_a_barrier_takes_a_timeout():
    comm, idle = nc.Communicator.init_all(2)
    with pytest.raises(TimeoutError):
        comm.barrier(timeout=0.05)
    assert not comm.is_valid
    idle.abort()


def test_sendrecv_round_a_ring_and_along_a_line(xp):
    def body(comm):
        mine, ring, line = xp.full(2, comm.rank + 1), xp.zeros(2), xp.zeros(2)
        comm.sendrecv(mine, (comm.rank + 1) % 3, ring, np.int64((comm.rank - 1) % 3))
        comm.sendrecv(mine, [1, 2, None][comm.rank], line, [None, 0, 1][comm.rank])
        return xp.list(ring)[0], xp.list(line)[0]

    assert run_ranks(3, body) == [(3, 0), (1, 1), (2, 2)]


def test_sendrecv_refuses_before_either_half_runs(comm, mem):
    values = mem.zeros(3)
    with refused("overlap"):
        comm.sendrecv(values[:2], 0, values[1:], 0)
    with refused("source"):
        comm.sendrecv(values[:1], 0, values[1:2], 1)
    assert not comm.history()


def test_sendrecv_joins_an_open_group(comm, mem):
    first, second = mem.zeros(2), mem.zeros(2)
    with pytest.raises(KeyError), nc.group():
        comm.sendrecv(mem.full(2, 1), 0, first, 0)
        raise KeyError
    with nc.group():
        comm.sendrecv(mem.full(2, 2), 0, second, 0)
    assert mem.list(first) + mem.list(second) == [0, 0, 2, 2]


@pytest.mark.host
def test_a_sendrecv_that_fails_names_both_halves(mem):
    with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
        with pytest.raises(nc.NCCLError, match=r"send of 2 .*\n.*recv of 3 "):
            comm.sendrecv(mem.zeros(2), 0, mem.zeros(3), 0)
        assert [call.progress for call in comm.history()] == ["failed"] * 2


def test_local_rank():
    def body(comm):
        with comm.split(0, -comm.rank) as reverse:
            return comm.local_rank, reverse.local_rank

    assert run_ranks(2, body) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("size", [0, 1, 20_000_000])
def test_objects_of_any_size_arrive_as_copies(size):
    def body(comm):
        def own(rank):
            return {"rank": rank, "data": b"x" * (size * (rank == 1) + rank)}

        mine, everyones = own(comm.rank), [own(rank) for rank in range(comm.nranks)]
        spread = comm.broadcast_object(mine if comm.rank == 1 else threading.Lock(), 1)
        assert spread == own(1) and spread is not mine
        assert comm.allgather_object(mine) == everyones
        assert comm.gather_object(mine, 2) == (everyones if comm.rank == 2 else None)
        assert comm.broadcast_object(None) is None

    run_ranks(3, body)


def test_objects_on_one_rank(comm):
    assert comm.broadcast_object([1]) == [1]
    assert comm.allgather_object("a") == comm.gather_object("a") == ["a"]


@pytest.mark.parametrize("name", ["broadcast_object", "allgather_object", "gather_object"])
def test_an_object_that_cannot_be_pickled_is_an_error_on_every_rank(name):
    def body(comm):
        root = [] if name == "allgather_object" else [1]
        with pytest.raises(pickle.PicklingError, match=r"rank 1 could not.*lock"):
            getattr(comm, name)(threading.Lock() if comm.rank else 0, *root)
        assert_works(comm)

    run_ranks(3, body)


def test_calls_that_wait_are_refused_in_a_group(comm):
    for use in (comm.barrier, lambda: comm.allgather_object(1), lambda: comm.gather_object(1)):
        with refused("group"), nc.group():
            use()
    with refused("root"):
        comm.broadcast_object(1, 1)


def test_the_history_has_the_programs_own_calls(comm, mem):
    comm.barrier()
    comm.allgather_object(1)
    comm.allreduce(values := mem.zeros(2), values, nc.SUM)
    called = [str(call) for call in comm.history()]
    assert called == ["barrier", *["allgather_object"] * 2, "allreduce of 2 float32, op SUM"]


@pytest.mark.slow
@pytest.mark.host
def test_they_work_in_a_compiled_function():
    pytest.importorskip("torch")
    source = """
        import torch, nccl.core as nc
        comm = nc.Communicator.from_env()

        @torch.compile(backend="eager")
        def step(x):
            comm.barrier()
            gathered = comm.allgather_object(4) + comm.gather_object(5)
            return x + comm.broadcast_object(3) + sum(gathered)

        assert [step(torch.ones(1)).item() for _ in range(2)] == [13, 13]
        """
    run_script(source)
