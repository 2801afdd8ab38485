"""The library's tunable parameters. See `supports("params")`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nccl import bindings

__all__ = ["dump_params", "params"]


class _Parameters(Mapping[str, str]):
    """The library's parameters by name, such as NCCL_DEBUG, read as they are now."""

    def __getitem__(self, key: str) -> str:
        if not isinstance(key, str):
            raise KeyError(key)
        return bindings.param_get_parameter(key)

    def __iter__(self) -> Iterator[str]:
        yield from bindings.param_get_all_keys()

    def __len__(self) -> int:
        return len(bindings.param_get_all_keys())


params: Mapping[str, str] = _Parameters()


def dump_params() -> None:
    """Have the library print every parameter."""
    bindings.param_dump_all()
