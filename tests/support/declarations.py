"""Reads the C API out of a .pxd file, and compares two readings."""

import ctypes
import re
from dataclasses import dataclass, field

# Spellings of one type, on the 64-bit Linux that we run on.
_SYNONYMS = {
    r"\bconst\b": "",
    r"\b(unsigned long|size_t)\b": "uint64_t",
    r"\bc_bool\b": "bool",
    r"\bhipStream_t\b": "cudaStream_t",
    r"_v\d{5}\b": "_t",  # ncclConfig_v22700
    r"\bncclParamHandle \*": "ncclParamHandle_t ",
}
_SCALARS = {
    "char": ctypes.c_byte,
    "bool": ctypes.c_bool,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "uint8_t": ctypes.c_uint8,
    "uint32_t": ctypes.c_uint32,
    "uint64_t": ctypes.c_uint64,
    "float": ctypes.c_float,
}

#: A parameter or a field: its type (with any array length) and its name.
Variable = tuple[str, str]


@dataclass
class Api:
    #: Each function's result type and parameters.
    functions: dict[str, tuple[str, list[Variable]]] = field(default_factory=dict)
    #: The members of each enum, with their values where the source gives them.
    enums: dict[str, dict[str, int | None]] = field(default_factory=dict)
    structs: dict[str, list[Variable]] = field(default_factory=dict)
    unions: set[str] = field(default_factory=set)
    typedefs: dict[str, str] = field(default_factory=dict)

    @property
    def values(self) -> dict[str, int | None]:
        return {name: value for enum in self.enums.values() for name, value in enum.items()}

    def c_type(self, name: str):
        """The ctypes type that lays a type out as C does."""
        if array := re.fullmatch(r"(.+)\[(\d+)\]", name):
            return self.c_type(array[1]) * int(array[2])
        name = self.typedefs.get(name, name)
        if name in self.structs:
            base = ctypes.Union if name in self.unions else ctypes.Structure
            fields = [(member, self.c_type(kind)) for kind, member in self.structs[name]]
            return type(name, (base,), {"_fields_": fields})
        if name.endswith("*"):
            return ctypes.c_void_p
        return ctypes.c_int if name in self.enums else _SCALARS[name]

    def size(self, struct: str) -> int:
        return ctypes.sizeof(self.c_type(struct))

    def layout(self, struct: str) -> dict[str, tuple[int, int]]:
        """The offset and size of each field."""
        laid_out = self.c_type(struct)
        fields = {name: getattr(laid_out, name) for _, name in self.structs[struct]}
        return {name: (each.offset, each.size) for name, each in fields.items()}


def _type(text: str) -> str:
    for pattern, plain in _SYNONYMS.items():
        text = re.sub(pattern, plain, text)
    return re.sub(r" ?\* ?", "*", " ".join(text.split()))


def _variable(text: str) -> Variable:
    found = re.fullmatch(r"(.*?[\s*\]])(\w+)(\[\d+\])?", text.strip(), re.DOTALL)
    assert found, f"cannot read the declaration {text!r}"
    # ncclGather's and ncclScatter's count has been renamed.
    return _type(found[1]) + (found[3] or ""), re.sub("^(send|recv)count$", "count", found[2])


def read_functions(text: str) -> dict[str, tuple[str, list[Variable]]]:
    """The nccl functions of a .pxd file without comments, or of a preprocessed header."""
    found = re.findall(r"^ *(?:cdef +)?([\w *]+?[ *])(nccl\w+)\(([^()]*)\)", text, re.MULTILINE)
    return {
        name: (
            _type(result),
            [_variable(each) for each in parameters.split(",") if each.strip() not in ("", "void")],
        )
        for result, name, parameters in found
    }


def read_pxd(text: str) -> Api:
    text = re.sub(r"#.*", "", text)
    text = "".join(f"{line.rstrip()}\n" for line in text.splitlines() if line.strip())
    api = Api(read_functions(text))
    simple = re.findall(r"^ctypedef (void\*|uint32_t) (\w+)$", text, re.MULTILINE)
    api.typedefs = {name: target for target, name in simple}
    block = r"^( *)(?:cdef|ctypedef) (enum|struct|union) (\w+):\n((?:\1 +.*\n)+)"
    for _, kind, name, body in re.findall(block, text, re.MULTILINE):
        name, lines = _type(name), [line.strip() for line in body.splitlines()]
        if kind == "enum":
            members = [line.partition(" = ") for line in lines]
            api.enums[name] = {key: int(value, 0) if value else None for key, _, value in members}
        elif lines != ["pass"]:
            api.structs[name] = [_variable(line) for line in lines]
            if kind == "union":
                api.unions.add(name)
    return api


def our_name(name: str) -> str:
    """Our name for a function or an enum member that RCCL has spelt in two ways."""
    return (
        name.replace("AllToAll", "AlltoAll")
        .replace("Fp8E4M3", "Float8e4m3")
        .replace("Fp8E5M2", "Float8e5m2")
    )


def function_differences(ours: Api, theirs: Api) -> list[str]:
    """How their functions differ from ours, in result or in any parameter's type or name."""
    return [
        f"{name}: we have {ours.functions.get(our_name(name))}, they have {signature}"
        for name, signature in theirs.functions.items()
        # Deprecated, and in no nccl4py.
        if name != "ncclResetDebugInit" and ours.functions.get(our_name(name)) != signature
    ]


def value_differences(ours: Api, theirs: dict[str, int]) -> list[str]:
    values = ours.values
    return [
        f"{name}: we have {values.get(our_name(name))}, they have {value}"
        for name, value in theirs.items()
        if values.get(our_name(name)) != value
    ]


def struct_differences(ours: Api, theirs: Api) -> list[str]:
    """How their structs differ from ours. Only a struct that carries its size may be shorter."""
    found = []
    for name, fields in theirs.structs.items():
        mine = ours.structs.get(name, [])
        if fields[0][1] == "size":
            mine = mine[: len(fields)]
        if mine != fields:
            found.append(f"{name}: we have {mine}, they have {fields}")
    return found
