"""The ways of making one small call, each as a function that makes it a given number of times."""

import atexit
import ctypes
import importlib
import importlib.util
import os
import sys
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

COUNT = 256
PAIRS = 1000
GROUP = "with group():\n for y in rows: comm.send(x, 0); comm.recv(y, 0)"
HIDDEN, TOKENS, LAYERS = 4096, 64, 64
FLOAT32, SUM = 7, 0


class Contender(NamedTuple):
    case: str
    caller: str
    run: Callable[[int], object]


def repeated(statement: str, **names: Any) -> Callable[[int], float]:
    return timeit.Timer(statement, globals=names).timeit


def optional(module: str) -> Any:
    return importlib.import_module(module) if importlib.util.find_spec(module) else None


def in_the_library_s_memory(count: int) -> Any:
    """A CuPy array for RCCL over the suite's mock HIP, where no framework can allocate."""
    from nccl import bindings

    cupy = importlib.import_module("cupy")
    # CuPy would ask NVIDIA's driver for the current stream. This stand-in is the slower of the two.
    null = cupy.cuda.Stream.null
    cupy.cuda.get_current_stream = lambda _: null
    sys.modules.pop("cupy_backends.cuda.stream", None)
    memory = cupy.cuda.UnownedMemory(bindings.mem_alloc(4 * count), 4 * count, None, device_id=0)
    return cupy.ndarray(count, "f4", cupy.cuda.MemoryPointer(memory, 0))


class Frameworks:
    """The array libraries that are installed, each with a buffer, a larger one and a stream."""

    def __init__(self, gpu: bool, with_torch: bool = True) -> None:
        self.torch = optional("torch") if with_torch else None
        self.cupy = optional("cupy") if gpu and with_torch else None
        self.buffers: dict[str, tuple[Any, Any]] = {}
        self.streams: dict[str, Any] = {}
        if self.torch:
            data = self.torch.zeros(COUNT, device="cuda" if gpu else "cpu")
            self.buffers["torch"] = data, data.repeat(PAIRS)
        for name, module in {"CuPy": self.cupy, "NumPy": not gpu and optional("numpy")}.items():
            if module:
                self.buffers[name] = module.zeros(COUNT, "f4"), module.zeros(PAIRS * COUNT, "f4")
        if not self.buffers:
            self.buffers["CuPy"] = tuple(map(in_the_library_s_memory, (COUNT, PAIRS * COUNT)))
        if gpu and self.torch:
            self.streams["torch"] = self.torch.cuda.Stream()
        if self.cupy:
            self.streams["CuPy"] = self.cupy.cuda.Stream()
        self.gpu = gpu

    def drain(self) -> None:
        if self.gpu and self.torch:
            self.torch.cuda.synchronize()
        elif self.cupy:
            self.cupy.cuda.runtime.deviceSynchronize()


def through_core(name: str, comm: Any, frameworks: Frameworks) -> list[Contender]:
    """The calls that both this package and NVIDIA's can make."""
    import nccl.core as nccl

    found = []
    for kind, (data, other) in frameworks.buffers.items():
        names = {"comm": comm, "x": data, "SUM": nccl.SUM, "group": nccl.group}
        names |= {"torch": frameworks.torch, "cupy": frameworks.cupy}
        names["rows"] = list(other.reshape(PAIRS, COUNT))
        streams = {"null": "None"}
        if kind in frameworks.streams:
            streams["explicit"] = "stream"
            names["stream"] = frameworks.streams[kind]
            if hasattr(nccl, "CURRENT_STREAM"):
                streams["current"], names["CURRENT"] = "CURRENT", nccl.CURRENT_STREAM
            elif kind == "torch":
                streams["current"] = "torch.cuda.current_stream().cuda_stream"
            else:
                streams["current"] = "cupy.cuda.get_current_stream().ptr"
        for label, stream in streams.items():
            keyword = "" if label == "null" else f", stream={stream}"
            run = repeated(f"comm.allreduce(x, x, SUM{keyword})", **names)
            found.append(Contender("call", f"{name}, {kind}, {label} stream", run))
        found.append(Contender("group", f"{name}, {kind}", repeated(GROUP, **names)))
    exchange = "comm.alltoallv(a, b, counts, counts)"
    if not hasattr(comm, "alltoallv"):
        exchange = "nccl.group_start(); comm.send(a[:counts[0]], 0); comm.recv(b[:counts[0]], 0)"
        exchange += "; nccl.group_end()"
    reduce = "comm.allreduce(y, z, nccl.SUM)"
    found += workloads(name, frameworks, reduce, exchange, comm=comm, nccl=nccl)
    return found + on_a_side_stream(name, comm, frameworks)


