"""The words for a refused argument: which one, why, and what to do instead."""

from __future__ import annotations

from typing import Any

from nccl._errors import NcclInvalid
from nccl._integers import integer
from nccl._wording import COPY_BACK
from nccl.core._engine import elements

_COPY = f"pass a dense copy, from .contiguous() or ascontiguousarray(). {COPY_BACK}"
_IN_PLACE_FORMS = {
    "same": "sendbuf and recvbuf partly overlap: pass the same array as both, or separate ones.",
    "gather": "sendbuf and recvbuf overlap, but sendbuf is not this rank's block of recvbuf: "
    "pass that block, or separate arrays.",
    "scatter": "sendbuf and recvbuf overlap, but recvbuf is not this rank's block of sendbuf: "
    "pass that block, or separate arrays.",
    "never": "sendbuf and recvbuf overlap, and this call has no in-place form: "
    "pass separate arrays.",
    "bias": "bias and recvbuf overlap: pass separate arrays.",
}
_FP8_NAMES = {
    elements.FP8_OCP: "OCP (float8_e4m3fn, float8_e5m2)",
    elements.FP8_FNUZ: "FNUZ (float8_e4m3fnuz, float8_e5m2fnuz)",
}


def count_or_raise(name: str, value: Any) -> int:
    return integer(name, value, 0, 2**62)


def not_for_each_rank(name: str, nranks: int) -> NcclInvalid:
    return NcclInvalid(f"{name} must hold one integer for each of the {nranks} ranks.")


def blocks_overlap(name: str) -> NcclInvalid:
    return NcclInvalid(f"{name} makes blocks of recvbuf overlap: space them out.")


def own_counts_differ(sent: int, received: int) -> NcclInvalid:
    return NcclInvalid(
        f"sendcounts gives this rank {sent} elements from itself, and recvcounts {received}: "
        "make them equal."
    )


def given_in_rows(name: str, buffer: str, array: Any, row: int) -> NcclInvalid:
    return NcclInvalid(
        f"{name} seems to be in rows of {buffer}, whose shape is {tuple(array.shape)}, but it must "
        f"be in elements: multiply it by {row}. If it is in elements, pass {buffer}.reshape(-1)."
    )


def blocks_scrambled(name: str) -> NcclInvalid:
    return NcclInvalid(
        f"{name} is not in C order, so this call, which cuts or joins memory, would scramble its "
        f"values: pass a copy from .contiguous() or ascontiguousarray(). {COPY_BACK}"
    )


def later_axis(name: str, whole: Any, other: Any, axis: int) -> NcclInvalid:
    other_name = "recvbuf" if name == "sendbuf" else "sendbuf"
    remedy = (
        "stack the ranks' blocks along a new first axis, and pass that"
        if name == "sendbuf"
        else "receive the ranks' blocks along a new first axis, and join them afterwards"
    )
    return NcclInvalid(
        f"{name} has the shape {tuple(whole.shape)} and {other_name} {tuple(other.shape)}, as if "
        f"the ranks' blocks lay along axis {axis} of {name}, but they lie along its first: "
        f"{remedy}. If you mean the order in memory, pass {name}.reshape(-1)."
    )


def race_in_group(writer_place: int, writer: object, place: int, other: object) -> NcclInvalid:
    return NcclInvalid(
        f"call {writer_place:,} of this group ({writer}) writes memory that call {place:,} "
        f"({other}) uses, and a group's calls run at the same time: receive into an array of its "
        "own and copy from that after the group, or put the calls in separate groups."
    )


def moved_in_group(place: int, call: object) -> NcclInvalid:
    return NcclInvalid(
        f"a tensor of call {place:,} of this group ({call}) was resized, converted or moved before "
        "the group ended, which is when its calls run: change the tensor after the group."
    )


def registration_moved() -> NcclInvalid:
    return NcclInvalid(
        "a tensor was resized, converted or moved while it was registered with this communicator, "
        "so the library would use its old memory: close the registration, and make a new one."
    )


def scalar_moved() -> NcclInvalid:
    return NcclInvalid(
        "op reads a tensor that has since been resized, converted or moved: make a new op with "
        "create_pre_mul_sum(), and change its tensor only in place."
    )


