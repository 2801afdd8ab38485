"""Derive everything that repeats a C declaration from bindings/cynccl.pxd.

setup.py runs this before every build, and `python src/generate.py` does it alone. It writes:

    cynccl.pyx                  C stubs that look each symbol up on first use
    _internal/calls.pyx, .pyi   one Python function for each C function
    _internal/declarations.py   the enums and structs, as Python classes
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

BINDINGS = Path(__file__).parent / "nccl" / "bindings"
NOTICE = "# Written by src/generate.py from cynccl.pxd: edit those instead.\n"

# The Python names that do not follow from the C names.
FIELD_NAMES = {"size": "size_", "launchCompletionEvent": "launch_completion_event_handle"}
NUMPY_CODES = {
    "c_bool": "?",
    "char": "i1",
    "int": "i4",
    "unsigned int": "u4",
    "float": "f4",
    "size_t": "u8",
    "uint8_t": "u1",
    "uint32_t": "u4",
    "uint64_t": "u8",
    "void*": "i8",
}
HANDLES = {"cudaStream_t", "cudaEvent_t", "ncclComm_t", "ncclWindow_t", "ncclParamHandle_t"}
BY_VALUE = {"ncclUniqueId", "ncclTeam_t", "ncclMultimemHandle_t"}
# For each result that is no status: its Python type, and how it is made from `returned`.
RESULTS = {
    "const char*": ("str", "native.text(returned)"),
    "int": ("int", "returned"),
    "ncclTeam_t": ("Team", "Team.from_ptr(<size_t>&returned)"),
}
# The C header gives these no name, so neither does nccl.bindings.
UNNAMED = {"ncclConfigExtKey_t", "ncclConfigExtValue_t"}
# The names that nccl4py has spelt in a second way.
ALIASES = {"RedOp_dummy": "RedOpDummy", "Window_vidmem": "WindowVidmem"}

DOC = r"(?:^# (?P<doc>.*)\n)?"
FUNCTION = re.compile(
    DOC + r"^cdef (?P<result>[\w *]+?) (?P<name>nccl\w+)\((?P<parameters>[^)]*)\) "
    r"(?P<clause>except\S+ nogil)(?P<wrapped>  # wrapped)?$",
    re.MULTILINE,
)
TYPE = re.compile(
    DOC + r"^ctypedef (?P<kind>enum|struct|union) (?P<name>\w+):(?:  # prefix (?P<prefix>\w+))?\n"
    r"(?P<body>(?:    .*\n)+)",
    re.MULTILINE,
)
TYPEDEF = re.compile(r"^ctypedef (?P<target>[\w*]+) (?P<name>\w+)$", re.MULTILINE)
FIELD = re.compile(
    r" *(?P<ctype>.+?) (?P<name>\w+)(?:\[(?P<length>\d+)\])?"
    r"(?:  # (?:= (?P<default>[^,]+))?(?:, )?(?:since (?P<since>\d+))?)?"
)


def snake_case(name: str) -> str:
    words = name.removeprefix("nccl").replace("CTA", "Cta").replace("LLA2A", "LlA2a")
    return re.sub(r"(?<=[^4])(?=[A-Z])", "_", words).lower()  # stride4G is one word


def class_name(c_name: str) -> str:
    first, *rest = c_name.removeprefix("nccl").removesuffix("_t").split("_")
    return first + "".join(map(str.capitalize, rest))


@dataclass
class Parameter:
    ctype: str
    name: str

    @property
    def python_name(self) -> str:
        return snake_case(self.name)

    @property
    def bare_type(self) -> str:
        return self.ctype.removeprefix("const ")

    @property
    def is_raw_address(self) -> bool:
        return self.bare_type == "void*" or self.bare_type in HANDLES

    @property
    def is_memory(self) -> bool:
        """Whether Python may pass an object that holds the memory, as well as its address."""
        return not self.is_raw_address and (self.ctype[-1] == "*" or self.ctype in BY_VALUE)


@dataclass
class Function:
    doc: str
    result: str
    name: str
    parameters: list[Parameter]
    clause: str
    wrapped: bool

    @property
    def python_name(self) -> str:
        return snake_case(self.name)

    @property
    def returns_status(self) -> bool:
        """Whether it makes a handle, which may come later: then the status is InProgress."""
        return self.takes("ncclComm_t*") or self.takes("ncclWindow_t*")

    def takes(self, ctype: str) -> bool:
        return any(parameter.bare_type == ctype for parameter in self.parameters)


def read_functions(source: str) -> list[Function]:
    functions = [
        Function(
            found["doc"] or "",
            found["result"],
            found["name"],
            [
                Parameter(*text.strip().rsplit(" ", 1))
                for text in found["parameters"].split(",")
                if text.strip()
            ],
            found["clause"],
            bool(found["wrapped"]),
        )
        for found in FUNCTION.finditer(source)
    ]
    unread = set(re.findall(r"^cdef .*?(\w+)\(", source, re.MULTILINE))
    unread -= {function.name for function in functions}
    if unread:
        raise SystemExit(f"cynccl.pxd: declare {sorted(unread)} in the form of the others")
    return functions


def look_up(name: str) -> list[str]:
    return [f"if _{name} == NULL:", f'    _{name} = native.resolve("{name}")']


def c_stub(function: Function) -> str:
    name, parameters = function.name, function.parameters
    declared = ", ".join(f"{each.ctype} {each.name}" for each in parameters)
    pointer = f"{function.result} (*)({', '.join(each.ctype for each in parameters)})"
    call = f"(<{pointer} noexcept nogil>_{name})({', '.join(each.name for each in parameters)})"
    body = [f"global _{name}", *look_up(name)]
    if function.takes("cudaStream_t"):
        body += ["if comm == NULL:", "    return <ncclResult_t>native.refuse_null_comm()"]
    if name.startswith("ncclTeam"):
        body += ["if comm == NULL:", f'    native.raise_null_comm("{name}")']
    if name == "ncclDevCommCreate":
        body += [
            "cdef ncclDevCommRequirements_t fitted",
            "with gil:",
            "    if reqs != NULL and layouts.fit_requirements(<size_t>reqs, <size_t>&fitted):",
            "        reqs = &fitted",
        ]
    if function.takes("cudaStream_t") or name.endswith(("Deregister", "Destroy")):
        body += ["if native.atomic_read(&native.due_threads):", "    native.issue_queued()"]
    if function.result != "ncclResult_t":
        body += [call if function.result == "void" else f"return {call}"]
    elif name == "ncclGroupStart":
        # Looking a function up runs Python, so an interrupt could keep a group from ending.
        body += ["global _ncclGroupEnd", *look_up("ncclGroupEnd")]
        body += [f"return <ncclResult_t>native.group_started({call})"]
    elif name.startswith("ncclGroup"):
        body += [f"native.group_ending({name == 'ncclGroupSimulateEnd'})"]
        body += [f"return <ncclResult_t>native.group_ended({call})"]
    else:
        body += [
            f"cdef ncclResult_t status = {call}",
            "return status if status == ncclSuccess else <ncclResult_t>native.failed(status)",
        ]
    header = f"cdef void* _{name} = NULL\n"
    header += f"cdef {function.result} {name}({declared}) {function.clause}:\n"
    return header + "".join(f"    {line}\n" for line in body)


def python_call(function: Function) -> str:
    declared, before, passed = [], [], []
    for each in function.parameters:
        name = each.python_name
        if each.is_memory:
            declared.append(name)
            by_value = each.ctype in BY_VALUE
            find = "value_at" if by_value else "address_of"
            before.append(f"cdef void* {name}_address = native.{find}({name})")
            cast = f"(<{each.ctype}*>{name}_address)[0]"
            passed.append(cast if by_value else f"<{each.ctype}>{name}_address")
        else:
            plain = "int" if each.ctype.startswith("nccl") else each.ctype
            # Cython converts intptr_t from int alone, and Py_ssize_t from a handle object too.
            declared.append(f"{'Py_ssize_t' if each.is_raw_address else plain} {name}")
            passed.append(f"<{each.bare_type}>{name}")
    call = f"cynccl.{function.name}({', '.join(passed)})"
    if function.result == "ncclResult_t":
        after = ["if returned != 0:", f'    native.check(returned, "{function.name}")']
        after += ["return <int>returned"] if function.returns_status else []
    else:
        after = [] if function.result == "void" else [f"return {RESULTS[function.result][1]}"]
    if function.result != "void":
        before.append(f"cdef {function.result} returned")
        call = f"returned = {call}"
    body = [f'"""{docstring(function)}"""', *before, "with nogil:", f"    {call}", *after]
    header = f"def {function.python_name}({', '.join(declared)}):\n"
    return header + "".join(f"    {line}\n" for line in body)


def docstring(function: Function) -> str:
    return f"{function.doc} Calls `{function.name}`.".strip()


def python_stub(function: Function) -> str:
    declared = ", ".join(
        f"{each.python_name}: {'object' if each.is_memory else 'SupportsIndex'}"
        for each in function.parameters
    )
    result = "int" if function.returns_status else "None"
    result = RESULTS[function.result][0] if function.result in RESULTS else result
    return f'def {function.python_name}({declared}) -> {result}:\n    """{docstring(function)}"""\n'


def python_enum(found: re.Match[str]) -> str:
    members = [line.strip() for line in found["body"].splitlines()]
    header = f'class {class_name(found["name"])}(IntEnum):\n    """{found["doc"]}"""\n\n'
    return header + "".join(
        f"    {member.removeprefix(found['prefix']).removeprefix('NCCL_')}\n"
        for member in members
        if not member.startswith("_")
    )


def python_field(line: str, struct: str, kinds: dict[str, str], typedefs: dict[str, str]) -> str:
    found = FIELD.fullmatch(line)
    if not found:
        raise SystemExit(f"cynccl.pxd: cannot read the field {line.strip()!r}")
    ctype = typedefs.get(found["ctype"], found["ctype"])
    if ctype == "char*":
        field, arguments = "Text", []
    elif ctype == f"{struct}*":
        field, arguments = "Link", []
    elif ctype.endswith("*") and not found["length"]:
        field, arguments = "Pointer", []
    elif kinds.get(ctype) in ("struct", "union"):
        field, arguments = "Nested", [class_name(ctype)]
    else:
        code = "i4" if ctype in kinds else NUMPY_CODES[ctype]
        field = "Array" if found["length"] else "Number"
        arguments = [repr((code, int(found["length"])) if found["length"] else code)]
    arguments += [f"{key}={found[key]}" for key in ("default", "since") if found[key]]
    name = FIELD_NAMES.get(found["name"], snake_case(found["name"]))
    return f"    {name} = {field}({', '.join(arguments)})\n"


def dtype_name(found: re.Match[str]) -> str:
    return f"{snake_case(class_name(found['name']))}_dtype"


def python_struct(found: re.Match[str], kinds: dict[str, str], typedefs: dict[str, str]) -> str:
    name = class_name(found["name"])
    bases = "Struct, union=True" if found["kind"] == "union" else "Struct"
    lines = found["body"].splitlines()
    fields = "".join(python_field(line, found["name"], kinds, typedefs) for line in lines)
    header = f'class {name}({bases}):\n    """{found["doc"]}"""\n\n'
    return f"{header}{fields}\n\n{dtype_name(found)} = {name}._dtype\n"


def declarations(source: str) -> list[str]:
    types = list(TYPE.finditer(source))
    kinds = {found["name"]: found["kind"] for found in types}
    typedefs = {found["name"]: found["target"] for found in TYPEDEF.finditer(source)}
    structs = [t for t in types if t["kind"] != "enum" and t["name"] not in UNNAMED]
    enums = [found for found in types if found["kind"] == "enum"]
    names = [class_name(found["name"]) for found in enums + structs]
    return [
        "from enum import IntEnum\n\n"
        "from nccl.bindings._internal.structs import (\n"
        "    API_VERSION, SIZE, UNSET, Array, Link, Nested, Number, Pointer, Struct, Text,\n)\n",
        f"__all__ = {[*names, *ALIASES, *map(dtype_name, structs)]}\n",
        *(
            python_enum(t) if t["kind"] == "enum" else python_struct(t, kinds, typedefs)
            for t in types
        ),
        "".join(f"{alias} = {name}\n" for alias, name in ALIASES.items()),
    ]


def write(name: str, parts: list[str]) -> None:
    path, text = BINDINGS / name, NOTICE + "\n\n".join(parts)
    # An untouched file keeps its time stamp, and so is not compiled again.
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")


def generate() -> None:
    source = (BINDINGS / "cynccl.pxd").read_text(encoding="utf-8")
    functions = read_functions(source)
    native = "from nccl.bindings._internal cimport native\n"
    public = f"__all__ = {[each.python_name for each in functions if not each.wrapped]}\n"
    team = "from nccl.bindings._internal.declarations import Team\n"
    layouts = "from nccl.bindings._internal import layouts\n"
    cimports = (
        "from libc.stdint cimport *\nfrom nccl.bindings cimport cynccl\n"
        f"from nccl.bindings.cynccl cimport *\n{native}"
    )
    write("cynccl.pyx", [native, layouts, *map(c_stub, functions)])
    write("_internal/calls.pyx", [cimports, team, public, *map(python_call, functions)])
    stubs = map(python_stub, functions)
    write("_internal/calls.pyi", ["from typing import SupportsIndex\n", team, public, *stubs])
    write("_internal/declarations.py", declarations(source))


if __name__ == "__main__":
    generate()
