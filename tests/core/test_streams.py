"""Streams and graphs on a GPU."""

import pytest

import nccl.core as nc
from support.arrays import CUPY, TORCH
from support.checks import assert_works
from support.ranks import run_ranks

pytestmark = pytest.mark.gpu

DELAY = 400_000_000  # GPU cycles: long enough that a call on another stream would run first.


@pytest.mark.parametrize("form", ["current", "integer", "object"])
def test_call_runs_in_order_on_a_torch_stream(form):
    pytest.importorskip("torch")

    def body(comm):
        import torch

        send, recv, side = TORCH.zeros(4), TORCH.zeros(4), torch.cuda.Stream()
        stream = {"current": nc.CURRENT_STREAM, "integer": side.cuda_stream, "object": side}[form]
        for value in (1, 2):  # The first round loads kernels, which synchronises the device.
            with torch.cuda.stream(side):
                torch.cuda._sleep(DELAY)
                send.fill_(value)
                comm.allreduce(send, recv, nc.SUM, stream=stream)
                comm.synchronize(side)
                assert side.query()
            assert TORCH.list(recv) == [value] * 4

    run_ranks(1, body)


def test_no_stream_means_the_null_stream():
    pytest.importorskip("torch")

    def body(comm):
        import torch

        send, recv, side = TORCH.full(4, 1), TORCH.zeros(4), torch.cuda.Stream()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(5 * DELAY)
            comm.allreduce(send, recv, nc.SUM)
        assert recv.tolist() == [1] * 4 and not side.query()
        side.synchronize()

    run_ranks(1, body)


def test_current_stream_is_read_at_the_call_not_at_the_end_of_the_group():
    pytest.importorskip("torch")

    def body(comm):
        import torch

        send, recv, side = TORCH.zeros(4), TORCH.zeros(4), torch.cuda.Stream()
        for value in (1, 2):
            with nc.group(), torch.cuda.stream(side):
                torch.cuda._sleep(DELAY)
                send.fill_(value)
                comm.allreduce(send, recv, nc.SUM, stream=nc.CURRENT_STREAM)
            assert TORCH.list(recv) == [value] * 4

    run_ranks(1, body)


@pytest.mark.parametrize("form", ["current", "object"])
def test_call_goes_to_a_cupy_stream(form):
    pytest.importorskip("cupy")

    def body(comm):
        import cupy

        send, recv = CUPY.full(4, 3), CUPY.zeros(4)
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as side:
            # A capture shows which stream got the call: only that one holds it back.
            side.begin_capture()
            comm.allreduce(
                send, recv, nc.SUM, stream=side if form == "object" else nc.CURRENT_STREAM
            )
            graph = side.end_capture()
            assert CUPY.list(recv) == [0] * 4
            graph.launch()
            assert CUPY.list(recv) == [3] * 4

    run_ranks(1, body, fresh=True)


def test_torch_graph_is_captured_and_replayed():
    pytest.importorskip("torch")

    def body(comm):
        import torch

        values, total, theirs = TORCH.zeros(4), TORCH.zeros(4), TORCH.zeros(4)

        def step():
            comm.allreduce(values, total, nc.SUM, stream=nc.CURRENT_STREAM)
            with nc.group():
                comm.send(values, 1 - comm.rank, stream=nc.CURRENT_STREAM)
                comm.recv(theirs, 1 - comm.rank, stream=nc.CURRENT_STREAM)
            total.add_(theirs)

        step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        results = []
        for scale in (1, 10):
            values.fill_(scale * (comm.rank + 1))
            graph.replay()
            results.append(TORCH.list(total)[0])
        graph.reset()  # Destroying a communicator waits for its graphs.
        assert_works(comm)
        return results

    assert run_ranks(2, body, fresh=True) == [[5, 50], [4, 40]]
