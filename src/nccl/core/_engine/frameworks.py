"""Recognising other libraries' arrays and streams, without importing those libraries."""

import ctypes
import sys
from collections.abc import Callable
from types import GetSetDescriptorType
from typing import Any, NamedTuple

import numpy as np

from nccl import _arrays, _backend, _runtime, _settings
from nccl._errors import HIPError, NcclInvalid
from nccl._wording import COPY_BACK
from nccl.core._engine import elements, messages
from nccl.core.constants import CURRENT_STREAM
from nccl.core.cuda import get_stream_ptr

# Where memory can be, besides on a numbered GPU.
HOST, PINNED, ANY_GPU = -1, -2, -3


class Found(NamedTuple):
    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements
    element: elements.Facts
    place: int
    readonly: bool
    owner: object


def torch_of(array: object, name: str) -> Any:
    """The torch module if `array` is a tensor that holds its own elements, else None."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, getattr(torch, "Tensor", ())):
        return None
    kind: Any = type(array)
    # A subclass that dispatches in Python, as DTensor and FakeTensor do, wraps other memory.
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise messages.wrapper_tensor(name, kind.__name__)
    if torch.nn.parameter.is_lazy(array):
        raise NcclInvalid(f"{name} is an uninitialized tensor: run its lazy module once first.")
    return torch


def cupy_of(array: object) -> Any:
    """The cupy module if `array` is one of its arrays, else None."""
    cupy = sys.modules.get("cupy")
    kind = getattr(cupy, "ndarray", ())
    compiled = isinstance(getattr(kind, "_c_contiguous", None), GetSetDescriptorType)
    return cupy if compiled and isinstance(array, kind) else None


def stored_dtype(tensor: Any) -> Any:
    """The dtype of a tensor's memory, whatever a subclass says."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        return torch.Tensor.dtype.__get__(tensor)


def describe_tensor(tensor: Any, name: str) -> Found:
    """Describe or refuse, by its Python methods, a tensor that the engine could not read."""
    if (
        tensor.is_nested
        or str(tensor.layout) != "torch.strided"
        or not (tensor.is_cuda or tensor.is_cpu)
    ):
        raise messages.unusable_tensor(name, tensor, f"it is on the device {tensor.device}")
    element = elements.of_dtype(stored_dtype(tensor), name)
    if tensor.is_neg() or tensor.is_conj():
        raise messages.lazy_view(name, tensor)
    try:
        ptr, storage_bytes = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    except Exception as error:
        raise messages.unusable_tensor(name, tensor, error) from None
    start, size = (n * element.itemsize for n in (tensor.storage_offset(), tensor.numel()))
    if size and (ptr == start or storage_bytes < start + size):
        raise messages.no_memory(name)
    place = tensor.get_device() if tensor.is_cuda else HOST
    return Found(ptr, tensor.shape, tensor.stride(), element, place, False, tensor)


def as_ndarray(array: Any, name: str) -> "np.ndarray[Any, Any] | None":
    """A NumPy view of host memory that is offered by no protocol better than NumPy's own."""
    if isinstance(array, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(array, masked.MaskedArray):
            raise NcclInvalid(
                f"{name} is a masked array, whose mask would be lost: pass its .data."
            )
        return np.asarray(array)
    if type(array).__name__ in ("InPlaceType", "BottomType"):  # mpi4py's pass for empty buffers
        raise NcclInvalid(
            f"{name} is MPI.{array!r}, which is no array. For a call in place, pass the other "
            "buffer again or, in a gather or a scatter, this rank's block of it."
        )
    if isinstance(array, np.generic):
        copy = np.array(array)
        copy.flags.writeable = False
        return copy
    if any(hasattr(type(array), each) for each in ("__dlpack__", "__cuda_array_interface__")):
        return None
    try:
        if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
            return None
        interface = getattr(array, "__array_interface__", None)
        if interface is None:
            return np.asarray(memoryview(array))
        # NumPy would ignore a mask, and may put new memory in place of a null pointer.
        if interface.get("mask") is not None:
            raise ValueError("it has a mask, which would be lost")
        data = interface.get("data")
        if isinstance(data, tuple) and not data[0] and all(interface["shape"]):
            raise ValueError("its data pointer is null")
        return np.asarray(array)
    except Exception as error:
        raise messages.not_an_array(name, array, error) from None


def hides_fields(array: "np.ndarray[Any, Any]") -> bool:
    """Whether `array` is a view of some fields of a record, with others in the gaps between."""
    base = array.base
    if not (array.dtype.names and isinstance(base, np.ndarray) and base.dtype.names):
        return False
    whole, part = _used_bytes(base.dtype), _used_bytes(array.dtype)
    if base.dtype.itemsize == array.dtype.itemsize:
        return part < whole
    return part < array.dtype.itemsize and whole == base.dtype.itemsize


def _used_bytes(dtype: "np.dtype[Any]") -> int:
    if dtype.subdtype:
        return dtype.itemsize // dtype.base.itemsize * _used_bytes(dtype.base)
    return sum(_used_bytes(dtype[name]) for name in dtype.names) if dtype.names else dtype.itemsize


def describe(array: Any, name: str, stream: Any) -> Found:
    """Describe an array by DLPack or the CUDA array interface, ordered before `stream`."""
    handle = None if stream is CURRENT_STREAM else get_stream_ptr(stream)
    # The buffers that JAX gives a callback are no arrays, and say themselves which may be written.
    immutable = messages.is_jax(array) and hasattr(array, "block_until_ready")
    try:
        if immutable and handle is None:
            # JAX shows no stream of its own, and takes no request to leave the streams alone.
            array, handle = array.block_until_ready(), 0
        found = _arrays.read(array, name, handle)
    except (NcclInvalid, HIPError):
        raise
    except Exception as error:
        raise NcclInvalid(
            f"{name}, a {type(array).__name__}, did not export its memory ({error}): "
            f"pass an array that is still allocated, or a dense copy of it. {COPY_BACK}"
        ) from error
    if isinstance(found.dtype, np.dtype):
        element = elements.of_dtype(found.dtype, name)
    else:
        element = elements.of_dlpack(*found.dtype, name)
    places = {"pageable": HOST, "pinned": PINNED, "device": found.device}
    place, readonly = places.get(found.memory or "", ANY_GPU), found.readonly or immutable
    return Found(found.ptr, found.shape, found.strides, element, place, readonly, found.owner)


def needs_copy(name: str, ptr: int, place: int, device: int) -> bool:
    """Whether memory must be copied to `device`. Any other that it cannot reach is refused."""
    backend = _backend.get()
    if not backend.on_gpu:
        if place != PINNED:
            raise NcclInvalid(
                f"{name} is in GPU memory, and the host backend takes only host memory. "
                f"{backend.library.reason} `python -m nccl doctor` shows how to get RCCL."
            )
    elif place >= 0:
        raise NcclInvalid(
            f"{name} is on GPU {place}, but the communicator is on GPU {device}: move it there, "
            f"or choose the device before creating the communicator. {COPY_BACK}"
        )
    elif place == HOST and not _settings.host_memory_allowed() and not _is_pinned(ptr):
        if not _runtime.available():
            raise messages.pageable(name, device)
        return True
    return False


def _is_pinned(ptr: int) -> bool:
    return _runtime.available() and _runtime.pointer_info(ptr)[0] != "pageable"


def handle_attribute(stream: object) -> str | None:
    """The attribute that holds the handle, if `stream` is torch's or CuPy's."""
    package = type(stream).__module__.partition(".")[0]
    attribute = {"torch": "cuda_stream", "cupy": "ptr"}.get(package)
    return attribute if attribute and hasattr(stream, attribute) else None


def torch_symbol(symbol: str) -> int:
    """The address of a symbol that torch's libraries export, or 0."""
    function: Any = getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), symbol, None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def dispatch_keys() -> int:
    """The address of the word that says how this thread's dispatch keys differ from the default."""
    return torch_symbol("_ZN3c104impl26raw_local_dispatch_key_setE")


