"""C structs as Python objects: the base class and the kinds of field."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np

from nccl.bindings._internal.native import Memory, address

if TYPE_CHECKING:
    from typing_extensions import Self

# The NCCL version whose struct layouts cynccl.pxd declares.
API_VERSION = 23207
UNSET = -(2**31)
# As a field's default: the size of its struct.
SIZE = object()

_Value = TypeVar("_Value")
_Inner = TypeVar("_Inner", bound="Struct")


class Field(Generic[_Value]):
    """One member of a struct. `since` is the first version code that reads it."""

    holds_pointer = False

    def __init__(self, code: Any = "i8", default: object = None, since: int = 0) -> None:
        self.code = code
        self.default = default
        self.since = since

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, struct: Struct | None, owner: type | None = None) -> _Value:
        return self if struct is None else self.read(struct)  # type: ignore[return-value]

    def __set__(self, struct: Struct, value: Any) -> None:
        if struct._readonly:
            raise ValueError(f"this {type(struct).__name__} is read-only")
        struct._record()[self.name] = self.encode(struct, value)

    def read(self, struct: Struct) -> Any:
        return struct._record()[self.name][0].item()

    def encode(self, struct: Struct, value: Any) -> Any:
        return value


class Number(Field[Any]):
    def encode(self, struct: Struct, value: Any) -> Any:
        # NumPy 1 would wrap an integer that is out of range.
        if self.code[0] in "iu" and not np.iinfo(self.code).min <= value <= np.iinfo(self.code).max:
            raise OverflowError(f"{value} does not fit the field {self.name}")
        return value


class Array(Field["np.ndarray[Any, Any]"]):
    def read(self, struct: Struct) -> Any:
        return struct._record()[self.name][0]


class Pointer(Field[int]):
    holds_pointer = True

    def encode(self, struct: Struct, value: Any) -> int:
        struct._referents[self.name] = value
        return address(value)


class Link(Field[Any]):
    """The next node of a linked list, or None. An address may be assigned too."""

    holds_pointer = True

    def read(self, struct: Struct) -> Any:
        pointer, kept = super().read(struct), struct._referents.get(self.name)
        if isinstance(kept, Struct) and kept.ptr == pointer:
            return kept
        return type(struct).from_ptr(pointer, struct._readonly, struct) if pointer else None

    def encode(self, struct: Struct, value: Any) -> int:
        struct._referents[self.name] = value
        return address(value)


class Text(Field[str]):
    holds_pointer = True

    def read(self, struct: Struct) -> str:
        pointer = super().read(struct)
        return ctypes.string_at(pointer).decode() if pointer else ""

    def encode(self, struct: Struct, value: str) -> int:
        if "\0" in value:
            raise ValueError(f"{self.name} cannot hold a NUL character")
        chars = struct._referents[self.name] = value.encode()
        return address(chars)


class Nested(Field[_Inner]):
    def __init__(self, inner: type[_Inner], since: int = 0) -> None:
        super().__init__(inner._dtype, since=since)
        self.inner = inner
        self.holds_pointer = any(field.holds_pointer for field in inner._fields.values())

    def read(self, struct: Struct) -> _Inner:
        member = struct._record()[self.name]
        inner = self.inner.from_ptr(member.ctypes.data, struct._readonly, struct)
        inner._referents = struct._referents.setdefault(self.name, {})
        return inner

    def encode(self, struct: Struct, value: _Inner) -> Any:
        struct._referents[self.name] = value._referents
        return value._record()


class Struct(Memory):
    """A C struct with snake-case fields, an address (`ptr`) and the buffer protocol."""

    _dtype: ClassVar[np.dtype[np.void]]
    _fields: ClassVar[dict[str, Field[Any]]]
    _initial: ClassVar[bytes]
    _referents: dict[str, Any]  # what the pointer fields point to

    def __init_subclass__(cls, union: bool = False) -> None:
        fields = {name: each for name, each in vars(cls).items() if isinstance(each, Field)}
        if not fields:
            return
        layout: Any = {"names": list(fields), "formats": [each.code for each in fields.values()]}
        if union:
            layout["offsets"] = [0] * len(fields)
        cls._fields = fields
        cls._dtype = np.dtype(layout, align=True)
        record = np.zeros(1, cls._dtype)
        for name, field in fields.items():
            if field.default is not None:
                record[name] = cls._dtype.itemsize if field.default is SIZE else field.default
        cls._initial = record.tobytes()

    def __init__(self) -> None:
        storage = bytearray(self._initial)
        self._attach(address(storage), len(storage), False, storage)
        self._referents = {}

    def _record(self) -> np.ndarray[Any, Any]:
        return np.frombuffer(memoryview(self), self._dtype)

    @classmethod
    def from_buffer(cls, buffer: Any) -> Self:
        """A view of the bytes in `buffer`, which is read-only if they are."""
        content = cls._content(buffer)
        return cls.from_ptr(address(content), content.readonly, content)

    @classmethod
    def _content(cls, buffer: Any) -> memoryview:
        content, size = memoryview(buffer), cls._dtype.itemsize
        if content.nbytes != size:
            raise ValueError(f"buffer length must be {size} bytes, not {content.nbytes}")
        # Scattered bytes can only be copied, and a write to the copy would be lost.
        return content if content.c_contiguous else memoryview(content.tobytes())

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """A view of a one-element NumPy array that has this struct's dtype."""
        if isinstance(data, cls):
            return data
        if not isinstance(data, np.ndarray):
            raise TypeError(f"data must be a NumPy array, not {type(data).__name__}")
        if data.size != 1 or data.dtype != cls._dtype:
            raise ValueError(f"data must hold one element with the dtype of {cls.__name__}")
        return cls.from_ptr(data.ctypes.data, not data.flags.writeable, data)

    @classmethod
    def from_ptr(cls, ptr: int, readonly: bool = False, owner: object = None) -> Self:
        """A view of the struct at `ptr`, which `owner` keeps alive; with no owner, a copy."""
        if not ptr:
            raise ValueError("ptr must not be null")
        struct = cls.__new__(cls)
        size = cls._dtype.itemsize
        if owner is None:
            owner = bytearray(ctypes.string_at(ptr, size))
            ptr = address(owner)
        struct._attach(ptr, size, readonly, owner)
        struct._referents = {}
        return struct

    def __int__(self) -> int:
        return self.ptr

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and bytes(self) == bytes(other)

    def __setattr__(self, name: str, value: Any) -> None:
        # A misspelt field would be stored where the library never looks.
        if not name.startswith("_") and "_fields" in vars(type(self)) and name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        super().__setattr__(name, value)

    def __setitem__(self, key: int | str, val: Any) -> None:
        if isinstance(key, str):
            return setattr(self, key, val)
        if key != 0:
            raise IndexError("a struct has the one index 0")
        if self._readonly:
            raise ValueError(f"this {type(self).__name__} is read-only")
        memoryview(self).cast("B")[:] = self._content(val).tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        for name, field in self._fields.items():
            if field.holds_pointer and any(self._record()[name].tobytes()):
                raise TypeError(f"cannot copy or pickle {type(self).__name__}: {name} is a pointer")
        return type(self).from_buffer, (bytearray(self),)

    def __repr__(self) -> str:
        return f"<nccl.bindings.{type(self).__name__} at {self.ptr:#x}>"
