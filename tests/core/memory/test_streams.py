"""Streams and graphs on a GPU."""

import contextlib
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

import nccl.core as nc
from nccl._waiting import wait_until
from support import reference
from support.arrays import CUPY, TORCH, default_arrays
from support.checks import assert_works, refused
from support.ranks import run_ranks

pytestmark = pytest.mark.gpu

DELAY = 400_000_000  # GPU cycles: long enough that a call on another stream would run first.


def maybe_group(grouped):
    return nc.group() if grouped else contextlib.nullcontext()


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


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("writer", ["current", "null"])
@pytest.mark.parametrize("reader", ["current", "null", "synchronize"])
def test_no_stream_keeps_order_with_the_current_and_the_null_stream(grouped, writer, reader):
    pytest.importorskip("torch")

    def body(comm):
        import torch

        values, side = TORCH.zeros(4), torch.cuda.Stream()
        streams = {"current": side, "null": torch.cuda.default_stream()}
        # The first round loads kernels, which synchronises the device. In the last, the stream has
        # had so many calls that they take the quick path.
        for earlier_calls in (0, 0, 70):
            with torch.cuda.stream(side):
                for _ in range(earlier_calls):
                    comm.allreduce(values[:0], values[:0], nc.SUM)
            values.zero_()
            torch.cuda.synchronize()
            with torch.cuda.stream(streams[writer]):
                torch.cuda._sleep(DELAY // 4)
                values.fill_(1)
            with maybe_group(grouped), torch.cuda.stream(side):
                comm.allreduce(values, values, nc.SUM)
            if reader == "synchronize":
                comm.synchronize()
            with torch.cuda.stream(streams.get(reader) or torch.cuda.Stream()):
                assert values.tolist() == [2] * 4

    run_ranks(2, body)


def test_no_stream_keeps_order_with_cupys_current_stream():
    pytest.importorskip("cupy")

    def body(comm):
        import cupy

        source = "long long start = clock64(); while (clock64() - start < n); y = 1"
        slow_fill = cupy.ElementwiseKernel("int64 n", "float32 y", source, "slow_fill")
        for _ in range(2):
            with cupy.cuda.Stream(non_blocking=True):
                values = cupy.zeros(4, "float32")
                slow_fill(DELAY, values)
                comm.allreduce(values, values, nc.SUM)
                assert values.tolist() == [2] * 4

    run_ranks(2, body)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("form", ["other", "raw", "current", "none"])
def test_memory_is_not_handed_out_while_a_call_uses_it(grouped, form):
    pytest.importorskip("torch")

    def body(comm):
        import torch

        side, total = torch.cuda.Stream(), TORCH.zeros(1 << 18)
        stream = {"other": side, "raw": side.cuda_stream, "current": nc.CURRENT_STREAM}.get(form)
        for _ in range(3):
            values = torch.ones(1 << 18, device="cuda")
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(DELAY // 4)
            current = side if form in ("current", "none") else None
            with torch.cuda.stream(current), maybe_group(grouped):
                comm.allreduce(values, total, nc.SUM, stream)
            del values
            others = [torch.full((1 << 18,), 100.0, device="cuda") for _ in range(8)]
            assert set(TORCH.list(total)) == {2}
            del others

    run_ranks(2, body)


@pytest.mark.parametrize("calls_before", [0, 100])
@pytest.mark.parametrize("form", ["object", "raw", "current", "none", "null"])
def test_a_storage_that_is_freed_and_grown_again_is_protected_each_time(form, calls_before):
    pytest.importorskip("torch")

    def body(comm):
        import torch

        side, total = torch.cuda.Stream(), TORCH.zeros(1 << 18)
        runs_on = torch.cuda.default_stream() if form == "null" else side
        made_on = side if form == "null" else torch.cuda.default_stream()
        stream = {"object": side, "raw": side.cuda_stream, "current": nc.CURRENT_STREAM}.get(form)
        current = made_on if form in ("object", "raw") else runs_on
        with torch.cuda.stream(made_on):
            values = torch.ones_like(total)
        with torch.cuda.stream(current):
            for _ in range(calls_before):
                comm.allreduce(total[:0], total[:0], nc.SUM, stream)
        for _ in range(4):
            with torch.cuda.stream(made_on):
                values.untyped_storage().resize_(4 << 18)
                values.fill_(1)
            torch.cuda.synchronize()
            with torch.cuda.stream(runs_on):
                torch.cuda._sleep(DELAY // 4)
            with torch.cuda.stream(current):
                comm.allreduce(values, total, nc.SUM, stream)
            values.untyped_storage().resize_(0)
            with torch.cuda.stream(made_on):
                others = [torch.full_like(total, 100.0) for _ in range(8)]
            assert set(TORCH.list(total)) == {2}
            del others

    run_ranks(2, body)


@pytest.mark.parametrize("size", [1 << 10, 1 << 22])
@pytest.mark.parametrize("form", ["object", "current", "none", "null"])
def test_a_cupy_array_from_another_stream_is_not_handed_out_while_a_call_uses_it(form, size):
    pytest.importorskip("cupy")

    def body(comm):
        import cupy

        source = "long long start = clock64(); while (clock64() - start < n); y = 1"
        delay = cupy.ElementwiseKernel("int64 n", "float32 y", source, "delay")
        made_on, side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        runs_on = cupy.cuda.Stream.null if form == "null" else side
        stream = {"object": side, "current": nc.CURRENT_STREAM}.get(form)
        total, spare = CUPY.zeros(size), CUPY.zeros(1)
        with runs_on:
            for _ in range(100):
                comm.allreduce(spare[:0], spare[:0], nc.SUM, stream)
        for _ in range(3):
            with made_on:
                values = cupy.ones(size, "float32")
            cupy.cuda.Device().synchronize()
            with runs_on:
                delay(DELAY // 4, spare)
                comm.allreduce(values, total, nc.SUM, stream)
            del values
            with made_on:
                others = [cupy.full(size, 100, "float32") for _ in range(4)]
            assert set(np.unique(CUPY.numpy(total))) == {2}
            del others

    run_ranks(2, body)


def test_cupys_memory_is_not_kept_without_bound():
    pytest.importorskip("cupy")

    def body(comm):
        import cupy

        pool = cupy.get_default_memory_pool()
        before = pool.used_bytes()
        for _ in range(100):
            values = cupy.ones(1 << 18, "float32")
            comm.allreduce(values, values, nc.SUM)
        del values
        assert wait_until(lambda: pool.used_bytes() - before <= 8 << 20, 60)
        comm.synchronize()
        assert wait_until(lambda: pool.used_bytes() <= before, 60)

    run_ranks(1, body)


@pytest.mark.needs("revoke")
def test_a_call_that_revoke_cuts_short_is_an_error():
    def body(comm):
        assert_works(comm)
        comm.synchronize()
        if comm.rank == 0:
            values = default_arrays().full(3, 1)
            comm.allreduce(values, values, nc.SUM)
            comm.revoke()
            with pytest.raises(nc.NCCLError, match="revoke"):
                comm.synchronize()
            assert [call.progress for call in comm.history()] == ["finished", "failed"]
            revoked.touch()
        assert wait_until(revoked.exists, 60)
        comm.abort()

    with tempfile.TemporaryDirectory() as folder:
        revoked = Path(folder, "revoked")
        run_ranks(2, body, fresh=True)


@pytest.mark.kernels
@pytest.mark.parametrize("config", [None, {"blocking": False}])
def test_every_call_takes_numpy_arrays(config):
    run_ranks(2, reference.check_host_buffers, config=config)


def test_host_and_gpu_buffers_mix_but_not_in_a_capture():
    pytest.importorskip("torch")

    def body(comm):
        import torch

        on_host, side = torch.zeros(4), torch.cuda.Stream()
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY // 4)
            comm.allreduce(torch.ones(4, device="cuda"), on_host, nc.SUM)
            assert on_host.tolist() == [2] * 4
            on_gpu = torch.zeros(4, device="cuda")
            comm.allreduce(on_host, on_gpu, nc.SUM)
            assert on_gpu.tolist() == [4] * 4
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            on_gpu.zero_()
            with refused("graph cannot capture"):
                comm.allreduce(np.ones(4), np.ones(4), nc.SUM)

    run_ranks(2, body)


@pytest.mark.kernels
def test_a_buffer_is_let_go_once_its_stream_has_passed(xp):
    def body(comm):
        side = xp.module.cuda.Stream()
        values, total = xp.full(4, 1), xp.zeros(4)
        alive = weakref.ref(values)
        comm.allreduce(values, total, nc.SUM, getattr(side, "cuda_stream", side))
        del values
        assert wait_until(lambda: alive() is None, 60)
        assert xp.list(total) == [2] * 4

    run_ranks(2, body)


@pytest.mark.parametrize("form", ["none", "other"])
def test_a_capture_with_a_timeout_is_neither_disturbed_nor_timed_out(form):
    pytest.importorskip("torch")

    def body(comm):
        import torch

        total, side, other = TORCH.zeros(1 << 18), torch.cuda.Stream(), torch.cuda.Stream()
        comm.allreduce(torch.ones_like(total), total, nc.SUM)
        torch.full_like(total, 100.0), torch.cuda._sleep(1), torch.cuda.synchronize()
        comm.timeout, graph = 1.5, torch.cuda.CUDAGraph()
        with nc.Communicator.init(1, 0, nc.get_unique_id(), call_timeout=60) as busy:
            torch.cuda._sleep(DELAY)  # So the watchdog asks about an event during the capture.
            busy.allreduce(total, total, nc.SUM)
            with torch.cuda.stream(side):
                graph.capture_begin()
                values = torch.ones_like(total)
                if form == "other":
                    other.wait_stream(side)
                    with torch.cuda.stream(other):
                        torch.cuda._sleep(DELAY // 4)
                comm.allreduce(values, total, nc.SUM, other if form == "other" else None)
                del values
                torch.full_like(total, 100.0)
                if form == "other":
                    side.wait_stream(other)
                # A capture that outlasts the limit and its grace.
                assert not wait_until(lambda: comm.get_async_error() != nc.Result.Success, 3)
                graph.capture_end()
        assert comm.history()[-1].progress == "captured"
        total.zero_()
        graph.replay()
        assert set(TORCH.list(total)) == {2}
        graph.reset()
        comm.timeout = None

    run_ranks(2, body, fresh=True)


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