def pageable(name: str, device: int) -> NcclInvalid:
    return NcclInvalid(
        f"{name} is in pageable host memory, which GPU {device} cannot reach: move it to "
        "the GPU or pin it. On an APU, set NCCL4PY_ALLOW_HOST_MEMORY=1."
    )


def two_threads(title: str) -> NcclInvalid:
    return NcclInvalid(
        f"another thread is in a call on this communicator ({title}), so the ranks might pair "
        "their calls differently: start them all from one thread with comm.submit(), which keeps "
        "their order and does not block, or give each thread its own communicator from split()."
    )


def behind_submitted_calls() -> NcclInvalid:
    return NcclInvalid(
        "calls that were submitted to this communicator have not finished, and this one would "
        "overtake them: submit() it too, or wait for their futures first."
    )


def group_left_open(line: str | None, lost: int) -> NcclInvalid:
    return NcclInvalid(
        f"the group that was opened {f'at {line}' if line else 'by group_start()'} was never "
        f"ended, so it is dropped{f', with calls that have not run ({lost:,})' if lost else ''}. "
        "An exception may have skipped its group_end(): write `with nccl.core.group():` instead."
    )


def waits_in_group(name: str, line: str | None) -> NcclInvalid:
    opened = f", and the one opened at {line} has not ended" if line else ""
    return NcclInvalid(
        f"{name}() waits, so it cannot be in a group, whose calls start when it ends{opened}: "
        f"call {name}() after that."
    )


def not_an_array(name: str, value: object, error: Exception) -> NcclInvalid:
    what = "None" if value is None else f"a {type(value).__name__} ({error})"
    return NcclInvalid(
        f"{name} is {what}: pass a torch, CuPy or NumPy array, or an object with DLPack, an array "
        "interface or the buffer protocol."
    )


def not_dense(name: str, shape: list[int], strides: list[int], unit: int) -> NcclInvalid:
    axes = [(extent, stride) for extent, stride in zip(shape, strides, strict=True) if extent > 1]
    count, span = 1, unit
    for extent, stride in axes:
        count *= extent
        span += (extent - 1) * stride
    if any(stride < 0 for _, stride in axes):
        cause = "runs backwards"
    elif span <= count * unit or any(stride == 0 for _, stride in axes):
        cause = "has elements that overlap"
    else:
        cause = "has gaps between its elements"
    return NcclInvalid(
        f"{name} is not contiguous: it {cause} (shape {tuple(shape)}, strides {tuple(strides)}); "
        f"{_COPY}"
    )


def unusable_tensor(name: str, tensor: Any, error: object) -> NcclInvalid:
    if tensor.is_meta:
        return NcclInvalid(f"{name} is a meta tensor, which has no data: pass a real one.")
    if tensor.is_nested:
        return NcclInvalid(f"{name} is a nested tensor: pass its values().")
    if str(tensor.layout) != "torch.strided":
        return NcclInvalid(
            f"{name} is sparse or opaque ({tensor.layout}): pass its to_dense(). {COPY_BACK}"
        )
    cause = str(error).partition("\n")[0]
    return NcclInvalid(f"{name} is a tensor whose memory cannot be used ({cause}): {_COPY}")


def wrapper_tensor(name: str, kind: str) -> NcclInvalid:
    return NcclInvalid(
        f"{name} is a {kind}, a distributed, fake or other wrapper tensor with no memory of its "
        "own: pass the plain tensor inside, such as a DTensor's to_local()."
    )


def lazy_view(name: str, tensor: Any) -> NcclInvalid:
    kind, remedy = ("negative", "neg") if tensor.is_neg() else ("conjugate", "conj")
    return NcclInvalid(
        f"{name} is a {kind} view, whose memory holds other values than it shows: "
        f"pass its resolve_{remedy}(). {COPY_BACK}"
    )


def no_memory(name: str) -> NcclInvalid:
    return NcclInvalid(
        f"{name} has elements but no memory for them, as when its storage has been freed or "
        "shrunk: pass an array that is allocated."
    )


def is_jax(array: object) -> bool:
    return type(array).__module__.partition(".")[0] in ("jax", "jaxlib")


