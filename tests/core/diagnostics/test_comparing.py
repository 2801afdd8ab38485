"""With nothing set, ranks on one machine compare their calls, and never raise a false alarm."""

import contextlib
import pickle
import re
from unittest import mock

import numpy as np
import pytest

import nccl.core as nc
from nccl import _pages, bindings
from nccl._waiting import wait_until
from nccl.core._engine import engine
from support.checks import assert_works
from support.launchers import NOBODY, skip_without_other_users
from support.ranks import rank_scripts, run_ranks, run_threads, start_ranks
from support.scripts import finish, read_line, run_script

pytestmark = pytest.mark.kernels

# What each rank runs, where `odd` is 1 on the last; and the two sides that every error must show.
DIFFERENCES = {
    "count": (
        "comm.allreduce(*[mem.zeros(2**20 * (1 + odd))] * 2, nc.SUM)",
        ("1,048,576 float32", "2,097,152 float32"),
    ),
    "dtype of one size": (
        "comm.allreduce(*[mem.zeros(4, 'int32' if odd else 'float32')] * 2, nc.SUM)",
        ("4 float32", "4 int32"),
    ),
    "dtypes that travel alike": (
        "comm.broadcast(*[mem.zeros(4, 'uint8' if odd else 'bool')] * 2, 2)",
        ("4 bool", "4 uint8"),
    ),
    "kind": (
        "comm.broadcast(a, a, 0) if odd else comm.allreduce(a, a, nc.SUM)",
        ("allreduce of 6", "broadcast of 6"),
    ),
    "op": ("comm.allreduce(a, a, nc.MAX if odd else nc.SUM)", ("op SUM", "op MAX")),
    "root": ("comm.reduce(a, a, nc.SUM, odd)", ("root 0", "root 1")),
    "layout": (
        "comm.broadcast(*[a.reshape(3, 2).T if odd else a.reshape(2, 3)] * 2, 2)",
        ("root 2\n", "not in C order", "contiguous"),
    ),
    "layout of a send": (
        "comm.send(a.reshape(3, 2).T, 0) if odd else comm.recv(a.reshape(2, 3), 2)",
        ("rank 2: send of 6", "not in C order", "rank 0: recv of 6"),
    ),
    "size of a send": (
        "comm.send(a[:5], 0) if odd else comm.recv(a, 2)",
        ("send of 5", "recv of 6"),
    ),
    "counts": (
        "comm.allgatherv(a[:1], mem.zeros(9), [1 + odd, 1, 1])",
        ("allgatherv of float32", "in its counts"),
    ),
    "counts of a pair": (
        "comm.alltoallv(a, mem.zeros(6), [1 + odd, 1, 1], [1, 1, 1])",
        ("rank 2 sends 2 elements to rank 0, which expects 1",),
    ),
    "in a group": (
        "with nc.group(): comm.reduce(a, a, nc.SUM, 0); comm.reduce(b, b, nc.SUM, odd)",
        ("call 3 ", "root 0", "root 1"),
    ),
    "a barrier": (
        "comm.barrier() if odd else comm.allgather_object(0)",
        ("barrier", "allgather_object"),
    ),
}


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_every_rank_hears_of_both_calls_and_none_gets_wrong_data(mem, kind):
    source, sides = DIFFERENCES[kind]

    def body(comm):
        rank, a, b = comm.rank, mem.full(6, comm.rank + 1), mem.zeros(1)
        comm.name, odd = "tp", rank // 2
        with pytest.raises(nc.RanksDiffer) as caught:
            comm.barrier()  # A slow rank may hear of it here already.
            exec(source, {"comm": comm, "nc": nc, "mem": mem, "a": a, "b": b, "odd": odd})
            comm.synchronize()
            comm.barrier()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, nc.NCCLError) and error.status == nc.Result.InvalidUsage
        assert error.rank == rank and not comm.is_valid
        if "layout" in kind:
            assert mem.list(a) == [rank + 1] * 6
        return str(error)

    for message in run_ranks(3, body, fresh=True):
        assert all(side in message for side in sides), message


def test_float16_is_told_from_bfloat16():
    def body(comm):
        torch = pytest.importorskip("torch")
        dtype = torch.bfloat16 if comm.rank else torch.float16
        values = torch.ones(4, dtype=dtype, device="cpu" if nc.backend() == "host" else "cuda")
        with pytest.raises(nc.RanksDiffer, match=r"rank 0: .* float16.*\n  rank 1: .* bfloat16"):
            comm.allreduce(values, values, nc.SUM)
            comm.synchronize()

    run_ranks(2, body, fresh=True)


