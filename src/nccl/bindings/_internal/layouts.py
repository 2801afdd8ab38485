"""The device API's two large structs, as each version of the library lays them out.

Other structs are sent in the newest layout, of which a library reads its own part. These cannot
be. The library copies as many bytes of the requirements as they claim to have into a block of its
own size, version 2.28 expects no size at all, and a device communicator's fields have moved.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, TypeVar

from nccl import _library
from nccl._errors import NcclInvalid
from nccl.bindings._internal.declarations import (
    DevComm,
    DevCommRequirements,
    GinBarrierHandle,
    WindowVidmem,
)
from nccl.bindings._internal.structs import API_VERSION, Array, Field, Nested, Number, Struct
from nccl.bindings._internal.symbols import dotted

_Struct = TypeVar("_Struct", bound=Struct)
_Fields = dict[str, Field[Any]]

_HEADER = ("size_", "magic", "version")
_HEADER_SIZE = 16
# A kernel takes the struct by value, so no version's can outgrow a kernel's arguments.
_ROOM_FOR_DEV_COMM = 4096


def _fields_in(struct: type[Struct], version: int) -> _Fields:
    return {name: field for name, field in struct._fields.items() if field.since <= version}


def _variant(newest: type[_Struct], fields: _Fields, version: int) -> type[_Struct]:
    """A subclass that has only `fields`."""

    def lacking(name: str) -> property:
        def refuse(struct: Struct) -> None:
            raise AttributeError(f"{newest.__name__} has no {name} in version {dotted(version)}")

        return property(refuse)

    absent = {name: lacking(name) for name in newest._fields if name not in fields}
    return type(newest.__name__, (newest,), fields | absent)  # type: ignore[return-value]


@functools.cache
def requirements_class(version: int) -> type[DevCommRequirements]:
    return _variant(DevCommRequirements, _fields_in(DevCommRequirements, version), version)


def _former_fields(version: int) -> list[tuple[str, str, Field[Any], int, int]]:
    """DevComm's fields that have gone or changed: name, successor, kind, first and end version."""
    window = _fields_in(WindowVidmem, version if version < 23007 else 0)
    if version >= 23007:
        window["reserved"] = Array(("u1", 32))
    inlined = Nested(_variant(WindowVidmem, window, version))
    return [
        ("resource_window_inlined", "lsa_multimem", inlined, 0, 23100),
        ("hybrid_world_gin_barrier", "lsa_multimem", Nested(GinBarrierHandle), 23007, 23100),
        ("gin_context_count", "gin_net_device_types", Number("u1"), 22807, 22907),
        ("gin_signal_base", "gin_signal_count", Number("u4"), 22807, 23000),
        ("gin_counter_base", "gin_counter_count", Number("u4"), 22807, 23000),
        ("gin_context_base", "abort_flag", Number("u4"), 22907, 23000),
        ("gin_is_railed", "abort_flag", Number("?"), 22907, 23007),
        ("gin_connections_railed", "gin_strong_legacy_signals", Number("?"), 23007, 23100),
        ("gin_contexts_railed", "abort_flag", Number("?"), 23007, 23100),
    ]


@functools.cache
def dev_comm_class(version: int) -> type[DevComm]:
    former = [row[:3] for row in _former_fields(version) if row[3] <= version < row[4]]
    if not former:
        return DevComm
    fields: _Fields = {}
    for name, field in _fields_in(DevComm, version).items():
        fields |= {old: kind for old, successor, kind in former if successor == name}
        fields[name] = field
    return _variant(DevComm, fields, version)


def _read(address: int) -> DevCommRequirements | None:
    """A copy of the requirements at `address`; None if they do not begin as ours do."""
    copy = DevCommRequirements()
    ctypes.memmove(copy.ptr, address, _HEADER_SIZE)
    if copy.magic != DevCommRequirements.magic.default:
        return None
    ctypes.memmove(copy.ptr, address, min(copy.size_, copy._dtype.itemsize))
    return copy


def refuse_too_new(given: DevCommRequirements) -> None:
    """Raise if an option that the loaded library lacks has been changed from its default."""
    version = _library.load().version_code
    for name, field in given._fields.items():
        changed = getattr(given, name) != (field.default or 0)
        if changed and field.since > version and name not in _HEADER:
            raise NcclInvalid(
                f"the requirement {name} needs version {dotted(field.since)} of the library, and "
                f"the loaded one is {dotted(version)}: leave it out, or use a newer release."
            )


def fit_requirements(address: int, room: int) -> bool:
    """Write the requirements at `address` to `room` in the library's layout, if they need it."""
    version, given = _library.load().version_code, _read(address)
    if given is None or version > API_VERSION:
        return False
    if given.size_ > given._dtype.itemsize:
        raise NcclInvalid(
            f"the requirements claim {given.size_} bytes, more than version {dotted(version)} of "
            "the library has room for: begin with a new DevCommRequirements, and leave size_ alone."
        )
    refuse_too_new(given)
    fitted = requirements_class(version)()
    given.size_, given.version = fitted._dtype.itemsize, min(given.version, version)
    if "size_" in fitted._fields:
        # As bytes, since RCCL has put the next version's field in what NCCL leaves as padding.
        fitted[0] = bytes(given)[: given.size_]
    else:
        for name in fitted._fields:
            fitted[name] = getattr(given, name)
    ctypes.memmove(room, fitted.ptr, given.size_)
    return True


def blank_dev_comm(requirements: int) -> DevComm:
    """Zeroed memory, with the layout that the requirements at this address will make it have."""
    version, given = _library.load().version_code, _read(requirements) if requirements else None
    # The library serves the headers that the requirements name, if it is able to read that.
    if given and "version" in requirements_class(version)._fields and not given.use_runtime_version:
        version = min(version, given.version)
    layout = dev_comm_class(version)
    return layout.from_buffer(memoryview(bytearray(_ROOM_FOR_DEV_COMM))[: layout._dtype.itemsize])
