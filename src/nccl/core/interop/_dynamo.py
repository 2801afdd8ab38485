"""What we tell torch.compile's tracer, without importing it: that takes seconds."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from nccl.core.communicator import Communicator

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The last module that torch's compiler imports, when the rest of it is ready.
_LOADER = "torch._dynamo.polyfills.loader"
# A method breaks the graph, and the compiler then takes each function that it calls for the user's.
_NOT_COMPILED = ("nccl._arrays", "nccl.core._engine", "nccl.core._workarounds")
_UNEVEN = "alltoall(comm, x, send_splits, recv_splits)"
_INSTEAD = {
    "allreduce": "allreduce(comm, x, op)",
    "allreduce_with_bias": "allreduce(comm, x, op)",
    "reduce": "allreduce(comm, x, op)",
    "broadcast": "broadcast(comm, x, root)",
    "allgather": "allgather(comm, x)",
    "gather": "allgather(comm, x)",
    "reduce_scatter": "reduce_scatter(comm, x, op)",
    "alltoall": "alltoall(comm, x)",
    **dict.fromkeys(["alltoallv", "allgatherv", "reduce_scatterv", "gatherv", "scatterv"], _UNEVEN),
    **dict.fromkeys(["scatter", "send", "recv", "sendrecv"], _UNEVEN),
}


def run_while_tracing(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`: the tracer calls it, and keeps its result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _reword() -> None:
    """Reword the compiler's error for a method of a Communicator, and change nothing else."""
    dynamo = sys.modules["torch._dynamo"]
    builder, unsupported = dynamo.variables.builder.VariableBuilder, dynamo.exc.Unsupported
    any_object, wrap_any_object = (
        dynamo.variables.UserDefinedObjectVariable,
        builder.wrap_user_defined,
    )

    # torch.compiler.substitute_in_graph would do, but torch 2.11 ignores it for a compiled method.
    class CommunicatorVariable(any_object):
        def call_method(self, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            try:
                return super().call_method(tx, name, *args, **kwargs)
            except unsupported as error:
                if name in _INSTEAD:
                    error.msg = (
                        f"Communicator.{name} cannot be part of a graph: use nccl.core.torch."
                        f"{_INSTEAD[name]}, which returns its result, or compile without fullgraph."
                    )
                    error.args = (error.msg,)
                raise

    def wrap(builder: Any, comm: Communicator) -> Any:
        variable = wrap_any_object(builder, comm)
        variable.__class__ = CommunicatorVariable
        return variable

    builder._type_dispatch()[Communicator] = wrap


def _register() -> None:
    # These names are private to torch, and the calls that return a tensor need none of them.
    with suppress(AttributeError, TypeError):
        for package in _NOT_COMPILED:
            sys.modules["torch._dynamo"].trace_rules.add(package)
        _reword()


class _Watcher:
    """An import finder that finds nothing. It only notices the compiler's import."""

    waiting = True

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> None:
        if name == _LOADER and cls.waiting:
            cls.waiting = False
            _register()


def advise() -> None:
    """Once it is imported, keep the compiler out of a method, and have it name the call to use."""
    if _LOADER in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Watcher)
