"""torch's autograd and tracers do not miss a call."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import nccl.core as nc
from support.arrays import TORCH
from support.checks import refused
from support.ranks import run_ranks
from support.scripts import run_script

torch = pytest.importorskip("torch")

WRITES = {
    "allreduce": lambda comm, x, out: comm.allreduce(x, out, nc.SUM),
    "broadcast": lambda comm, x, out: comm.broadcast(x, out, 0),
    "allgather": lambda comm, x, out: comm.allgather(x, out),
    "reduce_scatter": lambda comm, x, out: comm.reduce_scatter(x, out, nc.SUM),
    "scatter": lambda comm, x, out: comm.scatter(x, out, 0),
    "alltoall": lambda comm, x, out: comm.alltoall(x, out),
    "alltoallv": lambda comm, x, out: comm.alltoallv(x, out, [2], [2]),
}


def weight():
    return TORCH.full(2, 1).requires_grad_()


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", [*WRITES, "sendrecv"])
def test_receiving_into_a_saved_tensor_gives_torchs_own_error(comm, name, grouped):
    call = WRITES.get(name, lambda comm, x, out: comm.sendrecv(x, 0, out, 0))
    sent, saved = TORCH.full(2, 5), TORCH.full(2, 1)
    unharmed, spoilt = (weight() * sent).sum(), (weight() * saved).sum()
    with nc.group() if grouped else contextlib.nullcontext():
        call(comm, sent, saved[:])
    unharmed.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoilt.backward()


def test_the_root_of_a_broadcast_in_place_keeps_its_version(comm):
    values = TORCH.full(2, 1)
    version = values._version
    comm.broadcast(values, values, 0)
    assert values._version == version


def test_inference_tensors_have_no_version_to_raise(comm):
    with torch.inference_mode():
        values, converted = TORCH.zeros(2), TORCH.zeros(2)
    converted.data = TORCH.zeros(2)
    for each in (values, converted):
        comm.allreduce(TORCH.full(2, 3), each, nc.SUM)
        assert each.tolist() == [3, 3]


@pytest.mark.parametrize("into_view", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_backward_through_an_out_of_place_call_raises(comm, name, into_view):
    w, total = weight(), TORCH.zeros((2, 2))[1] if into_view else TORCH.zeros(2)
    WRITES[name](comm, 2 * w, total)
    assert TORCH.list(total) == [2, 2]
    with refused(f"result of {name}", r"sendbuf.detach\(\)"):
        (total + w).sum().backward()
    with refused("no gradient"):
        torch.autograd.grad((total + w).sum(), w)


def test_backward_through_a_result_that_overwrote_another_activation_raises(comm):
    other = 3 * weight()
    comm.allreduce(2 * weight(), other, nc.SUM)
    with refused("no gradient"):
        other.sum().backward()


@pytest.mark.parametrize("name", [*WRITES, "sendrecv"])
def test_a_gradient_does_not_go_on_to_values_that_were_overwritten(comm, name):
    call = WRITES.get(name, lambda comm, x, out: comm.sendrecv(x, 0, out, 0))

    def gradient(receive):
        w = TORCH.full(3, 1).requires_grad_()
        receive((activation := 2 * w)[1:])
        assert activation.tolist() == [2, 7, 7]
        activation.sum().backward()
        return w.grad.tolist()

    def by_copy(halo):
        call(comm, TORCH.full(2, 7), received := TORCH.zeros(2))
        halo.copy_(received)

    with refused(r"activation that \w+ overwrote", r"recvbuf.detach\(\)", r"copy_\(\)"):
        gradient(lambda halo: call(comm, TORCH.full(2, 7), halo))
    assert gradient(lambda halo: call(comm, TORCH.full(2, 7), halo.detach())) == [2, 2, 2]
    assert gradient(by_copy) == [2, 0, 0]


@pytest.mark.parametrize("form", ["leaf", "view", "copy"])
def test_a_pipeline_stage_collects_the_gradient_of_what_it_received(comm, form):
    leaf = weight()
    received = {"leaf": leaf, "view": leaf[:], "copy": leaf.double().float().clone()}[form]
    comm.sendrecv(TORCH.full(2, 7), 0, received, 0)
    received.square().sum().backward()
    assert leaf.grad.tolist() == [14, 14]


def test_an_empty_activation_has_no_gradient_to_get_wrong(comm):
    """As for an expert that was given no token."""
    empty = 2 * (w := weight())[:0]
    comm.allreduce(empty, empty, nc.SUM)
    comm.sendrecv(TORCH.zeros(0), 0, empty, 0)
    (empty.sum() + w.sum()).backward()
    assert w.grad.tolist() == [1, 1]


def test_an_activation_is_broadcast_in_place_also_where_sendbuf_is_none():
    def body(comm):
        activation = 2 * (w := weight())
        comm.broadcast(None if comm.rank else activation, activation, 0)
        activation.sum().backward()
        assert w.grad.tolist() == [2, 2]

    run_ranks(2, body, processes=True)


@pytest.mark.needs("allreduce_with_bias")
def test_backward_to_a_bias_raises(comm):
    values = 2 * weight()
    comm.allreduce_with_bias(values, values, weight(), nc.SUM)
    with refused(r"bias.detach\(\)"):
        values.sum().backward()


@pytest.mark.parametrize("form", ["in place", "clone", "function"])
def test_the_remedies_give_the_gradient(comm, form):
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            comm.allreduce(x, total := torch.empty_like(x), nc.SUM)
            return total

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    w = weight()
    total = partial = 2 * w
    if form == "function":
        total = Sum.apply(partial)
    else:
        comm.allreduce(partial, total := partial.clone() if form == "clone" else total, nc.SUM)
    total.sum().backward()
    assert w.grad.tolist() == [2, 2]


def test_logging_a_loss_and_receiving_parameters_keep_working(comm):
    w, copy, logged, graphs = weight(), weight(), TORCH.zeros(3), []
    for step in range(3):
        marker = TORCH.full(2, step)
        graphs.append(weakref.ref(marker))
        loss = (w * marker).sum()
        comm.allreduce(loss, logged[step], nc.SUM)
        comm.broadcast(w, copy, 0)
    loss.backward()
    copy.sum().backward()
    assert (logged.tolist(), w.grad.tolist(), copy.grad.tolist()) == ([0, 2, 4], [2, 2], [1, 1])
    gc.collect()
    assert graphs[1]() is None
    with torch.no_grad():
        comm.allreduce(w, plain := TORCH.zeros(2), nc.SUM)
    assert not plain.requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tracer_that_would_drop_the_call_is_refused(comm):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    def step(x):
        y = 2 * x
        comm.allreduce(y, y, nc.SUM)
        return y + 1

    with refused("torch.jit.trace cannot record allreduce"):
        torch.jit.trace(step, TORCH.zeros(2))
    for pre_dispatch in (False, True):
        with refused("make_fx cannot record allreduce"):
            make_fx(step, pre_dispatch=pre_dispatch)(TORCH.zeros(2))
    with torch.inference_mode(), refused("make_fx cannot record allreduce"):
        make_fx(step)(TORCH.zeros(2))
    with FlopCounterMode(display=False):  # A mode that only watches.
        assert step(TORCH.zeros(2)).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tracer_is_seen_in_any_thread(comm):
    def step(x):
        comm.allreduce(x, x, nc.SUM)
        return x

    step(TORCH.zeros(2))
    with ThreadPoolExecutor(1) as thread, refused("torch.jit.trace cannot record allreduce"):
        thread.submit(torch.jit.trace, step, TORCH.zeros(2)).result()
    with refused("torch.jit.trace cannot record a submitted call"):
        torch.jit.trace(lambda x: comm.submit(comm.allreduce, x, x, nc.SUM), TORCH.zeros(2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", WRITES)
def test_a_tangent_is_not_dropped_in_silence(comm, kind):
    from torch.autograd import forward_ad

    class Call(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            WRITES[kind](comm, x, out := torch.empty_like(x))
            return out

        jvp = forward

    with forward_ad.dual_level():
        x, out = forward_ad.make_dual(TORCH.full(2, 3), TORCH.full(2, 5)), TORCH.zeros(2)
        with refused(f"sendbuf has a forward-mode tangent, which {kind} would drop"):
            WRITES[kind](comm, x, out)
        WRITES[kind](comm, x.detach(), out)
        assert out.tolist() == [3, 3]
        assert not out.requires_grad
        assert forward_ad.unpack_dual(Call.apply(x)).tangent.tolist() == [5, 5]


@pytest.mark.slow
def test_all_this_holds_without_torchs_cpp_functions():
    run_script(
        """
        import pytest, torch, nccl.core as nc
        from nccl.core._engine import frameworks
        from support.arrays import TORCH

        frameworks.torch_symbol = lambda symbol: 0
        with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
            x, out = TORCH.zeros(2).requires_grad_(), TORCH.zeros(2)
            version = out._version
            comm.allreduce(x.detach(), out, nc.SUM)
            assert out._version > version
            comm.allreduce(x, out, nc.SUM)
            with pytest.raises(nc.NcclInvalid, match="no gradient"):
                out.sum().backward()
            with pytest.raises(nc.NcclInvalid, match="cannot record"):
                torch.jit.trace(lambda y: (comm.allreduce(y, y, nc.SUM), y)[1], x.detach())
        """
    )
