"""The calls that return a tensor, as torch ops with gradients."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl._integers import integer
from nccl.core.communicator import Communicator
from nccl.core.interop import _common, _dynamo, _names, _results
from nccl.core.interop._names import Named

OLDEST_TORCH = "2.8"

# `load` sets these. The ops last for as long as their library does.
torch: Any = None
_effects: Any = None
_forward_ad: Any = None
_collective: Any = None
_library: Any = None
_loading = threading.Lock()

Ranks = Communicator | Named


class Op(NamedTuple):
    #: The schema of the arguments that follow the tensor and the communicator.
    arguments: str
    compute: Callable[..., Any]
    #: From the number of ranks, the tensor and the arguments, an empty tensor like the result.
    like_result: Callable[..., Any]
    #: From the communicator, the result's gradient and the arguments, the tensor's gradient.
    gradient: Callable[..., Any]


def _same_shape(nranks: int, x: Any, *arguments: Any) -> Any:
    return x.new_empty(x.shape)


def _check_linear(name: str, op: str) -> None:
    if op not in ("SUM", "AVG"):
        raise NcclInvalid(
            f"{name} has a gradient only with SUM or AVG, and its op is {op}: pass x.detach(), or "
            "call allgather and reduce its result with torch."
        )


def _allreduce_gradient(comm: Ranks, grad: Any, op: str) -> Any:
    _check_linear("allreduce", op)
    return _call("allreduce", comm, grad, op)


def _reduce_scatter_gradient(comm: Ranks, grad: Any, op: str, dim: int) -> Any:
    _check_linear("reduce_scatter", op)
    return _call("allgather", comm, grad / comm.nranks if op == "AVG" else grad, dim)


OPS = {
    "allreduce": Op(", str op", _results.allreduce, _same_shape, _allreduce_gradient),
    "allreduce_forward": Op(
        "",
        _results.allreduce,
        _same_shape,
        # A second derivative needs the sum.
        lambda comm, grad: _call("allreduce_backward", comm, grad) if grad.requires_grad else grad,
    ),
    "allreduce_backward": Op(
        "", _results.copy, _same_shape, lambda comm, grad: _call("allreduce_forward", comm, grad)
    ),
    "allgather": Op(
        ", int dim",
        _results.allgather,
        lambda nranks, x, dim: _results.resized(x, dim, x.shape[dim] * nranks),
        lambda comm, grad, dim: _call("reduce_scatter", comm, grad, "SUM", dim),
    ),
    "reduce_scatter": Op(
        ", str op, int dim",
        _results.reduce_scatter,
        lambda nranks, x, op, dim: _results.resized(x, dim, x.shape[dim] // nranks),
        _reduce_scatter_gradient,
    ),
    "alltoall": Op(
        ", SymInt[]? send_splits, SymInt[]? recv_splits",
        _results.alltoall,
        lambda nranks, x, sent, received: _results.resized(
            x, 0, x.shape[0] if received is None else sum(received)
        ),
        lambda comm, grad, sent, received: _call("alltoall", comm, grad, received, sent),
    ),
    "broadcast": Op(
        ", int root",
        _results.broadcast,
        _same_shape,
        lambda comm, grad, root: _call("sum_to_root", comm, grad, root),
    ),
    "sum_to_root": Op(
        ", int root",
        _results.sum_to_root,
        _same_shape,
        lambda comm, grad, root: _call("broadcast", comm, grad, root),
    ),
}


def _autograd_function() -> Any:
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Any, name: str, comm: Ranks, arguments: tuple[Any, ...]) -> Any:
            ctx.call = name, comm, arguments
            return _call(name, comm, x, *arguments)

        @staticmethod
        def backward(ctx: Any, grad: Any) -> tuple[Any, None, None, None]:
            name, comm, arguments = ctx.call
            return OPS[name].gradient(comm, grad, *arguments), None, None, None

    return Collective


def _is_differentiated(x: Any) -> bool:
    if _forward_ad._current_level >= 0 and _forward_ad.unpack_dual(x).tangent is not None:
        raise NcclInvalid("the collectives have no forward-mode derivative: use backward().")
    if not (x.requires_grad and torch.is_grad_enabled()):
        return False
    if torch._C._are_functorch_transforms_active():
        raise NcclInvalid("torch.func cannot differentiate the collectives: use backward().")
    return True


def _is_plain(x: Any) -> bool:
    """Whether `x` has data and nothing traces it, so that the dispatcher would only add time."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or type(x) is not torch.Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._has_torch_function_unary(x)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _call(name: str, comm: Ranks, x: Any, *arguments: Any) -> Any:
    if not _is_plain(x):
        named = comm if isinstance(comm, Named) else _names.name_of(comm)
        return getattr(torch.ops.nccl4py, name).default(x, *named, *arguments)
    if _is_differentiated(x):
        return _collective.apply(x, name, comm, arguments)
    return OPS[name].compute(_names.find(*comm) if type(comm) is Named else comm, x, *arguments)


