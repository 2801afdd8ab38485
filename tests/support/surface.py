"""The public surface of whichever `nccl` package is importable, as one fact per name.

A fact is a signature, `= VALUE` for an integer, a C type, or empty for a name that merely exists.
The files in tests/surface/ were made by running this module beside NVIDIA's wheels:

    pip install --target /tmp/upstream nccl4py==0.7.0 cuda-bindings torch cupy-cuda13x
    PYTHONPATH=/tmp/upstream python tests/support/surface.py > tests/surface/nccl4py-0.7.0.txt
"""

import enum
import functools
import importlib
import importlib.util
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

Facts = Iterator[tuple[str, str]]
PROTOCOLS = ("__int__", "__bytes__", "__bool__", "__len__", "__getitem__", "__setitem__")


def signature(function: Any) -> str:
    """Parameter names, kinds and defaults, without `self`, private ones or annotations."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ""
    plain = []
    for parameter in parameters:
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = default.value
        elif default is not parameter.empty and not isinstance(default, int | str | tuple | None):
            default = ...
        if parameter.name != "self" and not parameter.name.startswith("_"):
            plain.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(plain))


def fact(value: Any) -> str:
    if isinstance(value, int):
        return f"= {int(value)}"
    if inspect.isclass(value):
        built_by_hand = not issubclass(value, enum.Enum) and Protocol not in value.__bases__
        return signature(value) if built_by_hand and inspect.isfunction(value.__init__) else ""
    return signature(value) if inspect.isroutine(value) else ""


def members(cls: type) -> dict[str, str]:
    """Facts about a class's own public members, counting declared instance attributes."""
    if issubclass(cls, enum.Enum):
        found = {name: fact(member) for name, member in cls.__members__.items()}
    else:
        found = {}
    for base in cls.__mro__:
        if base.__module__.partition(".")[0] != "nccl":
            continue
        fields = [*inspect.get_annotations(base), *getattr(base, "_fields", ())]
        found = dict.fromkeys(fields, "") | found
        for name, value in vars(base).items():
            is_method = inspect.isroutine(value) and not hasattr(value, "attrname")
            found.setdefault(name, signature(getattr(cls, name)) if is_method else "")
    public = {name: text for name, text in found.items() if not name.startswith("_")}
    return public | {name: "" for name in PROTOCOLS if name in found}


def public_names(module: Any) -> list[str]:
    """Its `__all__`, and the public functions, classes and constants that it defines."""
    names = set(getattr(module, "__all__", ()))
    for name, value in vars(module).items():
        if inspect.isclass(value) or inspect.isroutine(value):
            own = value.__module__ == module.__name__
        else:
            own = name.endswith("_dtype") or (name.isupper() and "constants" in module.__name__)
        if own and not name.startswith("_"):
            names.add(name)
    return sorted(names)


def python_facts() -> Facts:
    core = importlib.import_module("nccl.core")
    modules = ["nccl.core", "nccl.core.interop.cupy", "nccl.core.interop.torch"]
    modules += [
        f"nccl.core.{found.name}"
        for found in pkgutil.iter_modules(core.__path__)
        if not found.name.startswith("_")
    ]
    for path in [*sorted(modules), "nccl.bindings.nccl"]:
        module = importlib.import_module(path)
        yield path, ""
        for name in public_names(module):
            value = getattr(module, name)
            at_home = getattr(value, "__module__", path) == path
            yield f"{path}.{name}", fact(value) if at_home or isinstance(value, int) else ""
            if inspect.isclass(value) and at_home:
                for member, text in sorted(members(value).items()):
                    yield f"{path}.{name}.{member}", text


def c_type(declaration: str) -> tuple[str, str]:
    """Split `const char* name[4]` into its name and its type."""
    match = re.fullmatch(r"(.*?)(\w+)(\[\w*\])?", declaration.strip())
    assert match, declaration
    return match[2], re.sub(r"\s*\*\s*", "*", match[1]).strip() + (match[3] or "")


