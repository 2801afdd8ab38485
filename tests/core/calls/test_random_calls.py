"""Seeded property tests: collectives against NumPy, and random sequences of lifecycle calls."""

import contextlib
import gc

import numpy as np
import pytest

import nccl.core as nc
from nccl.bindings import NCCLError
from support import reference
from support.arrays import default_arrays, dtype_named
from support.checks import assert_works
from support.machine import on_gpu
from support.ranks import run_ranks, run_threads
from support.reference import COLLECTIVES, FLOATS, FP8, INTEGERS, REDUCING, SPLITTING

hypothesis = pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")
st = hypothesis.strategies


def seeded(on_host, on_a_gpu):
    return hypothesis.settings(
        max_examples=on_a_gpu if on_gpu() else on_host,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (not on_gpu())],
    )


def exact_inputs(dtype, op, nranks, count, seed):
    """Values whose reduction has the same bits in any order, so no tolerance is needed."""
    random = np.random.default_rng(seed)
    shape = (nranks, count)
    if dtype.kind == "b":
        values = random.integers(0, 2, shape)
    elif dtype.kind in "iu":
        values = random.integers(0 if dtype.kind == "u" else -15, 16, shape)
    elif op == "PROD":
        values = random.choice([-1, 1, 0.5, 2] if dtype.itemsize > 1 else [-1, 1], shape)
    else:
        values = random.integers(1, 16 if dtype.itemsize > 1 or op != "SUM" else 2, shape)
    if dtype.kind == "c":
        values = values + 1j * random.integers(1, 16, shape)
    return list(values.astype(dtype))


def operators(dtype, nranks):
    # A float mean is exact only if the division is, and an fp8 one not even then.
    mean = ["AVG"] * (dtype.kind in "iu" or (nranks in (1, 2, 4, 8) and dtype.itemsize > 1))
    return ["SUM", *mean] if dtype.kind == "c" else ["SUM", "PROD", "MAX", "MIN", *mean]


@pytest.mark.parametrize("name", COLLECTIVES)
@seeded(on_host=30, on_a_gpu=8)
@hypothesis.given(data=st.data())
def test_collective_matches_numpy(xp, name, data):
    names = [*INTEGERS, *FLOATS, *map(reference.own_encoding, FP8), "bool", "complex64"]
    names += [] if name in REDUCING else ["int16"]
    dtype = data.draw(
        st.sampled_from([d for d in map(dtype_named, names) if xp.has(d)]), label="dtype"
    )
    nranks = data.draw(st.integers(1, 3 if on_gpu() else 8), label="ranks")
    root = data.draw(st.integers(0, nranks - 1), label="root")
    op = data.draw(st.sampled_from(operators(dtype, nranks)), label="op")
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 7, 33, 0]), max_size=3), label="shape")
    shape = [nranks] * (name in SPLITTING) + shape
    in_place = name != "alltoall" and data.draw(st.booleans(), label="in place")
    seed = data.draw(st.integers(0, 99), label="seed")
    inputs = exact_inputs(dtype, op, nranks, int(np.prod(shape)), seed)

    def body(comm):
        reference.check(comm, xp, name, inputs, op=op, root=root, in_place=in_place)

    run_ranks(nranks, body)


@pytest.mark.host
@seeded(on_host=400, on_a_gpu=1)
@hypothesis.given(st.lists(st.tuples(st.integers(1, 3), st.integers(-4, 9)), max_size=4))
def test_a_view_is_accepted_exactly_when_it_is_dense(axes):
    shape, strides = [n for n, _ in axes], [step for _, step in axes]
    memory = np.arange(200)
    view = np.lib.stride_tricks.as_strided(memory[100:], shape, [8 * step for step in strides])
    covered = sorted(view.ravel().tolist())
    recv = np.zeros_like(view)
    with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
        if covered == list(range(100, 100 + view.size)):
            comm.sendrecv(view, 0, recv, 0)
            assert recv.tolist() == view.tolist()
        else:
            with pytest.raises(nc.NcclInvalid):
                comm.sendrecv(view, 0, recv, 0)
            assert not recv.any()


class Session:
    """One-rank communicators and their resources, to be driven in any order."""

    STEPS = (
        *("init", "init_non_blocking", "initialize", "split", "borrow", "forget"),
        *("destroy", "abort", "finalize", "revoke", "suspend", "resume", "synchronize"),
        *("allreduce", "register", "window", "multiplier", "use", "close", "close_all_resources"),
        *("group_start", "group_end"),
    )

    def __init__(self):
        self.mem = default_arrays()
        self.comms = [nc.Communicator.init(1, 0, nc.get_unique_id())]
        self.resources = [self.comms[0].create_pre_mul_sum(1.0, nc.FLOAT32)]
        self.depth = 0

    def step(self, name, index):
        comm = self.comms[index % len(self.comms)]
        resource = self.resources[index % len(self.resources)]
        send, recv = self.mem.full(4, 5), self.mem.zeros(4)
        if name in ("init", "init_non_blocking"):
            config = nc.NCCLConfig(blocking=name == "init")
            self.comms.append(nc.Communicator.init(1, 0, nc.get_unique_id(), config))
        elif name == "initialize":
            comm.initialize(1, 0, nc.get_unique_id())
        elif name == "split":
            self.comms.append(comm.split(0))
        elif name == "borrow":
            self.comms.append(nc.Communicator(comm.ptr))
        elif name == "forget":
            self.comms[index % len(self.comms)] = comm = nc.Communicator()
            gc.collect(0)
        elif name == "register":
            self.resources.append(comm.register_buffer(recv))
        elif name == "window":
            self.resources.append(comm.register_window(recv))
        elif name == "multiplier":
            self.resources.append(comm.create_pre_mul_sum(1.0, nc.FLOAT32))
        elif name == "close":
            resource.close()
            assert not resource.is_valid
        elif name in ("allreduce", "use"):
            is_op = name == "use" and isinstance(resource, nc.CustomRedOp)
            comm.allreduce(send, recv, resource if is_op else nc.SUM)
            assert comm.is_valid
            if not self.depth:
                comm.synchronize()
                assert self.mem.list(recv) == [5] * 4
        elif name == "group_start":
            nc.group_start()
            self.depth += 1
        elif name == "group_end":
            self.depth = max(0, self.depth - 1)
            nc.group_end()
        else:
            getattr(comm, name)()
            if name == "abort" or (name == "destroy" and not self.depth):  # A group defers that.
                assert not comm.is_valid


@seeded(on_host=300, on_a_gpu=4)
@hypothesis.given(
    st.lists(st.tuples(st.sampled_from(Session.STEPS), st.integers(0, 3)), min_size=5, max_size=25)
)
def test_any_order_of_calls_is_right_or_raises(steps):
    def drive(_):
        session = Session()
        for name, index in [
            *steps,
            *[("group_end", 0)] * sum(s == "group_start" for s, _ in steps),
        ]:
            with contextlib.suppress(nc.NcclInvalid, NCCLError, NotImplementedError):
                session.step(name, index)
        for comm in session.comms:
            comm.abort()
        with nc.Communicator.init(1, 0, nc.get_unique_id()) as comm:
            assert_works(comm)

    run_threads(1, drive)  # Groups belong to a thread, so a failing example cannot spoil the next.