def call(name: str, comm: Communicator, x: Any, *arguments: Any) -> Any:
    """Make the call `name` of `OPS` for a program."""
    load()
    if not (isinstance(comm, Communicator) and isinstance(x, torch.Tensor)):
        raise WrongType(
            f"{name} takes a Communicator and then a tensor, not {type(comm).__name__} and "
            f"{type(x).__name__}."
        )
    if name == "allreduce_backward" and _never_has_gradient(x):
        return x
    return _call(name, comm, x, *arguments)


def _never_has_gradient(x: Any) -> bool:
    # torch.compile traces again when a gradient is wanted. Other tracers do not.
    if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
        return not (x.requires_grad and torch.is_grad_enabled())
    return _is_plain(x) and not _is_differentiated(x)


def axis(x: Any, dim: Any) -> int:
    """`dim` as one of the axes of `x`, counted from the first."""
    load()
    if not isinstance(x, torch.Tensor):
        return 0  # `call` refuses it
    if not x.ndim:
        raise WrongValue("x has no axis to cut or to join along: pass x.unsqueeze(0).")
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        dim = integer("dim", dim, -x.ndim, x.ndim - 1, bools=False)
    return dim % x.ndim


def rows(name: str, splits: Any) -> list[Any]:
    """One of alltoall's splits, as a list of its own: the caller's may change before backward()."""
    if hasattr(splits, "tolist"):
        splits = splits.tolist()
    if not isinstance(splits, (list, tuple, range)):
        raise WrongType(
            f"{name} must list a number of rows for each rank, and is {type(splits).__name__}: "
            "pass both send_splits and recv_splits, or neither."
        )
    return [n if isinstance(n, (int, torch.SymInt)) else integer(name, n, 0) for n in splits]


def _forbid_recomputing(overload: Any) -> None:
    """Have a compiled checkpoint keep the result of the call that has just been traced.

    torch marks all that a checkpoint covers to be run again, which fails for an op with an effect.
    """
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    for node in reversed(mode.tracer.graph.nodes) if mode else ():
        if "recompute" not in node.meta or node.target is overload:
            return
        if node.target is _effects.with_effects:
            del node.meta["recompute"]
            for output in node.users:
                output.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
            return


def _register(library: Any, name: str, op: Op) -> None:
    library.define(
        f"{name}(Tensor x, str comm, int nranks{op.arguments}) -> Tensor",
        tags=[torch.Tag.pt2_compliant_tag],
    )
    overload = getattr(torch.ops.nccl4py, name).default
    communicates = op.compute is not _results.copy

    def compute(x: Any, comm: str, nranks: int, *arguments: Any) -> Any:
        return op.compute(_names.find(comm, nranks), x, *arguments)

    def like_result(x: Any, comm: str, nranks: int, *arguments: Any) -> Any:
        return op.like_result(nranks, x, *arguments)

    def with_autograd(x: Any, comm: str, nranks: int, *arguments: Any) -> Any:
        if _is_differentiated(x):
            return _collective.apply(x, name, Named(comm, nranks), arguments)
        with torch._C._AutoDispatchBelowAutograd():
            result = overload(x, comm, nranks, *arguments)
        if communicates:
            _forbid_recomputing(overload)
        return result

    # A compiled graph calls the overload, and going through the dispatcher and back to Python
    # would take longer than all the rest of the call.
    def shortcut(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != arity or not _is_plain(args[0]) or _is_differentiated(args[0]):
            return dispatch(*args, **kwargs)
        return compute(*args)

    dispatch, arity = overload._op, len(overload._schema.arguments)
    overload._op = shortcut  # first, since the overload's hash is that of this
    library.impl(name, compute, "CompositeExplicitAutograd")
    library.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(overload, like_result, lib=library)
    if communicates:
        # The compiler chains ops that have this effect, so none is dropped, merged or moved.
        _effects._register_effectful_op(overload, _effects._EffectType.ORDERED)
        torch.fx.node.has_side_effect(overload)


@_dynamo.run_while_tracing
def load() -> None:
    """Import torch and register the ops, if that has not been done."""
    global torch, _effects, _forward_ad, _collective, _library
    if _library is not None:
        return
    found = _common.require("torch", "PyTorch")
    if found.__version__ < OLDEST_TORCH:  # its type compares as a version
        raise NcclInvalid(
            f"the calls that return a tensor need torch {OLDEST_TORCH}, and this is "
            f"{found.__version__}: upgrade it, or use the methods of Communicator."
        )
    _effects = _common.require("torch._higher_order_ops.effects", "PyTorch")
    with _loading:
        if _library is None:
            torch = _results.torch = found
            _forward_ad, _collective = torch.autograd.forward_ad, _autograd_function()
            library = torch.library.Library("nccl4py", "DEF")
            for name, op in OPS.items():
                _register(library, name, op)
            _library = library
