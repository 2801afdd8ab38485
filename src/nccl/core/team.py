"""Teams: the subsets of a communicator's ranks by which the device API addresses peers."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["NCCLTeam"]


@dataclass(frozen=True)
class NCCLTeam:
    """`n_ranks` ranks of a communicator, `stride` apart, among which this one is number `rank`."""

    n_ranks: int
    rank: int
    stride: int