def tracers_keys() -> int:
    """The bits of that word that a tracer may set: all but inference mode's. 0 if it is absent."""
    if not (address := dispatch_keys()):
        return 0
    keys, bits = ctypes.c_uint64.from_address(address), 2**64 - 1
    for mode in (False, True):
        with sys.modules["torch"].inference_mode(mode):
            bits ^= keys.value
    return bits


def tensor_offset(tensor: Any) -> int:
    """Where a tensor's Python object holds the C++ tensor, or 0 if that cannot be confirmed."""
    # The C++ tensor is one pointer, which `_cdata` shows. Older torch puts a flag before it.
    for offset in (object.__basicsize__ + ctypes.sizeof(ctypes.c_size_t), object.__basicsize__):
        if ctypes.c_size_t.from_address(id(tensor) + offset).value == getattr(tensor, "_cdata", -1):
            return offset
    return 0


def torch_stream_getters() -> tuple[Callable[[int], int], int]:
    """From a device to the handle of torch's current stream there: in Python, and in C or 0."""
    torch = sys.modules["torch"]
    if not torch.cuda.is_available():  # its tensors are in host memory
        return lambda device: 0, 0
    # From torch's stable C interface. Its DLPack table has such a function too, but some ROCm
    # builds answer that one with the null stream.
    address = torch_symbol("aoti_torch_get_current_cuda_stream")
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw or (lambda device: torch.cuda.current_stream(device).cuda_stream), address


def torch_record_stream() -> int:
    """The address of the C++ function behind `Tensor.record_stream`, or 0 if it is unsafe.

    Allocators other than torch's native one throw for memory that they do not know.
    """
    cuda = sys.modules["torch"].cuda
    if cuda.get_allocator_backend() != "native":
        return 0
    return torch_symbol("_ZN2at6native18record_stream_cudaERNS_6TensorEN3c106StreamE")


def record_stream(tensor: Any, device: int, handle: int) -> None:
    cuda = sys.modules["torch"].cuda
    tensor.record_stream(
        cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
    )


def current_stream(framework: str, device: int) -> Any:
    if framework == "cupy":
        return sys.modules["cupy"].cuda.get_current_stream(device)
    cuda = sys.modules["torch"].cuda
    return cuda.current_stream(device) if cuda.is_available() else 0


def owner_of_stream(stream: Any) -> str | None:
    """The framework whose object this is, if the stream exists for as long as the object does."""
    package = type(stream).__module__.partition(".")[0]
    if package == "torch":  # it never destroys its own streams, and gives others their handle as id
        return package if stream.stream_id != stream.cuda_stream else None
    if package == "cupy" and type(stream).__name__ == "Stream":
        return package if getattr(stream, "_foreign_stream_ref", None) is None else None
    return None


def cupy_stream_getters() -> tuple[Callable[[int], Any], object]:
    """From a device to CuPy's current stream there, and a capsule of the same for its handle."""
    exported = getattr(sys.modules.get("cupy_backends.cuda.stream"), "__pyx_capi__", {})
    return sys.modules["cupy"].cuda.get_current_stream, exported.get("get_stream_ptr")


def only_framework() -> str | None:
    """Which of torch and CuPy is imported, if just one is."""
    imported = [name for name in ("torch", "cupy") if name in sys.modules]
    return imported[0] if len(imported) == 1 else None
