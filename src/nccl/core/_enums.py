"""The enums of `nccl.core.typing` and `nccl.core.constants` that are imported on first use."""

from __future__ import annotations

from enum import IntEnum, IntFlag

from nccl import bindings as _c


class NcclCommMemStat(IntEnum):
    """A figure about a communicator's GPU memory, for `get_mem_stat`."""

    GPU_MEM_SUSPEND = GpuMemSuspend = _c.CommMemStat.GpuMemSuspend
    GPU_MEM_SUSPENDED = GpuMemSuspended = _c.CommMemStat.GpuMemSuspended
    GPU_MEM_PERSIST = GpuMemPersist = _c.CommMemStat.GpuMemPersist
    GPU_MEM_TOTAL = GpuMemTotal = _c.CommMemStat.GpuMemTotal


class NcclGinType(IntEnum):
    """A kind of GPU-initiated networking. RCCL's own kinds are named by number, as `TYPE_6`."""

    NONE = _c.GinType.NONE
    PROXY = _c.GinType.PROXY
    GDAKI = _c.GinType.GDAKI
    GPI = _c.GinType.GPI
    EFA_GDA = _c.GinType.EFA_GDA

    @classmethod
    def _missing_(cls, value: object) -> NcclGinType | None:
        if not isinstance(value, int) or not 0 <= value < 64:
            return None
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"TYPE_{value}", value
        return member


class NcclGinConnectionType(IntEnum):
    """Which ranks GPU-initiated networking connects."""

    NONE = _c.GinConnectionType.NONE
    FULL = _c.GinConnectionType.FULL
    RAIL = _c.GinConnectionType.RAIL
    CUSTOM_STRIDE = _c.GinConnectionType.CUSTOM_STRIDE
    CUSTOM_ARRAY = _c.GinConnectionType.CUSTOM_ARRAY


class NcclHostCftMode(IntEnum):
    """A value for `NCCLConfig.host_cft_mode`."""

    DEFAULT = _c.HostCftMode.Default
    ENABLE = _c.HostCftMode.Enable
    DISABLE = _c.HostCftMode.Disable
    FALLBACK = _c.HostCftMode.Fallback


class NcclNvlsHostMode(IntFlag):
    """A value for `NCCLConfig.nvls_host_mode`."""

    ENABLE = int(_c.NvlsHostMode.Enable)
    DISABLE_TRANSPORT = int(_c.NvlsHostMode.DisableTransport)
    DISABLE_SYMMETRIC_MULTIMEM = int(_c.NvlsHostMode.DisableSymmetricMultimem)
    DISABLE = int(_c.NvlsHostMode.Disable)


class NcclEncryptionMode(IntEnum):
    """How socket traffic is protected."""

    NONE = _c.EncryptionMode.NONE
    PSK = _c.EncryptionMode.PSK


class CTAPolicy(IntFlag):
    """How freely the library may use the GPU's compute units."""

    DEFAULT = Default = 0
    EFFICIENCY = Efficiency = 1
    ZERO = Zero = 2


class WindowFlag(IntFlag):
    """How a registered window will be used."""

    DEFAULT = Default = 0
    COLL_SYMMETRIC = CollSymmetric = 1
    STRICT_ORDERING = StrictOrdering = 2
    GIN_ONLY = 4
    CFT_COUNTED = 8


# Pickles name a class's module, and this one's name is no promise.
for _enum in (
    NcclCommMemStat,
    NcclGinType,
    NcclGinConnectionType,
    NcclHostCftMode,
    NcclNvlsHostMode,
    NcclEncryptionMode,
):
    _enum.__module__ = "nccl.core.typing"
CTAPolicy.__module__ = WindowFlag.__module__ = "nccl.core.constants"
