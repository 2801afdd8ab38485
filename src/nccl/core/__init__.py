"""Checked collectives on arrays: `Communicator`, and what goes with it."""

from typing import TYPE_CHECKING

from nccl._deferred import defer
from nccl._errors import (
    FunctionNotFoundError,
    NCCLError,
    NcclInvalid,
    NotSupportedError,
    PeerFailure,
    RanksDiffer,
)
from nccl._version import __version__
from nccl.bindings import Result
from nccl.core.communicator import CallRecord, Communicator
from nccl.core.constants import CURRENT_STREAM, NCCL_SPLIT_NOCOLOR, CommShrinkFlag, CommSuspendFlag
from nccl.core.group import group, group_end, group_simulate_end, group_start
from nccl.core.params import dump_params, params
from nccl.core.typing import (
    _DEFERRED,
    AVG,
    BFLOAT16,
    CHAR,
    DOUBLE,
    FLOAT,
    FLOAT8E4M3,
    FLOAT8E5M2,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALF,
    INT,
    INT8,
    INT32,
    INT64,
    MAX,
    MIN,
    PROD,
    SUM,
    UINT8,
    UINT32,
    UINT64,
    NcclDataType,
    NcclRedOp,
)
from nccl.core.utils import UniqueId, get_error_string, get_lib_path, get_lib_version, get_unique_id

if TYPE_CHECKING:
    from nccl._runtime import HIPError
    from nccl._versions import LibraryInfo, Version, VersionInfo, get_version, show_versions
    from nccl.core._features import backend, features, supports
    from nccl.core.communicator import NCCLCommProperties
    from nccl.core.config import NCCLCollConfig, NCCLConfig, VendorOption, WaitSignalDesc
    from nccl.core.constants import CTAPolicy, WindowFlag
    from nccl.core.encryption import NCCLEncryptionConfig, set_encryption
    from nccl.core.group import GroupSimInfo
    from nccl.core.interop import cupy, torch
    from nccl.core.memory import mem_alloc, mem_free
    from nccl.core.resources import CustomRedOp, RegisteredBufferHandle, RegisteredWindowHandle
    from nccl.core.typing import (
        NcclBufferSpec,
        NcclCommMemStat,
        NcclDeviceSpec,
        NcclEncryptionMode,
        NcclEventSpec,
        NcclGinConnectionType,
        NcclGinType,
        NcclHostCftMode,
        NcclNvlsHostMode,
        NcclScalarSpec,
        NcclStreamSpec,
    )

__all__ = [
    "AVG",
    "BFLOAT16",
    "CHAR",
    "CURRENT_STREAM",
    "DOUBLE",
    "FLOAT",
    "FLOAT8E4M3",
    "FLOAT8E5M2",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "HALF",
    "INT",
    "INT8",
    "INT32",
    "INT64",
    "MAX",
    "MIN",
    "NCCL_SPLIT_NOCOLOR",
    "PROD",
    "SUM",
    "UINT8",
    "UINT32",
    "UINT64",
    "CTAPolicy",
    "CallRecord",
    "CommShrinkFlag",
    "CommSuspendFlag",
    "Communicator",
    "CustomRedOp",
    "FunctionNotFoundError",
    "GroupSimInfo",
    "HIPError",
    "LibraryInfo",
    "NCCLCollConfig",
    "NCCLCommProperties",
    "NCCLConfig",
    "NCCLEncryptionConfig",
    "NCCLError",
    "NcclBufferSpec",
    "NcclCommMemStat",
    "NcclDataType",
    "NcclDeviceSpec",
    "NcclEncryptionMode",
    "NcclEventSpec",
    "NcclGinConnectionType",
    "NcclGinType",
    "NcclHostCftMode",
    "NcclInvalid",
    "NcclNvlsHostMode",
    "NcclRedOp",
    "NcclScalarSpec",
    "NcclStreamSpec",
    "NotSupportedError",
    "PeerFailure",
    "RanksDiffer",
    "RegisteredBufferHandle",
    "RegisteredWindowHandle",
    "Result",
    "UniqueId",
    "VendorOption",
    "Version",
    "VersionInfo",
    "WaitSignalDesc",
    "WindowFlag",
    "__version__",
    "backend",
    "cupy",
    "dump_params",
    "features",
    "get_error_string",
    "get_lib_path",
    "get_lib_version",
    "get_unique_id",
    "get_version",
    "group",
    "group_end",
    "group_simulate_end",
    "group_start",
    "mem_alloc",
    "mem_free",
    "params",
    "set_encryption",
    "show_versions",
    "supports",
    "torch",
]

# Loading these at once would double the time that importing this module takes.
defer(
    __name__,
    {
        "nccl._runtime": "HIPError",
        "nccl._versions": "LibraryInfo Version VersionInfo get_version show_versions",
        "nccl.core._device_api": "CftLeInfo DevCommResource GinBarrierHandle "
        "GinBarrierRequirement LLA2AHandle LLA2ARequirement LsaBarrierHandle LsaBarrierRequirement "
        "MultimemHandle NCCLDevCommRequirements NCCLTeam NcclCftCap NcclCftTeamMode "
        "TeamRequirement",
        "nccl.core._features": "backend features supports",
        "nccl.core.buffer": "buffer",
        "nccl.core._properties": "NCCLCommProperties",
        "nccl.core.config": "config NCCLCollConfig NCCLConfig VendorOption WaitSignalDesc",
        "nccl.core.constants": "CTAPolicy WindowFlag",
        "nccl.core.cuda": "cuda",
        "nccl.core.encryption": "encryption NCCLEncryptionConfig set_encryption",
        "nccl.core.group": "GroupSimInfo",
        "nccl.core.interop": "interop",
        "nccl.core.interop.cupy": "cupy",
        "nccl.core.interop.torch": "torch",
        "nccl.core.memory": "memory mem_alloc mem_free",
        "nccl.core.resources": "resources CustomRedOp RegisteredBufferHandle "
        "RegisteredWindowHandle",
    },
    _DEFERRED,
)