@pytest.mark.parametrize("way", ["split", "shrink", "grow"])
def test_children_compare_too(mem, way):
    def body(comm):
        if not nc.supports(way):
            pytest.skip(f"the loaded library lacks {way}")
        if way == "split":
            child = comm.split(0, -comm.rank)
        elif way == "shrink":
            child = comm.shrink([0]) if comm.rank else nc.Communicator()
        else:
            pair = comm.split(0 if comm.rank < 2 else None)
            unique_id = comm.broadcast_object(pair.get_unique_id() if comm.rank == 1 else None, 1)
            child = pair.grow(3, unique_id if comm.rank else None, 2 if comm.rank == 2 else None)
            assert len(set(comm.allgather_object(child._handle.id))) == 1
            pair.destroy()
        if child.is_valid:
            odd = child.rank == child.nranks - 1
            with pytest.raises(nc.RanksDiffer):
                child.allreduce(*[mem.zeros(2, "int32" if odd else "float32")] * 2, nc.SUM)
                child.synchronize()
        comm.barrier()

    run_ranks(3, body, fresh=True)


def test_a_rank_that_makes_some_calls_through_its_ptr_raises_no_alarm(mem):
    def body(comm):
        for count in range(1, 7):
            values = mem.full(count, 1)
            if comm.rank == 0 and count % 2:
                address = nc.buffer.NcclBuffer(values).ptr
                bindings.all_reduce(address, address, count, nc.FLOAT32, nc.SUM, comm.ptr, 0)
            else:
                comm.allreduce(values, values, nc.SUM)
            assert mem.list(values) == [3] * count
        comm.barrier()

    run_ranks(3, body, fresh=True)


