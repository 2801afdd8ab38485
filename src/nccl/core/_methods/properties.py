"""What the library reports about a communicator. See `supports("properties")`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nccl import bindings
from nccl._integers import integer
from nccl.core._methods import Linked

if TYPE_CHECKING:
    from nccl.core._properties import NCCLCommProperties
    from nccl.core.typing import NcclCommMemStat, NcclGinType


class Properties(Linked):
    """The attributes of `Communicator` that only some libraries can answer; the others raise."""

    @property
    def properties(self) -> NCCLCommProperties:
        """Everything that the library reports. See `supports("properties")`."""
        from nccl.core._properties import from_struct

        struct = self._ready("inspect").holding(bindings.comm_query_properties)
        return from_struct(struct)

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
