"""The calls that return a tensor, under torch.compile, torch.export and the other tracers."""

import contextlib
import importlib
import io
import runpy
import sys
from unittest import mock

import pytest

import nccl.core as nc
from support.checks import refused
from support.machine import on_gpu
from support.ranks import run_ranks
from support.scripts import ROOT, run_script

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402

from core.tensors.cases import CASES, expected, values  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.thread_unsafe(reason="the compiler has global state")]

# On the CPU, Inductor would spend many seconds in the C++ compiler.
BACKEND = "inductor" if on_gpu() else "aot_eager"


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": BACKEND, **options})


def calls_of(comm, action):
    """The kind and count of each call that `action` makes."""
    before = len(comm.history())
    action()
    return [(record.kind, record.count) for record in comm.history()[before:]]


def test_every_call_compiles_with_its_gradient():
    def body(comm):
        xs = [values(comm.rank).requires_grad_() for _ in CASES]
        calls = [call for call, _ in CASES.values()]
        got = compiled(lambda xs: [call(comm, xs[i] * 1) for i, call in enumerate(calls)])(xs)
        results, weights, gradients = zip(*(expected(n, comm.rank, 2) for n in CASES), strict=True)
        assert_close(got, results)
        assert_close(torch.autograd.grad(got, xs, weights), gradients)

    run_ranks(2, body, processes=True)


def test_the_tensor_parallel_example():
    """Here, and not with the other examples, since these ranks have imported the compiler."""

    def body(comm):
        path, printed = str(ROOT / "examples" / "tensor_parallel.py"), io.StringIO()
        with mock.patch.object(sys, "argv", [path, BACKEND]), contextlib.redirect_stdout(printed):
            runpy.run_path(path, run_name="__main__")
        return printed.getvalue()

    eager, one_graph = run_ranks(2, body, processes=True)[0].splitlines()
    assert eager.startswith("eager: 2 ranks match one process")
    assert one_graph.startswith(f"one graph by {BACKEND}: 2 ranks match one process")


