"""What ports from mpi4py need: rooted calls with counts, single numbers, and more object calls."""

import contextlib
import math
import pickle
import threading

import numpy as np
import pytest

import nccl.core as nc
from support.checks import assert_works, refused
from support.ranks import run_ranks

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("nranks", [1, 3])
@pytest.mark.parametrize("way", ["apart", "in place", "with gaps", "grouped"])
def test_gatherv_and_scatterv_undo_each_other(xp, nranks, way):
    counts, root = [2, 0, 3][:nranks], nranks - 1
    displs = [6, 0, 1][:nranks] if way == "with gaps" else None
    starts = displs or np.cumsum([0, *counts]).tolist()

    def body(comm):
        own, is_root = (
            slice(starts[comm.rank], starts[comm.rank] + counts[comm.rank]),
            comm.rank == root,
        )
        whole, right = xp.zeros(8) if is_root else None, np.zeros(8)
        for rank, count in enumerate(counts):
            right[starts[rank] : starts[rank] + count] = 10 * rank + 1 + np.arange(count)
        part, back = xp.array(right[own].astype("f4")), xp.zeros(counts[comm.rank])
        if way == "in place" and is_root:
            whole[own] = part
            part = back = whole[own]
        for call, arrays in [(comm.gatherv, (part, whole)), (comm.scatterv, (whole, back))]:
            with nc.group() if way == "grouped" else contextlib.nullcontext():
                call(*arrays, counts if is_root else None, root, displs)
        assert xp.list(back) == right[own].tolist()
        assert not is_root or xp.list(whole) == right.tolist()
        assert [str(call) for call in comm.history()[-2:]] == [
            f"{kind} of float32, root {root}" for kind in ("gatherv", "scatterv")
        ]

    run_ranks(nranks, body)


def test_the_roots_arguments_are_checked(mem):
    def body(comm):
        part, whole, root = mem.zeros(2), mem.zeros(4), comm.rank
        for words, arguments in [
            ("one integer for each", (part, whole, None, root)),
            ("too few", (part, whole, [2, 3], root)),
            ("exactly 1", (part, whole, [1, 1], root)),
            ("overlap", (part, whole, [2, 2], root, [0, 1])),
            ("this rank's block", (whole[1:3], whole, [2, 2], root)),
            ("dtype", (part, mem.zeros(4, "int32"), [2, 2], root)),
            ("root", (part, whole, [2, 2], 2)),
        ]:
            with refused(words):
                comm.gatherv(*arguments)
        with refused("C order"):
            comm.scatterv(whole.reshape(2, 2).T, part, [2, 2], root)

    run_ranks(2, body)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("comm.gatherv(mem.zeros(1), mem.zeros(3), [1, 2], 0)", "rank 1 sends 1 .* expects 2"),
        ("comm.scatterv(mem.zeros(2), mem.zeros(1), [1, 1], comm.rank)", "root 0\n.*root 1"),
        (
            "comm.send_object(0, 0) if comm.rank else comm.recv(mem.zeros(8, 'uint8'), 1)",
            "send_obj",
        ),
        ("comm.barrier() if comm.rank else comm.allreduce_scalar(0, nc.SUM)", "allreduce_scalar"),
        (
            "with nc.group():\n a, b, c = mem.zeros(1), mem.zeros(1), mem.zeros(2)\n"
            " if comm.rank: comm.send(b, 0)\n comm.gatherv(a, c, [1, 1], 0)\n"
            " if not comm.rank: comm.recv(b, 1)",
            "same side of this call",
        ),
    ],
    ids=["count", "root", "an object for an array", "a number", "a send that overtakes"],
)
def test_the_ranks_compare_them(mem, source, words):
    def body(comm):
        with pytest.raises(nc.RanksDiffer, match=words):
            exec(source, {"comm": comm, "mem": mem, "nc": nc})
            comm.barrier()

    run_ranks(2, body, fresh=True)


def test_numbers_are_combined_as_python_would(mem):
    def body(comm):
        def reduced(op, *values):
            return comm.allreduce_scalar(values[comm.rank], op)

        assert repr(reduced(nc.SUM, 1, 2)) == "3" and reduced(nc.SUM, 0, 0.5) == 0.5
        assert reduced(nc.PROD, 2**100, -(2**100)) == -(2**200) and reduced(nc.AVG, 1, 2) == 1.5
        assert reduced(nc.MAX, False, True) is True and reduced(nc.SUM, True, True) == 2
        assert math.isnan(reduced(nc.MIN, 1, math.nan)) and reduced(nc.SUM, 1j, 1) == 1 + 1j
        assert reduced(nc.SUM, np.float32(0.5), mem.full(1, 2)) == 2.5
        assert comm.history()[-1].kind == "allreduce_scalar"
        with pytest.raises(nc.RanksDiffer, match=r"op SUM.*MAX"):
            comm.allreduce_scalar(1, [nc.SUM, nc.MAX][comm.rank])
        for value, op in [
            ("1", nc.SUM),
            (np.ones(2), nc.SUM),
            (1, "sum"),
            (1j, nc.MAX),
            (2**175, 0),
        ]:
            with refused():
                comm.allreduce_scalar(value, op)
        assert_works(comm)

    run_ranks(2, body)


def test_objects_are_sent_and_scattered():
    def body(comm):
        parts = [None, "x" * 300_000, {"a": 1}]
        assert comm.scatter_object(parts if comm.rank == 1 else None, 1) == parts[comm.rank]
        for part in parts:
            if comm.rank == 0:
                comm.send_object(part, 2)
            elif comm.rank == 2:
                assert comm.recv_object(0) == part
        with refused("itself"):
            comm.send_object(0, comm.rank)
        return comm.history()[-1].kind

    assert run_ranks(3, body) == ["send_object", "scatter_object", "recv_object"]


def test_what_cannot_be_sent_is_an_error_on_both_sides():
    def body(comm):
        with pytest.raises(pickle.PicklingError, match=r"rank 1 .*lock"):
            comm.send_object(threading.Lock(), 0) if comm.rank else comm.recv_object(1)
        with pytest.raises(pickle.PicklingError, match="a list of 2 objects"):
            comm.scatter_object([1, 2, 3])
        assert_works(comm)

    run_ranks(2, body)
