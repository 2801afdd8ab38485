"""`comm.reproducible`: every reduction gives the bits of the host backend."""

import contextlib
import functools

import numpy as np
import pytest

import nccl.core as nc
from support import mock_hip, on_mock_gpus
from support.arrays import dtype_named
from support.checks import refused
from support.launchers import require_modules
from support.ranks import run_ranks
from support.stand_in import on_stand_in

FLOATS = ["float16", "bfloat16", "float32", "float64"]
OPS = ["SUM", "AVG", "PROD", "MAX", "MIN"]
KINDS = ["allreduce", "in place", "reduce", "reduce_scatter", "reduce_scatterv"]


def inputs_of(nranks, count, dtype, seed=0):
    """Numbers of many sizes, so that the order of their additions shows."""
    draw = np.random.default_rng([seed, count])
    values = draw.standard_normal((nranks, count)) * 2.0 ** draw.integers(-4, 4, (nranks, count))
    return values.astype("f8" if dtype == "float64" else "f4").astype(dtype_named(dtype))


def in_rank_order(inputs, op):
    wide = inputs.astype("f8" if inputs.itemsize == 8 else "f4")
    join = {"PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum}.get(op, np.add)
    total = functools.reduce(join, wide)
    return (total / total.dtype.type(len(inputs)) if op == "AVG" else total).astype(inputs.dtype)


def check(comm, upload, download, kind, count, dtype, op, grouped):
    """`upload` gives an array and what a call is to get for it."""
    inputs = inputs_of(comm.nranks, count * comm.nranks, dtype)
    right, counts = in_rank_order(inputs, op), [count] * comm.nranks
    if kind == "reduce_scatterv":
        counts[:2] = 0, 2 * count
    if "scatter" in kind:
        right = np.split(right, np.cumsum(counts))[comm.rank]
    sent = upload(inputs[comm.rank], dtype)
    received = sent if kind == "in place" else upload(np.zeros_like(right), dtype)
    more = {"reduce": (getattr(nc, op), 1), "reduce_scatterv": (counts, getattr(nc, op))}
    with nc.group() if grouped else contextlib.nullcontext():
        method = getattr(comm, "allreduce" if kind == "in place" else kind)
        method(sent[1], received[1], *more.get(kind, [getattr(nc, op)]))
    if kind != "reduce" or comm.rank == 1:
        assert download(received[0]).tobytes() == right.tobytes(), (kind, count, dtype, op, grouped)


def check_all(comm, upload, download, dtypes=FLOATS):
    comm.reproducible = True
    cases = [(k, n, g) for k in KINDS for n, g in [(1, False), (37, True), (60_001, False)]]
    for number, (kind, count, grouped) in enumerate(cases):
        for shift, dtype in enumerate(dtypes):
            op = OPS[(number + number // 5 + shift) % len(OPS)]
            check(comm, upload, download, kind, count, dtype, op, grouped)


@pytest.mark.kernels
def test_every_kind_of_reduction_is_in_rank_order(xp):
    def body(comm):
        def upload(values, dtype):
            return (xp.array(values),) * 2

        check_all(comm, upload, xp.numpy, [each for each in FLOATS if xp.has(dtype_named(each))])

    run_ranks(3, body, fresh=True)


@on_stand_in()
def test_with_no_framework_the_cpu_does_the_arithmetic():
    def body(comm):
        check_all(comm, on_mock_gpus.on_gpu, np.asarray)
        assert {call.kind for call in comm.history()} == set(KINDS) - {"in place"}

    on_mock_gpus.on_ranks(3, body)


@on_stand_in()
def test_what_cannot_repeat_is_refused():
    def body(comm):
        comm.reproducible = True
        _, values = on_mock_gpus.on_gpu([1], "float32")
        with comm.create_pre_mul_sum(2.0, nc.FLOAT32) as op, refused("scale sendbuf yourself"):
            comm.allreduce(values, values, op)
        with refused("add the bias yourself"):
            comm.allreduce_with_bias(values, values, on_mock_gpus.on_gpu([1], "float32")[1], nc.SUM)
        with refused("fp8"):
            comm.allreduce(*[on_mock_gpus.on_gpu([1], "float8_e4m3fnuz")[1]] * 2, nc.SUM)
        with mock_hip.capturing(stream := mock_hip.new_stream()), refused("capture"):
            comm.allreduce(values, values, nc.SUM, stream)

    on_mock_gpus.on_ranks(2, body)


@pytest.mark.kernels
@pytest.mark.parametrize("difference", ["reproducible\n", "reproducible and grouped"])
def test_ranks_must_agree_on_it(mem, difference):
    def body(comm):
        comm.reproducible = comm.rank == 0 or "grouped" in difference
        with pytest.raises(nc.RanksDiffer, match=difference):
            with nc.group() if comm.rank and comm.reproducible else contextlib.nullcontext():
                comm.allreduce(*[mem.zeros(2)] * 2, nc.SUM)
            comm.synchronize()

    run_ranks(2, body, fresh=True)


def test_children_inherit_it(comm):
    with refused("True or False"):
        comm.reproducible = "no"
    comm.reproducible = True
    with comm.split(0) as child:
        assert child.reproducible


@pytest.mark.gpu
@pytest.mark.kernels
def test_a_graph_can_capture_it():
    require_modules("torch")

    def body(comm):
        import torch

        comm.reproducible = True
        for count in (5, 400_000):
            values, graph = torch.zeros(count).cuda(), torch.cuda.CUDAGraph()
            comm.allreduce(values, values, nc.SUM)
            with torch.cuda.graph(graph):
                comm.allreduce(values, values, nc.SUM, nc.CURRENT_STREAM)
            for seed in range(2):
                inputs = inputs_of(comm.nranks, count, "float32", seed)
                values.copy_(torch.from_numpy(inputs[comm.rank]))
                graph.replay()
                assert values.cpu().numpy().tobytes() == in_rank_order(inputs, "SUM").tobytes()

    run_ranks(3, body, fresh=True)
