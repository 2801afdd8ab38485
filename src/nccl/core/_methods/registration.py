"""Registered memory, the signals that go with windows, and pre-multiplied sums."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from nccl import bindings
from nccl._errors import NcclInvalid, WrongType
from nccl._integers import integer, rank_or_raise
from nccl.bindings._internal import symbols
from nccl.core._calls import elements
from nccl.core._calls.engine import Described, submit_function
from nccl.core._methods import Linked
from nccl.core.constants import CURRENT_STREAM
from nccl.core.typing import NcclDataType, _numpy_dtype

if TYPE_CHECKING:
    from nccl.core._lifecycle.link import Link
    from nccl.core.config import WaitSignalDesc
    from nccl.core.constants import WindowFlag
    from nccl.core.resources import CustomRedOp, RegisteredBufferHandle, RegisteredWindowHandle
    from nccl.core.typing import NcclBufferSpec, NcclScalarSpec, NcclStreamSpec

_FP8 = (NcclDataType.FLOAT8E4M3, NcclDataType.FLOAT8E5M2)
_BFLOAT16_INFINITY = 0x7F80


def _unfit(value: Any, dtype: object) -> NcclInvalid:
    return NcclInvalid(f"scalar is {value}, which {dtype} cannot hold: choose another datatype.")


def _encode(link: Link, value: Any, datatype: NcclDataType) -> np.ndarray[Any, Any]:
    """`value` as one element of `datatype`, refused if that would change more than its rounding."""
    if datatype is NcclDataType.BFLOAT16:
        # By hand, for torch programs that have no ml-dtypes: round to nearest, ties to even.
        wide = _encode(link, value, NcclDataType.FLOAT32)
        bits = int(wide.view(np.uint32)[0])
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        if rounded & 0x7FFF == _BFLOAT16_INFINITY and np.isfinite(wide[0]):
            raise _unfit(value, "bfloat16")
        return np.array([rounded], np.uint16)
    dtype = datatype.numpy_dtype
    if datatype in _FP8 and link.fp8_kind()[0] == elements.FP8_FNUZ:
        dtype = _numpy_dtype(dtype.name.removesuffix("fn") + "fnuz")
    if dtype.kind in "iu":
        if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max and value == int(value):
            return np.array([int(value)], dtype)
    else:
        with np.errstate(over="ignore"), suppress(OverflowError):
            encoded = np.array([float(value)]).astype(dtype)
            if np.isfinite(float(encoded[0])) or not np.isfinite(float(value)):
                return encoded
    raise _unfit(value, dtype)


def _signal_fields(signal_index: int, context: int, flags: int) -> tuple[int, int, int]:
    return (
        integer("signal_index", signal_index, 0),
        integer("context", context, 0),
        integer("flags", flags, 0, 2**32 - 1),
    )


class Registration(Linked):
    """The methods of `Communicator` that make and use resources."""

    def register_buffer(self, buffer: NcclBufferSpec) -> RegisteredBufferHandle:
        """Register memory for zero-copy transfers. The handle keeps it alive until closed."""
        from nccl.core.resources import RegisteredBufferHandle, keeping

        link = self._ready()
        view = Described(link, buffer, "buffer", CURRENT_STREAM)
        return keeping(RegisteredBufferHandle(link, view.ptr, view.nbytes), view)

    def register_window(
        self, buffer: NcclBufferSpec, flags: WindowFlag | None = None
    ) -> RegisteredWindowHandle:
        """Register memory from `mem_alloc` as a window. Every rank must call it."""
        from nccl.core.resources import RegisteredWindowHandle, keeping

        link = self._ready()
        view = Described(link, buffer, "buffer", CURRENT_STREAM, written=True)
        return keeping(RegisteredWindowHandle(link, view.ptr, view.nbytes, flags), view)

    def create_pre_mul_sum(
        self, scalar: NcclScalarSpec, datatype: NcclDataType | None = None
    ) -> CustomRedOp:
        """A sum in which this rank's input is first multiplied by `scalar`.

        A number or NumPy value is read now. A one-element array on the communicator's device is
        read whenever a reduction runs. `datatype` must be the buffers', and defaults to the
        scalar's own: float64 or int64 for a Python number.
        """
        from nccl.core._calls import refusals
        from nccl.core.resources import CustomRedOp, keeping

        link = self._ready()
        wanted = None if datatype is None else NcclDataType(datatype)
        immediate = isinstance(scalar, (int, float, np.generic, np.ndarray))
        if immediate:
            given = np.asarray(scalar)
            if given.size != 1 or not isinstance(given.item(), (int, float)):
                raise NcclInvalid(f"scalar must be one real number, not {scalar!r}.")
            if wanted is None:
                wanted = NcclDataType(elements.of_dtype(given.dtype, "scalar").datatype)
                if given.dtype.itemsize != wanted.itemsize:
                    raise NcclInvalid(f"scalar has the dtype {given.dtype}: pass a datatype.")
            view = Described(None, _encode(link, given.item(), wanted), "scalar")
        else:
            view = Described(link, scalar, "scalar", CURRENT_STREAM)
            element, own = view.element, NcclDataType(view.element.datatype)
            if view.count != 1:
                raise refusals.wrong_size("scalar", view.count, 1)
            wanted = own if wanted is None else wanted
            kind = link.fp8_kind()[0] if own in _FP8 else elements.NUMBER
            if own != wanted or element.kind != kind:
                raise NcclInvalid(
                    f"scalar has the dtype {element.name}, which is not {wanted.name} as this "
                    "library reads it: convert it."
                )
        residences = bindings.ScalarResidence
        residence = residences.HostImmediate if immediate else residences.Device
        return keeping(CustomRedOp(link, view.ptr, wanted, residence), view)

    def close_all_resources(self) -> None:
        """Close every registration and reduction made from this communicator."""
        for resource in list(self._link.resources):
            resource.close()

    def signal(
        self,
        peer: SupportsIndex,
        signal_index: int = 0,
        context: int = 0,
        flags: int = 0,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Signal `peer`, with no data. See `supports("signals")`."""
        link = self._ready()
        symbols.need("ncclSignal")
        to = rank_or_raise("peer", peer, link.nranks)
        fields = _signal_fields(signal_index, context, flags)
        submit_function(
            link,
            "signal",
            to,
            lambda comm, on: bindings.signal(to, *fields, comm, on),
            stream,
            None,
        )

    def wait_signal(
        self,
        descs: WaitSignalDesc | Sequence[WaitSignalDesc],
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Make `stream` wait for the signals that `descs` name."""
        from nccl.core.config import WaitSignalDesc

        link = self._ready()
        symbols.need("ncclWaitSignal")
        listed = list(descs) if isinstance(descs, Sequence) else [descs]
        for desc in listed:
            if not isinstance(desc, WaitSignalDesc):
                raise WrongType(f"descs must hold WaitSignalDesc, not {type(desc).__name__}.")
            rank_or_raise("peer", desc.peer, link.nranks)
        packed = bytearray(b"".join(bytes(desc._to_struct()) for desc in listed))

        def wait(comm: int, on: int) -> None:
            bindings.wait_signal(len(listed), packed, comm, on)

        submit_function(link, "wait_signal", -1, wait, stream, None)

    def put_signal(
        self,
        local_buffer: NcclBufferSpec,
        peer: SupportsIndex,
        peer_window: RegisteredWindowHandle,
        peer_window_offset: int = 0,
        signal_index: int = 0,
        context: int = 0,
        flags: int = 0,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Write `local_buffer` into `peer`'s window, at an offset in elements, and signal it."""
        from nccl.core.resources import RegisteredWindowHandle

        link = self._ready()
        symbols.need("ncclPutSignal")
        view = Described(link, local_buffer, "local_buffer", stream)
        if not isinstance(peer_window, RegisteredWindowHandle) or not peer_window.is_valid:
            raise NcclInvalid("peer_window must be an open window, from register_window().")
        if peer_window._link is not link:
            raise NcclInvalid("peer_window belongs to another communicator: register it here.")
        element = view.element
        offset = integer("peer_window_offset", peer_window_offset, 0, 2**62) * element.itemsize
        if offset + view.nbytes > peer_window.size:
            raise NcclInvalid(
                f"local_buffer would end at byte {offset + view.nbytes} of a window of "
                f"{peer_window.size}: lower peer_window_offset, or send less."
            )
        to = rank_or_raise("peer", peer, link.nranks)
        arguments = (
            view.ptr,
            view.count * element.parts,
            element.moved_as,
            to,
            peer_window.handle,
            offset,
            *_signal_fields(signal_index, context, flags),
        )

        def put(comm: int, on: int) -> None:
            bindings.put_signal(*arguments, comm, on)

        submit_function(link, "put_signal", to, put, stream, view)
