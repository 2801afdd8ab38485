"""The calls that return a tensor: results, gradients and refusals."""

import gc
import os

import numpy as np
import pytest

import nccl.core as nc
from support.checks import refused
from support.machine import on_gpu
from support.ranks import run_ranks
from support.scripts import run_script

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from core.tensors.cases import CASES, device, expected, splits, values  # noqa: E402

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "gaps": lambda x: torch.stack([x, x], -1)[..., 1],
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("name", CASES)
def test_result_and_gradient_with_other_strides_on_each_rank(name):
    def body(comm):
        result, weight, gradient = expected(name, comm.rank, comm.nranks)
        layouts = list(LAYOUTS.values())
        for turn in range(len(layouts)):
            layout = layouts[(turn + comm.rank) % len(layouts)]
            x = layout(values(comm.rank)).detach() if turn else values(comm.rank)
            x = layout(x) if layout is torch.nn.Parameter else x.requires_grad_()
            got = CASES[name][0](comm, x)
            assert got.is_contiguous()
            assert_close(got, result)
            got += 1  # It is no view, and nothing has saved it.
            got.backward(layout(weight))
            assert_close(x.grad, gradient)
            assert_close(x, values(comm.rank))

    run_ranks(3, body)


def test_the_two_tensor_parallel_forms():
    def body(comm):
        x, total = values(comm.rank).requires_grad_(), values(0) + values(1)
        summed, same = nc.torch.allreduce_forward(comm, x), nc.torch.allreduce_backward(comm, x)
        assert_close((summed, same), (total, x))
        assert_close(torch.autograd.grad(summed, x, x)[0], x)
        assert_close(torch.autograd.grad(same, x, x)[0], total)
        assert nc.torch.allreduce_backward(comm, total) is total

    run_ranks(2, body)


@pytest.mark.parametrize("name", CASES)
def test_gradcheck(name):
    def body(comm):
        def whole(xs):
            """From all ranks' inputs to all ranks' results, as one function that they share."""
            result = CASES[name][0](comm, nc.torch.allreduce_backward(comm, xs)[comm.rank])
            mine = (result.sin() * values(comm.rank, result.shape)).sum()
            return nc.torch.allreduce_forward(comm, mine)

        xs = values(0, (2, 6, 1, 2)).requires_grad_()
        fast = on_gpu()  # where ranks that share the GPU take milliseconds over a call
        assert torch.autograd.gradcheck(whole, xs, fast_mode=fast)
        assert torch.autograd.gradgradcheck(
            whole, xs, values(1, ()).requires_grad_(), fast_mode=fast
        )

    run_ranks(2, body, processes=True)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch's collectives have no gradients yet")
def test_results_and_gradients_are_those_of_torch_distributed(tmp_path):
    def body(comm):
        import torch.distributed as dist
        import torch.distributed._functional_collectives as functional
        import torch.distributed.nn.functional as differentiable

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        backend, store = "nccl" if on_gpu() else "gloo", f"file://{tmp_path}/store"
        dist.init_process_group(backend, store, rank=comm.rank, world_size=2)
        group, (sent, received) = dist.group.WORLD, splits(comm.rank, 2)
        theirs = {
            "allreduce": lambda x: functional.all_reduce(x, "sum", group),
            "allgather": lambda x: functional.all_gather_tensor(x, 0, group),
            "allgather -1": lambda x: functional.all_gather_tensor(x, 2, group),
            "reduce_scatter": lambda x: functional.reduce_scatter_tensor(x, "sum", 0, group),
            "alltoall": lambda x: functional.all_to_all_single(x, None, None, group),
            "alltoall splits": lambda x: functional.all_to_all_single(x, received, sent, group),
            "broadcast": lambda x: differentiable.broadcast(x, 1, group),
        }
        try:
            for name, call in theirs.items():
                x = values(comm.rank).requires_grad_()
                ours, torchs = CASES[name][0](comm, x).clone(), call(x).clone()
                assert torch.equal(ours, torchs), name
                weight = values(5 + comm.rank, ours.shape)
                gradients = [torch.autograd.grad(y, x, weight.clone())[0] for y in (ours, torchs)]
                assert torch.equal(*gradients), name
        finally:
            dist.destroy_process_group()

    run_ranks(2, body, processes=True)


def test_unusual_tensors():
    def body(comm):
        one = torch.tensor(comm.rank + 1, device=device())
        assert nc.torch.allreduce(comm, one, nc.MAX).tolist() == 2
        assert nc.torch.allreduce(comm, one.expand(2, 2)).tolist() == [[3, 3]] * 2
        assert nc.torch.allreduce(comm, (one * 1j).conj()).tolist() == -3j
        assert nc.torch.allgather(comm, one.view(1, 1) > 1, np.int8(1)).tolist() == [[False, True]]
        assert nc.torch.allgather(comm, one.new_empty(3, 0), 1).shape == (3, 0)
        assert nc.torch.reduce_scatter(comm, one.new_empty(0, 4), dim=1).shape == (0, 2)
        counts = torch.tensor([1, 0]), np.array([1 - comm.rank] * 2)
        assert nc.torch.alltoall(comm, one.view(1), *counts).tolist() == [[1, 2], []][comm.rank]
        assert nc.torch.allgather(comm, torch.empty(2, 3, device="meta")).shape == (4, 3)
        with torch.inference_mode():
            assert nc.torch.broadcast(comm, one + 1, np.int64(1)).tolist() == 3

    run_ranks(2, body)


