"""What DLPack's numbers mean."""

from __future__ import annotations

from typing import NamedTuple

from nccl import _runtime

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
MEMORY: dict[int, _runtime.MemoryKind] = {
    CPU: "pageable",
    CUDA: "device",
    CUDA_HOST: "pinned",
    ROCM: "device",
    ROCM_HOST: "pinned",
    CUDA_MANAGED: "managed",
}

_NO_SYNCHRONISATION = -1
_CUDA_NULL_STREAM = 1
_FAMILIES = {0: "int", 1: "uint", 2: "float", 3: "opaque", 4: "bfloat", 5: "complex"}
_BYTES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class DataType(NamedTuple):
    code: int
    bits: int
    lanes: int

    @property
    def itemsize(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def name(self) -> str:
        """NumPy's or ml-dtypes' name for it, where they have one."""
        if self.code in _BYTES and self.bits == 8:
            name = _BYTES[self.code]
        else:
            name = _FAMILIES.get(self.code, f"dlpack{self.code}_") + str(self.bits)
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


def stream_argument(device_type: int, handle: int | None) -> dict[str, int]:
    """How `__dlpack__` wants a stream: CUDA forbids 0, ROCm forbids 1 and 2, hosts have none."""
    if device_type not in (CUDA, CUDA_MANAGED, ROCM):
        return {}
    if handle is None:
        return {"stream": _NO_SYNCHRONISATION}
    if device_type == ROCM:
        return {"stream": _runtime.hip_stream(handle)}
    return {"stream": handle or _CUDA_NULL_STREAM}


def check_export(
    what: str, device: tuple[int, int], dl_device: tuple[int, int] | None, copy: bool | None
) -> None:
    """For our own `__dlpack__` methods, which share `what` on its `device` and do nothing else."""
    if copy or (dl_device is not None and tuple(dl_device) != device):
        raise BufferError(f"{what} can be shared where it is, but not copied or moved")