def on_a_side_stream(name: str, comm: Any, frameworks: Frameworks) -> list[Contender]:
    """Calls while a stream other than the framework's default one is current."""
    import nccl.core as nccl

    def beside(kind: str, stream: object) -> Callable[[int], object]:
        names = {"comm": comm, "x": frameworks.buffers[kind][0], "SUM": nccl.SUM, "on": stream}
        calls, side = repeated("comm.allreduce(x, x, SUM, on)", **names), frameworks.streams[kind]

        def run(times: int) -> None:
            with frameworks.torch.cuda.stream(side) if kind == "torch" else side:
                calls(times)

        return run

    if not hasattr(nccl, "CURRENT_STREAM"):
        return []
    return [
        Contender("call", f"{name}, {kind}, side stream, {label}", beside(kind, stream))
        for kind in frameworks.streams
        for label, stream in {"CURRENT_STREAM": nccl.CURRENT_STREAM, "no stream=": None}.items()
    ]


def with_safeguards(name: str, frameworks: Frameworks) -> list[Contender]:
    """What a timeout and NCCL4PY_CHECK add, and the call of the README's program."""
    import numpy as np

    import nccl.core as nccl

    def made(variable: str, value: str) -> Any:
        with mock.patch.dict(os.environ, {variable: value}):
            comm = nccl.Communicator.init(1, 0, nccl.get_unique_id())
            comm.timeout = comm.timeout  # The variable is about to go.
        atexit.register(comm.destroy)
        return comm

    timed, checked = made("NCCL4PY_TIMEOUT", "600"), made("NCCL4PY_CHECK", "1")
    data = next(iter(frameworks.buffers.values()))[0]
    forms = [("call", "timeout", timed, data), ("slow call", "NCCL4PY_CHECK", checked, data)]
    if frameworks.streams:  # It is a real GPU.
        forms.append(("slow call", "timeout, NumPy", timed, np.zeros(COUNT, "f4")))
    call = "comm.allreduce(x, x, SUM)"
    found = [
        Contender(case, f"{name}, {label}", repeated(call, comm=comm, x=x, SUM=nccl.SUM))
        for case, label, comm, x in forms
    ]
    if frameworks.gpu and frameworks.torch:
        for label, comm in {"no timeout": made("NCCL4PY_TIMEOUT", "inf"), "timeout": timed}.items():
            found.append(Contender("graph", f"{name}, {label}", replays(comm, frameworks)))
    return found


