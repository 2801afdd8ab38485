"""Keeping torch's autograd and tracers from missing a call. torch is imported already."""

from __future__ import annotations

import functools
import sys
from typing import Any

from nccl._errors import NcclInvalid

_GUARDED = "_nccl4py_guarded"


def refuse_tracing(kind: str) -> None:
    torch = sys.modules["torch"]
    proxy = torch._C._TorchDispatchModeKey.PROXY
    modes = torch._C._get_dispatch_mode(proxy), torch._ops._get_dispatch_mode_pre_dispatch(proxy)
    by_make_fx = modes != (None, None)
    if by_make_fx or torch.jit.is_tracing():
        raise NcclInvalid(
            f"{'make_fx' if by_make_fx else 'torch.jit.trace'} cannot record {kind}, so the traced "
            "program would leave it out: trace the parts before and after it, or use torch.compile."
        )


def note_write(tensor: Any) -> None:
    """Raise a tensor's version, as torch's own in-place operations do."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def refuse_tangent(source: Any, name: str, kind: str) -> None:
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(source).tangent is not None:
        raise NcclInvalid(
            f"{name} has a forward-mode tangent, which {kind} would drop. If it should, pass "
            f"{name}.detach(). Otherwise make the call inside a torch.autograd.Function with a jvp."
        )


def guard_result(result: Any, source: Any, name: str, kind: str) -> None:
    """Make a backward pass through `result` raise, since no gradient would reach `source`."""
    if not sys.modules["torch"].is_grad_enabled():
        return
    if result.requires_grad and (not _is_activation(result) or _is_clone(result, source)):
        return
    _guard(
        result,
        source,
        f"backward() has reached the result of {kind}, through which no gradient flows to {name}. "
        f"If none should, pass {name}.detach(). Otherwise make the call inside a "
        "torch.autograd.Function; or, for an allreduce whose gradient is to pass through "
        "unchanged, reduce a clone() in place.",
    )


def guard_overwritten(result: Any, kind: str) -> None:
    """Make a backward pass through `result` raise, since it would go on to the values replaced."""
    if not (sys.modules["torch"].is_grad_enabled() and _is_activation(result)):
        return
    node = _base(result).grad_fn
    while node.name() in ("CloneBackward0", "ToCopyBackward0"):
        node = node.next_functions[0][0]
    if hasattr(node, "variable"):  # a copy of a leaf, where the program collects the gradient
        return
    _guard(
        result,
        None,
        f"backward() has reached an activation that {kind} overwrote, and would give the gradient "
        "to the values that were replaced. If it should, pass recvbuf.detach(). Otherwise receive "
        "into a new tensor, and copy_() that into the activation.",
    )


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _is_activation(tensor: Any) -> bool:
    """Whether a gradient would flow on through `tensor`, unguarded. At a leaf it is collected."""
    # Guarding a buffer at each use would keep the graphs of all earlier steps alive.
    return not (tensor.is_leaf or _base(tensor).is_leaf or hasattr(_base(tensor), _GUARDED))


def _guard(result: Any, source: Any, message: str) -> None:
    _no_gradient().apply(result, source, message)
    setattr(_base(result), _GUARDED, True)


def _is_clone(result: Any, source: Any) -> bool:
    """Then the call is as good as in place."""
    if result.grad_fn.name() != "CloneBackward0":
        return False
    ((node, output),) = result.grad_fn.next_functions
    if source.is_leaf:
        return getattr(node, "variable", None) is source
    return node is source.grad_fn and output == source.output_nr


@functools.cache
def _no_gradient() -> Any:
    class NoGradientThroughCollective(sys.modules["torch"].autograd.Function):
        @staticmethod
        def forward(ctx: Any, result: Any, source: Any, message: str) -> Any:
            ctx.message = message
            ctx.mark_dirty(result)
            return result

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> None:
            raise NcclInvalid(ctx.message)

    return NoGradientThroughCollective
