"""Having torch.compile name the call to use, when it meets a method that it cannot trace."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nccl.core.communicator import Communicator

# The last module that torch's compiler imports, to register its own substitutes for C functions.
_LOADER = "torch._dynamo.polyfills.loader"
_INSTEAD = {
    "allreduce": "allreduce(comm, x, op)",
    "allreduce_with_bias": "allreduce(comm, x, op)",
    "reduce": "allreduce(comm, x, op)",
    "broadcast": "broadcast(comm, x, root)",
    "allgather": "allgather(comm, x)",
    "gather": "allgather(comm, x)",
    "reduce_scatter": "reduce_scatter(comm, x, op)",
    "alltoall": "alltoall(comm, x)",
    **dict.fromkeys(
        ["alltoallv", "allgatherv", "reduce_scatterv", "scatter", "send", "recv", "sendrecv"],
        "alltoall(comm, x, send_splits, recv_splits)",
    ),
}


def _substitute(dynamo: Any, method: Any, advice: str) -> Callable[..., None]:
    def break_graph(*args: Any, **kwargs: Any) -> None:
        dynamo.graph_break(msg=advice)
        method(*args, **kwargs)

    return break_graph


def _register() -> None:
    dynamo = sys.modules["torch._dynamo"]
    for name, instead in _INSTEAD.items():
        method = getattr(Communicator, name)
        advice = (
            f"Communicator.{name} cannot be part of a graph: use nccl.core.torch.{instead}, "
            "which returns its result, or compile without fullgraph."
        )
        dynamo.substitute_in_graph(method, skip_signature_check=True)(
            _substitute(dynamo, method, advice)
        )


class _Watcher:
    """An import finder that finds nothing. It waits for the compiler, which is slow to import."""

    waiting = True

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        if name == _LOADER and cls.waiting:
            cls.waiting = False
            _register()


def advise() -> None:
    """Register the advice with torch's compiler, now or when the program imports that."""
    if _LOADER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher)