def test_opcheck():
    def body(comm):
        import torch  # Or cloudpickle would try to send torch.ops to the rank.

        from nccl.core.interop._ops import OPS

        arguments = {
            "allreduce": ("SUM",),
            "allreduce_forward": (),
            "allreduce_backward": (),
            "allgather": (1,),
            "reduce_scatter": ("AVG", 2),
            "alltoall": ([2, 4], [2 + 2 * comm.rank] * 2),
            "broadcast": (1,),
            "sum_to_root": (1,),
        }
        assert set(arguments) == set(OPS)
        nc.torch.bind(comm, "checked")
        for name, rest in arguments.items():
            x = values(comm.rank).transpose(0, 2).requires_grad_()
            torch.library.opcheck(getattr(torch.ops.nccl4py, name), (x, "checked", 2, *rest))

    run_ranks(2, body, fresh=True, processes=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_no_call_is_dropped_merged_or_moved(backend):
    def body(comm):
        def step(a, b, c):
            first, second = nc.torch.allreduce(comm, a), nc.torch.allreduce(comm, b)
            again, unused = nc.torch.allreduce(comm, a), nc.torch.allgather(comm, c)
            last = nc.torch.allreduce(comm, c)
            # Each rank wants other results, and in another order.
            return (last, second, again, first) if comm.rank else (first, last, unused)

        inputs = [values(comm.rank, (count,)) for count in (1, 2, 3)]
        step_compiled, eager = (
            compiled(step, backend=backend),
            calls_of(comm, lambda: step(*inputs)),
        )
        assert len(eager) == 5
        assert calls_of(comm, lambda: step_compiled(*inputs)) == eager
        assert_close(step_compiled(*inputs), step(*inputs))

    run_ranks(2, body, fresh=True, processes=True)


def test_a_backward_pass_makes_the_calls_of_an_eager_one():
    def body(comm):
        def loss(a, b):
            a, b = nc.torch.allreduce_backward(comm, a), nc.torch.allreduce_backward(comm, b)
            return b.sin().sum() + a.sin().sum() if comm.rank else a.cos().sum() + b.cos().sum()

        seen = []
        for function in loss, compiled(loss):
            inputs = [values(0, (count,)).requires_grad_() for count in (1, 2)]
            calls = calls_of(comm, function(*inputs).backward)
            seen.append([each.grad for each in inputs])
            assert calls == [("allreduce", 2), ("allreduce", 1)]
        assert_close(*seen)

    run_ranks(2, body, fresh=True, processes=True)


def test_activation_checkpointing():
    def body(comm):
        from torch.utils.checkpoint import checkpoint

        def block(x):
            hidden = nc.torch.allreduce(comm, nc.torch.allreduce_backward(comm, x).sin()).cos()
            return nc.torch.allgather(comm, hidden, 1).sin()

        def saving(x):
            return checkpoint(block, x, use_reentrant=False)

        x = values(comm.rank).requires_grad_()
        plain, *others = (
            torch.autograd.grad(f(x).sum(), x) for f in (block, saving, compiled(saving))
        )
        assert_close(others, [plain] * 2)

    run_ranks(2, body, processes=True)


def test_one_graph_serves_any_batch_and_any_splits():
    def body(comm):
        def route(x, counts):
            sent, received = counts.tolist(), nc.torch.alltoall(comm, counts).tolist()
            return nc.torch.alltoall(comm, x, sent, received), nc.torch.allgather(comm, x, 1)

        config = importlib.import_module("torch._dynamo.config")  # which cannot be sent to a rank
        with config.patch(capture_scalar_outputs=True, error_on_recompile=True):
            routed = compiled(route, dynamic=True)
            for rows, kept in (5, comm.rank), (7, 3):
                inputs = values(comm.rank, (rows, 3)), torch.tensor([kept, rows - kept])
                inputs = inputs[0], inputs[1].to(inputs[0].device)
                assert_close(routed(*inputs), route(*inputs))

    run_ranks(2, body, processes=True)


def test_each_communicator_gets_its_own_calls():
    def body(comm):
        both = compiled(lambda a, b, x: (nc.torch.allreduce(a, x), nc.torch.allreduce(b, x)))
        x, total = values(comm.rank), values(0) + values(1)
        with comm.split(comm.rank) as alone:
            assert_close(both(comm, alone, x), (total, x))
            assert_close(both(alone, comm, x), (x, total))

    run_ranks(2, body, processes=True)


class Block(torch.nn.Module):
    def __init__(self, comm):
        super().__init__()
        self.comm = comm

    def forward(self, x):
        nc.torch.broadcast(self.comm, x[0])  # Its result is not used.
        x = nc.torch.allreduce_backward(self.comm, x) * x.new_tensor(2)
        return nc.torch.allreduce_forward(self.comm, x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_bound_to_another_communicator(strict):
    def body(comm):
        x, saved, anonymous = values(comm.rank), io.BytesIO(), io.BytesIO()
        with comm.split(0) as first:
            torch.export.save(torch.export.export(Block(first), (x,), strict=strict), anonymous)
            nc.torch.bind(first, "model")
            torch.export.save(torch.export.export(Block(first), (x,), strict=strict), saved)
        nc.torch.bind(comm, "model")
        program = torch.export.load(saved)
        lowered = program.run_decompositions().module()
        assert calls_of(comm, lambda: lowered(x)) == [("broadcast", 12), ("allreduce", 72)]
        result = program.module()(x.requires_grad_())
        assert_close(result, 2 * (values(0) + values(1)))
        assert_close(torch.autograd.grad(result.sum(), x)[0], torch.full_like(x, 4))
        with refused("destroyed|dropped"):
            torch.export.load(anonymous).module()(x)

    run_ranks(2, body, fresh=True, processes=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_record_the_call():
    def body(comm):
        from torch.fx.experimental.proxy_tensor import make_fx

        def step(x):
            return nc.torch.allreduce(comm, x)

        graphs = [make_fx(step, pre_dispatch=early)(values(5)) for early in (False, True)]
        for traced in *graphs, torch.jit.trace(step, values(5)), torch.vmap(step):
            assert_close(traced(values(comm.rank)), values(0) + values(1))

    run_ranks(2, body, processes=True)


def test_a_method_breaks_the_graph_or_names_the_call_to_use():
    def body(comm):
        def step(x):
            y = 2 * x
            comm.allreduce(y, y, nc.SUM)
            return y + 1

        with pytest.raises(Exception, match=r"use nccl\.core\.torch\.allreduce\(comm"):
            compiled(step)(values(0))
        with pytest.raises(Exception, match=r"use nccl\.core\.torch\.alltoall\(comm"):
            compiled(lambda x: comm.send(x, peer=0))(values(0))
        got = compiled(step, fullgraph=False)(values(comm.rank))
        assert_close(got, 2 * (values(0) + values(1)) + 1)

    run_ranks(2, body, processes=True)


def test_the_first_use_may_be_inside_the_compiler():
    run_script(
        """
        import pytest, torch, torch._dynamo
        import nccl.core as nc
        from support.arrays import TORCH

        with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
            x, options = TORCH.full(2, 3), {"fullgraph": True, "backend": "eager"}
            with pytest.raises(Exception, match="use nccl.core.torch.allgather"):
                torch.compile(lambda x: comm.allgather(x, x), **options)(x)
            step = torch.compile(lambda x: nc.torch.allreduce(comm, x), **options)
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert step(x).tolist() == step(x).tolist() == [3, 3]
        """
    )


def test_the_compiler_stays_out_of_a_method_that_breaks_the_graph():
    run_script(
        """
        import warnings, pytest, torch, nccl.core as nc
        from nccl.core._engine import frameworks
        from support.arrays import TORCH

        frameworks.describe_tensor = None  # The slow way, which a traced first call fell back on.
        with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
            @torch.compile(backend="aot_eager")
            def step(x, w):
                y = 2 * w
                comm.sendrecv(x, 0, y[:1], 0)
                return y.sum()

            with warnings.catch_warnings(record=True) as warned:
                total = step(TORCH.full(1, 7), TORCH.full(2, 1).requires_grad_())
            assert total.item() == 9
            assert not [each for each in warned if "Dynamo" in str(each.message)]
            with pytest.raises(nc.NcclInvalid, match="overwrote"):
                total.backward()
        """
    )


@pytest.mark.gpu
def test_the_compilers_own_gpu_graphs_replay_the_call():
    def body(comm):
        step = compiled(lambda x: nc.torch.allreduce(comm, 2 * x) + 1, mode="reduce-overhead")
        for seed in range(5):
            calls = len(comm.history())
            assert_close(step(values(seed + comm.rank)), 2 * (values(seed) + values(seed + 1)) + 1)
        assert len(comm.history()) == calls  # The last was a replay.
        torch.compiler.reset()

    run_ranks(2, body, fresh=True)
