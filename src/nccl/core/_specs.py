"""The aliases of `nccl.core.typing` that name the shim's classes, and so must import it."""

from typing import SupportsIndex, TypeAlias

from nccl._hip_compat.cuda_core_shim import Device, Event

NcclDeviceSpec: TypeAlias = Device | SupportsIndex
NcclEventSpec: TypeAlias = Event | SupportsIndex
