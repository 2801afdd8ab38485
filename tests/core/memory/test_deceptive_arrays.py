"""Input that looks fit and is not, and arrays that change between calls."""

import numpy as np
import pytest

import nccl.core as nc
from support.arrays import TORCH
from support.checks import refused
from support.machine import on_gpu
from support.scripts import run_script


@pytest.fixture
def jnp(monkeypatch):
    if not on_gpu():
        monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return pytest.importorskip("jax.numpy")


@pytest.mark.thread_unsafe("it sets a variable")
def test_a_jax_array_is_read_and_never_written(comm, mem, jnp):
    values, received = jnp.arange(4, dtype=jnp.float32) + 1, mem.zeros(4)
    with refused("JAX", "from_dlpack"):
        comm.allreduce(received, values, nc.SUM)
    with refused("JAX"):
        comm.allreduce(values, values, nc.SUM)
    with comm.register_buffer(values):
        comm.allreduce(values, received, nc.SUM, nc.CURRENT_STREAM)
    assert mem.list(received) == values.tolist() == [1, 2, 3, 4]
    if on_gpu():
        with refused("JAX shows no stream"):
            comm.send(values, 0, stream=nc.CURRENT_STREAM)


FIELDS = [("a", "i1"), ("b", "i4"), ("c", "i4")]


@pytest.mark.host
@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("shown", [["a", "c"], ["b"], ["c", "b"]])
def test_a_view_of_some_fields_is_not_written(comm, align, shown):
    dtype = np.dtype(FIELDS, align=align)
    source, target = np.array([(1, 2, 3)], dtype), np.array([(7, 8, 9)], dtype)
    with refused("recvbuf", "repack_fields"):
        comm.broadcast(source[shown], target[shown], 0)
    assert target.tolist() == [(7, 8, 9)]
    comm.broadcast(source, target[:], 0)  # Padding hides nothing.
    assert target.tolist() == [(1, 2, 3)]


def test_mpis_in_place_is_not_taken_for_an_empty_array():
    pytest.importorskip("mpi4py")
    run_script(
        """
        import mpi4py, numpy as np, pytest, nccl.core as nc
        mpi4py.rc.initialize = False
        from mpi4py import MPI

        with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
            for marker in (MPI.IN_PLACE, MPI.BOTTOM):
                with pytest.raises(nc.NcclInvalid, match="sendbuf"):
                    comm.allreduce(marker, np.ones(3, np.uint8), nc.MAX)
        """
    )


UNFIT_TO_RECEIVE = {
    "gaps": lambda: np.zeros((4, 4))[:, 0],
    "byte order": lambda: np.zeros(4, ">f8"),
    "alignment": lambda: np.zeros(33, np.uint8)[1:].view(np.float64),
}


@pytest.mark.parametrize("kind", UNFIT_TO_RECEIVE)
def test_advice_to_pass_a_copy_says_to_copy_the_result_back(comm, kind):
    unfit = UNFIT_TO_RECEIVE[kind]()
    for send in (np.ones(4), unfit):
        with refused("assign it back afterwards"):
            comm.allreduce(send, unfit, nc.SUM)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ("x.resize_(2)", "too few"),
        ("x.untyped_storage().resize_(0)", "no memory"),
        ("x.untyped_storage().resize_(15)", "no memory"),
        ("x.data = x.repeat(2)[4:]; x.untyped_storage().resize_(16)", "no memory"),
        ("x.as_strided_((4,), (0,))", "overlap"),
        ("x.data = x.data.to(torch.int32)", "dtype"),
        ("torch._C._set_neg(x, True)", "negative"),
        ("x.data = torch._neg_view(x.data)", "negative"),
        ("torch.utils.swap_tensors(x, torch._neg_view(x.clone()))", "negative"),
    ],
)
def test_a_tensor_is_looked_at_afresh_in_each_call(comm, change, refusal):
    torch = pytest.importorskip("torch")
    sent, x = TORCH.full(4, 1), TORCH.zeros(4)
    for _ in range(3):
        comm.allreduce(sent, x, nc.SUM)
    comm.synchronize()
    exec(change, {"x": x, "torch": torch})
    with refused("recvbuf", refusal):
        comm.allreduce(sent, x, nc.SUM)


@pytest.mark.slow
@pytest.mark.parametrize("exported", [True, False])
def test_a_tensor_is_judged_alike_with_or_without_torchs_c_interface(exported):
    pytest.importorskip("torch")
    program = f"""
        import pytest, torch
        from nccl.core import NcclInvalid
        from nccl.core._engine import engine, frameworks
        x, shrunk = torch.zeros(2, 3), torch.zeros(8)[4:]
        shrunk.untyped_storage().resize_(31)
        by_attributes, slow = frameworks.describe_tensor, []
        frameworks.describe_tensor = lambda *given: slow.append(1) or by_attributes(*given)
        if not {exported}:
            frameworks.torch_symbol = lambda symbol: 0
        def describe(tensor):
            found = engine.Described(None, tensor, "x")
            return found.ptr - x.data_ptr(), found.count, found.nbytes
        assert [describe(each) for each in (x, x.T, x[1])] == [(0, 6, 24), (0, 6, 24), (12, 3, 12)]
        assert len(slow) == (0 if {exported} else 3)
        assert describe(torch.zeros(0))[1] == describe(x[2:])[1] == 0
        unfit = [
            (torch._neg_view(x), "negative"),
            (x[:, 1], "gaps"),
            (shrunk, "no memory"),
            (torch._efficientzerotensor(4), "memory"),
            (torch.nested.nested_tensor([x[0], x[1]]), "nested"),
            (torch.quantize_per_tensor(x, 1.0, 0, torch.qint8), "quantized"),
            (x.to("meta")[1], "meta"),
            (x.to_sparse(), "sparse"),
        ]
        if torch.backends.mkldnn.is_available():
            unfit.append((x.to_mkldnn(), "opaque"))
        for tensor, words in unfit:
            with pytest.raises(NcclInvalid, match=words):
                describe(tensor)
        with pytest.raises(NcclInvalid, match="memory"):
            torch.vmap(describe)(x)
    """
    run_script(program)


def test_a_tensor_with_new_memory_is_followed(comm):
    pytest.importorskip("torch")
    x = TORCH.zeros(4)
    comm.allreduce(TORCH.full(4, 1), x, nc.SUM)
    old, x.data = x.data, TORCH.zeros(4)
    comm.allreduce(TORCH.full(4, 2), x, nc.SUM)
    assert (TORCH.list(old), TORCH.list(x)) == ([1] * 4, [2] * 4)