def read_only(name: str, array: Any) -> NcclInvalid:
    if is_jax(array):
        return NcclInvalid(
            f"{name} is a JAX array, which is read-only: receive into a CuPy, torch or NumPy "
            "array, and give that to jax.dlpack.from_dlpack()."
        )
    if getattr(getattr(array, "flags", None), "writeable", False):
        return NcclInvalid(
            f"{name} is a view of some fields of a structured array, and the others would be "
            "overwritten: receive into a copy from numpy.lib.recfunctions.repack_fields(), and "
            "assign it back afterwards."
        )
    return NcclInvalid(f"{name} is read-only: receive into a writable array, and use that.")


def dtypes_differ(name: str, sent: str, other: str) -> NcclInvalid:
    return NcclInvalid(f"sendbuf has the dtype {sent} and {name} has {other}: use one for both.")


def layouts_differ(name: str) -> NcclInvalid:
    return NcclInvalid(
        f"sendbuf and {name} have different memory layouts, so their elements would not line up: "
        f"make {name} with empty_like(sendbuf), or make both C-contiguous."
    )


def too_small(name: str, count: int, needed: int) -> NcclInvalid:
    return NcclInvalid(f"{name} holds {count} elements, too few: pass one of at least {needed}.")


def wrong_size(name: str, count: int, needed: int) -> NcclInvalid:
    return NcclInvalid(f"{name} holds {count} elements: pass one of exactly {needed}.")


def indivisible(count: int, nranks: int) -> NcclInvalid:
    return NcclInvalid(
        f"sendbuf holds {count} elements, which do not divide among {nranks} ranks: pad it to a "
        f"multiple of {nranks}, or use alltoallv or reduce_scatterv."
    )


def overlap(form: str) -> NcclInvalid:
    return NcclInvalid(_IN_PLACE_FORMS[form])


def misaligned(dtype: str) -> NcclInvalid:
    return NcclInvalid(
        f"sendbuf or recvbuf is not aligned for {dtype}: pass an aligned copy. {COPY_BACK}"
    )


def check_bias(kind: int, misalignment: int) -> None:
    if kind == elements.BOOL:
        raise NcclInvalid("bias cannot be added to the dtype bool: use an integer dtype.")
    if misalignment:
        raise NcclInvalid("bias is not aligned for its dtype: pass an aligned copy.")


def irreducible(dtype: str, kind: int) -> NcclInvalid:
    ops = {elements.BOOL: "SUM or MAX (or) and PROD or MIN (and)", elements.COMPLEX: "SUM and AVG"}
    if kind in ops:
        return NcclInvalid(f"op has no meaning for sendbuf's dtype {dtype}: use {ops[kind]}.")
    return NcclInvalid(
        f"sendbuf has the dtype {dtype}, which can be moved but not reduced: convert it to one "
        "that can, such as int32 or float32."
    )


def foreign_fp8(dtype: str, kind: int | None, where: str) -> NcclInvalid:
    own = "in an encoding that is not known" if kind is None else f"as {_FP8_NAMES[kind]}"
    return NcclInvalid(
        f"sendbuf has the dtype {dtype}, but {where} reduces fp8 {own}: "
        f"convert it to {'' if kind is None else 'that, or to '}a wider dtype."
    )


def no_current_stream() -> NcclInvalid:
    return NcclInvalid(
        "stream is CURRENT_STREAM, but nothing shows whose, torch's or CuPy's: pass the stream "
        "itself, or use that framework's arrays. JAX shows no stream: for its arrays, leave "
        "stream out."
    )


def foreign_group() -> NcclInvalid:
    return NcclInvalid(
        "another asyncio task has a group open on this thread, which would capture this call: "
        "do not await inside a group."
    )


def unchecked_group() -> NcclInvalid:
    return NcclInvalid(
        "NCCL4PY_CHECK cannot compare collectives that share a group with calls made through "
        "nccl.bindings or Cython: give those a group of their own, or unset it."
    )


def group_is_ending() -> NcclInvalid:
    return NcclInvalid(
        "this call has interrupted the end of a group, as a signal handler's may: make it later."
    )


def forked_in_group() -> NcclInvalid:
    return NcclInvalid("the process forked inside this group, which runs in the parent only.")


def two_current_streams() -> NcclInvalid:
    return NcclInvalid(
        "stream is CURRENT_STREAM, but torch's and CuPy's differ and this call has an array of "
        "each: pass the stream itself."
    )
