"""What the library reports about a communicator. See `supports("properties")`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from nccl import bindings
from nccl._integers import integer
from nccl.core._methods.linked import Linked
from nccl.core.typing import NcclCommMemStat, NcclGinConnectionType, NcclGinType


@dataclass(frozen=True, kw_only=True)
class NCCLCommProperties:
    """A communicator's capabilities. A field that the library is too old to fill in is None."""

    rank: int
    n_ranks: int
    cuda_dev: int
    nvml_dev: int
    device_api_support: bool
    multimem_support: bool
    gin_type: NcclGinType
    n_lsa_teams: int
    host_rma_support: bool
    railed_gin_type: NcclGinType
    comm_hash: int | None = None
    gin_min_stride: int | None = None
    gin_connection_type: NcclGinConnectionType | None = None
    available_gin_types: frozenset[NcclGinType] | None = None
    dev_comm_runtime_version_size: int | None = None
    cft_support: bool | None = None
    cft_multicast_support: bool | None = None
    cft_counted_support: bool | None = None


def _gin_types(flags: Any) -> frozenset[NcclGinType]:
    return frozenset(NcclGinType(code) for code, present in enumerate(flags) if present)


_CONVERSIONS: dict[str, Any] = {
    "gin_type": NcclGinType,
    "railed_gin_type": NcclGinType,
    "gin_connection_type": NcclGinConnectionType,
    "available_gin_types": _gin_types,
}


class Properties(Linked):
    """The attributes of `Communicator` that only some libraries can answer; the others raise."""

    @property
    def properties(self) -> NCCLCommProperties:
        """Everything that the library reports. See `supports("properties")`."""
        struct = self._ready("inspect").holding(bindings.comm_query_properties)
        version, values = bindings.get_version(), {}
        for field in fields(NCCLCommProperties):
            name = "gin_support" if field.name == "available_gin_types" else field.name
            if struct._fields[name].since <= version:
                value = getattr(struct, name)
                convert = _CONVERSIONS.get(field.name)
                values[field.name] = convert(value) if convert else value
        return NCCLCommProperties(**values)

    @property
    def cuda_dev(self) -> int:
        """The GPU's number in this process."""
        return self.properties.cuda_dev

    @property
    def nvml_dev(self) -> int:
        """The GPU's number in the machine's management library."""
        return self.properties.nvml_dev

    @property
    def device_api_support(self) -> bool:
        """Whether the library's device-side API would work here."""
        return self.properties.device_api_support

    @property
    def multimem_support(self) -> bool:
        """Whether multicast memory is available."""
        return self.properties.multimem_support

    @property
    def gin_type(self) -> NcclGinType:
        """The kind of GPU-initiated networking between all ranks."""
        return self.properties.gin_type

    @property
    def railed_gin_type(self) -> NcclGinType:
        """The kind of GPU-initiated networking within a rail."""
        return self.properties.railed_gin_type

    @property
    def n_lsa_teams(self) -> int:
        """How many sets of ranks can address each other's memory."""
        return self.properties.n_lsa_teams

    @property
    def host_rma_support(self) -> bool:
        """Whether `put_signal`, `signal` and `wait_signal` work here."""
        return self.properties.host_rma_support

    def get_mem_stat(self, stat: NcclCommMemStat) -> int:
        """A figure about this communicator's GPU memory. See `supports("mem_stats")`."""
        return self._ready("inspect").holding(bindings.comm_mem_stats, integer("stat", stat, 0))