@pytest.mark.gpu
def test_a_rank_that_replays_what_another_calls_raises_no_alarm():
    def body(comm):
        torch = pytest.importorskip("torch")
        values, stream, graph = torch.ones(4).cuda(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        for _ in range(80):  # after which the stream needs no ordering, and so gets no event
            comm.allreduce(values, values, nc.MAX, stream)
        with torch.cuda.graph(graph, stream=stream):
            comm.allreduce(values, values, nc.SUM, stream)
        with torch.cuda.stream(stream):
            for _ in range(3):
                graph.replay() if comm.rank else comm.allreduce(values, values, nc.SUM, stream)
        comm.barrier()
        return values.tolist()

    assert run_ranks(2, body, fresh=True) == [[8] * 4] * 2


@pytest.mark.host
@pytest.mark.parametrize("differs", [False, True])
@pytest.mark.parametrize("kind", ["collectives", "sends"])
def test_a_rank_that_is_a_whole_ring_ahead(kind, differs):
    comms, empty, odd = nc.Communicator.init_all(2), np.ones(0), np.ones(0, "i8")
    with pytest.raises(nc.RanksDiffer) if differs else contextlib.nullcontext(), nc.group():
        for comm in comms:
            for number in range(40_000 if kind == "collectives" else 1500):
                values = odd if differs and comm.rank and number == 7 else empty
                if kind == "collectives":
                    comm.allreduce(values, values, nc.SUM)
                else:
                    (comm.recv if comm.rank else comm.send)(values, 1 - comm.rank)
    assert [comm.is_valid for comm in comms] == [not differs] * 2
    for comm in comms:
        comm.destroy()


@pytest.mark.host
def test_a_call_that_only_one_rank_drops_is_not_counted():
    def body(comm):
        values = np.ones(2)
        if comm.rank:
            with pytest.raises(KeyError), nc.group():
                comm.allreduce(values, values, nc.MAX)
                raise KeyError
            with pytest.raises(nc.NcclInvalid):
                comm.allreduce(values, values[:1], nc.SUM)
        assert_works(comm)
        if comm.rank == 0:
            with pytest.raises(nc.NCCLError):  # This time it is the library that refuses.
                comm.allreduce(values, values, 99)
        else:
            assert wait_until(lambda: not comm._handle.seating.neighbours()[0][0].counted, 60)
        assert_works(comm)

    run_ranks(2, body)


@pytest.mark.host
@pytest.mark.needs("revoke")
def test_a_call_that_a_revoke_has_stopped_is_not_compared():
    comms = nc.Communicator.init_all(2)
    stopped = comms[0].submit(comms[0].barrier)
    assert wait_until(comms[0].history, 60)
    for comm in comms:
        comm.revoke()
    assert stopped.exception(60)

    def body(rank):
        with comms[rank]:
            try:
                comms[rank].split(0).destroy()
            except nc.NCCLError as error:
                return error

    # If the call had entered the host backend by the revoke, that refuses to split.
    for error in filter(None, run_threads(2, body)):
        assert not isinstance(error, nc.RanksDiffer)
        assert "revoked" in str(error)


@pytest.mark.host
def test_layouts_of_one_size_are_told_apart_in_a_call_with_counts():
    def body(comm):
        part = np.zeros((15, 4) if comm.rank else (0, 3), order="F")
        with pytest.raises(nc.RanksDiffer, match="layouts"):
            comm.gatherv(part, np.zeros((20, 3), order="F"), [0, 60], 0)

    run_ranks(2, body)


@pytest.mark.host
def test_a_send_may_pass_a_gather_that_goes_the_other_way():
    def body(comm):
        with nc.group():
            if comm.rank == 0:
                comm.send(np.ones(3), 1)
            comm.gatherv(np.ones(1), np.ones(2), [1, 1], 0)
            if comm.rank == 1:
                comm.recv(received := np.zeros(3), 0)
        assert comm.rank == 0 or received.all()

    run_ranks(2, body)


class Store(dict):
    set = dict.__setitem__


@pytest.mark.host
@pytest.mark.thread_unsafe("it patches a module")
@pytest.mark.parametrize("wait", ["barrier()", "allgather_object(0)"])
@pytest.mark.parametrize("call", [None, "broadcast", "send"])
def test_with_no_page_the_job_runs_and_its_next_barrier_compares(call, wait):
    store = Store()

    def body(rank):
        with nc.Communicator.from_store(store, rank, 2, timeout=60) as comm:
            values = np.ones(2, "u2" if rank and call else "i2")  # alike to the library
            if call != "send":
                comm.broadcast(values, values, 0)
            if call != "broadcast":
                comm.recv(values, 0) if rank else comm.send(values, 1)
            with pytest.raises(nc.RanksDiffer) if call else contextlib.nullcontext():
                eval(f"comm.{wait}")

    with mock.patch.object(_pages, "create", side_effect=PermissionError("not here")):
        assert "not here" in str(_pages.obstacle())
        run_threads(2, body)
    assert _pages.obstacle() is None


@pytest.mark.host
def test_another_user_can_neither_fetch_nor_supply_a_page():
    skip_without_other_users()
    source = f"""
        import array, os, socket, pytest
        from nccl import _pages
        ours, theirs = (_pages.key_for(os.urandom(8)) for _ in range(2))
        server = _pages.Server(ours, _pages.create(4096))
        os.seteuid({NOBODY})
        (stranger := socket.socket(socket.AF_UNIX)).bind(f"\\0{{_pages.NAME}}-{{theirs}}")
        stranger.listen()
        os.seteuid(0)
        with pytest.raises(PermissionError):
            _pages.fetch(theirs)
        if os.fork() == 0:
            os.setuid({NOBODY})
            (asker := socket.socket(socket.AF_UNIX)).connect(f"\\0{{_pages.NAME}}-{{ours}}")
            os._exit(socket.recv_fds(asker, 1, 1)[:2] != (b"", []) or any(_pages.of_this_user()))
        assert os.wait()[1] == 0 and _pages.fetch(ours)
        """
    run_script(source)


@pytest.mark.host
def test_nothing_is_left_of_a_page_when_its_rank_is_killed_while_joining():
    def names():
        with open("/proc/net/unix") as table:
            return set(re.findall(rf"@{_pages.NAME}-\w+", table.read()))

    source = """
        import threading
        from nccl._waiting import wait_until
        comm = nc.Communicator()
        threading.Thread(target=comm.initialize, args=(2, 0, unique_id)).start()
        wait_until(lambda: comm._handle.seating.about.locks, 60)
        print(comm._handle.seating.key)
        """
    with rank_scripts(source) as (process,):
        name = f"@{_pages.NAME}-{read_line(process)}"
        assert name in names()
    assert name not in names()


@pytest.mark.host
def test_closed_communicators_keep_no_descriptor():
    source = """
        import os
        def descriptors():
            for _ in range(5):
                unique_id = nc.get_unique_id()
                with nc.group():
                    kept.extend(nc.Communicator.init(2, r, unique_id) for r in range(2))
                kept[-1].destroy(), kept[-2].abort()
            return len(os.listdir("/proc/self/fd"))
        kept = []
        assert descriptors() == descriptors()
        """
    with rank_scripts(source) as (process,):
        finish(process)


@pytest.mark.host
def test_ranks_beyond_the_seats_of_a_page_go_without(monkeypatch):
    real = engine.Page
    monkeypatch.setattr("nccl.core._diagnostics.seating.page_size", lambda _: engine.page_size(2))
    monkeypatch.setattr("nccl.core._diagnostics.seating.Page", lambda fd, n=0: real(fd, min(n, 2)))

    def body(rank, nranks, unique_id):
        with nc.Communicator.init(nranks, rank, unique_id) as comm:
            comm.sendrecv(np.ones(1), (rank + 1) % 3, np.ones(1), (rank - 1) % 3)
            assert_works(comm)
            return len(comm._handle.seating.neighbours())

    assert sorted(start_ranks(3, body)) == [0, 1, 1]