REFUSALS = {
    "Communicator and then a tensor": lambda comm, x: nc.torch.allreduce(x, comm),
    "not Communicator and ndarray": lambda comm, x: nc.torch.allgather(comm, np.ones(2)),
    "op must be SUM": lambda comm, x: nc.torch.allreduce(comm, x, "sum"),
    "dim is 3, out of range": lambda comm, x: nc.torch.allgather(comm, x, 3),
    "unsqueeze": lambda comm, x: nc.torch.allgather(comm, x.sum()),
    "length 5 along dim 2": lambda comm, x: nc.torch.reduce_scatter(comm, x[..., 1:], dim=-1),
    "pass the splits": lambda comm, x: nc.torch.alltoall(comm, x[:3]),
    "or neither": lambda comm, x: nc.torch.alltoall(comm, x, [3, 3]),
    "each of the 2 ranks": lambda comm, x: nc.torch.alltoall(comm, x, [3, 3], [7, -1]),
    "adds up to 72, but x has 6": lambda comm, x: nc.torch.alltoall(comm, x, [36, 36], [36, 36]),
    "root is 2": lambda comm, x: nc.torch.broadcast(comm, x, 2),
    "to_dense": lambda comm, x: nc.torch.allreduce(comm, x.to_sparse()),
    "only with SUM or AVG": lambda comm, x: (
        nc.torch.allreduce(comm, x.requires_grad_(), nc.MAX).sum().backward()
    ),
}


def test_refusals():
    def body(comm):
        for words, call in REFUSALS.items():
            with refused(words):
                call(comm, values(0))
        with refused("cannot be in a group"), nc.group():
            nc.torch.allreduce(comm, values(0))

    run_ranks(2, body)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_no_other_way_to_differentiate_gives_zeros(comm):
    x = values(0)
    with refused("forward-mode"), torch.autograd.forward_ad.dual_level():
        nc.torch.allreduce(comm, torch.autograd.forward_ad.make_dual(x, x))
    with refused("forward-mode"):
        torch.func.jvp(lambda x: nc.torch.allreduce(comm, x), (x,), (x,))
    with refused("torch.func"):
        torch.func.grad(lambda x: nc.torch.allreduce(comm, x).sum())(x)


def test_a_graph_does_not_keep_its_communicator_open():
    comm, x = nc.Communicator.init(1, 0, nc.get_unique_id()), values(0)
    nc.torch.bind(comm, "dropped")
    assert_close(torch.ops.nccl4py.allreduce(x, "dropped", 1, "SUM"), x)
    with refused("made for 2 ranks"):
        torch.ops.nccl4py.allreduce(x, "dropped", 2, "SUM")
    with nc.Communicator.init(1, 0, nc.get_unique_id()) as other, refused("another communicator"):
        nc.torch.bind(other, "dropped")
    del comm
    gc.collect()
    with refused("has been dropped"):
        torch.ops.nccl4py.allreduce(x, "dropped", 1, "SUM")


def test_an_old_torch_is_refused():
    run_script(
        """
        import sys, types
        from nccl.core.torch import allreduce
        from support.checks import refused

        assert "torch" not in sys.modules
        sys.modules["torch"] = types.SimpleNamespace(__version__="2.6.0+rocm6.2")  # a stand-in
        with refused("need torch 2.*this is 2.6.0"):
            allreduce(None, None)
        """
    )


@pytest.mark.host
def test_the_host_backend_has_no_pool():
    with refused("torch.empty"):
        nc.torch.mem_pool()


@pytest.mark.gpu
def test_calls_follow_the_current_stream_and_can_be_captured():
    def body(comm):
        x, graph = torch.zeros(2, 4, device=device()), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # A call on any other stream would read zeros.
            x += comm.rank + 1
            assert nc.torch.allgather(comm, x, 1).tolist() == [[1] * 4 + [2] * 4] * 2
            assert nc.torch.allreduce(comm, x).tolist() == [[3] * 4] * 2
        with torch.cuda.graph(graph):
            total = nc.torch.allreduce(comm, x) + 1
        x *= 2
        graph.replay()
        assert total.tolist() == [[7] * 4] * 2
        del graph

    run_ranks(2, body, fresh=True)


@pytest.mark.gpu
def test_tensors_of_the_pool_can_be_registered():
    def body(comm):
        pool = nc.torch.mem_pool()
        with torch.cuda.use_mem_pool(pool):
            x = torch.full((1 << 20,), comm.rank + 1.0, device=device())
        (segment,) = pool.snapshot()
        assert segment["address"] == x.data_ptr()
        for register in comm.register_buffer, comm.register_window:
            if register == comm.register_buffer or nc.supports("ncclCommWindowRegister"):
                with register(x):
                    comm.allreduce(x, x, nc.MAX)
                    comm.synchronize()
        assert x.min().item() == 2
        with pytest.raises(torch.OutOfMemoryError), torch.cuda.use_mem_pool(pool):
            torch.empty(1 << 40, dtype=torch.uint8, device=device())
        assert (x + 1).max().item() == 3
        del x, pool
        torch.cuda.empty_cache()
        assert segment["address"] not in [each["address"] for each in torch.cuda.memory_snapshot()]

    run_ranks(2, body, fresh=True)