def replays(comm: Any, frameworks: Frameworks) -> Callable[[int], object]:
    """Of a graph of decoding layers, until they have finished."""
    import nccl.core as nccl

    torch = frameworks.torch
    comm = comm.split(0)  # One that has been captured gives every timed call an event.
    atexit.register(comm.abort)
    x, y, z = torch.zeros((3, 1, HIDDEN), dtype=torch.bfloat16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(LAYERS):
            torch.mul(x, z, out=y)
            comm.allreduce(y, y, nccl.SUM, nccl.CURRENT_STREAM)
            torch.add(x, y, out=x)
    run = repeated("graph.replay()", graph=graph, kept=(comm, x, y, z))
    return lambda times: (run(times), frameworks.drain())


def workloads(
    name: str, frameworks: Frameworks, reduce: str, exchange: str, **names: Any
) -> list[Contender]:
    """A model's steps on a GPU, given the statements that reduce y into z and send a to b."""
    torch = frameworks.torch
    if not (frameworks.gpu and torch):
        return []
    x, y, z = torch.zeros((3, 1, HIDDEN), dtype=torch.bfloat16, device="cuda")
    a, b = torch.zeros((2, TOKENS * HIDDEN), dtype=torch.bfloat16, device="cuda")
    names |= {"torch": torch, "x": x, "y": y, "z": z, "a": a, "b": b, "counts": [a.numel()]}
    layer = f"torch.mul(x, z, out=y); {reduce}; torch.add(x, z, out=x)"
    steps = {"decoding layer": layer, "expert exchange": f"a.add_(b); {exchange}"}

    def until_done(statement: str) -> Callable[[int], object]:
        run = repeated(statement, **names)
        return lambda times: (run(times), frameworks.drain())

    return [Contender(case, name, until_done(step)) for case, step in steps.items()]


def on_raw_pointers(comm: Any, frameworks: Frameworks, loops: ctypes.CDLL) -> list[Contender]:
    """The C loop and the callers that check nothing, on this package's communicator."""
    from nccl import _runtime, bindings
    from nccl.core.buffer import NcclBuffer

    library = ctypes.CDLL(str(bindings.get_library_path()))
    x, y = (NcclBuffer(each).ptr for each in next(iter(frameworks.buffers.values())))
    pointer, size, long = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long
    all_reduce = library.ncclAllReduce
    all_reduce.argtypes = [pointer, pointer, size, ctypes.c_int, ctypes.c_int, pointer, pointer]
    transfer = library.ncclGroupStart, library.ncclGroupEnd, library.ncclSend, library.ncclRecv

    def succeed(status: int) -> None:
        if status:
            raise SystemExit(f"the C loop failed with status {status}")

    def c_calls(calls: int) -> None:
        rest = pointer(x), size(COUNT), pointer(comm.ptr)
        succeed(loops.all_reduce_loop(long(calls), all_reduce, *rest))

    def c_groups(groups: int) -> None:
        rest = pointer(x), pointer(y), size(COUNT), pointer(comm.ptr)
        succeed(loops.group_loop(long(groups), long(PAIRS), *transfer, *rest))

    call = f"all_reduce(x, x, {COUNT}, {FLOAT32}, {SUM}, comm, 0)"
    make_empty = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, pointer, size, pointer)
    empty = make_empty(("empty_binding", loops))(all_reduce, x, COUNT, comm.ptr)
    callers = {
        "ctypes": all_reduce,
        "nccl.bindings": bindings.all_reduce,
        "an empty binding": empty,
    }

    def c_calls_in_order(calls: int) -> None:
        """With the events that keep a side stream in order with the null stream."""
        runtime, side = _runtime.require(), pointer(frameworks.streams["torch"].cuda_stream)
        functions = (pointer(runtime.address(name)) for name in ("EventRecord", "StreamWaitEvent"))
        rest = *functions, pointer(event := runtime.create_event()), side
        call = all_reduce, pointer(x), size(COUNT), pointer(comm.ptr)
        succeed(loops.ordered_loop(long(calls), *call, *rest))
        runtime.destroy_event(event)

    ordered = [Contender("call", "C loop, side stream, in order", c_calls_in_order)]
    return [
        *(ordered if "torch" in frameworks.streams else []),
        Contender("call", "C loop", c_calls),
        Contender("group", "C loop", c_groups),
        *(
            Contender("call", name, repeated(call, all_reduce=function, x=x, comm=comm.ptr))
            for name, function in callers.items()
        ),
    ]


def of_the_frameworks(frameworks: Frameworks) -> list[Contender]:
    """torch's and CuPy's own bindings."""
    found = []
    if frameworks.cupy:
        nccl = importlib.import_module("cupy.cuda.nccl")
        comm = nccl.NcclCommunicator(1, nccl.get_unique_id(), 0)
        x = frameworks.buffers["CuPy"][0].data.ptr
        call = f"comm.allReduce(x, x, {COUNT}, {FLOAT32}, {SUM}, 0)"
        found.append(Contender("call", "cupy.cuda.nccl", repeated(call, comm=comm, x=x)))
    if frameworks.gpu and frameworks.torch:
        dist = importlib.import_module("torch.distributed")
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
        run = repeated(
            "all_reduce(x)", all_reduce=dist.all_reduce, x=frameworks.buffers["torch"][0]
        )
        found.append(Contender("call", "torch.distributed", run))
        reduce = "z.copy_(y); dist.all_reduce(z)"  # it has no form that is out of place
        exchange = "dist.all_to_all_single(b, a, counts, counts)"
        found += workloads("torch.distributed", frameworks, reduce, exchange, dist=dist)
    return found
