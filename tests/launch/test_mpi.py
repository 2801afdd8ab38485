"""Run by `mpirun -np N pytest -m mpi tests/`: every rank runs every test."""

import pytest

import nccl.core as nccl
from nccl._launch import gpus

pytestmark = [pytest.mark.mpi, pytest.mark.thread_unsafe(reason="MPI's collectives are ordered")]


@pytest.fixture
def world(monkeypatch):
    from mpi4py import MPI

    monkeypatch.setenv("NCCL4PY_SHARE_GPU", "1")
    gpus.separate_nodes_if_asked()  # Before the library first reads its node's name.
    if MPI.COMM_WORLD.size < 2:
        pytest.skip("needs two ranks or more")
    return MPI.COMM_WORLD


def total(comm, mem, value):
    values = mem.full(2, value)
    comm.allreduce(values, values, nccl.SUM)
    comm.synchronize()
    return mem.list(values)[0]


@pytest.mark.parametrize("constructor", ["from_mpi", "from_env"])
def test_twice_gives_two_communicators_in_mpi_order(world, mem, constructor):
    create = getattr(nccl.Communicator, constructor)
    with create() as first, create(config=nccl.NCCLConfig(), timeout=60) as second:
        assert first.ptr != second.ptr
        for comm in (first, second):
            assert (comm.rank, comm.nranks) == (world.rank, world.size)
            assert total(comm, mem, world.rank + 1) == world.allreduce(world.rank + 1)


def test_a_split_and_reordered_mpi_communicator(world, mem):
    part = world.Split(world.rank % 2, key=-world.rank)
    with nccl.Communicator.from_mpi(part) as comm:
        assert (comm.rank, comm.nranks) == (part.rank, part.size)
        assert total(comm, mem, world.rank) == part.allreduce(world.rank)
    part.Free()


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_failure_before_init_reaches_every_rank(world, culprit):
    guilty = world.rank == culprit
    with pytest.raises(nccl.NcclInvalid if guilty else RuntimeError, match="config must be"):
        nccl.Communicator.from_mpi(config="fast" if guilty else None, timeout=60)


def test_a_failure_inside_init_reaches_every_rank(world, monkeypatch):
    def fail(*args, **kwargs):
        raise MemoryError("made up")

    if world.rank == 1:
        monkeypatch.setattr(nccl.Communicator, "init", fail)
    with pytest.raises(MemoryError if world.rank == 1 else RuntimeError, match="made up"):
        nccl.Communicator.from_mpi(timeout=60)
    world.Barrier()


def test_the_timeout_covers_the_exchange(world):
    comm = world.Dup()
    if world.rank != 0:
        with pytest.raises(TimeoutError, match=f"all {world.size} MPI ranks"):
            nccl.Communicator.from_mpi(comm, timeout=0.2)
    world.Barrier()
    if world.rank == 0:
        comm.Idup()[1].Wait()  # Completes what the others left, so that MPI can finalize.
    world.Barrier()


def test_what_is_not_a_communicator(world):
    from mpi4py import MPI

    for wrong in (MPI.COMM_NULL, 0, "world"):
        with pytest.raises(nccl.NcclInvalid, match="intracommunicator"):
            nccl.Communicator.from_mpi(wrong)