def c_facts() -> Facts:
    """Functions, types, enum constants and struct fields of the installed cynccl.pxd."""
    spec = importlib.util.find_spec("nccl.bindings")
    assert spec and spec.origin
    text = Path(spec.origin).with_name("cynccl.pxd").read_text()
    text = re.sub(r'""".*?"""|#[^\n]*| "\w+"| \'\w+\'', "", text, flags=re.DOTALL)
    text = re.sub(r"\([^()]*\)", lambda match: " ".join(match[0].split()), text)
    kind = block = ""
    block_indent = 0
    fields: dict[str, list[str]] = {}
    for line in filter(str.strip, text.splitlines()):
        indent, line = len(line) - len(line.lstrip()), line.strip()
        if indent <= block_indent:
            kind = ""
        if match := re.fullmatch(r"(?:ctypedef |cdef )?(enum|struct|union) (\w+):", line):
            kind, block, block_indent = match[1], match[2], indent
            yield f"cynccl.{block}", ""
        elif kind == "enum":
            name, _, value = line.partition(" = ")
            yield f"cynccl.{name}", f"= {value}" if re.fullmatch(r"-?\d+", value) else ""
        elif kind and line != "pass":
            fields.setdefault(block, []).append(field := c_type(line)[0])
            yield f"cynccl.{block}.{field}", ""
        elif match := re.fullmatch(r"cdef ([^(]+)\((.*)\) (.*)", line):
            name, result = c_type(match[1])
            arguments = [c_type(part)[1] for part in match[2].split(",") if part.strip()]
            yield (
                f"cynccl.{name}",
                f"{result}({', '.join(arguments)}) {match[3].replace('? ', '?')}",
            )
        elif line.startswith("ctypedef "):
            name, target = c_type(line.removeprefix("ctypedef "))
            yield f"cynccl.{name}", target if target == "void*" else ""
            yield from ((f"cynccl.{name}.{field}", "") for field in fields.get(target, ()))


def look_up(name):
    """What we have under `name`, or None."""
    if name.startswith("cynccl."):
        return _c_facts().get(name)
    if not name.startswith("nccl."):
        return None
    path, _, last = name.rpartition(".")
    try:
        parent = pkgutil.resolve_name(path)
        if inspect.isclass(parent):
            if last in (found := members(parent)):
                return found[last]
            if issubclass(parent, enum.Enum) and last in ("name", "value"):
                return ""
        elif not hasattr(parent, last):
            importlib.import_module(name)
        return fact(getattr(parent, last))
    except (AttributeError, ImportError):
        return None


@functools.cache
def _c_facts():
    return dict(c_facts())


def parameters(text):
    namespace = {}
    exec(f"def function{text}: pass", namespace)
    return list(inspect.signature(namespace["function"]).parameters.values())


def accepts_every_call(ours, theirs):
    """Whether each call that fits the signature `theirs` means the same under `ours`."""
    ours, theirs = parameters(ours), parameters(theirs)
    by_name = {parameter.name: parameter for parameter in ours}
    for position, wanted in enumerate(theirs):
        if wanted.kind in (wanted.VAR_POSITIONAL, wanted.VAR_KEYWORD):
            found = next((p for p in ours if p.kind is wanted.kind), None)
        else:
            found = by_name.get(wanted.name)
        if found is None or wanted.default not in (wanted.empty, found.default):
            return False
        by_name.pop(found.name)
        if found.kind is not wanted.kind and found.kind is not found.POSITIONAL_OR_KEYWORD:
            return False
        if wanted.kind <= wanted.POSITIONAL_OR_KEYWORD and ours.index(found) != position:
            return False
    return all(
        extra.default is not extra.empty or extra.kind in (extra.VAR_POSITIONAL, extra.VAR_KEYWORD)
        for extra in by_name.values()
    )


def read_record(path: Path) -> dict[str, str]:
    return dict(line.partition(" ")[::2] for line in path.read_text().splitlines())


def differences(record, our_fact=look_up):
    """By name, how we fall short of a record."""
    found = {}
    for name, theirs in record.items():
        ours = our_fact(name)
        if ours is None:
            found[name] = "missing"
        elif theirs.startswith("(") and ours.startswith("("):
            if not accepts_every_call(ours, theirs):
                found[name] = f"ours is {ours}, theirs {theirs}"
        elif theirs and ours != theirs:
            found[name] = f"ours is {ours!r}, theirs {theirs!r}"
    return found


if __name__ == "__main__":
    for name, text in [*python_facts(), *c_facts()]:
        if "__anon_" not in name:
            print(f"{name} {text}".rstrip())
